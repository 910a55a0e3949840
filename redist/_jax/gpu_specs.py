"""NVIDIA's GPUs, as XLA's compiler needs them described.

The figures are those of `xla/backends/gpu/target_config/specs/` in openxla/xla (Apache-2.0), as of
JAX 0.12.1, with memory and its bandwidth rounded. The CUDA plugin holds them too, but has no call
that looks one up.
"""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    kind: str
    capability: int  # 90 is compute capability 9.0
    cores: int
    clock_ghz: float
    memory_mb: int
    memory_gb_per_s: int
    l2_kib: int
    nvlinks: int = 0  # where XLA gives them
    rack: int = 0  # the most GPUs that NVLink joins across hosts


GPUS = {
    "p100": GpuSpec("Tesla P100-SXM2-16GB", 60, 56, 1.4805, 17_067, 732, 4096, 4),
    "v100": GpuSpec("Tesla V100-SXM2-16GB", 70, 80, 1.53, 16_936, 898, 6144, 6),
    "a100": GpuSpec("NVIDIA A100-SXM4-80GB", 80, 108, 1.41, 85_100, 2039, 40_960),
    "a100-40gb": GpuSpec("NVIDIA A100-SXM4-40GB", 80, 108, 1.41, 42_299, 1555, 40_960),
    "a100-pcie": GpuSpec("NVIDIA A100 80GB PCIe", 80, 108, 1.1105, 79_050, 2039, 40_960),
    "a6000": GpuSpec("NVIDIA RTX A6000", 86, 84, 1.8, 51_041, 768, 6144),
    "h100": GpuSpec("NVIDIA H100 80GB HBM3", 90, 132, 1.98, 84_943, 3352, 51_200, 18),
    "h100-pcie": GpuSpec("NVIDIA H100 PCIe", 90, 114, 1.755, 84_943, 2039, 51_200),
    "h200": GpuSpec("NVIDIA H200 141GB HBM3e", 90, 132, 1.98, 151_398, 4800, 51_200, 18),
    "b200": GpuSpec("NVIDIA B200", 100, 148, 1.965, 191_503, 7672, 129_536, 18),
    "b300": GpuSpec("NVIDIA B300", 103, 148, 2.032, 287_416, 7672, 129_536, 18),
    "gb200": GpuSpec("NVIDIA GB200", 100, 152, 2.062, 197_898, 7928, 132_352, 18, 72),
    "gb300": GpuSpec("NVIDIA GB300", 103, 152, 2.07, 297_021, 7928, 132_352, 18, 72),
    "rtx-pro-6000": GpuSpec("NVIDIA RTX PRO 6000 Blackwell", 120, 188, 2.6, 103_079, 1792, 131_072),
}

# By capability. For a core: FPUs, threads and KiB of shared memory; then the KiB for one block.
_CORES = {
    60: (64, 2048, 64, 48),
    70: (64, 2048, 96, 96),
    80: (64, 2048, 164, 163),
    86: (128, 1536, 100, 99),
    90: (128, 2048, 228, 227),
    100: (128, 2048, 228, 227),
    103: (128, 2048, 228, 227),
    120: (128, 1536, 128, 99),
}


def target_config(gpu: GpuSpec) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = divmod(gpu.capability, 10)
    fpus, threads, shared_kib, block_kib = _CORES[gpu.capability]
    features = "ACCELERATED_FEATURES" if major in (9, 10) else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        dnn_version_info {{ major: 9 minor: 22 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            name: "{gpu.kind}"
            cuda_compute_capability {{
                major: {major} minor: {minor} feature_extension: {features}
            }}
            core_count: {gpu.cores}
            fpus_per_core: {fpus}
            clock_rate_ghz: {gpu.clock_ghz}
            device_memory_size: {gpu.memory_mb * 10**6}
            memory_bandwidth: {gpu.memory_gb_per_s * 10**9}
            l2_cache_size: {gpu.l2_kib * 1024}
            device_interconnect_info {{ active_links: {gpu.nvlinks} }}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {threads}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {block_kib * 1024}
            shared_memory_per_core: {shared_kib * 1024}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
