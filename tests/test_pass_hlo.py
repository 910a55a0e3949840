"""The traffic reader, on collectives whose traffic is worked out here from their shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from redist._xla import hlo
from redist._xla.counters import LONG
from redist._xla.figures import Figures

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

    assert hlo.read(compiled(on_tile)).received == (0, 0, TILE, TILE, 0, 0, TILE, TILE)


def test_loops_multiply_and_a_conditional_is_its_dearest_branch():
    def step(_, t):
        return lax.cond(t[0, 0] > 0, lambda: lax.psum(t, "y"), lambda: lax.psum(t, "x"))

    text = compiled(lambda t: lax.fori_loop(0, 3, lambda _, t: lax.fori_loop(0, 5, step, t), t))
    assert hlo.traffic_bytes(text) == 15 * 2 * 3 * TILE // 4
    assert [collective.count for collective in hlo.collectives(text)] == [15, 15]


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{}", "01234567"),
        ("{{0,1},{2,3},{4,5},{7,6}}", "01 23 45 76"),
        ("[4,2]<=[8]", "01 23 45 67"),
        ("[2,4]<=[4,2]T(1,0)", "0246 1357"),
        ("[4,2]<=[2,2,2]T(1,2,0)", "04 15 26 37"),
        ("mesh['x'=4,'y'=2] {'x','y'}", "01234567"),
        ("mesh['x'=4,'y'=2] {'y','x'}", "02461357"),
        ("mesh['x'=4,'y'=2] {'x':(2)2}", "02 13 46 57"),
        ("mesh['x'=4,'y'=2] {'x':(1)2,'y'}", "0145 2367"),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", "0246 1357"),
        ("mesh['a'=2,'b'=4], device_ids=(7,0,1,2,3,5,4,6) {'a'}", "73 05 14 26"),
        ("{{0}}, channel_id=1", "01234567"),
    ],
)
def test_each_spelling_of_groups(spelling, groups):
    line = f"%r = u8[10]{{0}} reduce-scatter(%a), replica_groups={spelling}, dimensions={{0}}"
    received, [found], doubts = hlo.read(module(line))
    assert " ".join("".join(map(str, group)) for group in found.groups) == groups
    assert (received, doubts) == ((10 * (len(groups.split()[0]) - 1),) * 8, ())


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (P(("x", "y")), P("x")),
        (P(("y", "x")), P("y")),
        (P(("z", "x", "y")), P("z")),
        (P(("y", "z", "x")), P("y")),
        (P(("z", "y", "x")), P()),
    ],
)
def test_the_groups_of_a_gather_are_the_devices_that_hold_the_parts_of_a_tile(source, target):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("x", "y", "z"))
    source, target = NamedSharding(mesh, source), NamedSharding(mesh, target)
    x = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=source)
    [found] = hlo.collectives(jax.jit(jnp.sin, out_shardings=target).lower(x).compile().as_text())
    before, after = (
        [range(8)[s.devices_indices_map((8,))[device][0]] for device in jax.devices()]
        for s in (source, target)
    )
    assert sorted(sum(found.groups, ())) == list(range(8))
    for group in found.groups:
        joined = [index for device in group for index in before[device]]
        assert all(joined == list(after[device]) for device in group)


@pytest.mark.parametrize(
    ("on_tile", "expected"),
    [
        (lambda t: lax.all_gather(t, "y"), [0] * 8),
        # Two of a host share the two tiles of the other host, or all four share its four.
        (lambda t: lax.all_gather(t, "x"), [TILE] * 8),
        (lambda t: lax.all_gather(t, ("x", "y")), [TILE] * 8),
        (lambda t: lax.psum_scatter(t, "x", tiled=True), [TILE // 4] * 8),
        (lambda t: lax.psum(t, ("x", "y")), [TILE // 4] * 8),
        (lambda t: lax.all_to_all(t, "x", 1, 0, tiled=True), [TILE // 2] * 8),
        (lambda t: lax.ppermute(t, "x", [(1, 2), (2, 3), (0, 0)]), [0] * 4 + [TILE] * 2 + [0] * 2),
    ],
)
def test_bytes_from_the_other_of_two_hosts(on_tile, expected):
    [found] = hlo.collectives(compiled(on_tile))
    assert list(found.from_other_hosts("aaaabbbb")) == expected
    assert found.from_other_hosts("a" * 8) == (0,) * 8
    assert found.from_other_hosts(range(8)) == found.received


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
        "%w = ((u8[8]{0}), u8[8]{0}) all-reduce-start(%a), replica_groups={}",
        "%wd = u8[8]{0} all-reduce-done(%w)",
        "%p = (u8[5], u8[5], u32[], u32[]) collective-permute-start(%a), "
        "source_target_pairs={{0,1}}",
        "%s = ((u8[8]), u8[8]) async-start(%a), calls=%w",
        "%sd = u8[8] async-done(%s), calls=%w",
        before=wrapped,
    )
    assert [max(c.received) for c in hlo.collectives(text)] == [7, 28, 14, 5, 7]


@pytest.mark.parametrize(
    ("start", "goes_on", "advance", "trips"),
    [
        (0, lambda i: i < 5, lambda i: i + 1, 5),
        (2, lambda i: i <= 8, lambda i: 3 + i, 3),
        (7, lambda i: i > 0, lambda i: i - 2, 4),
        (7, lambda i: lax.le(1, i), lambda i: i - 2, 4),
        (0, lambda i: i + 1 != 7, lambda i: i + 2, 3),
        (0, lambda i: i != 7, lambda i: i + 2, None),
        (1, lambda i: i < 9, lambda i: 2 * i, None),
        (1, lambda i: i < 9, lambda i: i - 1, None),
    ],
)
def test_trips_that_xla_does_not_state(start, goes_on, advance, trips):
    def step(state):
        return advance(state[0]), lax.psum(jnp.sin(state[1]), "y")

    text = compiled(lambda t: lax.while_loop(lambda s: goes_on(s[0]), step, (start, t))[1])
    received, _, doubts = hlo.read(text.replace("known_trip_count", "unstated"))
    assert (max(received), bool(doubts)) == ((trips or 1) * TILE, trips is None)


@pytest.mark.parametrize("depth", [0, 1, 7])
def test_in_the_long_run_only_loops_of_unknown_trips_are_long(depth):
    def nest(depth, t):
        if not depth:
            return lax.fori_loop(0, 3, lambda _, t: lax.psum(jnp.sin(t), "y"), t)
        return lax.while_loop(lambda t: t[0, depth] > 0, lambda t: nest(depth - 1, t), t)

    figures = Figures(compiled(lambda t: nest(depth, t)), 0, 0)
    assert (figures.traffic_bytes, figures.long_run_bytes) == (3 * TILE, LONG**depth * 3 * TILE)


def test_unknown_trips_matter_only_around_a_collective():
    text = compiled(lambda t: lax.psum(lax.while_loop(lambda t: t[0, 0] > 1, jnp.sqrt, t), "y"))
    assert " while(" in text
    assert (hlo.traffic_bytes(text), hlo.read(text).doubts) == (TILE, ())


@pytest.mark.parametrize(
    ("line", "size", "doubt"),
    [
        ("u8[9] collective-scan(%a), replica_groups={}", 9, "unknown way"),
        ("u8[9] gossip(%a), replica_groups={}", 9, "unknown way"),
        ('u8[9] custom-call(%a), backend_config={"has_communication": true}', 9, "unknown way"),
        ("u8[8] all-gather(%a), replica_groups=rings(2)", 7, "groups in an unknown form"),
        ("u8[9] ragged-all-to-all(%a, %b), replica_groups={}", 9, "depend on data"),
    ],
)
def test_an_estimate_comes_with_a_doubt(line, size, doubt):
    received, _, [found] = hlo.read(module(f"%r = {line}"))
    assert max(received) == size
    assert doubt in found


def test_a_name_is_not_read_as_attributes():
    line = '%r = u8[9] negate(%a), metadata={op_name="f[body=g replica_groups={}]"}'
    assert hlo.read(module(line)) == ((0,) * 8, [], ())


# No TPU compiler is at hand, so what follows is written after descriptions of its output.


def test_a_tpu_loop_has_its_limit_in_its_condition_or_its_state():
    state = "(s32[]{:T(128)}, s32[]{:T(128)}, u8[8]{0:T(1024)(128)(4,1)})"
    before = f"""%body (s: {state}) -> {state} {{
  %s = {state} parameter(0)
  %i = s32[]{{:T(128)}} get-tuple-element({state} %s), index=0
  %n = s32[]{{:T(128)}} get-tuple-element({state} %s), index=1
  %one = s32[]{{:T(128)}} constant(1)
  %next = s32[]{{:T(128)}} add(s32[]{{:T(128)}} %i, s32[]{{:T(128)}} %one)
  %g = u8[8] all-gather(%a), replica_groups={{}}
  ROOT %t = {state} tuple(%next, %n, %g)
}}
%condition (c: {state}) -> pred[] {{
  %c = {state} parameter(0)
  %j = s32[]{{:T(128)}} get-tuple-element(%c), index=0
  %carried = s32[]{{:T(128)}} get-tuple-element(%c), index=1
  %written = s32[]{{:T(128)}} constant(32)
  ROOT %lt = pred[]{{:T(512)}} compare(%j, LIMIT), direction=LT
}}
"""
    text = module(
        "%two = s32[]{:T(128)} constant(2)",
        "%start = s32[]{:T(128)} copy(%two)",
        "%twelve = s32[]{:T(128)} constant(12)",
        f"%first = {state} tuple(%start, %twelve, %a)",
        f"%w = {state} while(%first), condition=%condition, body=%body",
        before=before,
    )
    assert hlo.traffic_bytes(text.replace("LIMIT", "%written")) == 30 * 7
    assert hlo.traffic_bytes(text.replace("LIMIT", "%carried")) == 10 * 7


def test_a_tpu_reduce_scatter_is_a_fusion_around_an_all_reduce():
    before = """%all-reduce-scatter.3 (p: u8[80]) -> u8[10] {
  %sum = u8[80] all-reduce(%p), replica_groups=[1,8]<=[8]
  ROOT %own = u8[10] dynamic-slice(%sum, %i), dynamic_slice_sizes={10}
}
"""
    line = "%fusion.3 = u8[10] fusion(%a), kind=kCustom, calls=%all-reduce-scatter.3"
    [found] = hlo.collectives(module(line, before=before))
    assert (found.kind, found.shape, max(found.received)) == ("reduce-scatter", "u8[10]", 70)


def test_a_tpu_collective_counts_once_over_the_fusions_that_it_overlaps():
    stages = ["AsyncCollectiveStart", "Product", "AsyncCollectiveDone"]
    before = "".join(
        f"""%{stage} (p: u8[1]) -> u8[8] {{
  %g = u8[8] all-gather(%p), channel_id=1, replica_groups=[1,8]<=[8]
  ROOT %c = u8[8] custom-call(%g), custom_call_target="{stage}"
}}
"""
        for stage in stages
    )
    lines = [f"%f.{i} = u8[8] fusion(%a), calls=%{stage}" for i, stage in enumerate(2 * stages)]
    assert hlo.traffic_bytes(module(*lines, before=before)) == 2 * 7


BETWEEN_SLICES = "is_host_transfer=true, frontend_attributes={_xla_megascale_transfer_type="


@pytest.mark.parametrize(
    ("attributes", "received", "exact"),
    [
        ("channel_id=1", (9,) * 8, True),
        ('frontend_attributes={_xla_send_recv_source_target_pairs="{{1,0}}"}', (9, *[0] * 7), True),
        ("is_host_transfer=true", (0,) * 8, True),
        (BETWEEN_SLICES + '"ONE_TO_ONE"}', (9,) * 8, True),
        (BETWEEN_SLICES + '"ALL_REDUCE"}', (9,) * 8, False),
    ],
)
def test_a_send_and_its_recv_count_once_unless_they_are_with_the_host(attributes, received, exact):
    text = module(
        f"%s = (u8[9], u32[], token[]) send(%a, %t), {attributes}",
        f"%r = (u8[9], u32[], token[]) recv(%t), {attributes}",
        f"%sd = token[] send-done(%s), {attributes}",
        f"%rd = (u8[9], token[]) recv-done(%r), {attributes}",
    )
    assert (hlo.read(text).received, not hlo.read(text).doubts) == (received, exact)


def test_other_text_is_refused_rather_than_counted_as_no_traffic():
    with pytest.raises(ValueError, match="expected the HLO text of a compiled program"):
        hlo.traffic_bytes(jax.jit(jnp.sin).lower(1.0).as_text())
