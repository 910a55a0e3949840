"""Weight sync, compiled for H100s: conversions within one mesh, and both programs between two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import Mesh

import redist
from benchmarks.conversions import Problem
from benchmarks.conversions_catalogue import LLAMA_8B, conversions
from redist._jax import across
from redist._jax.request import Request
from redist._jax.via import eager, itinerary
from redist._jax.via import ends as via_ends
from redist._jax.via.trees import ViaTrees
from redist._xla import hlo
from redist.backends.jax import carrier
from redist.backends.jax.pieces import table
from redist.synthesis import Options

SHAPE, BUDGET = (8192, 8192), 2**22


def ends(receivers):
    devices = redist.target_devices("h100:1x8")
    src = NamedSharding(Mesh(devices, ("data",)), P("data"))
    return src, NamedSharding(Mesh(devices[-receivers:], ("data",)), P(None, "data"))


@pytest.mark.parametrize(("old", "new"), [("float32", "bfloat16"), ("float8_e4m3fnuz", "float32")])
def test_a_conversion_keeps_the_budget_and_sends_the_narrower_type(old, new):
    src, dst = ends(8)
    like = jax.ShapeDtypeStruct(SHAPE, new, sharding=dst)
    move = jax.jit(lambda x: redist.redistribute(x, like, src=src, max_temp_bytes=BUDGET))
    compiled = move.lower(jax.ShapeDtypeStruct(SHAPE, old, sharding=src)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= BUDGET
    narrower = min(jnp.dtype(name).itemsize for name in (old, new))
    assert hlo.traffic_bytes(compiled.as_text()) == 7 * 1024 * 1024 * narrower


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_between_meshes_the_result_is_written_in_place(budget):
    (src, dst), dtype = ends(4), jnp.dtype("bfloat16")
    request = Request(src, dst, Options(max_temp_bytes=budget), dtype=dtype)
    [(_, run)] = across.gather({0: (jax.core.ShapedArray(SHAPE, jnp.float32), request)})
    start, programs = (list(run._turns[0][0]), None), run._programs[run._turns[0][1]]
    send = programs._send.lower([jax.ShapeDtypeStruct(SHAPE, "float32", sharding=src)], start)
    [slots] = send.out_info
    shape, where = (4, *slots[0].shape[1:]), carrier.stacked(dst.mesh)
    stacks = [[jax.ShapeDtypeStruct(shape, slots[0].dtype, sharding=where)] * 8]
    old = [jax.ShapeDtypeStruct(SHAPE, dtype, sharding=dst)]
    receive = programs._receive.lower(old, stacks, start, len(run._turns) == 1)
    cutting, joining = (lowered.compile().memory_analysis() for lowered in (send, receive))
    assert joining.alias_size_in_bytes == 8192 * 2048 * 2
    arrived = joining.argument_size_in_bytes - joining.alias_size_in_bytes
    assert cutting.output_size_in_bytes + cutting.temp_size_in_bytes <= (budget or 2**26)
    assert arrived + joining.temp_size_in_bytes <= (budget or 2**26)


@pytest.mark.parametrize("name", conversions(LLAMA_8B))
def test_via_meets_the_bound_within_a_budget(name):
    mesh = Mesh(np.reshape(redist.target_devices("h100:2x8"), (8, 2)), ("a", "b"))
    via, sources, targets = conversions(LLAMA_8B)[name]
    x = [
        jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))
        for shape, spec in sources
    ]
    traffic, temp = Problem(via, x, [NamedSharding(mesh, P(*s)) for s in targets]).ours(1 / 8)
    assert 1 <= traffic <= 1.05 and temp <= 1 / 8


def test_between_meshes_a_piece_is_written_in_place_within_the_budget():
    src, dst = ends(4)
    x = jax.ShapeDtypeStruct((4, *SHAPE), "float32", sharding=src.update(spec=P(None, "data")))
    trees = ViaTrees(x, lambda x: jnp.concatenate([x[1], x[3]]).T.astype("bfloat16"))
    trees.describe(dst, None, None, shapes=True)
    _, changed = via_ends.parted(trees.sources, trees.wanted)
    routing = itinerary.routed(trees.sources, changed, Options(max_temp_bytes=4 * BUDGET))
    for [(_, _, origins, leg)] in routing.jobs[(1,)]:
        run = eager._runner((leg,))
        place, programs = (
            (list(run._turns[0][0]), table([origins])),
            run._programs[run._turns[0][1]],
        )
        send, where = programs._send.lower([x], place), carrier.stacked(dst.mesh)
        stacks = [
            [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=where) for a in lane]
            for lane in programs._carrier._types
        ]
        old = [jax.ShapeDtypeStruct((8192, 16384), "bfloat16", sharding=dst)]
        receive = programs._receive.lower(old, stacks, place, False)
        cutting, joining = (lowered.compile().memory_analysis() for lowered in (send, receive))
        assert joining.alias_size_in_bytes == 8192 * 4096 * 2
        arrived = joining.argument_size_in_bytes - joining.alias_size_in_bytes
        assert cutting.output_size_in_bytes + cutting.temp_size_in_bytes <= leg.temp_bytes
        assert arrived + joining.temp_size_in_bytes <= leg.temp_bytes <= 4 * BUDGET


def test_an_estimate_knows_the_hosts_of_absent_devices():
    devices, whole = redist.target_devices("h100:6x8"), 2 * 8192 * 8192
    src = NamedSharding(Mesh(devices[:16], ("fsdp",)), P("fsdp"))
    sampler = jax.make_mesh((4, 8), ("replica", "tp"), devices=devices[16:])
    like = jax.ShapeDtypeStruct(SHAPE, "bfloat16", sharding=NamedSharding(sampler, P(None, "tp")))
    x = [jax.ShapeDtypeStruct(SHAPE, "float32", sharding=src)] * 3
    size = redist.estimate(x, like, max_temp_bytes=BUDGET)
    assert size.traffic_bytes == size.network_bytes == 3 * whole // 8
    assert size.sent_bytes == 3 * whole // 8 * 3 // 4
    assert 0 < size.temp_bytes <= BUDGET
    assert redist.estimate(x, like, strategy="exchange").sent_bytes == 3 * 4 * whole // 16
    assert redist.estimate(x, NamedSharding(sampler, P())).network_bytes == 3 * 2 * whole // 8
    with pytest.raises(redist.RedistError, match="one call of target_devices"):
        redist.estimate(x, ends(4)[1])


def test_messages_between_hosts_go_by_a_device_list_that_xla_supports(capfd):
    devices = redist.target_devices("h100:1x8")
    row = jax.core.ShapedArray((1, 256), jnp.float32)
    far = [carrier._Ends((0, 0, devices[a]), (0, 0, devices[b])) for a, b in [(6, 2), (5, 1)]]
    hop = carrier._Hop([carrier.Lane((), row, row.dtype)], far)
    stack = jax.ShapeDtypeStruct((hop._line.mesh.size, 256), row.dtype, sharding=hop._line)
    assert "source_target_pairs={{5,1},{4,0}}" in hop._run.lower(stack).compile().as_text()
    assert "device assignment" not in capfd.readouterr().err

    gaps = NamedSharding(Mesh([devices[i] for i in (1, 2, 5, 6)], ("d",)), P("d"))
    jax.jit(jnp.sum).lower(jax.ShapeDtypeStruct((4,), "float32", sharding=gaps)).compile()
    assert "only supports IOTA device assignment" in capfd.readouterr().err
