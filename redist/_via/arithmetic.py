"""Arithmetic on single elements, as a stage of a piece."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from redist.typesys.dtypes import DType
from redist.typesys.via.pieces import Cast, Chain

NAMES = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp clz
    complex conj cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p log2 logistic lt max min mul ne neg nextafter not or population_count pow
    real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Constant:
    value: bytes
    dtype: DType

    @property
    def scalar(self) -> Any:
        return np.frombuffer(self.value, self.dtype).reshape(())


@dataclass(frozen=True)
class Arithmetic:
    """A primitive of JAX's. Each operand is a constant, or what a chain makes of the element."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Chain | Constant, ...]
    dtype: DType

    def __call__(self, x: Any) -> jax.Array:
        operands = (
            jnp.full_like(x, each.scalar, each.dtype)
            if isinstance(each, Constant)
            else run(each, x)
            for each in self.operands
        )
        result: jax.Array = self.primitive.bind(*operands, **dict(self.params))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.primitive.name, self.params, self.operands, self.dtype)


def _named(name: str, *fields: Any) -> Arithmetic:
    """A primitive cannot be pickled, and a copy of one would have no rules."""
    return Arithmetic(getattr(primitives, f"{name}_p"), *fields)


def operations(chain: Chain) -> int:
    """How many `run` does."""
    operands = (each for stage in chain if isinstance(stage, Arithmetic) for each in stage.operands)
    return len(chain) + sum(operations(each) for each in operands if not isinstance(each, Constant))


def run(chain: Chain, x: Any) -> Any:
    for stage in chain:
        if isinstance(stage, Arithmetic):
            x = stage(x)
        elif isinstance(stage, Cast):
            x = jax.lax.convert_element_type(x, stage.dtype)
    return x
