"""Fourier transforms along a split dimension.

`separate` first turns one of several dimensions into one for each, with the others to spare, and a
real one with nothing to spare into a complex one. What then has none to spare gets a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass.line import Line
from redist._pass.linking import Kernel
from redist._pass.ops import spectra
from redist._pass.planner import Planner
from redist._pass.strategies import Finders, Strategy
from redist._xla import locations, mlir
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import Sharding, annotate, sharding_of


def _strategy(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    line, kind = planner.lines(op.result, sharding)[-1], _kind(op)
    n, (length, *more) = line.size, mlir.integers(op, "fft_length")
    if n == 1 or more or "R" in kind or length % n**2:
        return
    traffic = 3 * (n - 1) / n * planner.tile_bytes(op.result, sharding)
    kernel = Kernel(transform, (line, kind == "IFFT"))
    yield Strategy(mlir.values(op), [sharding] * 2, traffic, kernel)


STRATEGIES: Finders = {"stablehlo.fft": _strategy}


def transform(line: Line, inverse: bool, platform: str, tile: jax.Array) -> jax.Array:
    """Bailey's four steps along the last dimension, whose tiles the number of devices divides.

    The vector is read as a matrix with a row on each device. Its columns are transformed, then
    multiplied by twiddle factors, and then its rows. A last transpose restores the natural order.
    """
    n, length = line.size, line.size * tile.shape[-1]
    fft, sign = (jnp.fft.ifft, 1) if inverse else (jnp.fft.fft, -1)

    def transpose(x: jax.Array) -> jax.Array:
        return line.swap(x.reshape(*tile.shape[:-1], n, -1), tile.ndim - 1, platform)

    columns = fft(transpose(tile), axis=-2)
    width = columns.shape[-1]
    exponents = jnp.outer(jnp.arange(n), line.place() * width + jnp.arange(width))
    angles = exponents.astype(tile.real.dtype) * (sign * 2 * jnp.pi / length)
    row = transpose(columns * jax.lax.complex(jnp.cos(angles), jnp.sin(angles)))
    return transpose(fft(row.reshape(tile.shape))).mT.reshape(tile.shape)


def separate(module: Module, planner: Planner) -> None:
    for op in (transforms := mlir.find(module, "stablehlo.fft")):
        lengths, (*batch, _) = mlir.integers(op, "fft_length"), mlir.shape(op.result)
        shardings = list(map(sharding_of, mlir.values(op)))
        split = next((s for s in shardings if any(s.dims[-len(lengths) :])), None)
        if len(lengths) > 1 and shardings[0].replicated:  # the search may split it
            split = split or shardings[0]
        if split is None or 0 in mlir.shape(op.result) or mlir.is_placed(op):
            continue
        if not locations.in_step(op):  # XLA might keep a part, and permute for it
            continue
        n = planner.parts(split.mesh, split.dims[-1])
        alone = math.prod(batch) == 1 and lengths[-1] % n**2 == 0
        with ir.InsertionPoint(op), op.location:
            if len(lengths) > 1:
                _by_dimensions(op, split)
            elif alone and "R" in _kind(op):
                mlir.replace(op, [_as_complex(op, split)])
    if transforms:
        mlir.erase_unused(
            module, "stablehlo.concatenate", "stablehlo.fft", "stablehlo.pad", "stablehlo.slice"
        )


def _kind(op: Op) -> str:
    return str(stablehlo.FftTypeAttr(op.attributes["fft_type"]).value)


def _as_complex(op: Op, sharding: Sharding) -> Value:
    """The spectrum of real numbers is its first half, followed by that mirrored and conjugated."""
    [x], (length,) = op.operands, mlir.integers(op, "fft_length")
    *batch, _ = mlir.shape(x)
    last = len(batch)

    def made(new: Op) -> Value:
        return annotate(new, sharding)

    def part(x: Value, start: int, stop: int) -> Value:
        return made(stablehlo.SliceOp(x, [0] * last + [start], [*batch, stop], [1] * (last + 1)))

    if _kind(op) == "RFFT":
        x = made(stablehlo.ConvertOp(mlir.tensor(mlir.shape(x), op.result), x))
        return part(_along(x, sharding, last, "FFT", length), 0, length // 2 + 1)
    mirror = made(stablehlo.ReverseOp(part(x, 1, (length + 1) // 2), [last]))
    whole = made(stablehlo.ConcatenateOp([x, mirror], last))
    real, imag = made(stablehlo.RealOp(whole)), made(stablehlo.ImagOp(whole))
    integers = ir.RankedTensorType.get(mlir.shape(whole), ir.IntegerType.get_signless(64))
    index = made(stablehlo.IotaOp(integers, last))

    def full(number: int, like: Value) -> Value:
        return made(stablehlo.BroadcastInDimOp(like.type, mlir.number(number, like), []))

    def where(direction: str, edge: int, then: Value, otherwise: Value) -> Value:
        compared = stablehlo.ComparisonDirectionAttr.get(direction)
        holds = made(stablehlo.CompareOp(index, full(edge, index), compared))
        return made(stablehlo.SelectOp(holds, then, otherwise))

    # A frequency that is its own mirror image has no imaginary part, whatever is stored there.
    imag = where("GT", length // 2, made(stablehlo.NegOp(imag)), imag)
    for edge in range(0, length, length if length % 2 else length // 2):
        imag = where("EQ", edge, full(0, imag), imag)
    whole = made(stablehlo.ComplexOp(real, imag))
    return made(stablehlo.RealOp(_along(whole, sharding, last, "IFFT", length)))


def _by_dimensions(op: Op, sharding: Sharding) -> None:
    """Split dimensions go last, and in an inverse first, so that a round trip moves only twice."""
    kind, lengths, last = _kind(op), mlir.integers(op, "fft_length"), len(sharding.dims) - 1
    inverse, real = kind.startswith("I"), "R" in kind
    dims = range(last + 1 - len(lengths), last + 1)
    order = sorted(dims, key=lambda d: (not (real and d == last), bool(sharding.dims[d]), -d))
    before, after = [*spectra.paddings(op, dims)][::-1], [*spectra.truncations(op, dims)]

    def resized(x: Value, dim: int, resizings: list[spectra.Resizing]) -> Value:
        for pieces in (each.pieces[dim] for each in resizings if dim in each.pieces):
            x = spectra.resized(x, dim, pieces, sharding)
        return x

    x = before[0].source if before else op.operands[0]
    for d in reversed(order) if inverse else order:
        step = kind if d == last else kind.replace("R", "")
        x = _along(resized(x, d, before), sharding, d, step, lengths[d - dims[0]])
        x = resized(x, d, after)
    (after[-1].ops[-1] if after else op).result.replace_all_uses_with(x)


def _along(x: Value, sharding: Sharding, dim: int, kind: str, length: int) -> Value:
    swap = list(range(len(sharding.dims)))
    swap[dim], swap[-1] = swap[-1], swap[dim]
    swapped = sharding._replace(dims=tuple(sharding.dims[d] for d in swap))

    def transposed(x: Value, lying: Sharding) -> Value:
        return x if swap == sorted(swap) else annotate(stablehlo.TransposeOp(x, swap), lying)

    made = stablehlo.FftOp(transposed(x, swapped), stablehlo.FftTypeAttr.get(kind), [length])
    return transposed(annotate(made, swapped), sharding)
