"""A rule for each primitive that `via` may use, from its operands' pieces to its results'."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from redist._via import arithmetic
from redist._via.arithmetic import Arithmetic, Constant
from redist.backends.jax import compat, conversion
from redist.typesys import limits
from redist.typesys.dtypes import DType, bits
from redist.typesys.errors import RedistError
from redist.typesys.layout import Shape
from redist.typesys.shifts import Run
from redist.typesys.via.arrays import Pieced, concatenated
from redist.typesys.via.pieces import Cast, Chain, ElementOp, Piece

Params = dict[str, Any]

_NO_MOVE = (
    "a move can only reshape, transpose, slice, split, stack, concatenate, pad, repeat, "
    "flip, roll and cast, and do arithmetic on single elements; do the rest before or after"
)


def apply(eqn: Any, operands: Sequence[Pieced]) -> Sequence[Pieced]:
    name = eqn.primitive.name
    if name not in _RULES and name not in arithmetic.NAMES and name not in _SPLITS:
        raise RedistError(_NO_MOVE)
    if name in _SPLITS:
        return _SPLITS[name](eqn.params, *operands)
    shape, dtype = eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype
    if name in arithmetic.NAMES:
        return [_computed(eqn, shape, dtype, operands)]
    return [_RULES[name](eqn.params, shape, *operands).reshaped(shape)]


def cast(x: Pieced, dtype: DType) -> Pieced:
    if dtype == x.dtype:
        return x
    return Pieced(x.shape, dtype, tuple(_then(p, x.dtype, p.chain, Cast(dtype)) for p in x.pieces))


def _then(piece: Piece, dtype: DType, chain: Chain, stage: ElementOp) -> Piece:
    """With `stage` after `chain`. A constant, of `dtype`, goes through it at once."""
    if isinstance(piece.source, int):
        count = arithmetic.operations((*chain, stage))
        limits.check(count, limits.OPERATIONS, "the number of operations on one element")
        return piece._replace(chain=(*chain, stage))
    with compat.no_context(), jax.transfer_guard("allow"):
        value = conversion.apply((stage,), jnp.asarray(Constant(piece.source, dtype).scalar))
        return piece._replace(source=np.asarray(value).tobytes())


def _constant(x: Pieced) -> Constant | None:
    match list({piece.source for piece in x.pieces}):
        case [bytes(value)]:
            return Constant(value, x.dtype)
    return None


def _number(x: Pieced, what: str) -> Constant:
    if (constant := _constant(x)) is None:
        raise RedistError(f"{what} depends on x, and must be a constant")
    return constant


def _computed(eqn: Any, shape: Shape, dtype: DType, operands: Sequence[Pieced]) -> Pieced:
    constants = list(map(_constant, operands))
    varying = [x for x, constant in zip(operands, constants, strict=True) if constant is None]
    first = (varying or operands)[0]
    if 0 in shape:
        return Pieced(shape, dtype, ())
    if bits(first.dtype) != bits(dtype) and eqn.primitive.name == "bitcast_convert_type":
        raise RedistError("it changes the width of the elements; do that before or after")
    if len({(x.shape, *map(_place, x.pieces)) for x in varying}) > 1:
        raise RedistError(
            "it combines different elements of x, or arrays that were put together differently, "
            "and a move computes each element from one; do that before or after"
        )

    def combined(*pieces: Piece) -> Piece:
        """Operands share the stages that they have in common."""
        stages = zip(*(piece.chain for piece in pieces), strict=False)
        shared = tuple(s[0] for s in itertools.takewhile(lambda s: len(set(s)) == 1, stages))
        own = iter(zip(pieces, varying, strict=False))
        given = [constant or operand(*next(own), len(shared)) for constant in constants]
        stage = Arithmetic(eqn.primitive, tuple(eqn.params.items()), tuple(given), dtype)
        return _then(pieces[0], first.dtype, shared, stage)

    def operand(piece: Piece, x: Pieced, skipped: int) -> Chain | Constant:
        source = piece.source
        return piece.chain[skipped:] if isinstance(source, int) else Constant(source, x.dtype)

    columns = zip(*(x.pieces for x in varying or [first]), strict=True)
    result = Pieced(first.shape, dtype, tuple(itertools.starmap(combined, columns)))
    return _broadcast({"broadcast_dimensions": range(len(first.shape))}, shape, result)


def _place(piece: Piece) -> Piece:
    return piece._replace(source=piece.source if isinstance(piece.source, int) else b"", chain=())


def _same(params: Params, shape: Shape, x: Pieced) -> Pieced:
    return x


def _reshape(params: Params, shape: Shape, x: Pieced) -> Pieced:
    return x if params["dimensions"] is None else x.transposed(params["dimensions"])


def _broadcast(params: Params, shape: Shape, x: Pieced) -> Pieced:
    own = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    x = x.reshaped([own.get(d, 1) for d in range(len(shape))])
    for d, size in enumerate(shape):
        x = x if x.shape[d] == size else x.repeated(d, size)
    return x


def _tile(params: Params, shape: Shape, x: Pieced) -> Pieced:
    pairs = tuple(itertools.chain(*zip(params["reps"], x.shape, strict=True)))
    return _broadcast({"broadcast_dimensions": range(1, len(pairs), 2)}, pairs, x)


def _slice(params: Params, shape: Shape, x: Pieced) -> Pieced:
    steps = params.get("strides") or [1] * len(shape)
    for d, run in enumerate(map(Run, shape, map(int, params["start_indices"]), map(int, steps))):
        x = x if run.length == x.shape[d] else x.shifted(d, run, run.length)
    return x


def _dynamic_slice(params: Params, shape: Shape, x: Pieced, *starts: Pieced) -> Pieced:
    asked = [_number(start, "its start").scalar for start in starts]
    return _slice({"start_indices": np.clip(asked, 0, np.subtract(x.shape, shape))}, shape, x)


def _gather(params: Params, shape: Shape, x: Pieced, indices: Pieced) -> Pieced:
    """`jnp.take` of one index."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if math.prod(indices.shape) != 1 or numbers.operand_batching_dims or not _constant(indices):
        raise RedistError(_NO_MOVE)
    [d], index = numbers.start_index_map, int(_number(indices, "its index").scalar)
    if not 0 <= index <= x.shape[d] - sizes[d]:
        raise RedistError(f"the index {index} lies outside a dimension of {x.shape[d]}")
    return _slice({"start_indices": [index * (k == d) for k in range(len(sizes))]}, sizes, x)


