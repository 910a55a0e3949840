"""The devices over which one dimension is split, as a `shard_map` over the whole mesh sees them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from redist.backends.jax.compilers.plain import Collective
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.devices import Devices
from redist.typesys import Mesh, subaxes
from redist.typesys.mesh import Ints
from redist.typesys.subaxes import SubAxes


@dataclass(frozen=True)
class Line:
    """A device's *place* is the number of its tile along `axes`. The mesh has many such lines."""

    mesh: Mesh
    axes: SubAxes

    @property
    def size(self) -> int:
        return subaxes.size(self.axes)

    def at(self, places: Ints, entries: Ints, elsewhere: int | None = None) -> Any:
        """This device's entry, where some `places` have `entries`. By default the rest take any."""
        table = np.full(self.size, entries[0] if elsewhere is None else elsewhere)
        table[places] = entries
        return self._devices().own(table[self._places])

    def place(self) -> Any:
        return self._devices().own(self._places)

    def send(
        self, x: jax.Array, pairs: Iterable[tuple[int, int]], platform: str, default: Any = None
    ) -> jax.Array:
        """Send `x` between pairs of places, in every line. The other places get any `default`."""
        senders, receivers = places = np.transpose(list(pairs))
        ends = [self.mesh.ids[self._ranks[:, end].ravel()] for end in places]
        got = _exactly(lambda x: self._devices().permute(x, *ends), x, platform)
        if default is None:
            return got
        return jax.numpy.where(self.at(receivers, np.ones_like(senders), 0) == 1, got, default)

    def shift(self, x: jax.Array, by: int, platform: str, default: Any = None) -> jax.Array:
        """Send `x` to the place that is `by` further on, if there is one."""
        pairs = ((p, p + by) for p in range(self.size) if 0 <= p + by < self.size)
        return self.send(x, pairs, platform, default)

    def swap(self, x: jax.Array, dim: int, platform: str) -> jax.Array:
        """Along `dim` lies a message for each place; in the result, one from each."""
        cut = {"split_axis": dim, "concat_axis": dim, "tiled": True}
        return _exactly(lambda x: lax.all_to_all(x, **cut, **self._among()), x, platform)

    def gather(self, x: jax.Array, dim: int, platform: str) -> jax.Array:
        gather = functools.partial(lax.all_gather, axis=dim, tiled=True, **self._among())
        return _exactly(gather, x, platform)

    def reduce(self, collective: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return collective(x, **self._among())

    def _among(self) -> dict[str, Any]:
        return {"axis_name": tuple(self.mesh.shape), "axis_index_groups": self._ranks.tolist()}

    def _devices(self) -> Devices:
        return Devices.of(self.mesh, tuple(self.mesh.shape))

    @property
    def _places(self) -> Ints:
        return np.asarray(subaxes.coordinate(self.axes, np.arange(self.mesh.size)))

    @property
    def _ranks(self) -> Ints:
        """For each line, its devices by place."""
        return np.argsort(self._places, kind="stable").reshape(self.size, -1).T


def _exactly(collective: Collective, x: jax.Array, platform: str) -> jax.Array:
    lowering = lowering_for(platform, x.dtype)
    return lowering.decode(collective(lowering.encode(x)), x.dtype)


def take(x: jax.Array, indices: jax.Array, dim: int) -> jax.Array:
    """Those indices that are out of range give values for a mask to discard."""
    return jax.numpy.take(x, indices, dim, mode="clip")


def along(vector: jax.Array, dim: int, rank: int) -> jax.Array:
    """`vector`, ready to be broadcast as dimension `dim` of an array."""
    return vector.reshape([-1 if d == dim else 1 for d in range(rank)])
