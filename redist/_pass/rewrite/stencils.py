"""Keeps a padded array as a halo: each device has its old tile, with ghost cells around it.

Split evenly, a padded array's tiles would drift against those of the original, and each slice of a
stencil would need an exchange of its own. So a `Cut` of each line is inferred from a pad on.
Where one leads back to even tiles, the operations on the way become `shard_map`s. Between those, a
value is a stack of every device's tile. For any other user, the operations stay as they were.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass.linking import Kernel, Linker, stacked
from redist._pass.ops import boxes, combiners, padding
from redist._pass.ops.padding import Cut
from redist._pass.planner import Planner
from redist._pass.rewrite import local_ops
from redist._xla import mlir, propagation, sdy
from redist._xla.factors import Factors
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import Axes, Sharding
from redist.typesys import dtypes
from redist.typesys.layout import Shape

Form = dict[Axes, Cut]

_SEEDS = ("concatenate", "convolution", "pad", "slice")
_REARRANGING = ("broadcast_in_dim", "pad", "reduce", "reshape", "reverse", "slice", "transpose")
_SCALING = ("convert", "divide", "multiply", "negate", "select")


class _Forms(NamedTuple):
    """The forms of an operation's operands and of its result."""

    operands: list[Form]
    result: Form


def find(module: Module, planner: Planner) -> list[tuple[Op, _Forms]]:
    """The operations on the ways from even tiles, through others, back to even ones."""
    forms: dict[Value, Form] = {}  # of the values that no sharding describes
    typed, needed = [], set[Value]()
    for op in mlir.walk(module):
        if found := _infer(op, forms, planner):
            typed.append((op, found))
            forms |= {} if _is_even(op.result, found.result) else {op.result: found.result}
    for op, _ in reversed(typed):
        if op.result in needed or (op.result not in forms and forms.keys() & op.operands):
            needed |= {op.result, *(forms.keys() & op.operands)}
    return [each for each in typed if each[0].result in needed]


def localize(module: Module, linker: Linker) -> None:
    typed, stacks = find(module, linker.planner), dict[Value, Value]()
    for op, found in typed:
        with ir.InsertionPoint(op), op.location:
            stacks[op.result] = _on_tiles(op, found, stacks, linker)
        if _is_even(op.result, found.result):
            op.result.replace_all_uses_with(stacks.pop(op.result))
    for op in (op for op, _ in reversed(typed) if not mlir.users(op.result)):
        op.erase()
    propagation.inline_calls(module)
    mlir.run_passes(module, "symbol-dce,func.func(sdy-populate-op-sharding-rules)")


def _infer(op: Op, forms: dict[Value, Form], planner: Planner) -> _Forms | None:
    """None if `op` cannot run on such tiles, or has nothing to do with them."""
    kind, operands = mlir.kind(op), list(op.operands)
    if len(op.results) != 1 or not (kind in _SEEDS or forms.keys() & operands):
        return None
    if (factors := Factors.of(op)) is None or mlir.is_placed(op) or sdy.manual_axes(op.result):
        return None
    pointwise = {*factors.dims} <= {factors.dims[-1], ()} and not (factors.bound or op.regions)
    pointwise &= kind != "custom_call" and not op.name.startswith("sdy.")
    if not (pointwise or kind in (*_SEEDS, *_REARRANGING, "reduce_window")):
        return None
    if any(0 in mlir.shape(x) or dtypes.bits(mlir.dtype(x)) < 8 for x in mlir.values(op)):
        return None
    sizes = [(math.prod(mlir.shape(x)), x in forms) for x in operands]
    main = sizes.index(max(sizes)) * (kind != "convolution")
    held = [forms.get(x, {}) for x in operands]
    found = _Forms([{} for _ in operands], {})
    for axes, cut in (held[main] or _even_form(operands[main], planner)).items():
        if (cuts := _through(op, factors, main, cut, [f.get(axes) for f in held])) is None:
            return None
        for form, each in zip([*found.operands, found.result], cuts, strict=True):
            form |= {axes: each} if each else {}
    for x, has, wanted in zip(operands, held, found.operands, strict=True):
        if has != wanted if has else not (_is_even(x, wanted) or _scalar(x)):
            return None
    spans = [cut.dim for cut in found.result.values() if cut.place is None]
    return found if found.operands[main] and len({*spans}) == len(spans) else None


