"""Problems for `via=` off JAX, and their answers by NumPy on whole arrays."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from benchmarks.conversions_catalogue import conversions
from benchmarks.conversions_random import conversion, spec
from redist import CustomLayout, Layout, Mesh
from redist.testing._oracle import scatter


class Case(NamedTuple):
    """`via` maps the list `arrays` to another."""

    arrays: list[np.ndarray]
    via: Any
    src: list[Any]
    dst: list[Any]

    def given(self):
        """A source's ghost cells are not filled, so that reading one shows."""
        return [scatter(s, [x], ghosts=False) for s, x in zip(self.src, self.arrays, strict=True)]

    def wanted(self):
        made = map(np.asarray, self.via(self.arrays))
        return [scatter(layout, [y]) for layout, y in zip(self.dst, made, strict=True)]


def real_cases(sizes, mesh):
    """The ten conversions. Multiples of a half are exact in every dtype that they pass through."""
    random = np.random.default_rng(0)
    for name, (via, sources, targets) in conversions(sizes).items():
        arrays = [random.integers(-250, 250, shape).astype("f4") / 2 for shape, _ in sources]
        src = [Layout(mesh, *source) for source in sources]
        dst = [Layout(mesh, y.shape, each) for y, each in zip(via(arrays), targets, strict=True)]
        yield name, Case(arrays, via, src, dst)


def random_case(seed, meshes, *, custom=False):
    """A random chain between layouts on any of `meshes`: even, uneven, or else some `custom`."""
    arrays, via = conversion(seed, ("float32", "float64")[seed % 4 == 3])
    random = np.random.default_rng(seed)

    def layout(x):
        mesh, split = meshes[random.integers(len(meshes))], ("ceil", "balanced")[seed % 5 == 0]
        plain = Layout(mesh, x.shape, spec(random, x.shape, mesh.shape, seed % 3 > 0), split=split)
        return _custom(random, plain) if custom and x.ndim and random.integers(4) else plain

    return Case(arrays, via, list(map(layout, arrays)), list(map(layout, via(arrays))))


def _custom(random, plain):
    shape, rank, kind = plain.shape, len(plain.shape), random.integers(3)
    if kind == 0:
        grid = [partition.parts for partition in plain.partitions]
        first = [int(random.integers(count)) for count in grid]
        return CustomLayout.block_cyclic(shape, random.integers(1, 4, rank).tolist(), grid, first)
    if kind == 1:
        widths, periodic = (random.integers(n, size=rank).tolist() for n in (3, 2))
        return CustomLayout.with_halo(plain, widths, periodic)

    def shuffled(cut):
        """Its odd indices, and then its even ones and one more, backwards."""
        rest = slice(cut.stop, cut.start - 1 if cut.start else None, -1)
        return [cut, [slice(cut.start, cut.stop, 2), rest], rest][random.integers(3)]

    tiles = {device: tuple(map(shuffled, plain.index(device))) for device in plain.mesh.devices}
    return CustomLayout(shape, tiles)


def lacking_bytes(case):
    """For each device, the elements that it needs and does not hold, each once, in the narrower of
    its two dtypes. It follows the elements' numbers through `via`, and knows nothing of pieces."""
    ends = np.cumsum([1] + [x.size for x in case.arrays])  # padding is 0
    numbers = [
        np.arange(start, start + x.size).reshape(x.shape).view(_Numbers)
        for start, x in zip(ends, case.arrays, strict=False)
    ]
    made, total = case.via(numbers), Counter()
    width = min(x.itemsize for x in [*case.arrays, *case.via(case.arrays)])
    for device in {device for layout in case.dst for device in layout.mesh.devices}:
        needed = np.zeros(ends[-1], bool)
        for layouts, arrays, flag in (case.dst, made, True), (case.src, numbers, False):
            for layout, array in zip(layouts, arrays, strict=True):
                if device in layout.mesh:
                    needed[np.asarray(array)[layout.index(device)]] = flag
        total[device] = int(needed[1:].sum()) * width
    return total


class _Numbers(np.ndarray):
    """Casts and scales leave them as they are."""

    def astype(self, *_):
        return self

    def __mul__(self, _):
        return self

    def __array_function__(self, function, types, args, kwargs):
        made = super().__array_function__(function, types, args, kwargs)
        return made.view(_Numbers) if isinstance(made, np.ndarray) else made


MESH = Mesh({"a": 2, "b": 4})
