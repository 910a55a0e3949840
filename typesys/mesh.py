"""Device meshes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redist.typesys import limits
from redist.typesys.errors import RedistError, integer, printable, sequence, show
from redist.typesys.subaxes import SubAxis

Ints = NDArray[np.int64]


@dataclass(frozen=True, init=False)
class Mesh:
    """Named axes over device ids. It needs no hardware.

    Args:
        shape: the size of each axis, major to minor.
        devices: the ids in row-major order; by default 0, 1, 2 and so on. On MPI an id is a rank.

    >>> Mesh({"x": 2, "y": 2}, devices=[0, 2, 1, 3]).devices
    (0, 2, 1, 3)
    """

    axes: tuple[tuple[str, int], ...]
    order: range | tuple[int, ...]  # the ids; a range when they are the default, whatever the size

    def __init__(self, shape: Mapping[str, int], devices: Iterable[Any] | None = None) -> None:
        if not isinstance(shape, Mapping):
            raise RedistError(
                f"a mesh's shape must map axis names to sizes, as in {{'x': 4, 'y': 2}}, "
                f"got {show(shape)}"
            )
        limits.check(len(shape), limits.MESH_AXES, "the number of mesh axes")
        axes, count = [], 1
        for name, size in shape.items():
            if not isinstance(name, str) or not name:
                raise RedistError(f"a mesh axis must be named by a string, got {show(name)}")
            axes.append((str(name), integer(size, f"the size of mesh axis {show(name)}", least=1)))
            count *= axes[-1][1]
        limits.check(count, limits.DEVICES, "the number of devices in the mesh")
        object.__setattr__(self, "axes", tuple(axes))
        object.__setattr__(self, "order", range(count) if devices is None else _ids(devices, count))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, major to minor."""
        return dict(self.axes)

    @cached_property
    def devices(self) -> tuple[int, ...]:
        """The device ids in row-major order."""
        return tuple(self.order)

    @property
    def size(self) -> int:
        """The number of devices."""
        return len(self.order)

    @cached_property
    def last(self) -> int:
        """The highest id."""
        return self.size - 1 if isinstance(self.order, range) else max(self.order)

    @cached_property
    def subaxes(self) -> dict[str, SubAxis]:
        """Each axis as a sub-axis of the whole mesh."""
        axes, stride = {}, self.size
        for name, size in self.axes:
            stride //= size
            axes[name] = SubAxis(stride, size)
        return axes

    def subaxis(self, name: object) -> SubAxis:
        if not isinstance(name, str) or name not in self.subaxes:
            raise RedistError(f"unknown mesh axis {show(name)}: the mesh has {show(self.shape)}")
        return self.subaxes[name]

    @cached_property
    def ids(self) -> Ints:
        """The id at each position."""
        ids = np.fromiter(self.order, np.int64, self.size)
        ids.flags.writeable = False
        return ids

    def positions(self, ids: Ints) -> Ints:
        """The position of each id, or -1 where it is not in the mesh."""
        by_id = self._by_id
        found = by_id[np.searchsorted(self.ids, ids, sorter=by_id) % self.size]
        return np.where(self.ids[found] == ids, found, -1)

    @cached_property
    def _by_id(self) -> Ints:
        return np.argsort(self.ids)

    def position(self, device: Any) -> int:
        """The position of one device, given by its id or as a JAX device."""
        number = device_id(device)
        if number not in self:
            raise RedistError(
                f"device {show(number)} is not in the mesh, which has {show(self.devices)}"
            )
        return number if isinstance(self.order, range) else self._position_of[number]

    @cached_property
    def _position_of(self) -> dict[int, int]:
        return {device: position for position, device in enumerate(self.order)}

    def same_devices(self, other: "Mesh") -> bool:
        """In any order."""
        return self.order == other.order or set(self.order) == set(other.order)

    def __contains__(self, device: int) -> bool:
        return device in (self.order if isinstance(self.order, range) else self._position_of)

    def __hash__(self) -> int:
        return hash((self.axes, self.order[:8]))

    def __str__(self) -> str:
        axes = ", ".join(f"{printable(name)}={size}" for name, size in self.axes) or "no axes"
        return axes if isinstance(self.order, range) else f"{axes} on devices {show(self.order)}"

    def __repr__(self) -> str:
        devices = "" if isinstance(self.order, range) else f", devices={list(self.order)}"
        return f"Mesh({self.shape}{devices})"


def places(keys: Ints) -> Ints:
    """For each key, how many equal keys come before it."""
    order = np.argsort(keys, kind="stable")
    places = np.empty_like(keys)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places


def device_id(device: Any) -> int:
    number = integer(getattr(device, "id", device), "a device id")
    limits.check(number, 2**62, "a device id")
    return number


def _ids(devices: Any, count: int) -> range | tuple[int, ...]:
    flat = devices.ravel() if isinstance(devices, np.ndarray) else devices
    ids = tuple(map(device_id, sequence(flat, "devices", "[0, 2, 1, 3]")))
    if len(ids) != count:
        raise RedistError(f"the mesh has {count} places, but devices lists {len(ids)}: {show(ids)}")
    repeated, times = Counter(ids).most_common(1)[0]
    if times > 1:
        raise RedistError(f"devices lists device {repeated} {times} times; each may occur once")
    return range(count) if ids == tuple(range(count)) else ids
