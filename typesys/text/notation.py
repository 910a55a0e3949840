"""The notation for layouts: what `jax.typeof` prints, with sub-axes and uneven partitions added.

    layout  = [dtype] "[" [dim {"," dim}] "]" ["{" "U:" axes "}"]
    dim     = size ["@" axes ["/" split]]
    axes    = (name | "(" axes {"," axes} ")") [":(" pre_size ")" size]
    split   = "ceil" | "balanced" | length | "(" length {"," length} ")"

`x:(2)3` is Shardy's sub-axis: the part of x of size 3 that follows major parts of size 2 in all.
A name is quoted, as a JSON string, if it holds a space or any of the punctuation above.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from redist.typesys import limits, subaxes
from redist.typesys.errors import RedistError, show
from redist.typesys.mesh import Mesh
from redist.typesys.partition import Partition
from redist.typesys.subaxes import SubAxes, SubAxis

T = TypeVar("T")

_MOST_TOKENS = 2**14  # a list of numbers counts as one


class Scanner:
    """A place in `text`, which should be a `subject` such as "layout". Spaces are passed over."""

    def __init__(self, text: str, subject: str) -> None:
        limits.check(len(text), limits.TEXT, f"the length of the {subject}'s text")
        self.text, self.subject, self.at, self._tokens = text, subject, 0, 0

    def take(self, pattern: str) -> str | None:
        match = re.compile(rf"\s*+({pattern})").match(self.text, self.at)
        if not match:
            return None
        self.at, self._tokens = match.end(), self._tokens + 1
        limits.check(self._tokens, _MOST_TOKENS, f"the number of tokens in the {self.subject}")
        return match[1]

    def expect(self, pattern: str, what: str) -> str:
        token = self.take(pattern)
        if token is None:
            self.fail(f"expected {what}")
        return token

    def fail(self, problem: str, at: int | None = None) -> NoReturn:
        rest = self.text[self.at if at is None else at :].lstrip()
        column = len(self.text) - len(rest) + 1
        place = f"column {column} ({show(rest[:16])})" if rest else "the end"
        raise RedistError(f"cannot read {self.subject} {show(self.text)} at {place}: {problem}")

    def whole(self, rule: Callable[[], T]) -> T:
        result = rule()
        self.expect(r"\Z", "nothing more")
        return result

    def items(self, rule: Callable[[], T], close: str, most: int, what: str) -> list[T]:
        """A list up to its closing bracket; a trailing comma is fine."""
        found: list[T] = []
        while not self.take(re.escape(close)):
            found.append(rule())
            limits.check(len(found), most, what)
            self.expect(f",|(?={re.escape(close)})", f"',' or '{close}'")
        return found

    def number(self, what: str) -> int:
        return int(self.expect(r"[0-9]{1,19}(?![0-9])", what))

    def numbers(self, most: int, what: str) -> list[int]:
        """Any numbers with commas between them. There may be one for each device, so be quick."""
        text = self.expect(r"(?:[0-9]{1,19}+\s*+(?:,\s*+|(?![0-9])))*+", what)
        limits.check(text.rstrip().rstrip(",").count(",") + 1, most, f"the number of {what}")
        return list(map(int, text.replace(",", " ").split()))


Axes = tuple[str | SubAxis, ...]  # whole axes by name, and sub-axes

_NAME = r"""[^\s\[\](){},:@/'"]+"""
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*'"""


def name_axes(axes: Iterable[SubAxis], mesh: Mesh) -> Axes:
    """`axes` split at the mesh's axes, with each whole axis replaced by its name."""
    names = {axis: name for name, axis in mesh.subaxes.items()}
    return tuple(names.get(part, part) for part in subaxes.refine(axes, list(names)))


def resolve(axes: Axes, mesh: Mesh) -> SubAxes:
    return tuple(axis if isinstance(axis, SubAxis) else mesh.subaxis(axis) for axis in axes)


def format_axes(axes: Axes, mesh: Mesh) -> str:
    text = ",".join(_format_axis(axis, mesh) for axis in axes)
    return text if len(axes) == 1 else f"({text})"


def _format_axis(axis: str | SubAxis, mesh: Mesh) -> str:
    if isinstance(axis, str):
        plain = re.fullmatch(_NAME, axis) and axis.isprintable()
        return axis if plain else json.dumps(axis, ensure_ascii=not axis.isprintable())
    number, span = axis.base, axis.span
    if not number:
        number = tuple(a for a in mesh.subaxes.values() if a.size > 1 and subaxes.overlap(a, axis))
        span //= number[-1].stride
    whole = format_axes(name_axes(number, mesh), mesh)
    return f"{whole}:({subaxes.size(number) // span}){axis.size}"


def format_layout(
    mesh: Mesh, spec: Sequence[Axes], partitions: Sequence[Partition], unreduced: Axes
) -> str:
    dims = (
        f"{partition.size}@{format_axes(axes, mesh)}{_format_split(partition)}"
        if axes
        else str(partition.size)
        for axes, partition in zip(spec, partitions, strict=True)
    )
    sums = f"{{U:{format_axes(unreduced, mesh)}}}" if unreduced else ""
    return f"[{', '.join(dims)}]{sums}"


def _format_split(partition: Partition) -> str:
    if partition.style == "listed":
        return f"/({','.join(map(str, partition.lengths()))})"
    if partition.style == "balanced":
        return "/balanced"
    return "" if partition.is_ceil else f"/{partition.longest}"


class Dim(NamedTuple):
    size: int
    axes: Axes
    split: str | Partition | tuple[int, ...]


class Parsed(NamedTuple):
    dtype: str | None
    dims: list[Dim]
    unreduced: Axes


def parse_layout(text: str, mesh: Mesh) -> Parsed:
    parser = _LayoutParser(text, mesh)
    return parser.whole(parser.layout)


def parse_subaxes(text: str, mesh: Mesh) -> SubAxes:
    parser = _LayoutParser(text, mesh)
    return subaxes.canonical(resolve(parser.whole(parser.axes), mesh))


class _LayoutParser(Scanner):
    def __init__(self, text: str, mesh: Mesh) -> None:
        if not isinstance(text, str):
            raise RedistError(f"the notation must be text such as '[16@x, 8]', got {show(text)}")
        super().__init__(text, "layout")
        self.mesh = mesh

    def layout(self) -> Parsed:
        wrapped = self.take(r"ShapedArray\(")
        self.take("~")  # JAX's mark of a weak type
        dtype = self.take(r"key<\w+>|[A-Za-z]\w*")
        self.take(r"<\w+>")  # a memory space
        self.expect(r"\[", "'[', as in f32[16@x, 8]")
        dims = self.items(self.dim, "]", limits.RANK, "the rank")
        marks = []
        while self.take(r"\{"):
            marks += self.items(self.mark, "}", limits.MESH_AXES, "the number of marks")
        if wrapped:
            self.expect(r"(?:,\s*weak_type=True\s*)?\)", "')'")
        return Parsed(dtype, dims, sum(marks, ()))

    def mark(self) -> Axes:
        """The unreduced axes that one mark names. JAX's reduced axes, R, are plain replicas."""
        kind = self.expect(r"[UR]\s*:", "'U:' and the unreduced axes")
        axes = self.axes()
        return axes if kind[0] == "U" else ()

    def dim(self) -> Dim:
        size = self.number("a dimension's size")
        if not self.take("@"):
            return Dim(size, (), "ceil")
        axes = self.axes()
        if not self.take("/"):
            return Dim(size, axes, "ceil")
        if name := self.take("ceil|balanced"):
            return Dim(size, axes, name)
        if self.take(r"\("):
            lengths = self.numbers(limits.DEVICES, "tile sizes")
            self.expect(r"\)", "tile sizes and then ')'")
            return Dim(size, axes, tuple(lengths))
        length = self.number("'ceil', 'balanced' or tile sizes such as (3,7)")
        return Dim(
            size, axes, Partition.fixed(size, subaxes.size(resolve(axes, self.mesh)), length)
        )

    def axes(self, depth: int = 0) -> Axes:
        limits.check(depth, limits.NESTING, "the nesting of parentheses")
        start, most = self.at, 2 * limits.MESH_AXES
        if self.take(r"\("):
            axes = sum(
                self.items(lambda: self.axes(depth + 1), ")", most, "the number of axes"), ()
            )
            limits.check(len(axes), most, "the number of axes")
        else:
            axes = (self.name(),)
        if not self.take(":"):
            return axes
        self.expect(r"\(", "'(', as in the sub-axis x:(1)2")
        before = self.number("the size of the parts before the sub-axis")
        self.expect(r"\)", "')'")
        width = self.number("the sub-axis's size")
        number = subaxes.canonical(resolve(axes, self.mesh))
        if subaxes.complement(number, self.mesh.size) is None:
            self.fail("the axes of this sub-axis overlap", start)
        if before < 1 or width < 2 or subaxes.size(number) % (before * width):
            self.fail(f"({before}){width} is no sub-axis of size {subaxes.size(number)}", start)
        return (subaxes.part_of(number, subaxes.size(number) // (before * width), width),)

    def name(self) -> str:
        start = self.at
        name = self.expect(f"{_NAME}|{_QUOTED}", "a mesh axis")
        try:
            name = json.loads(name) if name[0] == '"' else name.strip("'")
            self.mesh.subaxis(name)
        except ValueError as error:
            self.fail(str(error), start)
        return name