def _through(
    op: Op, factors: Factors, main: int, cut: Cut, held: Sequence[Cut | None]
) -> list[Cut | None] | None:
    """For one line, the cut of each operand and of the result, given that of the `main` operand."""
    kind, cuts = mlir.kind(op), [*held, cut]
    cuts[main] = cut
    if kind in ("pad", "slice"):
        cuts[-1] = _resized(op, cut)
        return cuts if cuts[-1] and not any(held[1:]) else None
    if cut.place is not None:  # that device has all there is along this line
        thin = mlir.size_bytes(op.result) <= cut.step * mlir.size_bytes(op.operands[main])
        return cuts if thin and all(c is None or c.place == cut.place for c in held) else None
    if kind == "concatenate" and int(op.attributes["dimension"]) == cut.dim:
        sides = [(mlir.shape(op.operands[i])[cut.dim], c) for i, c in enumerate(held) if i != main]
        thin = all(size <= cut.step and (c is None or c.place is not None) for size, c in sides)
        return cuts if thin and not cut.summed and main < 2 and len(held) < main + 3 else None
    if window := _window(op, cut.dim):
        return None if cut.summed else _slid(op, cut, *window)

    factor, addends = factors.dims[main][cut.dim], [bool(c and c.summed) for c in held]
    if any(dim != factor and {*dim} & {*factor} for dim in sum(factors.dims, ())):
        return None
    cuts = [
        cut._replace(dim=dims.index(factor), summed=summed) if factor in dims else None
        for dims, summed in zip(factors.dims, [*addends, any(addends)], strict=True)
    ]
    contracts = (
        kind == "convolution"
        and factors.reduced & {*factor}
        and _is_even(op.operands[0], {(): cut})
    )
    free = cuts[-1] and not factors.bound & {*factor}
    return cuts if (free or contracts) and (not any(addends) or _is_linear(op, addends)) else None


