"""Eight simulated CPU devices, XLA's warnings, quick compilation, seeds, and the quick sample."""

import os
import re
import socket
import zlib
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Some tests need XLA's warnings and others need silence, so logging is as JAX has it by default.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"
os.environ.pop("JAX_LOGGING_LEVEL", None)

# What only `--full` runs, as patterns that are searched for in "file::test[case]". Every feature
# and every back end must keep a test that is not listed.
ONLY_IN_FULL = [
    "test_benchmark_steps::test_a_searched_step.*(llama|experts|spectral|unet)",
    "test_cli_explain::test_the_tests_see_warnings",
    r"test_docs::test_a_pages_code_runs\[docs/",
    r"test_halos::test_random.*\[[1-9]",
    r"test_jax_bits::.*\[(?!bfloat16|float4|.*other devices)",  # two dtypes go every way
    "test_jax_examples::test_(weight_sync|fused_sampler)",
    "test_jax_examples::test_particle_mesh",
    r"test_jax_in_place::test_random.*\[(?![01]\])",
    r"test_jax_halos::test_(random.*\[(\d\d|[2-9])|gradients.*\[(?!auto-jit)|leaves|it_is_exp)",
    r"test_jax_halos::test_(every_bit.*\[(?!bfloat16)|a_sum.*bfloat16|.*scan\[expl|a_budget.*add)",
    r"test_jax_storage::test_(random.*(\[\d\d|-[2-5])|each_library\[through devices-(zarr|tens))",
    r"test_jax_via::test_(random.*\[.*[1-9]\]|ten.*\[(?!fuse|pad the))",
    r"test_mpi::.*\[[68]\b",  # ranks
    r"test_mpi::.*\[3-\w+\.random_problems",  # which also run on 2 and 4
    "test_mpi::.*(anywhere_in_a_call|anywhere_in_tune)",
    r"test_mpi::.*(\[4-via\.|dealiased)",
    "test_package::test_the_source_distribution",
    r"test_pass_advice::test_(the_first.*\[(?!missing)|two_faults|it_outlives|a_file|a_copy)",
    r"test_pass_edits::test_an_edit.*\[(?!scanned-jax.checkpoint)",
    "test_pass_memory::test_(the_least.*donated0|without_a_limit.*sizes[12])",
    r"test_pass_operations::test_an_fft_of_several_dimensions.*\[(2-D|real)",
    r"test_pass_programs::test_a_benchmark.*\[(3-D FFT|mixture of experts|transformer step)",
    r"test_pass_programs::test_on_2_to_24_devices.*\[(?!100)",
    "test_pass_programs::test_the_example",
    "test_pass_search::test_(layers_that|the_persistent|columns_are.*-16-)",
    r"test_pass_search::test_the_process_survives\[(?!pencils)",
    r"test_pass_search::test_(a_reshape_of|results_without).*\[(?!unfuse|top_k)",
    r"test_pass_spectra::test_a_resized.*\[(?!both sides|real, odd|padding used)",
    "test_pass_spectra::test_a_dealiased",
    r"test_pass_stencils::test_(?!a_stencil.*\[star-shape0|ghost_cells_keep)",
    "test_pass_suggest::test_(the_least|a_large|explicit.*False|random_keys.*(PRNG|lambda))",
    r"test_verify::test_large_meshes.*\[mesh[12]",
    r"test_via_host::test_random_chains.*\[(?!0-)",
    r"test_via_p(ieces|lans)::.*\[[2-9]\d\]",  # seeds
]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every test and every case, as in CI")


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        max_examples=100 if config.getoption("full") else 25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if config.getoption("full"):
        return
    tests = defaultdict(list)
    for item in items:
        name = f"{item.path.stem}::{item.name}"
        if not any(re.search(pattern, name) for pattern in ONLY_IN_FULL):
            tests[item.path.stem, item.originalname].append(item)
    kept = set()
    for (file, _), cases in tests.items():
        compiles = file.startswith(("test_jax_", "test_pass_"))
        kept.update(covering(cases) if compiles else cases)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def covering(cases):
    """A few cases of one test, among which each row of each of its `parametrize` marks occurs."""

    def rows(case):
        names = (mark.args[0] for mark in case.iter_markers("parametrize"))
        names = (re.findall(r"\w+", str(each)) for each in names)
        return {(*each, *(id(case.callspec.params[name]) for name in each)) for each in names}

    # In their own order, most of the rows of a long mark would meet the first of a short one.
    left = {case: rows(case) for case in sorted(cases, key=lambda c: zlib.crc32(c.name.encode()))}
    while left:
        yield (best := max(left, key=lambda case: len(left[case])))
        left = {case: new for case, its in left.items() if (new := its - left[best])}


@pytest.fixture
def port():
    """A port for JAX's coordinator. While it is bound here, the kernel gives it to nobody else."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Skip LLVM's optimizations. On a CPU, XLA's program and its buffers stay what they are."""
    import jax

    optimized = request.node.get_closest_marker("optimized") or request.path.parent.name == "gpu"
    jax.config.update("jax_disable_most_optimizations", not optimized)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
