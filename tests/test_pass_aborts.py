"""XLA's own version of a program neither kills the process nor shows in its output."""

import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType
from pass_helpers import BATCHES, SHAPE, TILES, on

from redist import RedistError
from redist._xla import aborts, mlir, propagation, sdy
from redist._xla.compiling import no_xla_warnings

AS_AXES = jax.__version_info__ >= (0, 11)
WARNING = "Involuntary full rematerialization"


def grid(*sizes):
    """On the test's own devices, if there are enough."""
    names, n = tuple("abc"[: len(sizes)]), np.prod(sizes)
    if n <= jax.device_count():
        return jax.sharding.Mesh(np.reshape(jax.devices()[:n], sizes), names)
    return AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(sizes))


def xla_aborts(mesh, src, dst, fun=jnp.sin, shape=None, platform="cpu"):
    src, dst = (NamedSharding(mesh, P(*spec)) for spec in (src, dst))
    x = jax.ShapeDtypeStruct(shape or (48,) * len(src.spec), "float32", sharding=src)
    traced = jax.jit(fun, out_shardings=dst).trace(x)
    module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    with sdy.working_on(module):
        copy = mlir.copy_module(module)
        propagation.propagate(copy)
        shardings = {sdy.sharding_of(v) for op in mlir.walk(copy) for v in mlir.values(op)}
    return aborts.xla_aborts(module, shardings)


@pytest.fixture
def children(monkeypatch):
    asked, ask = [], aborts._gets_through
    monkeypatch.setattr(aborts, "_gets_through", lambda module: asked.append(1) or ask(module))
    return asked


A, B, C = "abc"
UNCUT = (B, A), (None, (B, A))  # on 2 x 3 devices


@pytest.mark.parametrize(
    ("sizes", "src", "dst", "expected"),
    [
        ((2, 3), *UNCUT, AS_AXES),
        ((2, 2, 3), ((C, B), A), (B, (A, C)), AS_AXES),
        ((2, 3, 4), (A, None), (C, None), AS_AXES),
        ((2, 2, 4), (None, B, A, C), (B, None, C, A), True),
        ((2, 3), (A, B), (B, A), False),
    ],
)
def test_a_reshard(sizes, src, dst, expected):
    assert xla_aborts(grid(*sizes), src, dst) == expected


def test_a_pad_that_crops_and_spreads():
    assert xla_aborts(grid(8), (A,), (A,), lambda x: lax.pad(x, 0.0, [(-3, 4, 1)]))


def test_the_child_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    assert aborts._gets_through(jax.jit(abs).lower(1.0).compiler_ir())
    assert not list(tmp_path.iterdir())


def test_an_fft_whose_tiles_do_not_divide(children):
    found = xla_aborts(grid(4), *[(None, None, A)] * 2, jnp.fft.fft, (2, 4, 8))
    assert children and (found or AS_AXES)


def test_a_scatter_at_uneven_unsigned_indices():
    def fun(x):
        at = lax.with_sharding_constraint(x[:7].astype("uint32"), NamedSharding(grid(4), P(A)))
        return lax.scatter_add(x, at[:, None], x[:7], lax.ScatterDimensionNumbers((), (0,), (0,)))

    found = xla_aborts(grid(4), (None,), (None,), fun)
    assert found or AS_AXES


@pytest.mark.parametrize(("sizes", "src", "dst"), [((6,), (A, None), (None, A)), ((2, 4), *UNCUT)])
def test_most_programs_need_no_child(sizes, src, dst, children):
    assert not xla_aborts(grid(*sizes), src, dst, lambda x: jnp.sort(x @ x, 0))
    assert not children


def test_the_parts_of_one_axis_count_as_axes(children):
    assert not xla_aborts(grid(6), (A,), (), lambda x: jnp.sin(x.reshape(2, 24)))
    assert bool(children) == AS_AXES


def partitioned(x):
    fun = custom_partitioning(lambda x: x)
    fun.def_partition(lambda *_: 1 / 0, sharding_rule="i j -> i j")
    return fun(x)


def calling_back(x):
    io_callback(print, None, x[0, 0])
    return x + jax.pure_callback(np.sin, x[0, 0], x[0, 0])


def inspected(x):
    jax.debug.inspect_array_sharding(x, callback=print)
    return x


