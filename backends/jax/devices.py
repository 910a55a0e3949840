"""The devices of a `shard_map`, as `lax` collectives know them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.typesys import Mesh, Step, indexing
from redist.typesys.mesh import Ints


@dataclass(frozen=True)
class Devices:
    """`axes` are all manual axes, in mesh order. Along them lie the devices of `mesh`."""

    mesh: Mesh
    axes: tuple[str, ...]
    _index: Any  # this device's, found once, outside any loop

    @classmethod
    def of(cls, mesh: Mesh, axes: Sequence[str]) -> "Devices":
        index = (
            lax.axis_index(tuple(axes)).astype(int) if mesh.size > 1 else 0
        )  # 64 bits, if allowed
        return cls(mesh, tuple(axes), index)

    def ranks(self, ids: Ints) -> Ints:
        """The numbers that `lax` collectives know the devices by."""
        return self.mesh.positions(ids)

    def position(self, mesh: Mesh) -> Any:
        """This device's position in a mesh of the same devices."""
        same = mesh.order == self.mesh.order
        return self._index if same else self.own(mesh.positions(self.mesh.ids))

    def own(self, table: Ints) -> Any:
        """This device's entry in a table by rank: a plain number where all entries agree."""
        if (table == table[0]).all():
            return table[0].item()
        entries = jnp.asarray(table)
        return lax.dynamic_index_in_dim(
            entries, self._index, keepdims=False, allow_negative_indices=False
        )

    def permute(self, x: jax.Array, senders: Ints, receivers: Ints) -> jax.Array:
        """Send `x` between pairs of device ids."""
        if np.array_equal(senders, receivers):
            return x
        pairs = zip(self.ranks(senders).tolist(), self.ranks(receivers).tolist(), strict=True)
        received: jax.Array = lax.ppermute(x, self.axes, list(pairs))
        return received

    def among(self, step: Step) -> dict[str, Any]:
        """The arguments that make a collective run in the groups of `step`."""
        groups = self.ranks(step.before.mesh.ids[indexing.groups(step)])
        return {"axis_name": self.axes, "axis_index_groups": groups.tolist()}
