"""What XLA does well by itself along a split factor: sums, halos and masks, priced by formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.mlir.dialects import stablehlo

from redist._pass.ops import boxes, combiners
from redist._xla import aborts, mlir
from redist._xla.factors import Factors
from redist._xla.mlir import Op
from redist._xla.sdy import Sharding
from redist.typesys import dtypes

Set = frozenset[int]


class Native(NamedTuple):
    """The factors that may be split although the operation works along them or reduces them.

    Attributes:
        combined: each device makes a part of the result, and an all-reduce joins the parts.
        summed: those of them whose parts are addends, which a reshard can sum later.
        gathered: the parts are gathered, and then reduced again.
        halos: each with the number of indices that a tile needs from its neighbours, or 0.
        apart: if not None, halos are only for Shardy's own layouts, and never with these split.
    """

    combined: Set = frozenset()
    summed: Set = frozenset()
    gathered: Set = frozenset()
    halos: tuple[tuple[int, int], ...] = ()
    apart: Set | None = None

    @classmethod
    def of(cls, op: Op, factors: Factors, given: Sequence[Sharding]) -> Native:
        """What could change the bits of a result is offered only where `given` asks for it."""
        if not factors.bound or op.name not in _RULES:
            return cls()
        found = _RULES[op.name](op, factors)
        dtype = mlir.dtype(op.results[0])
        if op.name == "stablehlo.gather" or (dtypes.bits(dtype) < 16 and dtype.kind not in "iu"):
            asked = (f for f in found.combined if factors.split(given, frozenset({f})))
            return found._replace(combined=frozenset(asked), summed=frozenset())
        return found

    @property
    def factors(self) -> Set:
        return self.combined | self.gathered | {factor for factor, _ in self.halos}


def _dot(op: Op, factors: Factors) -> Native:
    return Native(factors.reduced, factors.reduced)


def _reduce(op: Op, factors: Factors) -> Native:
    if len(op.results) > 1:
        return Native(gathered=factors.reduced)
    logic = ("and", "or") if mlir.dtype(op.result).kind == "b" else ()
    first, *rest = map(mlir.kind, mlir.walk(op))
    if not (combiners.of(op) or (first in logic and rest == ["return"])):
        return Native()  # no library of collectives could finish it
    return _combining(op, factors, start=1)


def _combining(op: Op, factors: Factors, start: int) -> Native:
    """The operand at `start` goes into every part, so only zeros leave addends."""
    adds = combiners.of(op) == "add" and mlir.is_zero(op.operands[start])
    return Native(factors.reduced, factors.reduced if adds else frozenset())


def _gather(op: Op, factors: Factors) -> Native:
    """Each device reads the rows that it has, and gives zeros for the others."""
    return Native(factors.reduced)


def _scatter(op: Op, factors: Factors) -> Native:
    """Each device writes the rows that it has, which takes no traffic."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    rows = tuple((factors.dims[0][d][0], 0) for d in numbers.inserted_window_dims)
    if len(numbers.update_window_dims) == len(mlir.shape(op.operands[-1])):
        rows = ()  # one window has a kernel, and JAX 0.10 may write it to the wrong tile
    joins = len(op.results) == 1 and combiners.of(op)
    return (_combining(op, factors, start=0) if joins else Native())._replace(halos=rows)


def _convolution(op: Op, factors: Factors) -> Native:
    """In the gradient of the weights, the windows are as large as the input and are summed over."""
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    sides = [
        numbers.input_spatial_dimensions,
        numbers.kernel_spatial_dimensions,
        numbers.output_spatial_dimensions,
    ]
    spatial = {f for dims, ds in zip(factors.dims, sides, strict=True) for d in ds for f in dims[d]}
    kernel, made = map(mlir.shape, mlir.values(op)[1:])
    spread = mlir.attributes(op).get("rhs_dilation", [1] * len(made))
    halos = {
        factors.dims[0][d][0]: (min(kernel[k], made[o]) - 1) * gap
        for d, k, o, gap in zip(*sides, spread, strict=False)
    }
    summed = factors.reduced - spatial
    if is_grouped(op) or aborts.crops_and_spreads(op):  # XLA would gather, or die
        return Native(summed, summed)
    if jax.__version_info__ < (0, 12):  # it adds up the replicas of a sum over windows, too
        halos = {factor: reach for factor, reach in halos.items() if factor not in factors.reduced}
    # On layouts that propagation seldom gives, XLA's halos abort, gather or give wrong values. With
    # the kernel's features split as well, they do on any.
    features = frozenset(factors.dims[1][numbers.kernel_output_feature_dimension])
    combined = summed | (factors.reduced & halos.keys())
    return Native(combined, summed, halos=tuple(halos.items()), apart=features)


def is_grouped(convolution: Op) -> bool:
    counts = (convolution.attributes[n] for n in ("batch_group_count", "feature_group_count"))
    return any(int(count) > 1 for count in counts)


def _pooling(op: Op, factors: Factors) -> Native:
    """A gradient needs the halos of both its operands, and sends one back."""
    shape, window = mlir.shape(op.operands[0]), mlir.integers(op, "window_dimensions")
    spread = mlir.attributes(op).get("window_dilations", [1] * len(shape))
    times = 3 if op.name == "stablehlo.select_and_scatter" else 1
    reaches = zip(factors.dims[0], window, spread, shape, strict=True)
    halos = ((f, times * (w - 1) * gap) for (f,), w, gap, n in reaches if 2 * (w - 1) * gap < n)
    return Native(halos=tuple(halo for halo in halos if halo[0] in factors.along))


def _shift(op: Op, factors: Factors) -> Native:
    """XLA fuses the slices of a stencil, which a kernel would each write out."""
    old, new = mlir.shape(op.operands[0]), mlir.shape(op.result)
    halos = []
    for d, (low, _, gap, stride) in enumerate(boxes.edges(op)):
        reach = max(abs(low), abs(old[d] - new[d]))
        if not gap and stride == 1 and 0 < 128 * reach <= old[d]:
            halos.append((factors.dims[0][d][0], reach))
    return Native(halos=tuple(halos), apart=frozenset())


_RULES = {
    "stablehlo.convolution": _convolution,
    "stablehlo.dot_general": _dot,
    "stablehlo.gather": _gather,
    "stablehlo.pad": _shift,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _pooling,
    "stablehlo.scatter": _scatter,
    "stablehlo.select_and_scatter": _pooling,
    "stablehlo.slice": _shift,
}
