"""Plan files: JSON, with layouts and axes in the notation. docs/plan-files.md has the format."""

from __future__ import annotations

import ast
import json
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from numpy.lib import format as npy

from redist.typesys import dtypes, limits, notation
from redist.typesys.chunks import Schedule
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, integer, show
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.steps import Step
from redist.typesys.subaxes import SubAxes

if TYPE_CHECKING:
    from redist.typesys.plan import Plan

FORMAT = "redist-plan"
VERSION = 2

T = TypeVar("T")
Fields = tuple[Layout, Layout, DType, tuple[Step, ...], Schedule]

_SINCE = {"unreduce": 2}  # the version that brought a kind of step, if not the first
_STEP_KEYS = ("kind", "before", "after", "factors", "lost", "gained")
_MOST_MARKS = 2**17
_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    bool: "true or false",
}


def dumps(plan: Plan) -> str:
    """In the oldest version that holds the plan, so that as many readers as can be open it."""
    ends = [layout for step in plan.steps for layout in (step.before, step.after)]
    meshes = list(dict.fromkeys(layout.mesh for layout in (plan.src, plan.dst, *ends)))

    def layout(layout: Layout) -> dict[str, object]:
        return {"mesh": meshes.index(layout.mesh), "type": str(layout)}

    def step(step: Step) -> dict[str, object]:
        def axes(axes: SubAxes) -> list[str]:
            mesh = step.before.mesh
            return [notation.format_axes(notation.name_axes([a], mesh), mesh) for a in axes]

        return {
            "kind": step.kind,
            "before": layout(step.before),
            "after": layout(step.after),
            "factors": axes(step.subaxes),
            "lost": list(map(axes, step.lost)),
            "gained": list(map(axes, step.gained)),
        }

    fields = {
        "format": FORMAT,
        "version": max((_SINCE.get(step.kind, 1) for step in plan.steps), default=1),
        "meshes": [
            {"axes": mesh.axes, "devices": None if isinstance(mesh.order, range) else mesh.order}
            for mesh in meshes
        ],
        "dtype": _dump_dtype(plan.dtype),
        "src": layout(plan.src),
        "dst": layout(plan.dst),
        "steps": list(map(step, plan.steps)),
        "schedule": plan.schedule._asdict(),
    }
    lines = (f'  "{key}": {_one_a_line(value)}' for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _one_a_line(value: object) -> str:
    """So that a file can be read and compared step by step."""
    if not (isinstance(value, list) and value):
        return json.dumps(value)
    return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"


def loads(text: str | bytes) -> Fields:
    """The fields of the plan in a file."""
    fields = _json(text)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise RedistError(f'this is not a plan file: it lacks "format": "{FORMAT}"')
    version = integer(fields.get("version"), "the plan file's version", least=1)
    if version > VERSION:
        raise RedistError(
            f"the plan file has format version {show(version)}, newer than this redist's "
            f"{VERSION}; upgrade redist to read it"
        )
    return _read(_Entry(fields, ""))


def _json(text: str | bytes) -> object:
    if not isinstance(text, str | bytes | bytearray):
        raise RedistError(f"a plan file's text must be str or bytes, got {show(text)}")
    limits.check(len(text), limits.PLAN_FILE, "the length of the plan file")
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        # Anything but a number takes many times its length in memory.
        limits.check(sum(map(text.count, '[{"')), _MOST_MARKS, "the number of brackets and quotes")
        return json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_object)
    except RedistError as error:
        raise RedistError(f"the plan file is damaged: {error}") from None
    except RecursionError:
        raise RedistError("the plan file is damaged: it is nested too deeply") from None
    except ValueError as error:
        raise RedistError(f"the plan file is not valid JSON: {error}") from None


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, times in Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise RedistError(f"an object has the key {show(key)} {times} times")
    return dict(pairs)


