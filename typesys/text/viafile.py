"""Plan files of version 4, which hold a plan for `via=`. docs/plan-files.md has the format."""

import functools
import itertools
import re
from typing import Any

from redist.typesys import dtypes, limits
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, integer, show
from redist.typesys.layout import Layout
from redist.typesys.plan import Plan
from redist.typesys.text import planfile
from redist.typesys.text.jsonfile import Entry
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Cast, Loop, Piece
from redist.typesys.via.plan import PlanPart, ViaPlan, check_pieces, source_of

VERSION = 4

Fields = tuple[tuple[Typed, ...], tuple[Typed, ...], tuple[PlanPart, ...], tuple[Any, Any]]

_MOST = planfile.FORMAT.most_marks  # entries of a list
_PART_KEYS = ("result", "source", "read", "write", "loops", "casts", "plan")


def dumps(plan: ViaPlan) -> str:
    writer, numbers = planfile.Writer(), {each: k for k, each in enumerate(plan.plans)}

    def typed(end: Typed) -> dict[str, object]:
        return {"layout": writer.layout(end.layout), "dtype": planfile.dump_dtype(end.dtype)}

    def part(result: int, piece: Piece, move: PieceMove) -> dict[str, object]:
        if not all(isinstance(stage, Cast) for stage in piece.chain):
            raise RedistError(
                f"a plan file holds casts but no arithmetic, and via computes result {result}; do "
                "the arithmetic before or after the move, or plan again in place of saving"
            )
        source = piece.source if isinstance(piece.source, int) else piece.source.hex()
        casts = [planfile.dump_dtype(stage.dtype) for stage in piece.chain]
        values = result, source, piece.read, piece.write, piece.loops, casts, numbers[move.plan]
        return dict(zip(_PART_KEYS, values, strict=True))

    fields = {
        "src": _dump_tree(plan.trees[0]),
        "dst": _dump_tree(plan.trees[1]),
        "sources": list(map(typed, plan.sources)),
        "results": list(map(typed, plan.results)),
        "plans": [writer.way(each, {each.dst: "dst", each.src: "src"}) for each in numbers],
        "parts": list(itertools.starmap(part, plan.parts)),
    }
    text = writer.text(VERSION, fields)
    # What could not be read back is not written.
    limits.check(len(writer.meshes), planfile.MOST_LISTED, "the number of meshes in a plan file")
    limits.check(len(writer.customs), planfile.MOST_LISTED, "the number of custom layouts")
    limits.check(len(text), limits.FILE, "the length of the plan file")
    limits.check(sum(map(text.count, '[{"')), _MOST, "the number of its brackets and quotes")
    return text


def read(file: Entry, make: type[Plan[Any]]) -> Fields:
    """The fields of the plan in a file. Its parts' plans are of the class `make`."""
    reader = planfile.Reader(file, "src", "dst", "sources", "results", "plans", "parts")
    src, dst, *ends, listed_plans, listed_parts = reader.fields

    def typed(entry: Entry) -> Typed:
        layout, dtype = entry.fields("layout", "dtype")
        found: Any = reader.layout(layout)
        return Typed(found, planfile.load_dtype(dtype))

    sources, results = (tuple(map(typed, end.entries(_MOST))) for end in ends)
    trees = _tree(src, len(sources)), _tree(dst, len(results))
    entries, ways = listed_parts.entries(_MOST), listed_plans.entries(_MOST)
    pieces = list(map(_piece, entries))
    listed_parts.build(check_pieces, sources, results, pieces)

    @functools.cache
    def planner(number: int, src: Layout, dst: Layout, dtype: DType) -> Plan:
        way = ways[number]._replace(noun="plan that it names")
        steps, schedule = way.fields("steps", "schedule")
        found = reader.way(steps, schedule, dtype, {"src": src, "dst": dst})
        return way.build(make, src, dst, dtype, *found)

    parts, distinct = [], dict[PieceMove, PieceMove]()
    for entry, (result, piece) in zip(entries, pieces, strict=True):
        number = planfile.numbered(entry.fields(*_PART_KEYS)[-1], range(len(ways)), "plan")
        both = source_of(piece, sources, results[result]), results[result]
        move = entry.build(PieceMove.of, piece, *both, functools.partial(planner, number))
        parts.append(PlanPart(result, piece, distinct.setdefault(move, move)))
    return sources, results, tuple(parts), trees


def _piece(entry: Entry) -> tuple[int, Piece]:
    result, source, read, write, loops, casts, _ = entry.fields(*_PART_KEYS)

    def loop(entry: Entry) -> Loop:
        if len(numbers := entry.entries(3)) < 3:
            entry.fail(f"expected [trips, read, write], got {show(entry.value)}")
        entry.build(integer, numbers[1].value, "the stride in the source")
        return Loop(*(number.typed(int) for number in numbers))

    def cast(entry: Entry) -> Cast:
        if (dtype := planfile.load_dtype(entry)).kind != "b" and not dtypes.summable(dtype):
            entry.fail(f"a cast must be to a type of numbers, got {dtype}")
        return Cast(dtype)

    constant = isinstance(source.value, str)
    if constant and not re.fullmatch("(?:[0-9a-fA-F]{2})++", source.value):
        source.fail(f"expected a number, or bytes in hexadecimal, got {show(source.value)}")
    return result.typed(int), Piece(
        bytes.fromhex(source.value) if constant else source.typed(int),
        read.typed(int),
        write.typed(int),
        tuple(map(loop, loops.entries(limits.RANK))),
        tuple(map(cast, casts.entries(_MOST))),
    )


def _dump_tree(tree: Any, depth: int = 0) -> object:
    limits.check(depth, limits.NESTING, "the depth of a tree in a plan file")
    if tree is None or type(tree) is int:
        return tree
    if type(tree) is dict and {*map(type, tree)} <= {str, int}:
        return {"dict": [[key, _dump_tree(child, depth + 1)] for key, child in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_dump_tree(child, depth + 1) for child in tree]}
    raise RedistError(
        "a plan file holds trees of lists, tuples and dicts whose keys are strings or integers, "
        f"but this plan's has a {type(tree).__name__}, {show(tree)}; plan with such a tree"
    )


def _tree(root: Entry, count: int) -> Any:
    """Its leaves count up in the order in which JAX flattens it."""
    numbers = itertools.count()

    def node(entry: Entry, depth: int) -> Any:
        entry.build(limits.check, depth, limits.NESTING, "the depth of the tree")
        if not isinstance(entry.value, dict):
            if entry.value is not None and entry.typed(int) != (due := next(numbers)):
                entry.fail(f"expected leaf {due}, got {show(entry.value)}")
            return entry.value
        kind = next((name for name in ("dict", "tuple") if name in entry.value), "list")
        children = entry.fields(kind)[0].entries(_MOST)
        if kind != "dict":
            return (tuple if kind == "tuple" else list)(node(c, depth + 1) for c in children)
        pairs = [child.entries(2) for child in children]
        keys: list[Any] = [pair[0].value if len(pair) == 2 else None for pair in pairs]
        if {*map(type, keys)} not in ({str}, {int}, set()) or keys != sorted({*keys}):
            entry.fail("expected pairs of [key, tree], whose keys are of one type and ascend")
        return {key.value: node(child, depth + 1) for key, child in pairs}

    tree = node(root, 0)
    if (found := next(numbers)) != count:
        root.fail(f"the tree has {found} leaves, but {count} are listed")
    return tree
