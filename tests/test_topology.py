from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import redist
from redist import Layout, Mesh, RedistError, Topology
from redist.backends import reference
from redist.synthesis import Options, synthesize
from redist.testing import assert_redistributes, problems
from redist.typesys.transfers import Transfers

MESH = Mesh({"node": 2, "core": 4})
SLOW_NODES = Topology({"node": (1e7, 1e-5), "core": (1e11, 1e-6)})
N = 1024


def crossing(plan):
    """The most elements that one node of four devices receives from the other."""
    received = Counter()
    for step in plan.steps:
        for sender, receiver, _, _, extent in zip(*Transfers.of(step), strict=True):
            received[receiver // 4] += extent.prod() * (sender // 4 != receiver // 4)
    return max(received.values())


def ends(src, dst):
    return Layout.parse(src.replace("N", str(N)), MESH), Layout.parse(
        dst.replace("N", str(N)), MESH
    )


@pytest.mark.parametrize(
    ("src", "dst", "share"),
    [
        ("[N@node, N]", "[N, N]", 1 / 2),  # slice, cross, gather
        ("[N@node, N]", "[N, N@node]", 1 / 4),
        ("[N@(node,core), N]", "[N, N]", 1 / 2),
        ("[N@core, N]", "[N@node, N]", 0),  # a replica on the near side has it
        ("[N, N]{U:(node,core)}", "[N@(node,core), N]", 1 / 2),  # sum within the node first
    ],
)
def test_a_slow_link_carries_each_element_once_at_most(src, dst, share):
    aware = redist.plan(*ends(src, dst), "float32", topology=SLOW_NODES)
    unaware = redist.plan(*ends(src, dst), "float32", topology="gpu")
    assert crossing(aware) == share * N * N < crossing(unaware)


def test_the_default_topology_follows_the_hosts():
    src, dst = ends("[N@node, N]", "[N, N]")
    src, dst = (Layout(MESH, (8 * N, 8 * N), end.spec) for end in (src, dst))
    two, one = (
        synthesize(src, dst, "float32", Options().on("gpu", MESH, hosts))
        for hosts in ("aaaabbbb", "aaaaaaaa")
    )
    assert 4 * crossing(two) == crossing(one)


@given(problems(max_devices=12, uneven=True, unreduced=True), st.data())
def test_plans_for_any_topology_are_right(problem, data):
    speeds = st.tuples(st.sampled_from([1e3, 1e6, 1e12]), st.just(0.0))
    topology = Topology({axis: data.draw(speeds) for axis in problem[0].mesh.shape})
    strategy = data.draw(st.sampled_from(["auto", "collectives", "exchange"]))
    plan = redist.plan(*problem, "float32", topology=topology, strategy=strategy)
    assert_redistributes(lambda tiles, *_: reference.run(plan, tiles), *problem)


@given(problems(max_devices=16), st.sampled_from(["gpu", "tpu"]))
def test_accelerators_use_native_collectives_wherever_they_meet_the_bound(problem, preset):
    src, dst = (Layout(end.mesh, [64 * n for n in end.shape], end.spec) for end in problem)
    if (
        redist.plan(src, dst, "float32", strategy="collectives").traffic_bytes
        == (found := redist.plan(src, dst, "float32", topology=preset)).lower_bound_bytes
    ):
        assert all(step.kind != "exchange" for step in found.steps)
        assert found.traffic_bytes == found.lower_bound_bytes


@pytest.mark.parametrize("link", [(0, 1), (1, -1), (1,), 5, (float("nan"), 0), ("fast", 0)])
def test_a_bad_link_is_refused(link):
    with pytest.raises(RedistError, match="the link of axis 'x' must be"):
        Topology({"x": link})