@pytest.mark.skipif(not AS_AXES, reason="XLA has no trouble with the reshard")
@pytest.mark.parametrize("fun", [partitioned, calling_back, inspected])
def test_what_the_child_lacks_does_not_change_its_answer(fun):
    def beside(x):
        other = lax.with_sharding_constraint(jnp.ones((6, 6)) * x[0, 0], x_lies)
        return lax.with_sharding_constraint(x + fun(other).sum(), x_lies)

    x_lies = NamedSharding(grid(2, 3), P(*UNCUT[0]))
    assert xla_aborts(grid(2, 3), *UNCUT, beside)
    assert not xla_aborts(grid(2, 3), UNCUT[0], (A, B), beside)


@pytest.mark.parametrize("broken", ["executable", "script"])
def test_no_answer_is_taken_for_an_abort_unless_other_processes_may_have_one(broken, monkeypatch):
    if broken == "executable":
        monkeypatch.setattr(sys, "executable", None)
    else:
        monkeypatch.setattr(aborts, "_CHILD", "raise MemoryError")
    harmless = grid(2, 2, 2), (A, B, C), (A, B)
    assert xla_aborts(*harmless)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(RedistError, match="child process"):
        xla_aborts(*harmless)


# Silence.


def compile_loudly():
    x = jax.ShapeDtypeStruct(SHAPE, "float32", sharding=on(*TILES))
    jax.jit(lambda x: x, out_shardings=on(*BATCHES)).lower(x).compile()


def run(code):
    code = f"import os, sys\nfrom redist._xla.compiling import no_xla_warnings\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


@pytest.fixture
def patient(monkeypatch):
    """The block waits a second for its sieve to end, which on a busy machine may take longer."""
    join = threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda thread, timeout=None: join(thread, 60))


def test_only_xlas_warnings_are_held_back_and_only_meanwhile(capfd, patient):
    with pytest.raises(KeyError), no_xla_warnings():
        os.write(2, b"half a ")
        compile_loudly()
        os.write(2, b"line")
        raise KeyError
    assert capfd.readouterr().err == "half a line"
    compile_loudly()
    assert WARNING in capfd.readouterr().err


def test_a_stack_trace_goes_with_its_entry(capfd, patient):
    entry = "E0101 03:55:02.800855   14072 status_macros.cc:58] INTERNAL: RET_CHECK failure\n"
    trace = "=== Source ===\n\n*** Begin stack trace ***\n\t_start\n*** End stack trace ***\n\n"
    other = "mine\nE0101 03:55:02.800855   14072 coordination_service.cc:58] gone\n"
    with no_xla_warnings():
        os.write(2, (entry + other + entry + trace + "too\n").encode())
    assert capfd.readouterr().err == other + "too\n"


def test_threads_may_leave_in_the_order_in_which_they_came(capfd, patient):
    before, inside, left = os.fstat(2), threading.Event(), threading.Event()

    def second():
        with no_xla_warnings():
            inside.set()
            left.wait()
            compile_loudly()
            os.write(2, b"kept\n" * 10**5)

    with no_xla_warnings():
        (thread := threading.Thread(target=second)).start()
        inside.wait()
    left.set()
    thread.join()
    assert capfd.readouterr().err == "kept\n" * 10**5
    assert os.path.samestat(before, os.fstat(2))


def test_a_process_that_is_started_meanwhile_keeps_its_stderr():
    late = "import os, sys; sys.stdin.read(); os.write(2, b'late')"
    start = f"subprocess.Popen([sys.executable, '-c', {late!r}], stdin=subprocess.PIPE)"
    done = run(f"import subprocess\nwith no_xla_warnings(): p = {start}\np.communicate()")
    assert (done.returncode, done.stderr) == (0, "late")


def test_the_last_words_of_a_process_are_not_lost():
    words = "F0101 03:54:58.302142   13716 spmd_partitioner.cc:3038] Check failed\n"
    done = run(f"with no_xla_warnings(): os.write(2, {words.encode()}); os.kill(os.getpid(), 9)")
    assert done.stderr == words


def test_stderr_may_be_closed_or_another_file_by_now():
    done = run(
        "sys.stderr = None; os.close(2)\n"
        "with no_xla_warnings(): file = open(sys.executable, 'rb')\n"
        "with no_xla_warnings(): print(file.fileno(), len(file.read(1)))"
    )
    assert done.stdout == "2 1\n"


def test_xla_is_only_louder_without_an_interpreter(capfd, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with no_xla_warnings():
        compile_loudly()
    assert WARNING in capfd.readouterr().err


def test_a_program_for_thousands_of_devices_is_tried_like_any_other():
    mesh = jax.sharding.AbstractMesh((512, 8), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=on("x", "y", mesh=mesh))
    lowered = jax.jit(jnp.matmul).trace(x, x).lower(lowering_platforms=("cpu",))
    assert not aborts.xla_aborts(lowered.compiler_ir())
