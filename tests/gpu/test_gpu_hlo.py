"""The readers of compiled code, on H100 programs whose figures are known by construction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import redist
from benchmarks.copies import copied_bytes

SHAPE = (512, 1024)
TILE = 512 * 1024 * 4


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.reshape(redist.target_devices("h100:2x8"), (4, 4)), ("x", "y"))


def compiled(mesh, on_tiles, *shapes):
    fun = jax.shard_map(on_tiles, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    whole = NamedSharding(mesh, P())
    tiles = [jax.ShapeDtypeStruct(s, "float32", sharding=whole) for s in shapes or [SHAPE]]
    return jax.jit(fun).lower(*tiles).compile().as_text()


def in_chunks(move):
    def on_tile(t):
        def step(i, out):
            chunk = move(lax.dynamic_slice_in_dim(t, 64 * i, 64))
            return lax.dynamic_update_slice_in_dim(out, chunk, 64 * i, 0)

        return lax.fori_loop(0, 8, step, lax.empty(t.shape, t.dtype))

    return on_tile


@pytest.mark.parametrize(
    ("on_tile", "tiles"),
    [
        (lambda t: lax.all_gather(t, "x", tiled=True), 0),
        (lambda t: t.T, 1),
        (lambda t: jnp.sin(t) + jnp.cos(t), 1),
        (lambda t: (jnp.sin(t), jnp.cos(t)), 2),
        (in_chunks(jnp.sin), 1),
        (in_chunks(lambda chunk: lax.all_to_all(chunk, "x", 0, 0, tiled=True)), 2),
    ],
    ids=["collective", "transpose", "fusion", "two outputs", "chunks", "chunks that are sent"],
)
def test_copies(mesh, on_tile, tiles):
    # A loop also writes its counter.
    assert copied_bytes(compiled(mesh, on_tile)) == pytest.approx(tiles * TILE, rel=1e-3)


UPDATES = """HloModule m

%updates (a: u8[100], b: u8[100], u: u8[5], i: s32[]) -> (u8[10,10], u8[100], u8[5]) {
  %a = u8[100] parameter(0)
  %b = u8[100] parameter(1)
  %u = u8[5] parameter(2)
  %i = s32[] parameter(3)
  %once = u8[100] dynamic-update-slice(%a, %u, %i)
  %twice = u8[100] dynamic-update-slice(%once, %u, %i)
  %square = u8[10,10] bitcast(%twice)
  %other = u8[100] dynamic-update-slice(%b, %u, %i)
  %not = u8[5] not(%u)
  ROOT %all = (u8[10,10], u8[100], u8[5]) tuple(%square, %other, %not)
}

%padding (v: u8[5], j: s32[]) -> u8[100] {
  %v = u8[5] parameter(0)
  %j = s32[] parameter(1)
  %zero = u8[] constant(0)
  %zeros = u8[100] broadcast(%zero), dimensions={}
  ROOT %padded = u8[100] dynamic-update-slice(%zeros, %v, %j)
}

ENTRY %main (x: u8[100], y: u8[5], n: s32[]) -> u8[100] {
  %x = u8[100] parameter(0)
  %y = u8[5] parameter(1)
  %n = s32[] parameter(2)
  %empty = u8[100] custom-call(), custom_call_target="AllocateBuffer"
"""


@pytest.mark.parametrize(
    ("lines", "size"),
    [
        ("%r = u8[100] dynamic-update-slice(%x, %y, %n)", 5),
        ("%r = (u8[10,10], u8[100], u8[5]) fusion(%x, %empty, %y, %n), calls=%updates", 20),
        ("%r = u8[100] fusion(%y, %n), calls=%padding", 100),
        ("%s = (u8[100], u8[100], u32[]) copy-start(%x)\n  %r = u8[100] copy-done(%s)", 100),
        ("%r = u8[100] opt-barrier(%x)", 0),
    ],
)
def test_an_update_in_place_writes_only_what_it_updates(lines, size):
    assert copied_bytes(f"{UPDATES}  {lines}\n}}\n") == size
