"""Racing on JAX's devices, in one process or under `jax.distributed`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from redist._api import redistribute
from redist._jax import agreement, request, shardings
from redist._tune.testbed import Run, Testbed
from redist.backends.jax import compat, cpu_direct, program
from redist.synthesis import Options, tuning_plans
from redist.typesys import CustomLayout, Layout, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import not_for_jax, show
from redist.typesys.plan import check_problem

# None is whole tiles. CPUs like chunks that fit a cache; accelerators, few and large ones.
_CPU_SCRATCH_SIZES = None, 2**23, 2**21, 2**19
_ACCELERATOR_SCRATCH_SIZES = None, 2**28, 2**26, 2**24


@contextmanager
def testbed(src: Any, dst: Any, dtype: Any, options: dict[str, Any]) -> Iterator[Testbed]:
    """Plans within one set of devices run on a stack of tiles, which holds uneven ones too."""
    element = check_problem("tune", src, dst, dtype)
    chosen = Options.parse(**options).not_in_place("tune")
    if compat.is_staging():
        raise RedistError("tune times real runs, so call it outside jit and pass its plan in")
    _check_dtype(element)
    for name, end in (("src", src), ("dst", dst)):
        if isinstance(end, CustomLayout):
            raise not_for_jax(f"{name} = {show(end)}")
    source, target = src.to_jax(), dst.to_jax()
    devices, receivers = (tuple(end.mesh.devices.flat) for end in (source, target))
    platform, everyone = devices[0].platform, devices + receivers
    chosen = request.options_on(chosen, src.mesh, platform, devices, receivers)
    sizes = _CPU_SCRATCH_SIZES if platform == "cpu" else _ACCELERATOR_SCRATCH_SIZES
    if chosen.direct:
        cpu_direct.check_devices(platform, everyone)
        cpu_direct.check_elements(element, bool(src.sums or dst.sums))
    plans = tuning_plans(src, dst, element, chosen, () if chosen.direct else sizes)
    if jax.distributed.is_initialized():
        share = agreement.Share(f"{element}{src} -> {dst}", everyone)
        agreement.Terms(plans, chosen, {0: share}).check(shardings.processes(everyone))
    stacked = set(src.mesh.order) == set(dst.mesh.order)
    shape, source = (_stack_shape(src), program.line(devices)) if stacked else (src.shape, source)
    with compat.no_context():
        x = jax.jit(lambda: jnp.zeros(shape, element), out_shardings=source)()

    def load() -> list[Run]:
        if not stacked:
            runs = [partial(redistribute, dst=target, plan=plan) for plan in plans]
            return [partial(_finish, run, x) for run in runs]
        # Called through `jit`, as JAX 0.10's `Compiled` refuses all arrays of types under a byte.
        jitted = [jax.jit(partial(program.run_stack, plan, where=source)) for plan in plans]
        with compat.no_context(), ThreadPoolExecutor() as pool:  # XLA compiles as Python traces
            list(pool.map(jax.stages.Lowered.compile, (run.lower(x) for run in jitted)))
        return [partial(_finish, run, x) for run in jitted]

    try:
        yield Testbed(plans, jax.process_index() == 0, load, _slowest)
    finally:
        x.delete()


def _finish(run: Callable[[jax.Array], Any], x: jax.Array) -> object:
    with compat.no_context():
        return run(x).block_until_ready()


def _slowest(seconds: float) -> float:
    if jax.process_count() == 1:
        return seconds
    with compat.no_context():
        return float(multihost_utils.process_allgather(np.float32(seconds)).max())


def _check_dtype(dtype: DType) -> None:
    try:
        held = jax.typeof(np.zeros((), dtype)).dtype == dtype
    except TypeError:
        held = False
    if not held:
        raise RedistError(
            f"JAX holds no arrays of dtype {dtype} here; 64-bit types need jax_enable_x64, and "
            "comm= tunes for MPI"
        )


def _stack_shape(layout: Layout) -> tuple[int, ...]:
    """All tiles, one after the other along their first dimension."""
    return (layout.mesh.size * math.prod(layout.tile_shape[:1]), *layout.tile_shape[1:])
