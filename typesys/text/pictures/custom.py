"""A custom layout for `grids`: the array is cut wherever any tile begins or ends."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from redist.typesys.mesh import Mesh
from redist.typesys.partition import Partition
from redist.typesys.strided import SlicePair, StridedSlice
from redist.typesys.tiling import Tiling


class Tiled(Protocol):
    """Any layout."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def mesh(self) -> Mesh: ...
    @property
    def held(self) -> Tiling: ...
    @property
    def read(self) -> Tiling: ...


def cut(layout: Tiled, dim: int, most: int) -> Partition:
    """The first `most` stripes and the last. One more stands for any between them."""
    size = layout.shape[dim]
    table = np.concatenate([layout.held.dims[dim].table, layout.read.dims[dim].table])
    start, length, runs, stride = table[table[:, 2] > 0, 1:5].T

    def edges_near(index: int) -> list[int]:
        run = (index - start) // np.maximum(stride, 1) + np.arange(-1, 2)[:, None]
        starts = start + run.clip(0, runs - 1) * stride
        return [0, size, *np.union1d(starts, starts + length).tolist()]

    edges = [0]
    while edges[-1] < size and len(edges) <= most:
        edges.append(min(edge for edge in edges_near(edges[-1]) if edge > edges[-1]))
    last = max((edge for edge in edges_near(size) if edge < size), default=0)
    return Partition.listed(np.diff(sorted({*edges, last, size})).tolist() or [0])


def holders(layout: Any, index: Mapping[int, int], room: int) -> tuple[str, int | None]:
    """A label for the devices with this index in some dimensions, and the first of them."""

    def devices(tiling: Tiling) -> list[int]:
        there = np.ones(tiling.mesh.size, bool)
        for dim, at in index.items():
            there &= tiling.dims[dim].near((SlicePair(StridedSlice(at, 1), StridedSlice(0, 1)),))
        return list(tiling.mesh.ids[there].tolist())

    def text(ids: list[int]) -> str:
        listed = ",".join(map(str, ids[:room]))
        return listed if len(ids) < 2 or len(listed) <= room // 2 else f"{ids[0]} x{len(ids)}"

    owners = devices(layout.read)
    ghosts = sorted({device for part in layout.filled for device in devices(part)} - {*owners})
    return text(owners) + f"({text(ghosts)})" * bool(ghosts), min(owners, default=None)
