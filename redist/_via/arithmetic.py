"""Arithmetic on single elements, as a stage of a piece."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives

from redist.backends.jax import compat, conversion
from redist.typesys.dtypes import DType
from redist.typesys.via.pieces import Cast, Chain, ElementOp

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
            else conversion.apply(each, x)
            for each in self.operands
        )
        result: jax.Array = self.primitive.bind(*operands, **dict(self.params))
        return result

    @property
    def is_scale(self) -> bool:
        match self.primitive.name, self.operands:
            case ("neg", [()]) | ("mul" | "div", [(), Constant()]) | ("mul", [Constant(), ()]):
                return True
        return False

    @property
    def is_shift(self) -> bool:
        match self.primitive.name, self.operands:
            case ("add" | "sub", [(), Constant()]) | ("add", [Constant(), ()]):
                return True
        return False

    def on_host(self, x: Any) -> Any:
        """From a NumPy array to another. Nothing is fused, so XLA rounds as NumPy would."""
        with (
            compat.no_context(),
            jax.enable_x64(),
            jax.default_device("cpu"),
            jax.transfer_guard("allow"),
        ):
            return np.asarray(self(jnp.asarray(x)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.primitive.name, self.params, self.operands, self.dtype)


def _named(name: str, *fields: Any) -> Arithmetic:
    """A primitive cannot be pickled, and a copy of one would have no rules."""
    named = {each.name: each for each in vars(primitives).values() if isinstance(each, Primitive)}
    return Arithmetic(named[name], *fields)


def operations(chain: Chain) -> int:
    """How many it takes to apply it."""
    operands = (each for stage in chain if isinstance(stage, Arithmetic) for each in stage.operands)
    return len(chain) + sum(operations(each) for each in operands if not isinstance(each, Constant))


def without_shifts(chain: Chain) -> Chain:
    return tuple(s for s in chain if not (isinstance(s, Arithmetic) and s.is_shift))


def transposed(chain: Chain, dtype: DType) -> Chain | None:
    """The way back to `dtype` for a gradient, if the chain only casts floats and scales them."""
    back: list[ElementOp] = []
    for stage in chain:
        scales = isinstance(stage, Arithmetic) and stage.dtype == dtype and stage.is_scale
        if not (scales or (isinstance(stage, Cast) and jnp.issubdtype(stage.dtype, jnp.inexact))):
            return None
        back.insert(0, stage if scales else Cast(dtype))
        dtype = stage.dtype
    return tuple(back)
