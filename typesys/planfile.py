"""Plan files: JSON, with layouts and factors in the notation. docs/plan-files.md has the format."""

from __future__ import annotations

import ast
import json
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.lib import format as npy

from redist.typesys import dtypes, limits, notation
from redist.typesys.chunks import Schedule
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, integer, show
from redist.typesys.factors import Factors
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.steps import Step

if TYPE_CHECKING:
    from redist.typesys.plan import Plan

FORMAT = "redist-plan"
VERSION = 1

T = TypeVar("T")


def dumps(plan: Plan) -> str:
    ends = [layout for step in plan.steps for layout in (step.before, step.after)]
    meshes = list(dict.fromkeys(layout.mesh for layout in (plan.src, plan.dst, *ends)))

    def layout(layout: Layout) -> dict[str, object]:
        return {"mesh": meshes.index(layout.mesh), "type": str(layout)}

    def step(step: Step) -> dict[str, object]:
        def factors(factors: Factors) -> list[str]:
            mesh = step.before.mesh
            return [notation.format_axes(notation.name_axes([f], mesh), mesh) for f in factors]

        return {
            "kind": step.kind,
            "before": layout(step.before),
            "after": layout(step.after),
            "factors": factors(step.factors),
            "lost": list(map(factors, step.lost)),
            "gained": list(map(factors, step.gained)),
        }

    fields = {
        "format": FORMAT,
        "version": VERSION,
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
    return json.dumps(fields, indent=2) + "\n"


def loads(text: str | bytes) -> tuple[Layout, Layout, DType, tuple[Step, ...], Schedule]:
    """The fields of the plan in a file."""
    if not isinstance(text, str | bytes | bytearray):
        raise RedistError(f"a plan file's text must be str or bytes, got {show(text)}")
    limits.check(len(text), limits.PLAN_FILE, "the length of the plan file")
    try:
        fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise RedistError(f"the plan file is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise RedistError(f'this is not a plan file: it lacks "format": "{FORMAT}"')
    version = integer(fields.get("version"), "the plan file's version", least=1)
    if version > VERSION:
        raise RedistError(
            f"the plan file has format version {show(version)}, newer than this redist's "
            f"{VERSION}; upgrade redist to read it"
        )
    try:
        return _read(fields)
    except RedistError as error:
        raise RedistError(f"the plan file is damaged: {error}") from None


def _read(fields: dict[str, Any]) -> tuple[Layout, Layout, DType, tuple[Step, ...], Schedule]:
    for key in ("meshes", "steps"):
        limits.check(len(_get(fields, key, list)), limits.STEPS, f"the number of {key}")
    meshes = list(map(_mesh, fields["meshes"]))
    dtype = _load_dtype(_get(fields, "dtype", str))

    def layout(parent: object, key: str) -> Layout:
        entry = _get(parent, key, dict)
        number = integer(entry.get("mesh"), f"the mesh of {key!r}")
        if number >= len(meshes):
            raise RedistError(f"{key!r} is on mesh {show(number)}, but there are {len(meshes)}")
        return Layout.parse(_get(entry, "type", str), meshes[number])

    def step(entry: object) -> Step:
        before = layout(entry, "before")

        def factors(names: object) -> Factors:
            if not isinstance(names, list) or len(names) > limits.MESH_AXES:
                raise RedistError(f"a step's factors must be a list of axes, got {show(names)}")
            return sum((notation.parse_factors(name, before.mesh) for name in names), ())

        lost, gained = (tuple(map(factors, _get(entry, k, list))) for k in ("lost", "gained"))
        kind: Any = _get(entry, "kind", str)
        group = factors(_get(entry, "factors", list))
        return Step(kind, before, layout(entry, "after"), dtype, group, lost, gained)

    steps = tuple(map(step, fields["steps"]))
    schedule = _schedule(_get(fields, "schedule", dict))
    return layout(fields, "src"), layout(fields, "dst"), dtype, steps, schedule


def _get(parent: object, key: str, kind: type[T]) -> T:
    if not isinstance(parent, dict) or key not in parent:
        raise RedistError(f"{key!r} is missing from {show(parent)}")
    if not isinstance(found := parent[key], kind):
        raise RedistError(f"{key!r} must be a {kind.__name__}, got {show(found)}")
    return found


def _mesh(entry: Any) -> Mesh:
    axes = _get(entry, "axes", list)
    pairs = all(isinstance(a, list) and len(a) == 2 and isinstance(a[0], str) for a in axes)
    if not pairs or len(dict(axes)) < len(axes):
        raise RedistError(f"'axes' must list each axis once, as [name, size], got {show(axes)}")
    return Mesh(dict(axes), entry.get("devices"))


def _schedule(entry: dict[str, Any]) -> Schedule:
    chunk = None if entry.get("chunk") is None else _get(entry, "chunk", list)
    method = None if entry.get("method") is None else _get(entry, "method", str)
    lengths = None if chunk is None else tuple(integer(n, "a chunk's length") for n in chunk)
    return Schedule(lengths, method, _get(entry, "recast", bool))


def _dump_dtype(dtype: DType) -> str:
    """A plain type's name; for the rest, NumPy's own description, as in a .npy file."""
    if dtype.names:
        return repr(npy.dtype_to_descr(dtype))
    return dtype.name if dtype.isnative and dtypes.summable(dtype) else dtype.str


def _load_dtype(text: str) -> DType:
    limits.check(len(text), 2**16, "the length of the dtype")
    if not text.startswith("["):
        return dtypes.as_dtype(text)
    try:
        return dtypes.as_dtype(npy.descr_to_dtype(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, IndexError):
        raise RedistError(f"{show(text)} does not describe a structured dtype") from None
