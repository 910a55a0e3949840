"""Moves between two platforms, whose devices have the same ids. A second CPU client plays one."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding
from jax_helpers import assert_holds, grid, numbers, planned, put
from jaxlib import xla_client

import redist
from redist import redistribute

VALUE = numbers(16, 24)


@pytest.fixture(scope="module")
def other():
    devices = xla_client.make_cpu_client(num_devices=4).devices()
    assert [device.id for device in devices] == [0, 1, 2, 3]
    return Mesh(np.array(devices), ("x",))


@pytest.mark.parametrize(
    "options", [{}, {"topology": "gpu"}, {"strategy": "collectives", "max_temp_bytes": 2000}]
)
@pytest.mark.parametrize("size", [1, 4, 8])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P()])
def test_there_and_back(other, size, spec, options):
    x, dst = put(VALUE, grid("auto", (size,), ("x",)), P("x")), NamedSharding(other, spec)
    y = redistribute(x, dst, **options)
    assert_holds(y, VALUE, dst)
    assert_holds(redistribute(y, x.sharding, **options), VALUE, x.sharding)


def test_a_plan_cannot_tell_their_devices_apart(other):
    x, dst = put(VALUE, grid("auto", (4,), ("x",)), P("x")), NamedSharding(other, P(None, "x"))
    with pytest.raises(redist.RedistError, match="different platforms; leave out plan"):
        redistribute(x, dst, plan=planned(VALUE.shape, x.sharding, dst))


def test_a_layout_stays_on_the_platform_at_hand(other):
    columns = redist.Layout.parse("[16, 24@z]", redist.Mesh({"z": 2}, [3, 1]))
    wanted = NamedSharding(Mesh(other.devices[[3, 1]], ("z",)), P(None, "z"))
    assert_holds(redistribute(put(VALUE, other, P("x")), columns), VALUE, wanted)
    with jax.set_mesh(other):
        assert columns.to_jax() == wanted
