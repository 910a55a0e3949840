"""Ghost cells both ways, without MPI: filling and adding against NumPy."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import redist
from redist import Layout, Mesh, Plan
from redist.backends import reference
from tests.halos import random_move

S = np.s_
GRID = Layout(Mesh({"x": 2, "y": 2}), (6, 8), ("x", "y"))


@pytest.mark.parametrize("op", ["copy", "add"])
def test_random_moves_equal_numpy(op):
    for seed in range(150):
        src, dst, given, wanted = random_move(np.random.default_rng(seed), 6, op)
        plan = redist.plan(src, dst, "f8", op=op)
        for device, tile in reference.run(plan, given).items():
            np.testing.assert_array_equal(tile, wanted[device], f"{seed}: {plan!r}", strict=True)
        assert Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))
        redist.verify(plan)
        assert sum(plan.sent().values()) == sum(plan.received().values())
        assert plan.lower_bound_bytes <= plan.traffic_bytes and "exchange" in str(plan)
        ElementTree.fromstring(plan._repr_svg_())
