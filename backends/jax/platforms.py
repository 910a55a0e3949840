"""Which lowering a platform gets."""

from redist.backends.jax.bits import BitsLowering
from redist.backends.jax.cpu_xla import CpuLowering
from redist.backends.jax.plain import Lowering
from redist.backends.jax.tpu_xla import TpuLowering
from redist.typesys import dtypes
from redist.typesys.dtypes import DType

# XLA's GPU compiler widens some other narrow types for a collective, and refuses others.
_NATIVE_ON_GPU = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def lowering_for(platform: str, dtype: DType) -> Lowering:
    if platform == "cpu":
        return CpuLowering()
    if platform == "tpu":
        return TpuLowering()
    native = dtype.name in _NATIVE_ON_GPU or not dtypes.narrow(dtype)
    return Lowering() if native else BitsLowering()
