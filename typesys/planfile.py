"""Plan files: JSON, with layouts and axes in the notation. docs/plan-files.md has the format."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from numpy.lib import format as npy

from redist.typesys import dtypes, jsonfile, limits, notation
from redist.typesys.chunks import Schedule
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, integer, show
from redist.typesys.jsonfile import Entry, FileFormat
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.steps import Step
from redist.typesys.subaxes import SubAxes

if TYPE_CHECKING:
    from redist.typesys.plan import Plan

FORMAT = FileFormat("redist-plan", 3, "plan file", most_marks=2**17)

Fields = tuple[Layout, Layout, DType, tuple[Step, ...], Schedule]

_SINCE = {"unreduce": 2, "host_copy": 3}  # the version that brought a step or a key, if not 1
_STEP_KEYS = ("kind", "before", "after", "factors", "lost", "gained")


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

    used = [step.kind for step in plan.steps] + ["host_copy"] * plan.schedule.host_copy
    version = max((_SINCE.get(name, 1) for name in used), default=1)
    fields = {
        "format": FORMAT.name,
        "version": version,
        "meshes": [
            {"axes": mesh.axes, "devices": None if isinstance(mesh.order, range) else mesh.order}
            for mesh in meshes
        ],
        "dtype": _dump_dtype(plan.dtype),
        "src": layout(plan.src),
        "dst": layout(plan.dst),
        "steps": list(map(step, plan.steps)),
        "schedule": {key: getattr(plan.schedule, key) for key in _schedule_keys(version)},
    }
    return jsonfile.dumps(fields)


def loads(text: str | bytes) -> Fields:
    """The fields of the plan in a file."""
    file = jsonfile.loads(text, FORMAT)
    keys = ("format", "version", "meshes", "dtype", "src", "dst", "steps", "schedule")
    _, version, listed, name, src, dst, steps, schedule = file.fields(*keys)
    meshes = [_mesh(entry) for entry in listed.entries(2 * limits.STEPS + 2)]
    dtype = name.build(_load_dtype, name.typed(str))

    def layout(entry: Entry) -> Layout:
        number, text = entry.fields("mesh", "type")
        if number.typed(int) not in range(len(meshes)):
            number.fail(f"there is no mesh {show(number.value)} among the {len(meshes)} listed")
        return text.build(Layout.parse, text.typed(str), meshes[number.value])

    def step(entry: Entry) -> Step:
        kind, old, new, group, *moved = entry.fields(*_STEP_KEYS)
        if (since := _SINCE.get(kind.typed(str), 1)) > version.value:
            kind.fail(f"{kind.value} needs format version {since}, but this is {version.value}")
        before = layout(old)

        def axes(names: Entry) -> SubAxes:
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
    listed_steps = tuple(map(step, steps.entries(limits.STEPS)))
    return *ends, dtype, listed_steps, _schedule(schedule, version.value)


def _mesh(entry: Entry) -> Mesh:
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


def _schedule_keys(version: int) -> list[str]:
    return [key for key in Schedule._fields if _SINCE.get(key, 1) <= version]


def _schedule(entry: Entry, version: int) -> Schedule:
    chunk, method, recast, piece, *flags = entry.fields(*_schedule_keys(version))
    return Schedule(
        None if chunk.value is None else tuple(n.typed(int) for n in chunk.entries(limits.RANK)),
        None if method.value is None else method.typed(str),
        recast.typed(bool),
        None if piece.value is None else piece.build(integer, piece.value, "the piece", 1),
        *(flag.typed(bool) for flag in flags),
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
