"""Asks XLA what it would make of a module, without the user paying for the answer.

What XLA compiles here never runs, so its warnings are held back. And XLA aborts the process on
some reshards, so a program that may hold one goes to a child process first.
"""

from __future__ import annotations

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.interpreters.mlir import module_to_bytecode

from redist._pass import hlo, mlir
from redist._pass.mlir import Module
from redist.backends.jax import compat
from redist.typesys.subaxes import primes

# Neither changes which collectives a program has.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


class Cost(NamedTuple):
    """For one device."""

    traffic_bytes: int
    flops: float


@dataclass
class Probe:
    """For the user's `program`. On an abstract mesh there are no `devices`, and so no costs."""

    program: Module
    device_count: int
    devices: Sequence[Any]

    def cost(self, module: Module) -> Cost:
        with compat.no_xla_warnings():
            text, flops = compat.compile_module(module, self.devices, **_QUICKLY)
        return Cost(hlo.traffic_bytes(text), flops)

    @functools.cached_property
    def xla_aborts(self) -> bool:
        """Whether XLA, left to reshard the program by itself, would kill this process.

        Two aborts are known, and a program that can hold neither needs no child process. One is a
        failed check as XLA cuts 4 ways off a dimension split 6 x 4 ways, which takes axis sizes
        with different primes. The other is an FFT split n ways, if n does not divide its tiles.
        """
        n = self.device_count
        lengths = [mlir.shape(fft.result)[-1] for fft in mlir.find(self.program, "stablehlo.fft")]
        if len(set(primes(n))) < 2 and not any(m % n == 0 and m % n**2 for m in lengths):
            return False
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(self.device_count),
            "XLA_FLAGS": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        child = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _compile_input; _compile_input()"],
            input=module_to_bytecode(self.program),
            env=environment,
            capture_output=True,
            check=False,
        )
        return child.returncode == -signal.SIGABRT


def _compile_input() -> None:
    import resource  # only on Unix

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with compat.new_mlir_context():
        compat.compile_module(ir.Module.parse(sys.stdin.buffer.read()), jax.devices(), **_QUICKLY)
