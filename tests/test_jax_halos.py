"""Halos on JAX, against NumPy, the reference back end, one device's gradients and compiled HLO."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax

import redist
from redist import CustomLayout, Layout, RedistError
from redist._xla import hlo
from redist.backends import reference
from tests import halos
from tests.jax_helpers import assert_holds, grid, noise, numbers, partial_sums, put


def halo_of(mesh, shape, spec, *arguments, **named):
    return CustomLayout.with_halo(
        Layout.from_jax(NamedSharding(mesh, spec), shape), *arguments, **named
    )


def side_by_side(tiles, sharding):
    """The NumPy array whose shards are these tiles."""
    tile = next(iter(tiles.values()))
    parts = Layout.from_jax(sharding, tile.shape).partitions
    whole = np.empty([n * cut.parts for n, cut in zip(tile.shape, parts, strict=True)], tile.dtype)
    for device, box in sharding.devices_indices_map(whole.shape).items():
        whole[box] = tiles[device.id]
    return whole


def cells(sharding, shape, *halo):
    """The oracle's view of a sharding with such a halo."""
    boxes, first = sharding.devices_indices_map(shape), {}
    twin = {device.id: first.setdefault(str(box), device.id) for device, box in boxes.items()}
    return halos.cells(Layout.from_jax(sharding, shape), twin, *halo)


def random_ends(rng, kind):
    rank = int(rng.integers(1, 4))
    shape = tuple(8 * rng.integers(1, 3, rank))

    def sharding():
        dims, mesh = rng.integers(-1, rank, 2), grid(kind, [(4, 2), (2, 4)][rng.integers(2)])
        axes = [
            tuple(a for a, dim in zip("xy", dims, strict=True) if dim == d) for d in range(rank)
        ]
        return NamedSharding(mesh, P(*axes))

    def halo():
        widths = rng.choice([0, 1, 1, 2, 3 if rank > 1 else 19], (rank, 2)).tolist()
        return widths, rng.integers(2, size=rank).tolist(), bool(rank < 3 and rng.integers(3))

    one, around = sharding(), halo()
    other = one if rng.random() < 0.6 else sharding()
    beyond = [(), (), around, halo()][rng.integers(4)]
    ends = [(one, cells(one, shape, *around)), (other, cells(other, shape, *beyond))]
    return ends[:: rng.choice([1, -1])]


