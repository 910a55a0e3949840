"""Plan files: JSON, with layouts and axes in the notation. docs/plan-files.md has the format."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from numpy.lib import format as npy

from redist.typesys import dtypes, limits
from redist.typesys.chunks import Schedule
from redist.typesys.custom import AnyLayout, CustomLayout, slices
from redist.typesys.custom.forms import BlockCyclic, Form, Haloed
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, integer, show
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.plan import AnyPlan
from redist.typesys.steps import AnyStep, Step
from redist.typesys.subaxes import SubAxes
from redist.typesys.text import jsonfile, notation
from redist.typesys.text.jsonfile import Entry, FileFormat

T = TypeVar("T")

FORMAT = FileFormat("redist-plan", 4, "plan file", most_marks=2**18)
MOST_LISTED = 2 * limits.STEPS + 2  # meshes, and custom layouts

Way = tuple[tuple[AnyStep, ...], Schedule]
Fields = tuple[AnyLayout, AnyLayout, DType, tuple[AnyStep, ...], Schedule]

_CYCLIC_KEYS = ("shape", "blocks", "grid", "first", "order")
_STEP_KEYS = ("kind", "before", "after", "factors", "lost", "gained")
_RETIRED_METHOD = "direct"  # older files name it, and MPI now takes its default for it


def dumps(plan: AnyPlan) -> str:
    """In version 3 if that has all that the plan needs, so that older releases read it."""
    writer = Writer()
    ends = {"src": writer.layout(plan.src), "dst": writer.layout(plan.dst)}
    fields = {"dtype": dump_dtype(plan.dtype), **ends, **writer.way(plan, {})}
    return writer.text(4 if plan.op == "add" else 3, fields)


def read(file: Entry) -> Fields:
    """The fields of the plan in a file, unless it is one for `via=`."""
    reader = Reader(file, "dtype", "src", "dst", "steps", "schedule")
    name, src, dst, steps, schedule = reader.fields
    dtype = load_dtype(name)
    return reader.layout(src), reader.layout(dst), dtype, *reader.way(steps, schedule, dtype, {})


class Writer:
    """Numbers the meshes and the custom layouts that it meets."""

    def __init__(self) -> None:
        self.meshes: dict[Mesh, int] = {}
        self.customs: dict[CustomLayout, int] = {}
        self._version = 3  # the oldest that has the forms written so far

    def layout(self, layout: AnyLayout) -> dict[str, object]:
        if isinstance(layout, CustomLayout):
            return {"custom": self.customs.setdefault(layout, len(self.customs))}
        return {"mesh": self.meshes.setdefault(layout.mesh, len(self.meshes)), "type": str(layout)}

    def _form(self, each: Form) -> dict[str, object]:
        if isinstance(each, Haloed):
            inner = each.inner
            listed = self.layout(inner) if isinstance(inner, Layout) else self._form(inner)
            if not each.corners or any(each.clip) or any(a != b for a, b in each.widths):
                self._version = 4
            return {"layout": listed, **each.arguments}
        if isinstance(each, BlockCyclic):
            self._version = 4 if each.ranks else self._version
            return {key: getattr(each, key) for key in _CYCLIC_KEYS + ("ranks",) * bool(each.ranks)}
        tiles = dict(zip(each.mesh.order, map(slices.to_text, each.regions), strict=True))
        return {"shape": each.shape, "tiles": tiles}

    def way(self, plan: AnyPlan, names: Mapping[AnyLayout, str]) -> dict[str, object]:
        """Its steps and its schedule. A layout that has one of the `names` is written as that."""

        def step(step: AnyStep) -> dict[str, object]:
            def axes(axes: SubAxes) -> list[str]:
                mesh = step.before.mesh
                return [notation.format_axes(notation.name_axes([a], mesh), mesh) for a in axes]

            return {
                "kind": step.kind,
                "before": names.get(step.before) or self.layout(step.before),
                "after": names.get(step.after) or self.layout(step.after),
                "factors": axes(step.subaxes),
                "lost": list(map(axes, step.lost)),
                "gained": list(map(axes, step.gained)),
            }

        schedule = plan.schedule._asdict()
        if plan.schedule.in_place:
            self._version = 4
        else:
            del schedule["in_place"]
        return {"steps": list(map(step, plan.steps)), "schedule": schedule}

    def text(self, version: int, fields: Mapping[str, object]) -> str:
        custom = [self._form(each.form) for each in self.customs]
        meshes = [
            {"axes": mesh.axes, "devices": None if isinstance(mesh.order, range) else mesh.order}
            for mesh in self.meshes
        ]
        head = {"format": FORMAT.name, "version": max(version, self._version), "meshes": meshes}
        return jsonfile.dumps({**head, **({"custom": custom} if custom else {}), **fields})


class Reader:
    """A file's meshes and custom layouts, and its other `fields`, which must have these keys."""

    def __init__(self, file: Entry, *keys: str) -> None:
        optional = ["custom"] * ("custom" in file.value)
        _, version, meshes, *rest = file.fields("format", "version", "meshes", *keys, *optional)
        self.fields, self._version = rest[: len(keys)], version.value
        self._meshes = [_mesh(entry) for entry in meshes.entries(MOST_LISTED)]
        customs = rest[-1].entries(MOST_LISTED) if optional else []
        self._customs = [_layout(entry, self._meshes) for entry in customs]

    def layout(self, entry: Entry) -> AnyLayout:
        if "custom" in entry.typed(dict):
            return numbered(entry.fields("custom")[0], self._customs, "custom layout")
        return _on_mesh(entry, self._meshes)

    def way(
        self, steps: Entry, schedule: Entry, dtype: DType, named: Mapping[str, AnyLayout]
    ) -> Way:
        def layout(entry: Entry) -> AnyLayout:
            return named[entry.value] if entry.value in [*named] else self.layout(entry)

        def step(entry: Entry) -> AnyStep:
            kind, old, new, group, *moved = entry.fields(*_STEP_KEYS)
            before = layout(old)

            def axes(names: Entry) -> SubAxes:
                each, mesh = names.entries(limits.MESH_AXES), before.mesh
                return sum((e.build(notation.parse_subaxes, e.value, mesh) for e in each), ())

            lost, gained = (tuple(map(axes, dims.entries(limits.RANK))) for dims in moved)
            if not len(lost) == len(gained) == len(before.shape):
                entry.fail(
                    f"'lost' and 'gained' must have {len(before.shape)} entries, one a dimension"
                )
            ends = before, layout(new)
            return entry.build(Step, kind.typed(str), *ends, dtype, axes(group), lost, gained)

        return tuple(map(step, steps.entries(limits.STEPS))), _schedule(schedule, self._version)


