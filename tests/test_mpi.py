"""The MPI back end and front end, under a real mpirun.

The checks are the functions in tests/on_mpi/. Starting ranks takes longer than most checks do, so
one launch runs all of those for its number of ranks, and each test looks up its own outcome.
"""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mpirun import ROOT, mpirun

ALONE = ["values.random_problems", "values.one_shot_calls"]
CUSTOM = [
    "custom.custom_layouts",
    "custom.halos_in_place",
    "custom.random_halos_both_ways",
    "custom.halos_both_ways_in_place",
    "custom.overlapping_tiles_are_added",
    "custom.ghost_cells_are_added_beside_partial_sums",
]
ANYWHERE = [*ALONE, "in_place.random_problems"]
CHECKS = {
    1: [
        *ALONE,
        *CUSTOM,
        "values.scalars_and_empty_arrays",
        "trees.structure_is_kept",
        "arrays.overlaps_are_found_exactly",
        "arrays.fields_of_one_array_are_not_compared_in_pairs",
    ],
    2: [
        *ANYWHERE,
        *CUSTOM,
        "custom.custom_layouts_in_any_views",
        "steps.requests_and_fields",
        "custom.ghost_cells_are_added_in_any_views",
        "custom.faces_go_with_their_blanks",
        "custom.bad_sums_are_refused_everywhere",
        "custom.long_halos_are_split_alike",
        "custom.large_faces_wrap_within_a_tile",
        "steps.a_checked_move_lets_arrays_be_resized",
        "steps.bindings_do_not_grow_with_the_tile",
        "steps.a_request_waits_for_nobody",
        "steps.a_started_sum_goes_on_whatever_its_rank_does",
        "steps.an_error_in_the_background_reaches_the_caller",
        "steps.an_error_does_not_wait_for_a_request",
        "steps.fields_share_one_message_and_no_vote",
        "steps.local_checks_raise_locally",
        "steps.remembered_calls_hold_no_array_and_go_stale_safely",
        "arrays.any_exporter_on_the_host",
        "arrays.an_exported_out_is_filled_or_refused",
        "arrays.tiles_in_any_order",
        "arrays.column_major_tiles_are_not_transposed",
        "custom.a_halo_update_keeps_its_budget",
        "custom.bookkeeping_keeps_the_budget",
        "custom.custom_layouts_are_tuned",
        "values.every_dtype",
        "values.sums_of_every_dtype",
        "values.a_large_sum_in_unequal_shares",
        "values.equal_dtypes_choose_alike",
        "values.any_views",
        "values.scalars_and_empty_arrays",
        "values.messages_are_split_at_the_limit",
        "refusals.bad_tiles",
        "refusals.bad_outputs",
        "refusals.bad_arguments",
        "values.methods_give_way_to_what_the_system_allows",
        "values.the_strategy_direct_is_an_exchange",
        "values.large_messages_are_posted_if_all_tiles_are_in_order",
        "values.a_mesh_keeps_the_spec",
        "resources.user_messages_are_left_alone",
        "resources.nothing_leaks",
        "resources.an_interrupted_call_keeps_its_arrays",
        "resources.jax_is_not_imported",
        "trees.structure_is_kept",
        "trees.a_leaf_in_place_gets_its_own_memory",
        "trees.mismatches_name_the_path",
        "trees.donation_frees_each_source",
        "trees.out_is_filled_in_place",
        "trees.a_refused_out_is_not_written",
        "tuning.ranks_agree_on_a_plan_that_runs",
        "tuning.refusals",
        "failures.anywhere_in_prepare",
        "failures.anywhere_in_tune",
        "failures.errors_that_cannot_be_printed_or_sent",
        "failures.a_donated_tree_says_how_far_it_came",
        "failures.a_refusal_leaves_a_donated_tree_whole",
        "systems.page_sizes_differ",
        "systems.one_rank_cannot_yield",
        "systems.as_on_windows",
        "systems.the_collector_makes_no_mpi_call",
        "in_place.refusals_touch_nothing",
        "storage.paths_need_no_jax",
        "storage.unused_corners_stay_zero",
        "storage.each_field_of_a_record_has_its_byte_order",
        "storage.errors_reach_every_rank",
        "storage.buffers_keep_the_budget_at_any_size",
        # These import JAX, so they come after the check that nothing else does.
        "via.a_donated_source_goes_after_its_last_use",
        "via.random_chains",
        "via.what_is_none_in_x_and_src_is_no_leaf",
        "via.repeated_calls_are_cached",
        "via.refusals_reach_every_rank",
        "via.ranks_must_order_their_leaves_alike",
        "via.a_reshape_copies_a_tile_only_without_a_budget",
    ],
    3: [
        *ANYWHERE,
        "values.large_messages_are_posted_if_all_tiles_are_in_order",
        "values.addends_keep_their_order_when_they_take_turns",
        "refusals.disagreements",
        "refusals.wrong_communicator",
        "trees.other_meshes",
        "trees.idle_ranks",
        "failures.anywhere_in_a_call",
        "systems.communicators_run_out",
        "storage.random_layouts",
        "storage.partial_sums",
        "in_place.a_result_is_a_view_of_its_source",
        "in_place.a_permute_touches_only_the_tiles_that_move",
        "in_place.the_peak_is_the_plans",
        "in_place.fields_go_there_and_back_in_one_budget",
    ],
    4: [
        *ANYWHERE,
        "values.sums_of_every_dtype",
        *CUSTOM,
        "steps.requests_and_fields",
        "steps.requests_complete_in_any_order",
        "values.targets_gain_unreduced_axes",
        "values.two_nodes",
        "resources.temporaries_keep_the_budget",
        "resources.a_call_keeps_a_budget_that_xla_could_not",
        "resources.a_plans_chunks_are_the_ones_that_run",
        "resources.traffic_is_the_plans",
        "via.real_conversions_are_exact_and_at_the_bound",
        "via.conversions_go_chunk_by_chunk",
        "via.many_random_chains",
        "via.temporaries_keep_the_budget",
        "storage.a_restart_file_goes_from_four_ranks_to_three",
        "storage.random_chains",
    ],
    6: [*ANYWHERE, "custom.custom_layouts", "values.sums_are_added_in_the_order_of_their_axis"],
    8: ANYWHERE,
}