class _Entry(NamedTuple):
    """A value in the file, and the path to it, for error messages."""

    value: Any
    path: str

    def fail(self, problem: str) -> NoReturn:
        place = f" at {self.path.lstrip('.')}" if self.path else ""
        raise RedistError(f"the plan file is damaged{place}: {problem}") from None

    def build(self, make: Callable[..., T], *arguments: object) -> T:
        try:
            return make(*arguments)
        except RedistError as error:
            self.fail(str(error))

    def typed(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            self.fail(f"expected {_JSON_NAMES[kind]}, got {show(self.value)}")
        return self.value

    def fields(self, *keys: str) -> list[_Entry]:
        """Exactly these: a misspelt key must not pass for an absent one."""
        found = self.typed(dict)
        for key in (*keys, *found):
            if key not in found or key not in keys:
                self.fail(f"{show(key)} is {'unknown' if key in found else 'missing'}")
        return [_Entry(found[key], f"{self.path}.{key}") for key in keys]

    def entries(self, most: int) -> list[_Entry]:
        found = self.typed(list)
        self.build(limits.check, len(found), most, "the length of the list")
        return [_Entry(value, f"{self.path}[{k}]") for k, value in enumerate(found)]


def _read(file: _Entry) -> Fields:
    keys = ("format", "version", "meshes", "dtype", "src", "dst", "steps", "schedule")
    _, version, listed, name, src, dst, steps, schedule = file.fields(*keys)
    meshes = [_mesh(entry) for entry in listed.entries(2 * limits.STEPS + 2)]
    dtype = name.build(_load_dtype, name.typed(str))

    def layout(entry: _Entry) -> Layout:
        number, text = entry.fields("mesh", "type")
        if number.typed(int) not in range(len(meshes)):
            number.fail(f"there is no mesh {show(number.value)} among the {len(meshes)} listed")
        return text.build(Layout.parse, text.typed(str), meshes[number.value])

    def step(entry: _Entry) -> Step:
        kind, old, new, group, *moved = entry.fields(*_STEP_KEYS)
        if (since := _SINCE.get(kind.typed(str), 1)) > version.value:
            kind.fail(f"{kind.value} needs format version {since}, but this is {version.value}")
        before = layout(old)

        def axes(names: _Entry) -> SubAxes:
            each = names.entries(limits.MESH_AXES)
            return sum((e.build(notation.parse_subaxes, e.value, before.mesh) for e in each), ())

        lost, gained = (tuple(map(axes, dims.entries(limits.RANK))) for dims in moved)
        if not len(lost) == len(gained) == len(before.shape):
            entry.fail(
                f"'lost' and 'gained' must have {len(before.shape)} entries, one a dimension"
            )
        ends = before, layout(new)
        return entry.build(Step, kind.value, *ends, dtype, axes(group), lost, gained)

    ends = layout(src), layout(dst)
    return *ends, dtype, tuple(map(step, steps.entries(limits.STEPS))), _schedule(schedule)


def _mesh(entry: _Entry) -> Mesh:
    axes, devices = entry.fields("axes", "devices")
    shape: dict[str, int] = {}
    for axis in axes.entries(limits.MESH_AXES):
        pair = axis.entries(2)
        if len(pair) != 2 or pair[0].typed(str) in shape:
            axis.fail(f"expected each axis once, as [name, size], got {show(axis.value)}")
        shape[pair[0].value] = pair[1].typed(int)
    if devices.value is not None:
        devices.build(limits.check, len(devices.typed(list)), limits.DEVICES, "the number of ids")
    return entry.build(Mesh, shape, devices.value)


def _schedule(entry: _Entry) -> Schedule:
    chunk, method, recast, piece = entry.fields("chunk", "method", "recast", "piece")
    return Schedule(
        None if chunk.value is None else tuple(n.typed(int) for n in chunk.entries(limits.RANK)),
        None if method.value is None else method.typed(str),
        recast.typed(bool),
        None if piece.value is None else piece.build(integer, piece.value, "the piece", 1),
    )


def _dump_dtype(dtype: DType) -> str:
    """A plain type's name; for the rest, NumPy's own description, as in a .npy file."""
    if dtype.names:
        return repr(npy.dtype_to_descr(dtype))
    plain = dtype.kind == "b" or (dtype.isnative and dtypes.summable(dtype))
    return dtype.name if plain else dtype.str


def _load_dtype(text: str) -> DType:
    limits.check(len(text), 2**16, "the length of the dtype")
    if not text.startswith("["):
        return dtypes.as_dtype(text)
    try:
        return dtypes.as_dtype(npy.descr_to_dtype(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, IndexError):
        raise RedistError(f"{show(text)} does not describe a structured dtype") from None