def _slid(
    op: Op, cut: Cut, d: int, k: int | None, stride: int, low: int, high: int, spread: int, gap: int
) -> list[Cut | None] | None:
    """The cuts of a convolution or a pooling, whose windows `_window` describes."""
    size, made = mlir.shape(op.operands[0])[cut.dim], mlir.shape(op.result)[d]
    even, inside = cut.step * cut.line.size, (low, spread) == (0, 1) and high <= 0
    if inside and made * stride >= even and not cut.step % stride:
        return [cut, None, cut._replace(dim=d, step=cut.step // stride)]
    if k is None or stride > 1:
        return None
    if inside and mlir.shape(op.operands[1])[k] * gap == even and not cut.step % gap:
        return [cut, cut._replace(dim=k, step=cut.step // gap), None]  # the weights' gradient
    reach = (size - 1) * spread + 1 + low + high - made
    summed = _summed(op.result, cut._replace(dim=d, step=cut.step * spread))  # the input's
    return [cut, None, summed] if summed and size == even and min(low, high) >= reach else None


def _resized(op: Op, cut: Cut) -> Cut | None:
    """The cut of a slice or a pad."""
    d, step, last, zeros = cut.dim, cut.step, cut.line.size - 1, _adds_zeros(op)
    if d >= len(mlir.shape(op.result)):
        return cut
    size, made = (mlir.shape(x)[d] for x in (op.operands[0], op.result))
    low, high, gap, stride = boxes.edges(op)[d]
    wide, grows = made * stride >= step * (last + 1), max(low, high, gap) > 0
    if (grows and min(low, high) < 0) or (cut.summed and not zeros):
        return None
    if cut.place is not None:
        at_an_end = zeros and not gap and min(low, high) + size <= step
        return _summed(op.result, cut) if wide and grows and at_an_end else None if wide else cut
    if not wide:
        own = step if cut.summed else size - last * step
        place = 0 if size + high <= own else last if size + low <= own else None
        return None if place is None else cut._replace(place=place, summed=False)
    if grows and zeros and (cut.summed or (size == step * (last + 1) and _is_added(op.result))):
        return _summed(op.result, cut._replace(step=step * (gap + 1)))
    sends = grows or cut.summed
    if gap or step % stride or (sends and (stride > 1 or max(abs(low), abs(high)) > step)):
        return None
    return _summed(op.result, cut) if cut.summed else cut._replace(step=step // stride)


def _summed(value: Value, cut: Cut) -> Cut | None:
    """Tiles that do not overlap are their own sum. Narrow addends would round too much."""
    more = mlir.shape(value)[cut.dim] - cut.step * cut.line.size
    exact = dtypes.bits(mlir.dtype(value)) >= 16
    return cut._replace(summed=more > 0, place=None) if more >= 0 and exact else None


def _is_added(value: Value) -> bool:
    """Whether it only goes into a sum, as the pads of a stencil's gradient do."""
    kinds = [mlir.kind(user) for user in mlir.users(value)]
    if len(kinds) == 1 and kinds[0] in _SCALING:
        return _is_added(mlir.users(value)[0].result)
    return kinds == ["add"]


def _is_linear(op: Op, addends: list[bool]) -> bool:
    """Whether `op` may be applied to each addend of the operands that are marked."""
    kind, marked = mlir.kind(op), list(zip(op.operands, addends, strict=True))
    if kind in ("multiply", "divide"):
        inexact = mlir.dtype(op.result).kind not in "iu"
        return sum(addends) == 1 and (kind == "multiply" or (addends[0] and inexact))
    if kind == "convert":
        return all(mlir.dtype(x).name.startswith(("float", "bfloat")) for x in mlir.values(op))
    known = kind in ("add", "negate", "select", "subtract", *_REARRANGING)
    sums = kind != "reduce" or combiners.of(op) == "add"
    return known and sums and all(a or mlir.is_zero(x) for x, a in marked[kind == "select" :])


def _adds_zeros(op: Op) -> bool:
    return len(op.operands) == 1 or mlir.is_zero(op.operands[1])


def _window(op: Op, d: int) -> tuple[int, int | None, int, int, int, int, int] | None:
    """If windows slide along `d`: the result's dimension and any kernel's, the stride, the padding
    low and high, and the dilations of the array and of the window."""
    given, names = mlir.attributes(op), ("window_strides", "base_dilations", "window_dilations")
    i, made, kernel = d, d, None
    if mlir.kind(op) == "convolution":
        numbers = stablehlo.ConvDimensionNumbers(given["dimension_numbers"])
        if d not in (spatial := list(numbers.input_spatial_dimensions)):
            return None
        i, names = spatial.index(d), ("window_strides", "lhs_dilation", "rhs_dilation")
        made, kernel = numbers.output_spatial_dimensions[i], numbers.kernel_spatial_dimensions[i]
    elif mlir.kind(op) != "reduce_window":
        return None
    stride, spread, dilation = (given[name][i] if name in given else 1 for name in names)
    low, high = np.array(given["padding"])[i].tolist() if "padding" in given else (0, 0)
    return made, kernel, stride, low, high, spread, dilation


def _even_form(x: Value, planner: Planner) -> Form:
    """That of Shardy's layout, if it is even."""
    sharding = sdy.sharding_of(x)
    if sharding.mesh != planner.main_mesh or not planner.can_move(sharding):
        return {}
    dims = enumerate(zip(sharding.dims, planner.lines(x, sharding), mlir.shape(x), strict=True))
    form = {axes: Cut(line, d, n // line.size) for d, (axes, line, n) in dims if line.size > 1}
    return form if _is_even(x, form) else {}


def _is_even(x: Value, form: Form) -> bool:
    shape = mlir.shape(x)
    return all(c.place is None and shape[c.dim] == c.step * c.line.size for c in form.values())


def _scalar(x: Value) -> Value | None:
    """The one that `x` repeats."""
    op = mlir.made_by(x, "stablehlo.broadcast_in_dim")
    return op.operands[0] if op and not mlir.shape(op.operands[0]) else None


def _tile(x: Value, form: Form) -> Shape:
    others = {c.dim: c.step * (c.line.size - 1) for c in form.values() if c.place is None}
    return tuple(size - others.get(d, 0) for d, size in enumerate(mlir.shape(x)))


def _on_tiles(op: Op, typed: _Forms, stacks: dict[Value, Value], linker: Linker) -> Value:
    """The result of `op`: as it was if its tiles are even, and else as a stack."""
    mesh, (given, made) = linker.planner.main_mesh, typed
    axes, tile = linker.planner.axes(mesh), _tile(op.result, made)

    def lying(x: Value, form: Form) -> Sharding:
        dims = {cut.dim: axes for axes, cut in form.items()}
        if _is_even(x, form):
            return Sharding(mesh, tuple(dims.get(d, ()) for d in range(x.type.rank)))
        return stacked(mesh, axes, 1 + x.type.rank)

    def entering(x: Value, form: Form) -> tuple[Value, Sharding, Shape]:
        if form and x in stacks:
            return stacks[x], lying(x, form), (1, *_tile(x, form))
        return (
            (x, lying(x, form), _tile(x, form)) if _is_even(x, form) else entering(_scalar(x), {})
        )

    def shaped(x: Value, shape: Shape) -> Value:
        if not mlir.shape(x):
            return stablehlo.broadcast_in_dim(mlir.tensor(shape, x), x, []) if shape else x
        return x if mlir.shape(x) == shape else stablehlo.reshape(mlir.tensor(shape, x), x)

    def compute(*blocks: Value) -> list[Value]:
        tiles = list(map(shaped, blocks, map(_tile, op.operands, given)))
        if (kernel := _kernel(op, typed)) is None:
            tiles = [local_ops.on_tile(op, tiles, [tile]).result]
            if lines := tuple(cut.line for axes, cut in given[0].items() if axes not in made):
                kernel = Kernel(padding.total, (lines,))
        [result] = linker.call(kernel, mesh, False, *tiles) if kernel else tiles
        return [result if even else shaped(result, (1, *tile))]

    even = _is_even(op.result, made)
    shape = mlir.shape(op.result) if even else (linker.planner.devices, *tile)
    result = mlir.tensor(shape, op.result), lying(op.result, made)
    return sdy.on_tiles(compute, list(map(entering, op.operands, given)), [result], axes)[0]


def _kernel(op: Op, typed: _Forms) -> Kernel | None:
    """None if the operation itself serves, on tiles."""
    given, made = typed
    if mlir.kind(op) in ("pad", "slice"):
        return Kernel(
            padding.resize, (boxes.edges(op), tuple((given[0][a], made[a]) for a in made))
        )
    for axes, cut in made.items() if mlir.kind(op) == "concatenate" else ():
        if cut.place is None and cut.dim == int(op.attributes["dimension"]):
            cuts = [form.get(axes) for form in given]
            first, last = (each and each.place for each in (cuts[0], cuts[-1]))
            return Kernel(padding.join, (cut, (bool(first), last == 0), cuts.index(cut)))
    return None