@pytest.fixture(scope="session")
def launch(request):
    """Runs the checks that are selected for a number of ranks, or all of them if none is."""
    selected = {item.name for item in request.session.items}

    @functools.cache
    def run(ranks):
        checks = [each for each in CHECKS[ranks] if f"test_on_ranks[{ranks}-{each}]" in selected]
        return mpirun(ranks, "-m", "tests.on_mpi", *checks or CHECKS[ranks], timeout=400)

    return run


def of_launch(ranks, *others):
    """Keeps a launch's tests on one worker, or each would launch again."""
    return pytest.param(ranks, *others, marks=pytest.mark.xdist_group(f"{ranks} ranks"))


@pytest.mark.parametrize(("ranks", "check"), [of_launch(n, c) for n in CHECKS for c in CHECKS[n]])
def test_on_ranks(launch, ranks, check):
    output = launch(ranks).stdout
    assert f"passed {check} " in output, output


@pytest.mark.parametrize("ranks", [of_launch(n) for n in CHECKS])
def test_the_job_ends_cleanly_and_in_silence(launch, ranks):
    """MPICH reports handles that are still allocated when it finalises."""
    result = launch(ranks)
    assert result.returncode == 0, result.stdout
    assert all(line.startswith("passed") for line in result.stdout.splitlines()), result.stdout


def test_a_check_that_fails_on_one_rank_is_reported():
    result = mpirun(2, "-m", "tests.on_mpi", "support.fails_on_the_last_rank")
    assert result.returncode != 0
    assert "passed" not in result.stdout


def test_a_program_may_start_and_end_mpi_by_itself():
    result = mpirun(2, "-m", "tests.on_mpi.lifetime")
    assert result.returncode == 0 and result.stdout.count("passed") == 2, result.stdout
    assert "persistent request" not in result.stdout


@pytest.mark.parametrize(("when", "calls"), [("used", 3), ("unused", 2), ("finalized", 3)])
def test_moves_run_in_exit_handlers_and_leave_nothing(when, calls):
    result = mpirun(2, "-m", "tests.on_mpi.exiting", when)
    assert (result.returncode, result.stdout.split()) == (0, ["passed"] * 2 * calls), result.stdout


def test_a_job_that_is_killed_during_set_up_leaves_no_file(tmp_path):
    report = tmp_path / "report"
    # Open MPI leaves files of its own.
    env = {"REPORT": str(report), "OMPI_MCA_btl_sm_backing_directory": str(tmp_path)}
    result = mpirun(2, "-m", "tests.on_mpi", "systems.killed_while_sharing_memory", env=env)
    assert result.returncode not in (0, 124), result.stdout
    shared = Path(report.read_text())
    assert shared.parent == Path("/dev/shm").resolve() and not shared.exists()


def test_the_fft_example_equals_numpys():
    result = mpirun(4, "examples/fft_mpi.py", "--shape", 9, 7, 10)
    assert result.returncode == 0, result.stdout
    assert "FFT of (9, 7, 10) on p=2, q=2 equals numpy.fft.fftn" in result.stdout


def test_the_dealiased_example_equals_numpys():
    result = mpirun(4, "examples/dealiased_fft_mpi.py", "--shape", 9, 7, 10)
    assert result.returncode == 0, result.stdout
    assert "square of (9, 7, 10) on p=2, q=2 equals NumPy's" in result.stdout


def test_a_rank_sets_up_dealiased_pencils_among_32768_alone():
    """A list of all ranks' messages would be past the limit, and refused."""
    command = "-m", "benchmarks.mpi_scale", "--ranks", "32768", "--only", "dealiased pencils"
    output = subprocess.check_output([sys.executable, *command], cwd=ROOT, text=True)
    assert "| dealiased pencils | all_to_all |" in output


def test_the_heat_example_equals_the_same_steps_on_one_rank():
    result = mpirun(4, "examples/heat_mpi.py", "--shape", 23, 18, "--steps", 30)
    assert result.returncode == 0, result.stdout
    assert "30 steps of (23, 18) on y=2, x=2 equal those of one process" in result.stdout