def numbered(number: Entry, listed: Sequence[T], what: str) -> T:
    if number.typed(int) not in range(len(listed)):
        number.fail(f"there is no {what} {show(number.value)} among the {len(listed)} listed")
    return listed[number.typed(int)]


def _on_mesh(entry: Entry, meshes: list[Mesh]) -> Layout:
    number, text = entry.fields("mesh", "type")
    return text.build(Layout.parse, text.typed(str), numbered(number, meshes, "mesh"))


def _layout(entry: Entry, meshes: list[Mesh]) -> AnyLayout:
    """An entry of "custom", whose keys are the arguments that make it."""
    if "layout" not in entry.typed(dict):
        return _without_halo(entry, meshes)
    kinds: dict[str, type] = {"widths": list, "periodic": list}
    kinds |= {key: kind for key, kind in (("corners", bool), ("clip", list)) if key in entry.value}
    inner, *rest = entry.fields("layout", *kinds)
    given: dict[str, Any] = {
        key: field.typed(kinds[key]) for key, field in zip(kinds, rest, strict=True)
    }
    return entry.build(partial(CustomLayout.with_halo, **given), _without_halo(inner, meshes))


def _without_halo(entry: Entry, meshes: list[Mesh]) -> AnyLayout:
    if "mesh" in entry.typed(dict):
        return _on_mesh(entry, meshes)
    if "tiles" not in entry.value:
        fields = entry.fields(*_CYCLIC_KEYS, *["ranks"] * ("ranks" in entry.value))
        values = (field.value if k == 4 else field.typed(list) for k, field in enumerate(fields))
        return entry.build(CustomLayout.block_cyclic, *values)
    shape, tiles = entry.fields("shape", "tiles")
    keys = tiles.typed(dict)
    tiles.build(limits.check, len(keys), limits.LISTED_DEVICES, "the number of listed tiles")
    texts = dict(zip(keys, tiles.fields(*keys), strict=True))
    colons = sum(text.typed(str).count(":") for text in texts.values())
    tiles.build(limits.check, colons, 2 * limits.SLICES, "the number of colons")
    for key in keys:
        if not re.fullmatch("0|[1-9][0-9]{0,18}", key):
            tiles.fail(f"expected a device id, got {show(key)}")
    indices = {int(key): text.build(slices.from_text, text.value) for key, text in texts.items()}
    return entry.build(CustomLayout, shape.typed(list), indices)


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


def _schedule(entry: Entry, version: int) -> Schedule:
    has = {"host_copy": version >= 3, "in_place": version >= 4 and "in_place" in entry.typed(dict)}
    keys = (key for key in Schedule._fields if has.get(key, True))
    chunk, method, recast, piece, *flags = entry.fields(*keys)
    return Schedule(
        None if chunk.value is None else tuple(n.typed(int) for n in chunk.entries(limits.RANK)),
        None if method.value in (None, _RETIRED_METHOD) else method.typed(str),
        recast.typed(bool),
        None if piece.value is None else piece.build(integer, piece.value, "the piece", 1),
        *(flag.typed(bool) for flag in flags),
    )


def dump_dtype(dtype: DType) -> str:
    """A plain type's name; for the rest, NumPy's own description, as in a .npy file."""
    if dtype.names:
        return repr(npy.dtype_to_descr(dtype))
    plain = dtype.kind == "b" or (dtype.isnative and dtypes.summable(dtype))
    return dtype.name if plain else dtype.str


def load_dtype(entry: Entry) -> DType:
    return entry.build(_parse_dtype, entry.typed(str))


def _parse_dtype(text: str) -> DType:
    limits.check(len(text), 2**16, "the length of the dtype")
    if not text.startswith("["):
        return dtypes.as_dtype(text)
    try:
        return dtypes.as_dtype(npy.descr_to_dtype(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, IndexError):
        raise RedistError(f"{show(text)} does not describe a structured dtype") from None
