"""The compiled way to other devices: its traffic, its memory, and how many programs it takes."""

import dataclasses
import itertools
import math
import random
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax_helpers import assert_holds, grid, noise, numbers, planned, put

from redist import Layout, Plan, RedistError, Topology, redistribute
from redist._jax import groups
from redist.backends.jax import compat, cross_mesh
from redist.typesys import Schedule, Step

TRAINER, SAMPLER = grid(), grid("auto", (2, 2), ids=[7, 5, 6, 4])
APART = grid("auto", (2, 2), ids=[0, 1, 2, 3])


@pytest.fixture
def turns(monkeypatch):
    """For each turn of a call, the bytes that each device is sent, and the most that one holds."""
    seen, from_host = [], compat.from_host

    def watched(self, arrays, tiles, start, first):
        received, held = Counter(), Counter()

        def carry(aval, sharding, rows, devices):
            received.update(
                {d: r.nbytes for r, d in zip(rows, devices, strict=True) if r.device != d}
            )
            return from_host(aval, sharding, rows, devices)

        sent = self._send(arrays, start)
        with mock.patch.object(compat, "from_host", carry):
            stacks = self._carrier(sent)
        for stack in jax.tree.leaves(sent):
            held.update({shard.device: shard.data.nbytes for shard in stack.addressable_shards})
        programs = self._send.lower(arrays, start), self._receive.lower(tiles, stacks, start, first)
        cutting, joining = (p.compile().memory_analysis().temp_size_in_bytes for p in programs)
        arrived = sum(stack.addressable_data(0).nbytes for stack in jax.tree.leaves(stacks))
        seen.append((received, max(max((held + received).values()) + cutting, arrived + joining)))
        return self._receive(tiles, stacks, start, first)

    monkeypatch.setattr(cross_mesh._Programs, "__call__", watched)
    return seen


@pytest.mark.parametrize("budget", [None, 2**18])
@pytest.mark.parametrize(
    ("mesh", "old", "new", "dtype", "kind"),
    [
        (TRAINER, P(("x", "y")), P(None, ("x", "y")), "bfloat16", "device"),
        (TRAINER, P("x", "y"), P(), "bfloat16", "device"),
        (APART, P(), P("x", "y"), "float32", "device"),
        (APART, P("x"), P(None, "y"), "complex64", "device"),
        (APART, P("x", "y"), P("y", "x"), "float32", "pinned_host"),
    ],
)
def test_traffic_is_the_plans_and_memory_the_budgets(turns, mesh, old, new, dtype, kind, budget):
    value, dst = numbers(1024, 320), NamedSharding(SAMPLER, new, memory_kind=kind)
    x, like = put(value, mesh, old, memory_kind=kind), jax.device_put(value.astype(dtype), dst)
    y = redistribute(x, like, out=like, topology="gpu", max_temp_bytes=budget)
    assert_holds(y, value.astype(dtype), dst)
    assert y.sharding == dst
    sent = "bfloat16" if dtype == "bfloat16" else "float32"
    plan = planned(x.shape, x.sharding, dst, sent, strategy="exchange")
    assert max(sum((each for each, _ in turns), Counter()).values()) == plan.traffic_bytes
    assert max(held for _, held in turns) <= (budget or max(x.nbytes, y.nbytes))


@pytest.mark.parametrize("budget", [None, 2**17])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "ids"), [((256, 384), (2, 2)), ((256, 385), (3, 2)), ((2 * 10007,), (3, 1))]
)
def test_replicas_beyond_a_slow_link_gather_their_shares(turns, shape, ids, dtype, budget):
    value, there = numbers(*shape), grid("auto", ids, ("far", "near"), range(2, 2 + math.prod(ids)))
    x = put(value, grid("auto", (2,), ("x",)), P("x"))
    like = jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(there, P()))
    y = redistribute(x, like, topology=Topology({"far": (1e6, 0)}), max_temp_bytes=budget)
    assert_holds(y, value.astype(dtype), like.sharding)
    assert max(held for _, held in turns) <= (budget or math.inf)
    carried = sum((each for each, _ in turns), Counter()).total()
    assert len(shape) == 1 or carried == pytest.approx(y.nbytes, rel=0.02)


