"""Tiles from any exporter, and in any order of dimensions."""

import array
import contextlib
import ctypes
import functools
import itertools
from unittest import mock

import ml_dtypes
import numpy as np

import redist
from redist import Layout, Mesh
from redist.backends.host import copy
from redist.backends.mpi import checks, prepare
from tests.on_mpi.support import (
    METHODS,
    assert_same,
    by,
    refused,
    tiles,
    transpose,
)


class _Tensor:
    """An exporter with DLPack alone."""

    def __init__(self, values, device=1, code=None):
        self._values, self._device, self._code = values, device, code

    def __dlpack_device__(self):
        return self._device, 0

    def __dlpack__(self, **options):
        capsule = self._values.__dlpack__(**options)
        if self._code is not None:
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
            ctypes.c_uint8.from_address(
                pointer(capsule, b"dltensor_versioned") + 52
            ).value = self._code
        return capsule


def any_exporter_on_the_host(comm):
    src, dst = transpose(comm)
    (tile, want), plan = tiles(src, dst, "f4", comm.rank), redist.plan(src, dst, "f4")
    with prepare(plan, comm) as move:
        for export in (memoryview, _Tensor, np.ctypeslib.as_ctypes):
            one_shot = lambda x, out: redist.redistribute(x, dst, src=src, comm=comm, out=out)  # noqa: E731
            for call in (move, one_shot):
                out = export(memory := np.zeros_like(want))
                assert call(export(tile), out=out) is out
                assert_same(memory, want)
        cuda = mock.Mock(spec=["__cuda_array_interface__"])
        for device in (_Tensor(tile, device=2), cuda):
            with refused("rank 1: tile must be an array on the host.*in device memory; copy it"):
                move(device if comm.rank else tile)
        negated = _Tensor(tile)
        negated.is_neg = lambda: True
        with refused("pass tensor.resolve_neg"):
            move(negated)
        with refused("out must be a writable array"):
            move(tile, out=memoryview(want).toreadonly())
    line = Layout(src.mesh, (4,), ["x"])
    got = redist.redistribute(
        array.array("d", [comm.rank] * 2), Layout(src.mesh, (4,)), src=line, comm=comm
    )
    assert got.tolist() == [0, 0, 1, 1]
    tile, want = tiles(src, dst, ml_dtypes.bfloat16, comm.rank)
    assert_same(
        redist.redistribute(_Tensor(tile.view("u2"), code=4), dst, src=src, comm=comm), want
    )


class _Older(_Tensor):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self._values.__dlpack__()


class _Copying(_Tensor):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("it takes a copy")
        return self._values.__dlpack__(copy=True, **options)


class _OlderCopying(_Tensor):
    def __dlpack__(self, stream=None):
        return self._values.copy().__dlpack__()


class _Immutable(_Tensor):
    """As a JAX array, it knows DLPack 1.0 and does not use it to say that it is writable."""

    def __dlpack__(self, **options):
        return self._values.__dlpack__()


def an_exported_out_is_filled_or_refused(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    with prepare(redist.plan(src, dst, "f4"), comm) as move:
        for call in (move, functools.partial(redist.redistribute, dst=dst, src=src, comm=comm)):
            call(tile, out=_Older(memory := np.zeros_like(want)[::-1]))
            assert_same(memory, want)
            for export, cause in [
                (_Copying, "it takes a copy"),
                (_OlderCopying, "it exports a copy of itself"),
                (_Immutable, "it is read-only"),
            ]:
                assert_same(call(export(tile)), want)
                with refused(f"rank 1: out must be.*{cause}"):
                    call(tile, out=export(memory) if comm.rank else memory)


def overlaps_are_found_exactly(comm):
    """Against the bytes that the views cover; also where NumPy's search gives up."""
    rng, memory = np.random.default_rng(0), np.zeros(1024, "u1")

    def view(strides):
        shape, start = rng.integers(1, 4, len(strides)), rng.integers(450, 550)
        array = np.ndarray(shape, f"V{rng.integers(1, 4)}", memory, start, strides)
        firsts = [start + np.dot(index, strides) for index in np.ndindex(*shape)]
        return array, [first + byte for first in firsts for byte in range(array.itemsize)]

    outcomes = set()
    for number in range(1500):
        kinds = rng.integers(-50, 50, (2, rng.integers(1, 4)))
        arrays, covered = zip(
            *(view(kinds[k % 4 // 3]) for k in range(number % 6 + 1)), strict=True
        )
        named, reads = list(enumerate(arrays)), rng.integers(len(arrays))
        written, read = ({str(k): a for k, a in part} for part in (named[reads:], named[:reads]))
        new = [byte for each in covered[reads:] for byte in each]
        clash = len({*new}) < len(new) or any({*new} & {*each} for each in covered[:reads])
        effect = np.exceptions.TooHardError if number % 5 == 0 else np.shares_memory
        with (
            mock.patch.object(np, "shares_memory", side_effect=effect),
            refused("overlap") if clash else contextlib.nullcontext(),
        ):
            checks.check_writable(written, read)
        outcomes.add((clash, len(arrays)))
    assert len(outcomes) == 12


def fields_of_one_array_are_not_compared_in_pairs(comm):
    whole = np.zeros((4, 200, 4, 200))
    for fields in (
        [whole[..., k] for k in range(200)],
        [whole[::-1, k] for k in range(200)],
        [whole[i::2, :, :, k] for i in range(2) for k in range(100)],
    ):
        written = {f"out[{k}]": field for k, field in enumerate(fields)}
        with mock.patch.object(np, "shares_memory", wraps=np.shares_memory) as compared:
            checks.check_writable(written, {})
        assert compared.call_count <= len(fields)
        with refused(r"out\[7\] overlaps x"):
            checks.check_writable(written, {"x": fields[7][1:]})


def tiles_in_any_order(comm):
    """Large enough for blocks and segments. Each rank has its own orders."""
    mesh, rng = Mesh({"x": comm.size}), np.random.default_rng(comm.rank)

    def ordered(values):
        axes = rng.permutation(values.ndim)
        return values.transpose(axes).copy().transpose(np.argsort(axes))

    for shape, dtype in [((301, 523), "f8"), ((70, 33, 130), "i2"), ((200, 190, 3), "f4")]:
        rows, columns = Layout(mesh, shape, ("x",)), Layout(mesh, shape, (None, "x"))
        ends = [
            (rows, columns),
            (columns, Layout(mesh, shape)),
            (Layout(mesh, shape, unreduced="x"), rows),
        ]
        for (src, dst), method in itertools.product(ends, METHODS):
            tile, want = tiles(src, dst, dtype, comm.rank)
            plan = by(redist.plan(src, dst, dtype, max_temp_bytes=400_000), method)
            with prepare(plan, comm, order="CF"[len(shape) % 2]) as move:
                for _ in range(3):
                    assert_same(move(ordered(tile), out=ordered(np.zeros_like(want))), want, plan)


def column_major_tiles_are_not_transposed(comm):
    """With or without `order`, each segment of a large move is copied along its runs."""
    src, dst = transpose(comm, (2048, 1024))
    tile, want = map(np.asfortranarray, tiles(src, dst, "f4", comm.rank))
    for order in "CF":
        out = np.zeros_like(want)
        with (
            prepare(redist.plan(src, dst, "f4"), comm, order=order) as move,
            mock.patch.object(copy, "_fold", wraps=copy._fold) as fold,
        ):
            assert_same(move(tile, out=out), want)
        assert min(copy.run_bytes(call.args[0]) for call in fold.call_args_list) >= 4096
