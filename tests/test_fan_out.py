"""Replicas on other devices, and what devices send. Figures are counted from the messages."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import redist
from redist import CustomLayout, Layout, Mesh, Topology
from redist.backends import reference
from redist.synthesis import Options, synthesize
from redist.testing import assert_redistributes
from redist.testing._strategies import SPLITS, problems_across
from redist.typesys import bounds, transfers
from redist.typesys.transfers import Transfers
from tests.budget import examples

TRAINER, SAMPLER = Mesh({"f": 4}), Mesh({"r": 6, "t": 2}, range(4, 16))


def messages(plan):
    for step in plan.steps:
        table = Transfers.of(step)
        for row in zip(table.sender, table.receiver, table.size, strict=True):
            if row[0] != row[1]:
                yield row


def between_hosts(plan, host):
    """How often the array goes from one host to another, for each pair."""
    total = Counter()
    for sender, receiver, size in messages(plan):
        total[host(sender), host(receiver)] += size
    return {(a, b): n / math.prod(plan.src.shape) for (a, b), n in total.items() if a != b}


def crossings(plan):
    return between_hosts(plan, lambda device: device in plan.dst.mesh)[False, True]


def check(plan):
    assert plan.traffic_bytes == plan.lower_bound_bytes
    assert_redistributes(lambda tiles, *_: reference.run(plan, tiles), plan.src, plan.dst)


@pytest.mark.parametrize("budget", [None, 2**17])
@pytest.mark.parametrize(
    ("src", "dst"),
    [
        ("[480@f, 480]", "[480, 480]"),
        ("[480, 480]", "[480, 480@t]"),
        ("[512@f, 512]", "[512, 512@t]"),
        ("[509@f, 512]", "[509@t, 512]"),
        ("[512@f/(0,12,500,0), 512]", "[512@t/(512,0), 512]"),
        ("[512@f/(0,12,500,0), 480]", "[512, 480@t/(0,480)]"),
    ],
)
def test_the_source_sends_the_array_once(src, dst, budget):
    src, dst = Layout.parse(src, TRAINER), Layout.parse(dst, SAMPLER)
    if budget and not any(
        a.even and b.even for a, b in zip(src.partitions, dst.partitions, strict=True)
    ):
        # Only an exchange has chunks of these.
        assert crossings(redist.plan(src, dst, "f32", max_temp_bytes=budget)) == 6
        return
    plan = redist.plan(src, dst, "f32", max_temp_bytes=budget)
    assert crossings(plan) == 1
    assert plan.temp_bytes <= (budget or math.inf)
    check(plan)


@pytest.mark.parametrize(
    "options",
    [{"topology": name} for name in ("gpu", "tpu", "mpi")]
    + [{"topology": Topology({"r": (1e9, 1e-5)})}, {"strategy": "collectives"}],
)
def test_every_topology_fans_out_but_an_exchange_does_not(options):
    ends = Layout(TRAINER, (4096, 4096), ["f"]), Layout(SAMPLER, (4096, 4096))
    assert crossings(redist.plan(*ends, "f32", **options)) == 1
    assert crossings(redist.plan(*ends, "f32", strategy="exchange")) == 12


def test_a_tiny_array_goes_directly():
    plan = redist.plan(Layout(Mesh({}), (4,)), Layout(Mesh({"r": 2}, [1, 2]), (4,)), "f32")
    assert crossings(plan) == 2


def test_overlapping_meshes_fan_out_within_the_bound():
    src = Layout(Mesh({"f": 8}), (480, 480), ["f"])
    plan = redist.plan(src, Layout(SAMPLER, src.shape), "f32")
    assert crossings(plan) == 1 / 2
    check(plan)
    check(redist.plan(src, Layout(TRAINER, src.shape), "f32"))


def on_hosts(platform, src, dst):
    """The plan where each host has four devices."""
    hosts, beyond = ([device // 4 for device in end.mesh.devices] for end in (src, dst))
    return synthesize(src, dst, "f32", Options().on(platform, src.mesh, hosts, beyond=beyond))


@pytest.mark.parametrize("platform", ["cpu", "gpu", "mpi"])
def test_each_byte_leaves_the_source_once_and_enters_each_host_once(platform):
    plan = on_hosts(platform, Layout(TRAINER, (3072, 3072), ["f"]), Layout(SAMPLER, (3072, 3072)))
    thirds = {(a, b): 1 / 3 for a in range(4) for b in (1, 2, 3) if a != b}
    assert between_hosts(plan, lambda device: device // 4) == thirds
    assert plan.traffic_bytes == plan.lower_bound_bytes


@pytest.mark.parametrize("platform", ["cpu", "gpu", "mpi"])
@pytest.mark.parametrize(("old", "new"), [([0, 1], [2, 3]), ([0, 1, 4, 5], [2, 3, 6, 7])])
def test_replicas_that_their_own_host_can_fill_are_sent_directly(platform, old, new):
    here, there = (Mesh({"host": len(ids) // 2, "f": 2}, ids) for ids in (old, new))
    plan = on_hosts(platform, Layout(here, (4096, 4096), ["f"]), Layout(there, (4096, 4096)))
    assert not between_hosts(plan, lambda device: device // 4)
    assert len(old) > 2 or [step.kind for step in plan.steps] == ["exchange"]


def test_a_host_that_joins_gets_the_array_once():
    src = Layout(TRAINER, (4096, 4096))
    plan = on_hosts("cpu", src, Layout(Mesh({"r": 8}), src.shape))
    assert between_hosts(plan, lambda device: device // 4) == {(0, 1): 1}


def test_a_target_on_one_of_the_sources_hosts_gets_the_others_half_once():
    src = Layout(Mesh({"f": 8}), (4096, 4096), ["f"])
    plan = on_hosts("cpu", src, Layout(TRAINER, src.shape))
    assert between_hosts(plan, lambda device: device // 4) == {(1, 0): 1 / 2}


@examples(200)
@given(problems_across(splits=SPLITS, max_devices=12), st.sampled_from(["auto", "collectives"]))
def test_each_devices_figures_are_those_of_its_messages(problem, strategy):
    slow = Topology(dict.fromkeys(problem[0].mesh.shape, (1, 0)))
    plan = redist.plan(*problem, "u8", strategy=strategy, topology=slow)
    assert_redistributes(lambda tiles, *_: reference.run(plan, tiles), *problem, dtype="u8")
    assert plan.sent_bytes >= bounds.least_sent(*problem)
    if any(step.kind == "all_reduce" for step in plan.steps):  # its table is not how it runs
        assert plan.sent().total() == plan.received().total()
        return
    sent, received = Counter(), Counter()
    for sender, receiver, size in messages(plan):
        sent[sender] += size
        received[receiver] += size
    assert (plan.sent(), plan.received()) == (sent, received)
    assert plan.sent_bytes == max(sent.values(), default=0)


def test_a_halo_is_sent_by_its_neighbours():
    src = Layout(TRAINER, (16,), ["f"])
    plan = redist.plan(src, CustomLayout.with_halo(src, 1), "f32")
    assert plan.sent() == {0: 4, 1: 8, 2: 8, 3: 4}


def test_many_ranks_are_counted_without_their_messages(monkeypatch):
    mesh, shape = Mesh({"x": 2**14, "y": 2}), (2**15, 2**15)
    ends = Layout(mesh, shape, ["x"]), Layout(mesh, shape, [None, ("x", "y")])
    plan = redist.plan(*ends, "u8", strategy="exchange")
    monkeypatch.delattr(transfers, "between")
    assert set(plan.sent().values()) == {2**15 - 2}


def test_a_printed_plan_says_what_is_sent_and_which_figure_is_proved():
    ends = Layout(TRAINER, (3072, 1024), ["f"]), Layout(SAMPLER, (3072, 1024))
    text = str(redist.plan(*ends, "f32", strategy="exchange"))
    assert "sent         36 MiB a device, 144 MiB from all of the source's devices\n" in text
    assert text.endswith("yes: it meets the lower bound on bytes received")
    split = Layout(SAMPLER, (3072, 1024), [("r", "t")])
    assert str(redist.plan(ends[0], split, "f32")).endswith("on bytes received and sent")


def test_uneven_shares_are_proved_and_saved():
    src = Layout.parse("[509@f/(0,9,500,0), 512]", TRAINER)
    plan = redist.plan(src, Layout.parse("[509@t, 512]", SAMPLER), "f32")
    assert [step.kind for step in plan.steps] == ["exchange", "all_gather"]
    redist.verify(plan)
    assert redist.Plan.from_json(plan.to_json()) == plan


def test_some_of_the_sources_devices_are_not_taken_to_be_on_other_hosts():
    """The network's latency would call for a few long chunks."""
    shape = (8192, 28672)
    src, dst = Layout(Mesh({"x": 8}), shape, ["x"]), Layout(Mesh({"x": 4}), shape)
    assert redist.plan(src, dst, "float32").temp_bytes < 2**20
