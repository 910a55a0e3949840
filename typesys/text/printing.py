"""Plans as text."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from redist.typesys import Layout, bounds, dtypes
from redist.typesys.custom import AnyLayout
from redist.typesys.errors import printable
from redist.typesys.plan import AnyPlan
from redist.typesys.text.pictures.grids import Captioned
from redist.typesys.via.plan import ViaPlan, source_of

_MOST_LISTED = 1024  # devices; what a custom layout sends is counted message by message
_MOST_ROWS = 16
_UNCOUNTED = "not counted: read sent_bytes"
_MEETS = "yes: it meets the lower bound on bytes received"


def format_bytes(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.2f}".rstrip("0").rstrip(".") + f" {units[power]}"


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """The lines of a table whose columns are aligned as in `align`, such as "<<>"."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{text:{a}{n}}" for text, a, n in zip(row, align, widths, strict=True)).rstrip()
        for row in rows
    ]


def explain(plan: AnyPlan, optimal: bool) -> str:
    name = dtypes.short_name(plan.dtype)

    def row(title: str, layout: AnyLayout, received: str) -> list[str]:
        tile = "x".join(map(str, layout.tile_shape)) or "scalar"
        size = format_bytes(layout.tile_size * plan.dtype.itemsize)
        return [title, f"{name}{layout}", tile, size, received]

    rows = [["step", "type", "tile", "", "receives"], row("source", plan.src, "")]
    rows += [row(step.title, step.after, format_bytes(step.traffic_bytes)) for step in plan.steps]
    meshes = (
        plan.src.mesh if plan.src.mesh == plan.dst.mesh else f"{plan.src.mesh} -> {plan.dst.mesh}"
    )
    totals = _totals(plan, _sent(plan), _optimality(plan, optimal), _schedule(plan))
    heading = f"{name}{plan.src} -> {name}{plan.dst}  on {meshes}"
    return "\n".join([heading, "", *table(rows, "<<<>>"), "", *totals])


def explain_via(plan: ViaPlan) -> str:
    """Parts with the same types and steps share a row, and the rows that move most are shown."""
    alike = defaultdict(list)
    for number, piece, move in plan.parts:
        result = plan.results[number]
        source = source_of(piece, plan.sources, result) if isinstance(piece.source, int) else None
        kinds = ", ".join(step.kind for step in move.plan.steps if source) or "local"
        alike[source, result, move.plan.dtype, kinds].append(move.plan.traffic_bytes)
    rows = [["parts", "source", "result", "travels as", "steps", "each receives"]]
    ranked = sorted(alike.items(), key=lambda row: -sum(row[1]))
    for (source, result, dtype, kinds), sizes in ranked[:_MOST_ROWS]:
        ends = (
            f"{dtypes.short_name(e.dtype)}{e.layout}" if e else "constant" for e in (source, result)
        )
        size = "at most " * (len({*sizes}) > 1) + format_bytes(max(sizes))
        rows.append([str(len(sizes)), *ends, dtypes.short_name(dtype), kinds, size])
    if rest := sum(len(sizes) for _, sizes in ranked[_MOST_ROWS:]):
        rows.append([str(rest), "others", "", "", "", ""])
    uncounted = any(map(_uncounted, plan.plans))
    sent = _UNCOUNTED if uncounted else f"{format_bytes(plan.sent_bytes)} a device"
    totals = _totals(plan, sent, _MEETS if plan.optimal else "not proved")
    meshes = (dict.fromkeys(e.layout.mesh for e in ends) for ends in (plan.sources, plan.results))
    sides = (textwrap.shorten(" and ".join(map(str, each)), 200) for each in meshes if each)
    where = " -> ".join(dict.fromkeys(sides))
    heading = f"{len(plan.sources)} -> {len(plan.results)} arrays{where and f'  on {where}'}"
    return "\n".join([heading, "", *table(rows, "><<<<>"), "", *totals])


def stages(plan: AnyPlan) -> list[Captioned]:
    """What a picture shows: the source, and the layout after each step."""
    titled = [("source", plan.src)] + [
        (f"{number}. {step.title}, receives {format_bytes(step.traffic_bytes)}", step.after)
        for number, step in enumerate(plan.steps, 1)
    ]
    if not plan.steps:
        titled.append(("target: nothing moves", plan.dst))
    found: list[Captioned] = []
    for title, layout in titled:
        mesh = "" if found and layout.mesh == found[-1][1].mesh else f"on {layout.mesh}"
        found.append(([title, f"{dtypes.short_name(plan.dtype)}{layout}", mesh], layout))
    return found


def _totals(plan: AnyPlan | ViaPlan, sent: str, optimal: str, schedule: str = "") -> list[str]:
    traffic, bound = plan.traffic_bytes, plan.lower_bound_bytes
    ratio = f" ({traffic / bound:.2f}x)" if bound else ""
    rows = [
        ["traffic", f"{format_bytes(traffic)} a device, lower bound {format_bytes(bound)}{ratio}"],
        ["sent", sent],
        ["peak tile", format_bytes(plan.peak_tile_bytes)],
        ["temporaries", f"at most {format_bytes(plan.temp_bytes)}{schedule}"],
        ["optimal", optimal],
    ]
    if not isinstance(plan, ViaPlan) and plan.schedule.in_place:
        peak, tile = plan.peak_tile_bytes + plan.temp_bytes, plan.peak_tile_bytes
        rows.insert(
            -1, ["in place", f"{format_bytes(peak)} in all ({peak / (tile or 1):.2f} tiles)"]
        )
    return table(rows, "<<")


def _uncounted(plan: AnyPlan) -> bool:
    ends = plan.src, plan.dst
    custom = not all(isinstance(end, Layout) for end in ends)
    return custom and max(end.mesh.size for end in ends) > _MOST_LISTED


def _sent(plan: AnyPlan) -> str:
    if _uncounted(plan):
        return _UNCOUNTED
    words = f"{format_bytes(plan.sent_bytes)} a device"
    if plan.src.mesh.same_devices(plan.dst.mesh):
        return words
    total = sum(n for device, n in plan.sent().items() if device in plan.src.mesh)
    return f"{words}, {format_bytes(total)} from all of the source's devices"


def _schedule(plan: AnyPlan) -> str:
    count, method = plan.chunks.count, plan.schedule.method
    by = f", by {printable(method)}" if method else ""
    if plan.schedule.host_copy:
        return f" on MPI{by and by + ','} and a few words on JAX, by direct copies"
    return (f", in {count} chunks" if count > 1 else "") + by


def _optimality(plan: AnyPlan, optimal: bool) -> str:
    if plan.traffic_bytes == plan.lower_bound_bytes:
        least = dtypes.nbytes(bounds.least_sent(plan.src, plan.dst), plan.dtype)
        both = not plan.traffic_bytes or (least and plan.sent_bytes == least)
        return _MEETS + (" and sent" if both else "")
    refuted = "yes: Z3 refutes every normal-form plan with fewer bytes received"
    return refuted if optimal else "not proved"
