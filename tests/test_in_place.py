"""Plans with `strategy="in_place"`: their figures, their proofs and their files."""

import dataclasses
import itertools
import json
from unittest import mock

import numpy as np
import pytest

import redist
from benchmarks.problems import mesh_of, of_one_size, random_problems
from redist import Layout, Mesh, Plan, RedistError
from redist.typesys import memory
from redist.typesys.in_place import Pages

MESH = Mesh({"x": 4, "y": 2})
ROWS, COLUMNS = (Layout(MESH, (8 * 10007, 16), s) for s in ([("x", "y")], [None, ("x", "y")]))


def planned(src=ROWS, dst=COLUMNS, **options):
    return redist.plan(src, dst, "float32", strategy="in_place", **options)


@pytest.mark.parametrize("mesh", ["2x2x2", "4x6"])
def test_random_plans_keep_a_sixteenth_and_are_proved_and_saved(mesh):
    for each in itertools.islice(of_one_size(random_problems(mesh_of(mesh), 99, 2**28)), 4):
        plan = planned(each.src, each.dst)
        assert 0 < plan.temp_bytes <= each.tile_bytes / 16
        redist.verify(plan)
        assert Plan.from_json(plan.to_json()) == plan


def test_the_peak_is_shown_and_only_such_a_file_needs_version_4():
    plan, usual = planned(), redist.plan(ROWS, COLUMNS, "float32")
    assert f"({1 + plan.temp_bytes / plan.peak_tile_bytes:.2f} tiles)" in str(plan)
    assert json.loads(plan.to_json())["version"] == 4
    assert "in_place" not in usual.to_json() and "in place" not in str(usual)


def test_an_empty_array_needs_no_room_for_swaps():
    plan = planned(Layout(MESH, (0, 9), [None, "x"]), Layout(MESH, (0, 9), ["x"]))
    assert plan.steps and memory.swapped(plan.steps, plan.schedule) == 0


def test_the_least_budget_can_be_met():
    with pytest.raises(RedistError, match="too little") as refusal:
        planned(max_temp_bytes=0)
    assert planned(max_temp_bytes=refusal.value.least).temp_bytes == refusal.value.least


def test_uneven_tiles_make_use_of_their_budget():
    mesh, shape = Mesh({"x": 3}), (8, 906, 37)
    src, dst = (Layout(mesh, shape, s, split="balanced") for s in ([None, "x"], [None, None, "x"]))
    assert 2**14 < planned(src, dst, max_temp_bytes=2**15).temp_bytes <= 2**15


def test_pencils_on_many_ranks_are_one_exchange():
    mesh, shape = Mesh({"r": 128, "c": 256}), (4099, 4099, 4099)
    src, dst = (Layout(mesh, shape, s, split="balanced") for s in (["r", "c"], ["r", None, "c"]))
    plan = planned(src, dst)
    assert plan.traffic_bytes == plan.lower_bound_bytes
    assert plan.temp_bytes <= plan.peak_tile_bytes / 16


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda order, shifts: [order], "ends at element"),
        (lambda order, shifts: [shifts], "ends at element"),
        (lambda order, shifts: [order, np.roll(shifts, 9, 0)], "over another"),
        (lambda order, shifts: [order[1:], shifts], "over another"),
        (lambda order, shifts: [shifts, order], "where none starts|over another"),
    ],
)
def test_wrong_moves_of_pages_are_refuted(spoil, message):
    plan = planned()
    wrong = spoil(*Pages.of(plan.steps, plan.schedule.chunk).moves())
    with (
        mock.patch.object(Pages, "moves", lambda _: wrong),
        pytest.raises(RedistError, match=message),
    ):
        redist.verify(plan)


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        (ROWS, Layout(MESH, ROWS.shape, ["x"]), "needs tiles of one size"),
        (ROWS, Layout(Mesh({"x": 8}, range(1, 9)), ROWS.shape, ["x"]), "needs the same devices"),
        (Layout(MESH, (8,), ["x"], unreduced=["y"]), Layout(MESH, (8,), ["x"]), "partial sums"),
        (ROWS, redist.CustomLayout.with_halo(ROWS, 1), "custom layouts"),
        (Layout(MESH, (9, 8), ["x", "y"]), Layout(MESH, (9, 8), ["y", "x"]), "dimension 0 in two"),
    ],
)
def test_other_layouts_are_refused(src, dst, message):
    with pytest.raises(RedistError, match=message):
        planned(src, dst)


def test_a_chunk_that_is_not_contiguous_is_refused():
    with pytest.raises(RedistError, match="contiguous in its block"):
        dataclasses.replace(plan := planned(), schedule=plan.schedule._replace(chunk=(5, 1)))
