"""Custom layouts, without MPI: what they mean, their plans, files and pictures, and refusals."""

import itertools
import pickle
import re
from collections import Counter
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import redist
from redist import CustomLayout, Layout, Mesh, Plan, RedistError
from redist.backends import reference
from redist.testing import assert_redistributes, custom_layouts, layouts
from redist.testing._oracle import places, scatter
from redist.typesys import limits
from redist.typesys.text.pictures import terminal
from redist.typesys.text.printing import stages
from redist.typesys.transfers import Transfers
from tests.budget import examples

S = np.s_
MESH = Mesh({"x": 2, "y": 2})
GRID = Layout(MESH, (6, 8), ("x", "y"))
CYCLIC = CustomLayout.block_cyclic((6, 8), (2, 3), (2, 2))


@st.composite
def problems(draw):
    custom = draw(custom_layouts(max_devices=8, max_rank=3))
    meshes = layouts(shape=custom.shape, max_devices=8, uneven=True, unreduced=True)
    other = draw(custom_layouts(custom.shape, max_devices=8) | meshes | st.just(custom))
    return draw(st.permutations([custom, other]))


def run(plan, whole):
    tiles = {device: whole[plan.src.index(device)] for device in plan.src.mesh.devices}
    return reference.run(plan, tiles)


@examples(250)
@given(problems())
def test_every_plan_runs_verifies_comes_back_and_draws(problem):
    plan = redist.plan(*problem, "float32")
    assert_redistributes(lambda tiles, src, dst: reference.run(plan, tiles), *problem)
    redist.verify(plan)
    assert Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))
    ElementTree.fromstring(plan._repr_svg_())
    assert plan.lower_bound_bytes <= plan.traffic_bytes and "exchange" in str(plan)


@examples(150)
@given(problems().filter(lambda ends: not (ends[0].sums or ends[1].sums)))
def test_traffic_is_what_a_device_lacks_and_the_bound_counts_it_once(problem):
    src, dst = problem
    plan = redist.plan(src, dst, "int8")
    table = Transfers.of(*plan.steps)
    have, received, least = places(src, ghosts=False), Counter(), Counter()
    for device in dst.mesh.devices:
        ids = np.arange(np.prod(src.shape)).reshape(src.shape)
        wanted = (tile := scatter(dst, [ids + 1])[device])[tile > 0] - 1
        held = ids[np.ix_(*(side[side >= 0] for side in have[device]))] if device in have else []
        lacking = wanted[~np.isin(wanted, held)]
        received[device], least[device] = lacking.size, np.unique(lacking).size
        assert table.size[(table.receiver == device) & ~table.local].sum() == lacking.size
    assert (plan.traffic_bytes, plan.lower_bound_bytes) == (
        max(received.values()),
        max(least.values()),
    )
    assert plan.optimal == (plan.traffic_bytes == plan.lower_bound_bytes)


@examples(100)
@given(problems())
def test_each_device_lists_its_own_rows_of_the_table_pair_by_pair(problem):
    for step in redist.plan(*problem, "int8").steps:
        table = Transfers.of(step)
        for device in {*step.before.mesh.devices, *step.after.mesh.devices}:
            own = list(Transfers.of(step, device).rows())
            assert sorted(own) == sorted(table.around(device).rows())
            pairs = [pair for pair, _ in itertools.groupby(row[:2] for row in own)]
            assert len(set(pairs)) == len(pairs)


@given(custom_layouts())
def test_an_index_selects_the_tile_and_makes_the_layout_again(layout):
    whole = np.arange(np.prod(layout.shape)).reshape(layout.shape)
    again = CustomLayout(layout.shape, {d: layout.index(d) for d in layout.mesh.devices})
    for device, sides in places(layout).items():
        assert layout.local_shape(device) == tuple(map(len, sides))
        tile = whole[np.ix_(*(side[side >= 0] for side in sides))]
        assert np.array_equal(whole[layout.index(device)], tile)
        assert np.array_equal(whole[again.index(device)], tile)


def test_slices_as_people_write_them():
    whole = np.arange(120).reshape(4, 5, 6)
    given = [S[...], S[1:3], S[..., -2:], S[:, 3:99], S[::-1, 1::2], S[np.int64(1) :, ..., :0], ()]
    layout = CustomLayout([4, 5, 6], {np.int32(3 * d): index for d, index in enumerate(given)})
    for d, index in enumerate(given):
        assert np.array_equal(whole[layout.index(3 * d)], whole[index])
    strided = CustomLayout((4, 5, 6), {0: ([S[3:], S[:2]], S[1:4], [S[4:], S[:1], S[4:5]])})
    assert np.array_equal(
        whole[strided.index(0)], whole[np.ix_([3, 0, 1], [1, 2, 3], [4, 5, 0, 4])]
    )
    assert CustomLayout((8,), {0: ([S[:2], S[2:5]],)}) == CustomLayout((8,), {0: [S[:5]]})


