"""The problems that benchmarks run: seeded random ones, and real ones from a file."""

import json
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import redist
from redist.typesys import bounds, dtypes


class Problem(NamedTuple):
    name: str
    src: redist.Layout
    dst: redist.Layout
    dtype: np.dtype[Any]
    reference_bytes: int | None = None  # the traffic of the plan that came with a case

    @property
    def tile_bytes(self) -> int:
        """The larger of the two tiles."""
        return max(self.src.tile_size, self.dst.tile_size) * self.dtype.itemsize

    def options(self, system: str) -> dict[str, Any]:
        """A system is a strategy, or "budget": `auto` within 1/16 of the larger tile."""
        budget = {"max_temp_bytes": self.tile_bytes // 16}
        return budget if system == "budget" else {"strategy": system}


def mesh_of(text: str) -> redist.Mesh:
    """A mesh such as "4x6", with axes named a, b and so on."""
    return redist.Mesh({chr(ord("a") + i): int(size) for i, size in enumerate(text.split("x"))})


def random_problems(
    mesh: redist.Mesh,
    count: int,
    nbytes: int,
    seed: int = 0,
    ranks: Sequence[int] = range(1, 7),
    dtype: str = "float32",
    grain: Sequence[int] = (),
) -> Iterator[Problem]:
    """Arrays of about `nbytes`, between layouts that differ.

    On either side, each mesh axis splits a random dimension with chance 3/4, in random order.
    The last dimensions of every tile are multiples of `grain`.
    """
    draw, element = random.Random(seed), dtypes.as_dtype(dtype)

    def spec(rank: int) -> list[list[str]]:
        dims: list[list[str]] = [[] for _ in range(rank)]
        for axis in draw.sample(list(mesh.shape), len(mesh.shape)):
            if draw.random() < 0.75:
                draw.choice(dims).append(axis)
        return dims

    for number in range(count):
        rank = draw.choice(ranks)
        while (src := spec(rank)) == (dst := spec(rank)):
            pass
        shape = list(map(math.lcm, _parts(src, mesh), _parts(dst, mesh)))
        for d, length in enumerate(grain, -len(grain)):
            shape[d] *= length
        grow = random.Random(draw.random())  # so that every size has the same layouts
        while element.itemsize * math.prod(shape) * math.sqrt(2) < nbytes:
            shape[grow.randrange(rank)] *= 2
        layouts = (redist.Layout(mesh, shape, end) for end in (src, dst))
        yield Problem(f"random-{number}", next(layouts), next(layouts), element)


def of_one_size(problems: Iterable[Problem], seed: int = 0) -> Iterator[Problem]:
    """Those that can move in place. Every other one gets blocks of arbitrary, smaller lengths."""
    draw = random.Random(seed)
    alike = (p for p in problems if p.src.tile_size == p.dst.tile_size)
    for number, problem in enumerate(p for p in alike if not bounds.same_tiles(p.src, p.dst)):
        shape = list(problem.src.shape)
        for d, ends in enumerate(zip(problem.src.partitions, problem.dst.partitions, strict=True)):
            unit = math.lcm(*(end.parts for end in ends))
            shape[d] -= number % 2 * draw.randint(0, shape[d] // unit // 4) * unit
        src, dst = (redist.Layout(e.mesh, shape, e.axes) for e in (problem.src, problem.dst))
        yield problem._replace(src=src, dst=dst)


def cases(path: Path, max_bytes: int | None = None) -> Iterator[Problem]:
    """The problems in a JSON file; docs/performance/jax.md has the keys.

    A target that takes more than `max_bytes` on all devices together is scaled down.
    """
    for case in json.loads(path.read_bytes()):
        mesh = redist.Mesh(case["mesh"])
        other = redist.Mesh(case.get("dst_mesh", case["mesh"]), case.get("dst_device_ids"))
        dtype, shape = dtypes.as_dtype(case["dtype"]), list(case["shape"])
        units = list(map(math.lcm, _parts(case["src"], mesh), _parts(case["dst"], other)))
        while True:
            src = redist.Layout(mesh, shape, case["src"], unreduced=case.get("src_unreduced", ()))
            dst = redist.Layout(other, shape, case["dst"])
            held = max(end.tile_size * end.mesh.size for end in (src, dst)) * dtype.itemsize
            d = max(range(len(shape)), key=lambda d: shape[d] // units[d], default=0)
            if max_bytes is None or held <= max_bytes or shape[d] < 2 * units[d]:
                break
            shape[d] -= shape[d] // units[d] // 2 * units[d]  # even or uneven, as it was
        received = case.get("shardy_elements_received")
        known = None if received is None or shape != case["shape"] else received * dtype.itemsize
        yield Problem(case["id"], src, dst, dtype, known)


def _parts(spec: Sequence[Sequence[str]], mesh: redist.Mesh) -> list[int]:
    return [math.prod(mesh.shape[axis] for axis in axes) for axes in spec]
