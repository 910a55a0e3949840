"""Figures, files and proofs of plans for `via=` whose ends are custom layouts."""

import jax.numpy as jnp
import pytest

import redist
from redist import CustomLayout, Layout, Mesh, Plan
from redist._verify.prover import Refuted
from redist.typesys.via.pieces import Cast
from tests.host_conversions import random_case
from tests.test_via_plans import forged, with_piece, with_view

MESHES = [Mesh({"x": 2, "y": 2}), Mesh({"a": 3})]
CYCLIC = CustomLayout.block_cyclic((6, 8), (1, 2), (2, 2))


@pytest.mark.parametrize("seed", range(4))
def test_every_plan_is_proved_and_comes_back(seed):
    case = random_case(seed, MESHES, custom=True)
    plan = redist.plan(case.src, case.dst, case.arrays[0].dtype, via=case.via)
    redist.verify(plan)
    assert plan.lower_bound_bytes <= plan.traffic_bytes
    if all(isinstance(stage, Cast) for part in plan.parts for stage in part.piece.chain):
        assert Plan.from_json(plan.to_json()) == plan


def test_the_bound_counts_a_repeated_element_once():
    src, dst = Layout(Mesh({"x": 1}, [1]), (8,)), CustomLayout((3, 8), {0: ...})
    assert redist.plan(src, dst, "int8", via=lambda x: jnp.tile(x, (3, 1))).lower_bound_bytes == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_piece(read=1), "source leaves the tile"),
        (with_view("source", lambda _: {"strides": (1, -1)}), "source leaves the tile"),
        (with_view("source", lambda _: {"strides": (1, 0)}), "not have one loop for each"),
        (lambda p: p._replace(piece=p.piece.turned(0)._replace(read=0, write=0)), "wrong elements"),
    ],
)
def test_a_mutated_part_is_refuted(change, message):
    plan = redist.plan(CYCLIC, Layout(MESHES[0], (8, 6)), "int8", via=lambda x: x.T)
    with pytest.raises(Refuted, match=message):
        redist.verify(forged(plan, parts=(change(plan.parts[0]),)))