def _reverse(params: Params, shape: Shape, x: Pieced) -> Pieced:
    for d in params["dimensions"]:
        x = x.shifted(d, Run(shape[d], shape[d] - 1, -1), shape[d])
    return x


def _pad(params: Params, shape: Shape, x: Pieced, value: Pieced) -> Pieced:
    for d, (low, high, between) in enumerate(np.array(params["padding_config"]).tolist()):
        if low or high or between:
            x = x.padded(d, low, high, between, _number(value, "its padding").value)
    return x


def _stack(params: Params, shape: Shape, *layers: Pieced) -> Pieced:
    d = params["axis"]
    return concatenated([x.reshaped((*shape[:d], 1, *shape[d + 1 :])) for x in layers], d)


def _split(params: Params, x: Pieced) -> list[Pieced]:
    sizes = list(map(int, params["sizes"]))
    runs = map(Run, sizes, itertools.accumulate(sizes, initial=0))
    return [x.shifted(params["axis"], run, run.length) for run in runs]


def _unstack(params: Params, x: Pieced) -> list[Pieced]:
    d = params["axis"]
    layers = _split({"axis": d, "sizes": [1] * x.shape[d]}, x)
    return [layer.reshaped(x.shape[:d] + x.shape[d + 1 :]) for layer in layers]


_SPLITS: dict[str, Callable[..., list[Pieced]]] = {"split": _split, "unstack": _unstack}
_RULES: dict[str, Callable[..., Pieced]] = {
    # Where a value inside `via` lies means nothing, as it is never built.
    **dict.fromkeys(["copy", "name", "reshard", "sharding_constraint", "squeeze"], _same),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, _, *arrays: concatenated(arrays, params["dimension"]),
    "convert_element_type": lambda params, _, x: cast(x, np.dtype(params["new_dtype"])),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda params, _, x: x.transposed(params["permutation"]),
}
