"""Ghost cells both ways, without MPI: filling and adding against NumPy."""

import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import redist
from redist import CustomLayout, Layout, Mesh, Plan, RedistError
from redist.backends import reference
from redist.typesys.transfers import Transfers
from tests.command import DATA
from tests.halos import random_move

GRID = Layout(Mesh({"x": 2, "y": 2}), (6, 8), ("x", "y"))
STAR = CustomLayout.with_halo(GRID, [(1, 2), 1], [True, False], corners=False, clip=True)


@pytest.mark.parametrize("op", ["copy", "add"])
@pytest.mark.parametrize("batch", range(4))
def test_random_moves_equal_numpy(batch, op):
    for seed in range(50 * batch, 50 * batch + 50):
        src, dst, given, wanted = random_move(np.random.default_rng(seed), 6, op)
        plan = redist.plan(src, dst, "f8", op=op)
        for device, tile in reference.run(plan, given).items():
            np.testing.assert_array_equal(tile, wanted[device], f"{seed}: {plan!r}", strict=True)
        assert Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))
        assert plan.as_exchange().op == plan.op
        redist.verify(plan)
        assert sum(plan.sent().values()) == sum(plan.received().values())
        assert plan.lower_bound_bytes <= plan.traffic_bytes and "exchange" in str(plan)
        ElementTree.fromstring(plan._repr_svg_())


def test_a_sum_starts_from_the_owner_and_goes_on_in_the_order_of_the_tiles():
    line = Layout(Mesh({"x": 3}), (3,), ["x"])
    plan = redist.plan(CustomLayout.with_halo(line, 1), line, "f4", op="add")
    for owner, first, last, want in (2**24, 1, -(2**24), 0), (2**24, -(2**24), 1, 1):
        tiles = np.float32([[0, 0, first], [0, owner, 0], [last, 0, 0]])
        assert reference.run(plan, dict(enumerate(tiles)))[1] == want


def test_a_saved_sum_opens_and_older_plans_keep_their_version():
    """The file must open for good: never write it again."""
    text = (DATA / "ghosts.v4.json").read_text()
    plan = Plan.from_json(text)
    cyclic = CustomLayout.block_cyclic((6, 8), 2, (2, 2), ranks=[5, 1, 0, 2])
    assert (plan.src, plan.dst, plan.op, plan.to_json()) == (STAR, cyclic, "add", text)
    plain = CustomLayout.with_halo(GRID, [(1, 1), 2], True, clip=True)
    for src, op, version in (plain, "copy", 3), (plain, "add", 4), (STAR, "copy", 4):
        assert json.loads(redist.plan(src, GRID, "f4", op=op).to_json())["version"] == version


def test_block_cyclic_deals_to_the_given_ranks():
    ranks, how = [5, 1, 0, 2], ((7, 9), 2, (2, 2), (1, 0), "F")
    moved, plain = CustomLayout.block_cyclic(*how, ranks), CustomLayout.block_cyclic(*how)
    assert list(map(moved.index, ranks)) == list(map(plain.index, range(4)))
    tiles = {d: np.full(plain.local_shape(d), d) for d in range(4)}
    redist.verify(plan := redist.plan(plain, moved, int))
    assert {rank: tile.max() for rank, tile in reference.run(plan, tiles).items()} == dict(
        zip(ranks, range(4), strict=True)
    )


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda table: table.select(np.arange(len(table.adds) - 1)), "lacks .* an addend"),
        (lambda table: table.select(np.r_[: len(table.adds), -1]), "gets an element twice"),
        (lambda table: table._replace(adds=table.adds & False), "writes over an addend"),
        (lambda table: table._replace(sender=table.sender ^ table.adds), "other indices|outside"),
    ],
)
def test_a_wrong_sum_is_refuted(monkeypatch, mutate, message):
    plan, right = redist.plan(STAR, GRID, "f4", op="add"), Transfers.of
    monkeypatch.setattr(Transfers, "of", lambda *a, **k: mutate(right(*a, **k)))
    with pytest.raises(RedistError, match=message):
        redist.verify(plan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CustomLayout.with_halo(GRID, [(1, 2, 3), 1]), r"give one width, or \(before"),
        (lambda: CustomLayout.with_halo(GRID, [1, (1, -1)]), r"widths\[1\] must be an integer"),
        (lambda: CustomLayout.with_halo(GRID, 1, corners=[True]), "corners must be True or False"),
        (lambda: CustomLayout.with_halo(GRID, 1, clip=[True]), "clip, .* each of 2 dimensions"),
        (lambda: CustomLayout.block_cyclic((6,), 2, 2, ranks=[1]), r"ranks is \[1\], for a grid"),
        (lambda: redist.plan(STAR, GRID, "f4", op="max"), "op must be one of"),
        (lambda: redist.plan(STAR, GRID, "S3", op="add"), "needs a dtype of numbers"),
        (lambda: redist.plan(STAR, GRID, "f4", op="add", max_temp_bytes=0), "the least that"),
        (lambda: redist.plan(STAR, GRID, "f4", op="add", via=abs), "excludes via"),
        (lambda: redist.plan(GRID, STAR, "f4", via=abs), "via fills corners"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RedistError, match=message):
        call()
