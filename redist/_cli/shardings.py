"""XLA's two notations for a sharding.

    {devices=[2,1,4]<=[4,2]T(1,0) last_tile_dim_replicate}    a grid of tiles, and its devices
    {mesh['x'=4,'y'=2], [{'y'}, {}, {'x':(1)2}]}              axes and sub-axes, by name

Both are read as factors of a device's position, so that either can be put on any mesh that fits.
"""

import itertools
import math
import re
from collections.abc import Sequence
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

from redist.typesys import Factor, Mesh, limits
from redist.typesys import factors as digits
from redist.typesys.factors import Factors
from redist.typesys.scanner import Scanner


class Sharding(NamedTuple):
    """`mesh` has XLA's axes if it is `named`, and else one axis. It is None for "all devices"."""

    mesh: Mesh | None
    named: bool = False
    dims: tuple[Factors, ...] = ()
    unreduced: Factors = ()
    manual: Factors = ()

    @property
    def factors(self) -> Factors:
        return sum(self.dims, self.unreduced + self.manual)


def parse(text: str) -> Sharding:
    parser = _Parser(text, "sharding")
    return parser.whole(parser.sharding)


def invent_mesh(like: Mesh, factors: Factors) -> Mesh:
    """Axes a, b, c... on the same devices, which end where the factors do, if those nest."""
    edges = [like.size, 1]
    for factor in digits.roots(factors):
        for edge in (factor.stride, factor.span):
            if edge not in edges and all(max(edge, e) % min(edge, e) == 0 for e in edges):
                edges.append(edge)
    sizes = [a // b for a, b in itertools.pairwise(sorted(edges, reverse=True))]
    return Mesh(dict(zip(ascii_lowercase, sizes, strict=False)), like.order)


class _Parser(Scanner):
    def sharding(self) -> Sharding:
        self.expect(r"\{", "'{'")
        if self.take(r"replicated"):
            found = Sharding(None)
        elif self.take(r"(?:maximal|single_device)\w*[\s\[]*device(?:_id)?="):
            found = Sharding(Mesh({}, [self.number("a device")]), named=True)
            self.take(r"\]")
        elif self.take(r"mesh\["):
            found = self.named()
        else:
            self.expect(r"devices=", "'devices=', 'mesh[', 'replicated' or 'maximal'")
            found = self.grid()
        self.expect(r"(?:,?\s*metadata=.*)?\}", "'}'")
        return found

    def sizes(self, opening: str = "[", close: str = "]") -> list[int]:
        self.expect(re.escape(opening), f"'{opening}'")
        sizes = self.numbers(2 * limits.MESH_AXES, "sizes")
        self.expect(re.escape(close), f"'{close}'")
        return sizes

    def grid(self) -> Sharding:
        sizes = self.sizes()
        count = math.prod(sizes)
        if not 0 < count <= limits.DEVICES:
            self.fail(f"a grid must have 1 to {limits.DEVICES:,} devices")
        number, ids = (self.iota(count), None) if self.take("<=") else self.listed(count)
        parts: list[Factors] = []
        for size in reversed(sizes):
            number, minor = digits.split(number, size)
            parts.insert(0, minor)
        roles = ["replicated"] if self.take("last_tile_dim_replicate") else []
        if self.take(r"last_tile_dims=\{"):
            roles = self.items(self.role, "}", len(sizes), "the number of subgroups")
        rank = max(len(parts) - len(roles), 0)
        tail = dict(zip(roles, parts[rank:], strict=False))
        groups = (tail.get(role, ()) for role in ("unreduced", "manual"))
        return Sharding(Mesh({"devices": count}, ids), False, tuple(parts[:rank]), *groups)

    def role(self) -> str:
        return self.expect("replicated|manual|unreduced", "replicated, manual or unreduced")

    def iota(self, count: int) -> Factors:
        """[4,2]T(1,0): the number that, read on a device, gives its place in the list."""
        start, sizes = self.at, self.sizes()
        order = self.sizes("(", ")") if self.take("T") else list(range(len(sizes)))
        if math.prod(sizes) != count or sorted(order) != list(range(len(sizes))):
            self.fail(f"this is no order of {count} devices", start)
        return digits.canonical(Factor(math.prod(sizes[k + 1 :]), sizes[k]) for k in order)

    def listed(self, count: int) -> tuple[Factors, list[int] | None]:
        """A list of ids: as the iota that it spells out, or else as the devices of a mesh."""
        start, ids = self.at, self.numbers(limits.DEVICES, "devices")
        if len(ids) != count or len(set(ids)) != count or max(ids) >= 2**62:
            self.fail(f"expected {count} different devices", start)
        number = _as_iota(ids)
        return (digits.canonical([Factor(1, count)]), ids) if number is None else (number, None)

    def named(self) -> Sharding:
        axes = self.items(self.axis, "]", limits.MESH_AXES, "the number of mesh axes")
        if len(dict(axes)) < len(axes):
            self.fail("the mesh names an axis twice")
        mesh = Mesh(dict(axes))
        if self.take(r",?\s*device_ids=\("):
            mesh = Mesh(mesh.shape, self.device_ids(mesh.size))
        self.expect(",", "','")
        if whole := self.take(r"(?:replicated|unreduced)(?!=)"):
            every = digits.canonical(mesh.factors.values())
            return Sharding(mesh, named=True, unreduced=every if whole == "unreduced" else ())
        self.expect(r"\[", "'['")
        dims = self.items(lambda: self.axes(mesh), "]", limits.RANK, "the rank")
        groups = {}
        while self.take(r",(?!\s*metadata)"):
            role = self.role()
            self.expect("=", "'='")
            groups[role] = self.axes(mesh)
        unreduced, manual = (groups.get(role, ()) for role in ("unreduced", "manual"))
        return Sharding(mesh, True, tuple(dims), unreduced, manual)

    def device_ids(self, count: int) -> Sequence[int]:
        if self.take(r"(?=\[)") is None:
            ids = self.numbers(limits.DEVICES, "devices")
        else:
            ids = np.argsort(digits.value(self.iota(count), np.arange(count))).tolist()
        self.expect(r"\)", "')'")
        return ids

    def name(self) -> str:
        return self.expect(r"""\\?'[^']*'|\\?"[^"]*"|\w+""", "a mesh axis").strip("\\'\"")

    def axis(self) -> tuple[str, int]:
        name = self.name()
        self.expect("=", "'='")
        return name, self.number("the axis's size")

    def axes(self, mesh: Mesh) -> Factors:
        self.expect(r"\{", "'{'")
        found = self.items(lambda: self.factor(mesh), "}", limits.MESH_AXES, "the number of axes")
        return digits.canonical(found)

    def factor(self, mesh: Mesh) -> Factor:
        if self.take(r"\?"):  # open to further sharding, which is nothing here
            return Factor(1, 1)
        start, axis = self.at, mesh.factor(self.name())
        if not self.take(r":\s*\("):
            return axis
        before = self.number("the size of the digits before the sub-axis")
        self.expect(r"\)", "')'")
        width = self.number("the sub-axis's size")
        if not before * width or axis.size % (before * width):
            self.fail(f"({before}){width} is no sub-axis of size {axis.size}", start)
        return Factor(axis.span // (before * width), width)


def _as_iota(ids: list[int]) -> Factors | None:
    """The minor digit of an iota shows as a run 0, s, 2s...; every size-th id shows the rest."""
    number: list[Factor] = []
    rest = ids
    while len(rest) > 1 and rest[0] == 0:
        size = next((k for k, device in enumerate(rest) if device != k * rest[1]), len(rest))
        number.insert(0, Factor(rest[1], size))
        rest = rest[::size]
    if max(ids) >= len(ids) or digits.complement(number, len(ids)) != ():
        return None
    spelled = np.array_equal(digits.value(number, np.array(ids)), np.arange(len(ids)))
    return digits.canonical(number) if spelled else None
