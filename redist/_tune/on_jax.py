"""Racing on JAX's devices, in one process or under `jax.distributed`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from redist._api import redistribute
from redist._jax import agreement, request, shardings
from redist._tune.testbed import Run
from redist.backends.jax import compat, cpu_direct, program
from redist.synthesis import Options, Plan, tuning_plans
from redist.typesys import CustomLayout, Layout, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import not_for_jax, show
from redist.typesys.plan import check_problem

# None is whole tiles. CPUs like chunks that fit a cache; accelerators, few and large ones.
_SCRATCH_SIZES = {"cpu": (None, 2**23, 2**21, 2**19), "accelerator": (None, 2**28, 2**26, 2**24)}


class JaxTestbed:
    """Plans within one set of devices run on a stack of tiles, which holds uneven ones too."""

    def __init__(self, src: Any, dst: Any, dtype: Any, options: dict[str, Any]) -> None:
        element, chosen = (
            check_problem("tune", src, dst, dtype),
            Options.parse(**options).not_in_place("tune"),
        )
        if compat.is_staging():
            raise RedistError("tune times real runs, so call it outside jit and pass its plan in")
        _check_dtype(element)
        for name, end in (("src", src), ("dst", dst)):
            if isinstance(end, CustomLayout):
                raise not_for_jax(f"{name} = {show(end)}")
        source, self._target = src.to_jax(), dst.to_jax()
        devices = tuple(source.mesh.devices.flat)
        platform = devices[0].platform
        receivers = tuple(self._target.mesh.devices.flat)
        chosen = request.options_on(chosen, src.mesh, platform, devices, receivers)
        sizes: tuple[int | None, ...] = _SCRATCH_SIZES[
            "cpu" if platform == "cpu" else "accelerator"
        ]
        everyone = devices + receivers
        if chosen.direct:
            cpu_direct.check_devices(platform, everyone)
            cpu_direct.check_elements(element, bool(src.sums or dst.sums))
            sizes = ()  # it has no scratch
        self.plans = tuning_plans(src, dst, element, chosen, sizes)
        self.leads = jax.process_index() == 0
        if jax.distributed.is_initialized():
            share = agreement.Share(f"{element}{src} -> {dst}", everyone)
            agreement.Terms(self.plans, chosen, {0: share}).check(shardings.processes(everyone))
        self._stacked = set(src.mesh.order) == set(dst.mesh.order)
        if self._stacked:
            source = program.line(devices)
        shape = _stack_shape(src) if self._stacked else src.shape
        with compat.no_context():
            self._x = jax.jit(lambda: jnp.zeros(shape, element), out_shardings=source)()

    def load(self) -> list[Run]:
        runs: Iterable[Callable[[jax.Array], Any]]
        if self._stacked:
            with ThreadPoolExecutor() as pool:  # XLA compiles one while Python traces the next
                runs = pool.map(
                    jax.stages.Lowered.compile, (_lower(plan, self._x) for plan in self.plans)
                )
        else:
            runs = (
                functools.partial(redistribute, dst=self._target, plan=plan) for plan in self.plans
            )
        return [functools.partial(self._finish, run) for run in runs]

    def _finish(self, run: Callable[[jax.Array], Any]) -> object:
        return run(self._x).block_until_ready()

    def slowest(self, seconds: float) -> float:
        if jax.process_count() == 1:
            return seconds
        with compat.no_context():
            return float(multihost_utils.process_allgather(np.float32(seconds)).max())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._x.delete()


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


def _lower(plan: Plan, stack: Any) -> jax.stages.Lowered:
    with compat.no_context():
        return jax.jit(lambda x: program.run_stack(plan, x, stack.sharding)).lower(stack)
