"""Which lowering a platform gets."""

from redist.backends.jax import gpu_xla
from redist.backends.jax.cpu_xla import CpuLowering
from redist.backends.jax.plain import Lowering
from redist.backends.jax.tpu_xla import TpuLowering
from redist.typesys.dtypes import DType


def lowering_for(platform: str, dtype: DType) -> Lowering:
    if platform == "cpu":
        return CpuLowering()
    if platform == "tpu":
        return TpuLowering()
    return Lowering() if gpu_xla.moves_as_it_is(dtype) else gpu_xla.GpuBitsLowering()
