"""Operations that the pass runs on tiles itself, in a `shard_map`, and keeps from XLA."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass.linking import Linker
from redist._pass.ops.native import is_grouped
from redist._xla import aborts, mlir
from redist._xla.factors import solves
from redist._xla.mlir import Op, Value
from redist._xla.sdy import ADDENDS, ANNOTATION, RULE, Sharding

_MISTRUSTED = ("chlo.top_k", "stablehlo.fft", "stablehlo.gather", "stablehlo.scatter")


def is_mistrusted(op: Op) -> bool:
    """Whether XLA may gather for `op`, or abort, even if it leaves split dimensions alone."""
    if op.name in ("stablehlo.convolution", "stablehlo.pad") and aborts.crops_and_spreads(op):
        return True
    grouped = op.name == "stablehlo.convolution" and is_grouped(op)
    return grouped or op.name in _MISTRUSTED or solves(op)


def substitute(op: Op, shardings: Sequence[Sharding], linker: Linker) -> None:
    """Put the operation on tiles in the place of the operation.

    A result that is addends is declared replicated, so XLA hands it on untouched, as under
    `check_vma=False`. Declared unreduced, one version of XLA would sum it unasked, and another
    would refuse it.
    """
    made = map(linker.planner.layout, op.results, shardings[len(op.operands) :])
    tiles = [layout.tile_shape for layout in made]
    with ir.InsertionPoint(op), op.location:
        values = linker.on_tiles(
            lambda *given: on_tile(op, given, tiles).results, op.operands, op.results, shardings
        )
    if ADDENDS in op.attributes:
        values[0].owner.attributes[ADDENDS] = op.attributes[ADDENDS]
    mlir.replace(op, values)


def on_tile(op: Op, operands: Sequence[Value], shapes: Sequence[Sequence[int]]) -> Op:
    """A copy of `op` on one device's `operands`, with results of these `shapes`."""
    local = mlir.clone(op, operands, list(map(mlir.tensor, shapes, op.results)))
    for name in {ADDENDS, ANNOTATION, RULE} & set(local.attributes):
        del local.attributes[name]
    _fit_attributes(local)
    return local


def _fit_attributes(op: Op) -> None:
    """Those that repeat a size of the whole array must give that of the tile."""
    left = mlir.shape(op.operands[0])
    if op.name == "stablehlo.gather":
        sizes = map(min, mlir.integers(op, "slice_sizes"), left)
        op.attributes["slice_sizes"] = ir.DenseI64ArrayAttr.get(list(sizes))
    elif op.name == "stablehlo.convolution":
        dims = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        kernel, made = map(mlir.shape, mlir.values(op)[1:])
        groups = {
            "batch_group_count": left[dims.input_batch_dimension]
            // made[dims.output_batch_dimension],
            "feature_group_count": left[dims.input_feature_dimension]
            // kernel[dims.kernel_input_feature_dimension],
        }
        for name, count in groups.items():
            number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), count)
            op.attributes[name] = number
