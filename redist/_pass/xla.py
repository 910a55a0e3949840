"""Asks XLA what it would do with a module by itself, without the user paying for the answer.

The program that XLA compiles here may never run, so its warnings are held back. And XLA aborts
the process on some reshards, so a module that may hold one goes to a child process first.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from redist._jax import compat
from redist._pass import hlo, ops
from redist._pass.ops import Module
from redist.typesys.factors import primes

# Neither changes which collectives a program has.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


def traffic_bytes(module: Module, devices: Sequence[Any]) -> int:
    with compat.no_xla_warnings():
        return hlo.traffic_bytes(compat.compile_to_text(module, devices, **_QUICKLY))


def aborts_on(module: Module, device_count: int) -> bool:
    """Whether compiling `module` would kill this process.

    The known abort is a failed check when XLA cuts 4 ways off a dimension split 6 x 4 ways. It
    takes axes whose sizes have different primes, so other meshes need no child process.
    """
    if len(set(primes(device_count))) < 2:
        return False
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "XLA_FLAGS": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    child = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import _compile_input; _compile_input()"],
        input=ops.bytecode(module),
        env=environment,
        capture_output=True,
        check=False,
    )
    return child.returncode == -signal.SIGABRT


def _compile_input() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with compat.new_mlir_context():
        traffic_bytes(ir.Module.parse(sys.stdin.buffer.read()), jax.devices())
