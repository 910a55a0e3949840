"""The traffic reader, on collectives whose traffic is worked out here from their shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from redist._pass import hlo

TILE = 8 * 16 * 4


def compiled(on_tile):
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y"))
    spec = P(("x", "y"))
    fun = jax.shard_map(on_tile, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    x = jax.ShapeDtypeStruct((64, 16), jnp.float32, sharding=NamedSharding(mesh, spec))
    return jax.jit(fun).lower(x).compile().as_text()


def module(*instructions, before=""):
    body = "\n".join(f"  {line}" for line in instructions)
    return f"HloModule m, num_partitions=8\n\n{before}ENTRY %main () -> f32[] {{\n{body}\n}}\n"


@pytest.mark.parametrize(
    ("on_tile", "kind", "expected"),
    [
        (lambda t: lax.all_gather(t, "x"), "all-gather", 3 * TILE),
        (lambda t: lax.all_to_all(t, "x", 1, 0, tiled=True), "all-to-all", 3 * TILE // 4),
        (lambda t: lax.psum_scatter(t, "y", tiled=True), "reduce-scatter", TILE // 2),
        (lambda t: lax.psum(t, ("x", "y")), "all-reduce", 2 * 7 * TILE // 8),
        (lambda t: lax.ppermute(t, "y", [(0, 1), (1, 0)]), "collective-permute", TILE),
    ],
)
def test_each_collective(on_tile, kind, expected):
    text = compiled(on_tile)
    assert hlo.traffic_bytes(text) == expected
    assert [collective.kind for collective in hlo.collectives(text)] == [kind]


def test_permutes_count_for_each_receiver_and_not_for_self_pairs():
    def on_tile(t):
        return lax.ppermute(t, "x", [(0, 1), (2, 2)]) + lax.ppermute(2 * t, "x", [(0, 3)])

    assert hlo.received_bytes(compiled(on_tile)) == (0, 0, TILE, TILE, 0, 0, TILE, TILE)


def test_loops_multiply_and_a_conditional_is_its_dearest_branch():
    def step(_, t):
        return lax.cond(t[0, 0] > 0, lambda: lax.psum(t, "y"), lambda: lax.psum(t, "x"))

    text = compiled(lambda t: lax.fori_loop(0, 3, lambda _, t: lax.fori_loop(0, 5, step, t), t))
    assert hlo.traffic_bytes(text) == 15 * 2 * 3 * TILE // 4
    assert [collective.count for collective in hlo.collectives(text)] == [15, 15]


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{}", 8),
        ("{{0,1},{2,3},{4,5},{6,7}}", 2),
        ("[2,4]<=[4,2]T(1,0)", 4),
        ("mesh['x'=4,'y'=2] {'x','y'}", 8),
        ("mesh['x'=4,'y'=2] {'x':(2)2}", 2),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", 4),
    ],
)
def test_each_spelling_of_groups(groups, size):
    line = f"%r = u8[10]{{0}} reduce-scatter(%a), replica_groups={groups}, dimensions={{0}}"
    assert hlo.traffic_bytes(module(line)) == 10 * (size - 1)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ("pred[6]{0}", 6),
        ("s4[6]{0:E(4)}", 3),
        ("s4[6]{0}", 6),
        ("f8e4m3fn[6]{0}", 6),
        ("bf16[2,3]{1,0:T(8,128)(2,1)}", 12),
        ("c128[]", 16),
    ],
)
def test_each_width(shape, size):
    line = f"%p = {shape} collective-permute(%a), source_target_pairs={{{{0,1}}}}"
    assert hlo.traffic_bytes(module(line)) == size


def test_asynchronous_collectives_count_once():
    wrapped = "%w (p: u8[8]) -> u8[8] {\n  ROOT %t = u8[8] all-to-all(%p), replica_groups={}\n}\n"
    text = module(
        "%g = (u8[1]{0}, u8[8]{0}) all-gather-start(%a), replica_groups={}",
        "%gd = u8[8]{0} all-gather-done(%g)",
        "%r = (u8[8]{0}, u8[8]{0}) all-reduce-start(%a, %b), replica_groups={}",
        "%rd = (u8[8]{0}, u8[8]{0}) all-reduce-done(%r)",
        "%p = (u8[5], u8[5], u32[], u32[]) collective-permute-start(%a), "
        "source_target_pairs={{0,1}}",
        "%s = ((u8[8]), u8[8]) async-start(%a), calls=%w",
        "%sd = u8[8] async-done(%s), calls=%w",
        before=wrapped,
    )
    assert [max(collective.received) for collective in hlo.collectives(text)] == [7, 28, 5, 7]


def test_other_text_is_refused_rather_than_counted_as_no_traffic():
    with pytest.raises(ValueError, match="expected the HLO text of a compiled program"):
        hlo.traffic_bytes(jax.jit(jnp.sin).lower(1.0).as_text())