@pytest.mark.parametrize(
    "index",
    [
        [S[:4, :4], S[4:, 4:]],
        (S[:4, :4], S[4:, 4:]),
        [[S[:4], S[:4]], [S[4:], S[4:]]],
        [S[:2], S[4:6]],
        (S[:2], S[4:, :4]),
        [S[:4, 4:]],
        [[S[:4], S[4:]]],
    ],
)
def test_what_could_be_a_list_of_boxes_is_refused(index):
    with pytest.raises(
        RedistError, match=r"tiles\[0\] = .*an index is one tuple.*cannot list boxes"
    ):
        CustomLayout((8, 8), {0: index})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "blocks", "grid", "first"),
    [
        ((9, 9), (2, 2), (2, 3), (0, 0)),
        ((16, 11), (3, 4), (2, 2), (1, 0)),
        ((23, 5), (1, 7), (4, 3), (3, 2)),
        ((0, 13), (2, 3), (3, 1), (2, 0)),
    ],
)
def test_block_cyclic_tiles_follow_scalapacks_formulas(shape, blocks, grid, first, order):
    """The mapping of its Users' Guide, as INDXG2P and INDXG2L compute it. They count from 1."""
    layout = CustomLayout.block_cyclic(shape, blocks, grid, first, order)
    whole = np.arange(1, np.prod(shape) + 1).reshape(shape)
    plan = redist.plan(CustomLayout(shape, {0: ...}), layout, whole.dtype)
    tiles = reference.run(plan, {0: whole})
    for index, value in np.ndenumerate(whole):
        dims = list(zip(np.add(index, 1), blocks, grid, first, strict=True))
        row, column = ((src + (i - 1) // nb) % p for i, nb, p, src in dims)
        from_one = [nb * ((i - 1) // (nb * p)) + (i - 1) % nb + 1 for i, nb, p, _ in dims]
        local = tuple(np.subtract(from_one, 1))
        rank = row * grid[1] + column if order == "C" else column * grid[0] + row
        assert tiles[rank][local] == whole[layout.index(rank)][local] == value
    assert sum(tile.size for tile in tiles.values()) == whole.size


@pytest.mark.parametrize("widths", [(1, 1), (0, 2), (4, 19)])
@pytest.mark.parametrize("periodic", [(False, False), (True, False), (True, True)])
def test_a_halo_is_a_window_of_the_padded_array(widths, periodic):
    padded = whole = np.arange(1, 49).reshape(6, 8)
    for d, wraps in enumerate(periodic):
        pads = [(widths[d] * (k == d),) * 2 for k in range(2)]
        padded = np.pad(padded, pads, "wrap" if wraps else "constant")
    halo = CustomLayout.with_halo(GRID, widths, periodic)
    filled = run(redist.plan(GRID, halo, whole.dtype), whole)
    spoiled = {
        d: np.pad(whole[GRID.index(d)], [(w, w) for w in widths], constant_values=-1)
        for d in filled
    }
    updated = reference.run(redist.plan(halo, halo, whole.dtype), spoiled)
    for device, tile in filled.items():
        box = (
            slice(s.start, s.stop + 2 * w) for s, w in zip(GRID.index(device), widths, strict=True)
        )
        assert np.array_equal(tile, padded[tuple(box)]) and np.array_equal(updated[device], tile)


def test_a_source_need_hold_only_what_the_target_needs():
    whole = np.arange(48).reshape(6, 8)
    part = CustomLayout((6, 8), {0: S[:4, :5], 1: S[2:, 3:]})
    window = CustomLayout((6, 8), {2: S[2:4, :], 0: S[:0]})
    assert np.array_equal(run(redist.plan(part, window, "i64"), whole)[2], whole[2:4])
    with pytest.raises(RedistError, match=r"lacks element \[0, 5\], which device 1 needs"):
        redist.plan(part, GRID, "i64")
    with pytest.raises(RedistError, match=r"lacks element \[1, 7\], which device 2 needs"):
        redist.plan(
            part, CustomLayout.with_halo(CustomLayout((6, 8), {2: S[2:4, 7:]}), (1, 0)), "f4"
        )
    ghosts = CustomLayout.with_halo(CustomLayout((6,), {0: S[:5]}), 1)
    with pytest.raises(RedistError, match=r"lacks element \[5\]"):
        redist.plan(ghosts, ghosts, "f4")


def test_replicas_share_the_sending():
    rows = Layout(Mesh({"x": 4, "y": 4}), (16, 4), ("x",))
    halo = CustomLayout.with_halo(rows, (1, 0), periodic=True)
    table = Transfers.of(*redist.plan(halo, halo, "f4").steps)
    for device in range(16):
        peers = set(table.receiver[(table.sender == device) & ~table.local])
        assert peers == {(device + 4) % 16, (device - 4) % 16}


def test_replicas_share_the_sending_to_listed_tiles_as_to_a_layout():
    src, dst = Layout(Mesh({"r": 4}), (64,)), Layout(Mesh({"io": 4}, [4, 8, 12, 16]), (64,), ["io"])
    listed = CustomLayout((64,), {rank: dst.index(rank) for rank in dst.mesh.devices})
    marked = {rank: np.full(64, rank, "int32") for rank in range(4)}
    for target in (dst, listed):
        tiles = reference.run(redist.plan(src, target, "int32"), marked)
        assert [tile[0] for tile in tiles.values()] == [0, 1, 2, 3]


def test_a_huge_block_cyclic_problem_stays_small():
    def listing(size):
        src = CustomLayout.block_cyclic((size, size), (2, 3), (2, 3))
        dst = CustomLayout.block_cyclic((size, size), (5, 1), (3, 2), first=(1, 1), order="F")
        plan = redist.plan(src, dst, "f8")
        assert len(plan.to_json()) < 1000 and plan.optimal
        return sum(len(dim) for row in Transfers.of(*plan.steps, 4).rows() for dim in row.source)

    assert listing(180 * 2**20) == listing(180 * 8)


def test_a_budget_bounds_the_packing_and_a_sum_needs_its_tile():
    big = CustomLayout.block_cyclic((4096, 4096), 64, (2, 2))
    partial = Layout(MESH, big.shape, ("x",), unreduced="y")
    assert redist.plan(big, big, "f4").temp_bytes == 2**23
    assert redist.plan(big, big, "f4", max_temp_bytes=1001).temp_bytes == 1000
    assert [step.kind for step in redist.plan(partial, big, "f4").steps] == [
        "reduce_scatter",
        "exchange",
    ]
    with pytest.raises(RedistError, match=f"the least that can be met is {2**24}"):
        redist.plan(partial, big, "f4", max_temp_bytes=2**20)


def shifted(table):
    strided = table.strided.copy()
    for row, [pair, *rest] in ((i, each) for i, each in enumerate(strided[:, 0]) if each):
        source = pair.source._replace(start=pair.source.start - 1)
        strided[row, 0] = (pair._replace(source=source), *rest)
    return table._replace(strided=strided)


def spoiled(spoil):
    right = Transfers.of
    return mock.patch.object(Transfers, "of", lambda *args: spoil(right(*args), *args[1:]))


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda table: table.select(np.s_[1:]), "lacks a part of its tile"),
        (lambda table: Transfers.joined([table, table]), "gets an element twice"),
        (shifted, "(other indices|outside the sender's).* in dimension 0"),
        (lambda table: table._replace(sender=3 - table.sender), "other indices"),
    ],
)
def test_verify_finds_a_wrong_message(spoil, fault):
    plan = redist.plan(GRID, CustomLayout.block_cyclic((6, 8), (1, 3), (2, 2)), "f4")
    with spoiled(spoil), pytest.raises(RedistError, match=fault):
        redist.verify(plan)


def test_verify_finds_a_ghost_that_is_read_and_ends_that_disagree():
    halo = CustomLayout.with_halo(Layout(Mesh({"x": 2}), (8,), ["x"]), 1)
    plan = redist.plan(halo, halo, "f4")
    with (
        spoiled(lambda table: table._replace(sender=table.receiver, source=table.target)),
        pytest.raises(RedistError, match="reads a ghost cell"),
    ):
        redist.verify(plan)
    with (
        spoiled(lambda table, *device: table.select(np.s_[len(device) :])),
        pytest.raises(RedistError, match="lists other transfers"),
    ):
        redist.verify(plan)
    huge = CustomLayout.block_cyclic((2**40,), 3, (2,))
    with pytest.raises(RedistError, match="neither proved nor refuted"):
        redist.verify(redist.plan(huge, huge, "f4"))


def test_the_oracle_notices_a_ghost_that_is_read_or_left_unfilled():
    halo = CustomLayout.with_halo(GRID, 1)
    with pytest.raises(AssertionError, match=r"has 0.0 at index \[1, 5\].*element \[0, 4\]"):
        assert_redistributes(lambda tiles, src, dst: tiles, halo, halo)
    with pytest.raises(AssertionError, match="past an edge"):
        assert_redistributes(lambda tiles, *_: {d: t + 1 for d, t in tiles.items()}, halo, halo)


def test_pictures_show_blocks_and_ghost_cells():
    line = Layout(Mesh({"x": 2}), (8,), ["x"])
    ends = CustomLayout.block_cyclic((8,), 3, (2,)), CustomLayout.with_halo(line, 1, periodic=True)
    text = re.sub(" +", " ", terminal.draw(stages(redist.plan(*ends, "f4"))))
    assert "0:3 3:6 6:8" in text and "| 0 | 1 | 0 |" in text
    assert "| 0(1) | 0 | 0(1) | 1(0) | 1 | 1(0) |" in text and "ghost cells" in text
    huge = CustomLayout.block_cyclic((2**28, 2**28), 3, (64, 64))
    assert f"{2**28 - 1}:{2**28}" in huge._repr_svg_() and len(huge._repr_svg_()) < 2**17


def test_jax_refuses_with_the_reason():
    import jax

    x, why = jax.numpy.zeros((6, 8)), "tiles that JAX cannot represent.*with comm="
    line = Mesh({"x": 4})
    ragged = (Layout(line, (6, 10), spec, split="balanced") for spec in (["x"], [None, "x"]))
    calls = [
        lambda x: redist.redistribute(x, CYCLIC),
        lambda x: redist.redistribute([x], [GRID], src=[CYCLIC]),
        lambda x: redist.redistribute(x, GRID, plan=redist.plan(CYCLIC, GRID, "f4")),
    ]
    for call in [*calls, *map(jax.jit, calls), lambda x: redist.tune(GRID, CYCLIC, "f4")]:
        with pytest.raises(RedistError, match=why):
            call(x)
    with pytest.raises(RedistError, match=why):
        redist.redistribute(x, GRID, plan=redist.plan(*ragged, "f4"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CustomLayout((4,), [S[:2]]), "tiles must map each device to its index"),
        (lambda: CustomLayout((4,), {}), "tiles must map"),
        (lambda: CustomLayout((4,), {-1: S[:]}), r"tiles\[-1\].*a device id must be"),
        (lambda: CustomLayout((4,), {0: None}), "None is not a slice"),
        (lambda: CustomLayout((4, 4), {0: ((0, 2), S[:])}), "an index is one tuple, with a slice"),
        (lambda: CustomLayout((4,), {0: S[0.5:2]}), "not a slice of integers"),
        (lambda: CustomLayout((4,), {0: S[::0]}), "not a slice of integers"),
        (lambda: CustomLayout((4,), {0: (S[:1], S[2:])}), "go in one list"),
        (lambda: CustomLayout((8,), {0: S[-1:5]}), "ends before it starts.*with_halo"),
        (lambda: CustomLayout((8,), dict.fromkeys(range(limits.LISTED_DEVICES + 1))), "limit is"),
        (lambda: CustomLayout((8,), {0: ([S[:1]] * (limits.SLICES + 1),)}), "number of slices"),
        (lambda: CustomLayout.block_cyclic((4, 4), (2, 0), (1, 1)), r"blocks\[1\] must be"),
        (lambda: CustomLayout.block_cyclic((4, 4), 2, 4), "grid must be a sequence"),
        (lambda: CustomLayout.block_cyclic((4, 4), 2, (4,)), "one entry for each of 2"),
        (lambda: CustomLayout.block_cyclic((4, 4), 2, (2, 2), (0, 2)), "no place in a grid"),
        (lambda: CustomLayout.block_cyclic((4, 4), 2, (2, 2), order="R"), "order must be 'C'"),
        (lambda: CustomLayout.block_cyclic((4, 4), 2, (2**11, 2**11)), "limit is"),
        (lambda: CustomLayout.with_halo("x", 1), "layout must be a redist.Layout"),
        (lambda: CustomLayout.with_halo(GRID, (1, -1)), r"widths\[1\] must be"),
        (lambda: CustomLayout.with_halo(GRID, 1, "yes"), "periodic.*must be"),
        (lambda: CustomLayout.with_halo(GRID, 1, (True, 2)), "periodic must be True or False"),
        (lambda: CustomLayout.with_halo(GRID, 10**4, True), "times that a halo wraps"),
        (lambda: CustomLayout.with_halo(CYCLIC, (1, 0)), "not one plain slice of dimension 0"),
        (lambda: CustomLayout.with_halo(CustomLayout.with_halo(GRID, 1), 1), "ghost cells already"),
        (lambda: CustomLayout.with_halo(Layout(MESH, (4,), unreduced="x"), 1), "partial sums"),
        (
            lambda: (
                redist.plan(
                    *(CustomLayout.block_cyclic((2**40,), n, (2,)) for n in (10**5, 10**5 + 1)),
                    "f4",
                ).traffic_bytes
            ),
            "larger common divisor",
        ),
        (lambda: CYCLIC.index(4), "device 4 is not in the mesh"),
        (lambda: redist.plan(CYCLIC, Layout(MESH, (8, 6)), "f4"), "they must agree"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, message):
    with pytest.raises(RedistError, match=message):
        make()