@pytest.mark.parametrize("seed", range(24))
def test_random_halos_equal_numpy_and_the_reference(seed):
    rng, op = np.random.default_rng(seed), ("copy", "add")[seed % 2]
    (here, src), (there, dst) = random_ends(rng, ("auto", "explicit")[seed // 2 % 2])
    given, wanted = (
        {device: tile.astype("float32") for device, tile in tiles.items()}
        for tiles in halos.given_and_wanted(rng, src, dst, op)
    )
    plan, expected = redist.plan(src.layout, dst.layout, "f4", op=op), side_by_side(wanted, there)
    assert (side_by_side(reference.run(plan, given), there) == expected).all()

    x = jax.device_put(side_by_side(given, here), here)
    move = functools.partial(redist.redistribute, dst=dst.layout, src=src.layout, op=op)
    assert_holds(jax.jit(move)(x) if seed % 3 else move(x, donate=True), expected, there)


def gathered(x, where):
    """On one device: the cells with the elements of `x` that they name, or else zero."""
    return jnp.append(x.ravel(), 0)[where]


@pytest.mark.parametrize(
    ("kind", "jit"), [("auto", jax.jit), ("explicit", jax.jit), ("auto", lambda f: f)]
)
def test_gradients_equal_one_devices(kind, jit):
    """Cells that are not read get zero, and those that are not filled pass nothing back."""
    mesh, shape = grid(kind), (8, 6)
    rows, tiles = NamedSharding(mesh, P("x")), NamedSharding(mesh, P("x", "y"))
    star = cells(tiles, shape, [(1, 2), (1, 0)], [True, False], False)
    wide = cells(rows, shape, [(1, 0), (0, 0)])
    used, interior = (side_by_side(each, tiles) for each in (star.used, star.interior))
    weights = numbers(*used.shape) % 5

    def ours(x):
        padded = redist.redistribute(x, star.layout) ** 2 + 1
        padded = redist.redistribute(padded, star.layout, src=star.layout) * weights + 1
        summed = redist.redistribute(padded, wide.layout, src=star.layout, op="add")
        return (summed**2).sum()

    def summed(padded, where):
        return jnp.zeros(49).at[where].add(padded)[:-1]

    def on_one(x):
        padded = gathered(summed(gathered(x, used) ** 2 + 1, interior), used) * weights + 1
        return (summed(padded, used) ** 2).sum()

    x = numbers(*shape) % 3
    value, gradient = jit(jax.value_and_grad(ours))(jax.device_put(x, rows))
    assert value == on_one(x)
    assert_holds(gradient, np.asarray(jax.grad(on_one)(x)), rows)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_it_works_under_jvp_vmap_and_scan(kind):
    mesh = grid(kind)
    halo = halo_of(mesh, (8, 4), P("x"), (1, 0), periodic=True)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def shifted(tile):
        assert tile.shape == (4, 4)
        return jnp.roll(tile, 1, 0)

    def rolled(x):
        def step(u, _):
            return shifted(redist.redistribute(u, halo, src=halo)), None

        u = lax.scan(step, redist.redistribute(x, halo), length=3)[0]
        return redist.redistribute(u, P("x"), src=halo)

    x = numbers(8, 2, 4)
    batch, batched = put(x, mesh, P("x", "y")), jax.vmap(rolled, 1, 1)
    y, tangent = jax.jit(lambda x: jax.jvp(batched, (x,), (2 * x,)))(batch)
    assert (np.asarray(y) == np.roll(x, 3, 0)).all()
    assert (np.asarray(tangent) == 2 * np.roll(x, 3, 0)).all()


def test_leaves_of_a_tree_from_the_host_of_keys_and_on_another_order_of_devices():
    mesh, turned = grid(), grid(ids=[3, 1, 4, 0, 5, 2, 6, 7])
    halo, other = (halo_of(each, (8,), P("x"), 1, periodic=True) for each in (mesh, turned))
    x, index = numbers(8), (np.arange(0, 8, 2)[:, None] + np.arange(-1, 3)).ravel() % 8
    keys, placed = jax.random.split(jax.random.key(0), 8), put(x, mesh, P("y"))
    tree = {"host": x, "keys": keys, "turned": placed, "plain": placed, "padded": x[index]}
    dst = dict.fromkeys(tree, halo) | {"turned": other, "plain": P()}
    y = redist.redistribute(tree, dst, src=dict.fromkeys(tree) | {"padded": halo})
    for name, where in ("host", mesh), ("padded", mesh), ("turned", turned):
        assert_holds(y[name], x[index], NamedSharding(where, P("x")))
    assert_holds(y["plain"], x, NamedSharding(mesh, P()))
    assert (jax.random.key_data(y["keys"]) == jax.random.key_data(keys)[index]).all()
    again = redist.redistribute(placed, halo, out=y["host"])
    assert y["host"].is_deleted() and (np.asarray(again) == x[index]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4", "bool", "complex64"])
def test_every_bit_is_kept(dtype):
    mesh, x = grid(), noise((8, 4), dtype)
    rows = NamedSharding(mesh, P("x"))
    halo = cells(rows, x.shape, [(1, 1), (1, 0)], [True, False])
    expected = np.append(x, np.zeros(1, dtype))[side_by_side(halo.used, rows)]
    assert_holds(redist.redistribute(put(x, mesh, P("x")), halo.layout), expected, rows)


@pytest.mark.optimized
@pytest.mark.parametrize(("spec", "dtype"), [(P("x", "y"), "float32"), (P("x"), "bfloat16")])
def test_a_sum_rounds_as_the_references_on_every_replica(spec, dtype):
    tiles, rng = NamedSharding(grid(), spec), np.random.default_rng(0)
    halo = cells(tiles, (8, 4), [(3, 2), (1, 2)], True)
    drawn = {d: rng.normal(size=halo.used[d].shape).astype(dtype) for d in halo.counted}
    given = {device: drawn[twin] for device, twin in halo.twin.items()}
    plan = redist.plan(halo.layout, Layout.from_jax(tiles, (8, 4)), dtype, op="add")
    x = jax.device_put(side_by_side(given, tiles), tiles)
    y = redist.redistribute(x, tiles, src=halo.layout, op="add")
    assert_holds(y, side_by_side(reference.run(plan, given), tiles), tiles)


def compiled(mesh, shape, spec, way, widths=1, dtype="float32", budget=None, **named):
    """The program of a fill, an update or a sum, and the shape of a padded tile."""
    sharding = NamedSharding(mesh, spec)
    halo = halo_of(mesh, shape, spec, widths, **named)
    tile, inner = halo.tile_shape, sharding.shard_shape(shape)
    held = (
        shape if way == "fill" else [n // t * m for n, t, m in zip(shape, inner, tile, strict=True)]
    )
    src, dst = sharding if way == "fill" else halo, sharding if way == "add" else halo
    op = "add" if "add" in way else "copy"
    move = functools.partial(redist.redistribute, dst=dst, src=src, op=op, max_temp_bytes=budget)
    with jax.set_mesh(mesh):
        jitted = jax.jit(move, donate_argnums=[0] * (src is dst))
        program = jitted.lower(jax.ShapeDtypeStruct(held, dtype, sharding=sharding)).compile()
    return program, tile


def copies_of(program, tile):
    """The instructions, outside fusions, that copy a whole tile."""
    return re.findall(rf"= \w+\[{','.join(map(str, tile))}\]\S* copy\(", program.as_text())


@pytest.mark.parametrize("way", ["fill", "update", "add", "add in place"])
@pytest.mark.parametrize("corners", [True, False])
def test_only_ghost_cells_move_and_an_update_copies_no_interior(way, corners):
    widths = [(2, 1), (3, 3)]
    program, tile = compiled(
        grid(), (1024, 512), P("x", "y"), way, widths, periodic=True, corners=corners
    )
    ghosts = 4 * (9 * 256 + 18 * corners)
    assert hlo.traffic_bytes(program.as_text()) == ghosts
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < 5 * ghosts and not copies_of(program, tile)
    assert memory.alias_size_in_bytes == 4 * np.prod(tile) * (way in ("update", "add in place"))


def test_updates_in_a_loop_copy_no_interior():
    mesh = grid()
    halo = halo_of(mesh, (1024, 512), P("x"), 1, periodic=(False, True))

    def steps(u):
        return lax.fori_loop(0, 5, lambda _, u: redist.redistribute(u, halo, src=halo) / 2, u)

    u = jax.ShapeDtypeStruct((1032, 514), "float32", sharding=NamedSharding(mesh, P("x")))
    program = jax.jit(steps, donate_argnums=0).lower(u).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**15
    assert not copies_of(program, halo.tile_shape)


@pytest.mark.parametrize("op", ["copy", "add"])
def test_an_eager_update_keeps_the_buffers_of_a_donated_array_that_no_other_leaf_needs(op):
    mesh = grid()
    halo = halo_of(mesh, (8, 8), P("x", "y"), 1)
    x = put(numbers(16, 12), mesh, P("x", "y"))
    expected = redist.redistribute(x, halo, src=halo, op=op)
    addresses = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
    first, second = redist.redistribute([x, x], halo, src=halo, op=op, donate=True)
    assert x.is_deleted() and (first == expected).all() and (second == expected).all()
    assert [shard.data.unsafe_buffer_pointer() for shard in second.addressable_shards] == addresses


def least_budget(call):
    with pytest.raises(RedistError, match="too little") as refusal:
        call(64)
    return int(re.search(r"the least that can be met is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize(("op", "tiles"), [("copy", 0.25), ("add", 1.25)])
def test_a_budget_is_kept_or_refused(op, tiles):
    """A reshard goes in chunks. Before one, the sums take a tile."""
    mesh, shape = grid(), (1024, 512)
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
    ends = [(columns, cells(columns, shape)), (rows, cells(rows, shape, [(9, 0), (0, 0)], True))]
    (here, src), (there, dst) = ends[:: 1 if op == "copy" else -1]
    given, wanted = halos.given_and_wanted(np.random.default_rng(0), src, dst, op)
    x = jax.device_put(side_by_side(given, here).astype("float32"), here)
    move = functools.partial(redist.redistribute, dst=dst.layout, src=src.layout, op=op)
    budget = least_budget(lambda budget: move(x, max_temp_bytes=budget, donate=True)) + 2**14
    program = jax.jit(functools.partial(move, max_temp_bytes=budget)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes <= budget <= tiles * 2**19
    assert_holds(program(x), side_by_side(wanted, there).astype("float32"), there)


def test_it_is_exported_for_a_tpu_with_its_gradient():
    mesh = grid("explicit")
    halo = halo_of(mesh, (32, 256), P("x", "y"), 1, periodic=True, corners=False)
    gradient = jax.grad(lambda x: (redist.redistribute(x, halo) ** 2).sum())
    x = jax.ShapeDtypeStruct(halo.shape, "bfloat16", sharding=NamedSharding(mesh, P("x", "y")))
    text = jax.export.export(jax.jit(gradient), platforms=["tpu"])(x).mlir_module()
    assert text.count("stablehlo.collective_permute") == 8 and "bitcast" not in text


def test_refusals_give_the_reason():
    mesh, x = grid(), put(numbers(8, 16), grid(), P("x"))
    halo = halo_of(mesh, x.shape, P("x"), 1)
    padded, (sums, _) = (
        redist.redistribute(x, halo),
        partial_sums(grid("explicit"), P(unreduced={"x"})),
    )
    apart = halo_of(grid(shape=(2, 2)), x.shape, P("x"), 1)
    narrow = jax.ShapeDtypeStruct(x.shape, "bfloat16", sharding=x.sharding)
    move = redist.redistribute
    for call, message in [
        (lambda: move(x, halo_of(mesh, x.shape, P("x"), 1, clip=True)), "differ in shape"),
        (lambda: move(x[:7], halo_of(mesh, (7, 16), P("x"), 1)), "differ in shape"),
        (lambda: move(x, CustomLayout.with_halo(CustomLayout((8, 16), {0: ...}), 1)), "cannot rep"),
        (lambda: move(x, P(), src=halo), r"array of shape \(16, 18\), but x has shape \(8, 16\)"),
        (lambda: move(padded, halo), r"it has shape \(8, 16\), but x has shape \(16, 18\)"),
        (lambda: move(move(padded, P()), P(), src=halo), "src is .* but x lies as"),
        (lambda: move(x, halo, out=x + 1), r"the result has shape \(16, 18\)"),
        (lambda: move(x, apart), "does not go with a move to other devices"),
        (lambda: move(sums, halo), "does not go with partial sums"),
        (lambda: move(padded, narrow, src=halo), "does not go with a change of dtype"),
        (lambda: move(x, halo, strategy="direct"), "does not go with strategy"),
        (lambda: move(padded > 0, P(), src=halo, op="add"), "needs numbers"),
        (lambda: move(x, halo, via=lambda x: x), "without via"),
        (lambda: redist.estimate(x, halo), "Only redistribute takes a halo"),
        (lambda: jax.jit(lambda x: move(x, halo, max_temp_bytes=2**20))(x), "pass src="),
    ]:
        with pytest.raises(RedistError, match=message):
            call()
