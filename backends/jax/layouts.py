"""Keeping XLA's CPU compiler to row-major order.

It saves the transpose of a small piece by transposing the tile that the piece is written into, and
then copies that whole tile back.
"""

from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import mlir

_row_major_p = Primitive("row_major")


def row_major(x: jax.Array) -> jax.Array:
    """`x`, which on a CPU lies in row-major order. Elsewhere the compiler's choice stands."""
    result: jax.Array = _row_major_p.bind(x) if x.ndim > 1 else x
    return result


def _constrained(ctx: Any, x: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # JAX does not export the constraint
        return [x]
    layout = Layout(tuple(range(ctx.avals_in[0].ndim)))
    return mlir.lower_fun(lambda x: with_layout_constraint(x, layout), multiple_results=False)(
        ctx, x
    )


_row_major_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_row_major_p, lambda ctx, x: [x])
mlir.register_lowering(_row_major_p, _constrained, platform="cpu")