def test_a_given_plans_chunks_are_the_ones_that_run(turns):
    x = put(numbers(64, 64), grid("auto", (2,), ("x",), [0, 1]), P("x"))
    dst = NamedSharding(grid("auto", (2,), ("x",), [2, 3]), P(None, "x"))
    plan = dataclasses.replace(planned(x.shape, x.sharding, dst), schedule=Schedule((5, 8)))
    assert_holds(redistribute(x, dst, plan=plan), numbers(64, 64), dst)
    assert [max(each.values()) for each, _ in turns] == [2 * 5 * 8 * 4] * 24 + [2 * 2 * 8 * 4] * 4


@pytest.mark.parametrize("rows", [2, 10])
def test_uneven_and_empty_tiles_on_the_way(rows):
    value, dst = noise((rows, 6), jnp.bfloat16), NamedSharding(SAMPLER, P(None, "x"))
    x = put(value, APART, P(None, "y"))
    src, end = (Layout.from_jax(side, value.shape) for side in (x.sharding, dst))
    ways = [
        src,
        Layout(src.mesh, src.shape, [("x", "y")]),
        Layout(end.mesh, end.shape, [("y", "x")]),
        end,
    ]
    steps = [Step("exchange", a, b, x.dtype) for a, b in itertools.pairwise(ways)]
    assert_holds(redistribute(x, dst, plan=Plan(src, end, x.dtype, steps)), value, dst)


def test_a_plan_that_crosses_and_comes_back_is_refused():
    x, dst = put(numbers(4), APART, P("x")), NamedSharding(SAMPLER, P("x"))
    [there] = (plan := planned(x.shape, x.sharding, dst, strategy="exchange")).steps
    back = Step("exchange", plan.dst, plan.src, plan.dtype)
    with pytest.raises(RedistError, match="changes its set of devices 3 times"):
        redistribute(x, dst, plan=dataclasses.replace(plan, steps=(there, back, there)))


def test_layers_share_programs_and_a_second_call_compiles_nothing(monkeypatch):
    layer = [((48, 96), P(None, "x")), ((96, 48), P(("y", "x"))), ((48,), P()), ((48,), P())]
    kinds = layer * 24 + [((240, 48), P(None, "y")), ((48,), P())]
    values = [numbers(*shape) + i for i, (shape, _) in enumerate(kinds)]
    x = put(values, TRAINER, P(("x", "y")))
    old = [
        put(0 * v.astype("f2"), SAMPLER, spec) for v, (_, spec) in zip(values, kinds, strict=True)
    ]
    events = []

    def listen(event, seconds, **_):
        events.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(2):
            old = redistribute(x, old, out=old, topology="gpu")
            assert sum(events) == 4
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    for y, value, (_, spec) in zip(old, values, kinds, strict=True):
        assert_holds(y, value.astype("f2"), NamedSharding(SAMPLER, spec))


@pytest.mark.parametrize("seed", range(20))
def test_groups_take_each_leaf_once_fit_and_are_of_few_kinds(seed):
    draw = random.Random(seed)
    kinds = [
        kind for kind in range(draw.randint(1, 9)) for _ in range(draw.choice([1, 12, 37, 74]))
    ]
    share = {kind: draw.choice([0.001, 0.1, 0.6, 1, np.inf]) for kind in kinds}
    dealt = list(groups.dealt(dict(enumerate(kinds)), lambda kind: 0, share.get, 32))
    assert sorted(sum(dealt, ())) == list(range(len(kinds)))
    assert all(len(b) == 1 or sum(share[kinds[i]] for i in b) <= 1 + 1e-9 for b in dealt)
    assert len({tuple(kinds[i] for i in batch) for batch in dealt}) <= 2 * len(share)


@pytest.mark.parametrize(("count", "sizes"), [(12, [4] * 3), (37, [5] * 7 + [2]), (3, [3])])
def test_recurring_leaves_make_equal_groups_and_a_prime_count_no_lone_leaves(count, sizes):
    dealt = groups.dealt(dict.fromkeys(range(count)), lambda _: 0, lambda _: 0.19, 32)
    assert list(map(len, dealt)) == sizes
