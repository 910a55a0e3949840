"""`load` and `save` in one process, with stored arrays."""

import threading
import tracemalloc
from typing import NamedTuple

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
import zarr
from jax import P
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax_helpers import assert_holds, grid, noise, numbers, put

import redist
from benchmarks.conversions_catalogue import SMALL, conversions
from benchmarks.conversions_random import conversion, spec
from redist import RedistError, load, save
from redist._storage import host_tiles, on_jax, pipeline, staging, stores
from tests.stored import Counted, Failing

MESH = grid("auto", (2, 4), ("a", "b"))
ROWS, COLUMNS = NamedSharding(MESH, P(("a", "b"))), NamedSharding(MESH, P(None, "b"))


@pytest.fixture(params=["on the host", "through devices"])
def way(request, monkeypatch):
    """The second is that of large arrays on accelerators. Both get slabs of a few hundred bytes."""
    monkeypatch.setattr(pipeline.Budget, "slab", 512)
    if request.param == "through devices":
        monkeypatch.setattr(on_jax, "_host_bytes", lambda side: 2**40 * bool(side.tile_bytes))
        monkeypatch.setattr(on_jax, "_to_write", without_host_memory(on_jax._to_write))
    return request.param


def without_host_memory(to_write):
    return lambda sharding, *rest: {} if sharding else to_write(sharding, *rest)


def placed(random, arrays):
    mesh = grid(("auto", "explicit")[random.integers(2)], (2, 4), ("a", "b"), random.permutation(8))
    return [NamedSharding(mesh, P(*spec(random, x.shape, mesh.shape))) for x in arrays]


def check_both_ways(random, arrays, via, src, dst):
    wanted, stores = list(map(np.asarray, via(arrays))), [Counted.drawn(random, x) for x in arrays]
    for y, want, sharding in zip(load(stores, dst, via), wanted, dst, strict=True):
        assert_holds(y, want, sharding)
    assert all(store.counts.max() <= 1 for store in stores)

    stores = [Counted.drawn(random, np.zeros_like(y)) for y in wanted]
    save(stores, jax.device_put(arrays, src), via)
    for store, want in zip(stores, wanted, strict=True):
        assert store.array.tobytes() == want.tobytes()
        assert (store.counts == 1).all()


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_on_the_host(seed, monkeypatch):
    monkeypatch.setattr(pipeline.Budget, "slab", 256)
    monkeypatch.setattr(staging, "Rounds", None)
    (arrays, via), random = conversion(seed), np.random.default_rng(seed)
    check_both_ways(random, arrays, via, placed(random, arrays), placed(random, via(arrays)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("way", ["through devices"], indirect=True)
def test_random_chains_through_devices(seed, way):
    (arrays, via), random = (
        conversion(seed, most=512, sizes=(2, 4, 6, 8)),
        np.random.default_rng(seed),
    )
    check_both_ways(random, arrays, via, placed(random, arrays), placed(random, via(arrays)))


@pytest.mark.parametrize("name", conversions(SMALL))
def test_ten_conversions(name):
    (via, sources, targets), random = conversions(SMALL)[name], np.random.default_rng(0)
    arrays = [random.integers(-250, 250, shape).astype("f4") / 2 for shape, _ in sources]
    even = [redist.Layout(redist.Mesh(dict(MESH.shape)), *each).even for each in sources]
    src = [NamedSharding(MESH, P(*each * ok)) for (_, each), ok in zip(sources, even, strict=True)]
    check_both_ways(random, arrays, via, src, [NamedSharding(MESH, P(*each)) for each in targets])


def test_only_what_is_needed_is_read_and_only_once(way):
    stack, tied, unused = (Counted(numbers(*shape)) for shape in ((6, 8, 8), (16, 8), (8, 8)))
    source = {"stack": stack, "tied": tied, "unused": unused}
    got = load(source, ROWS, lambda w: [w["stack"][2], w["stack"][3], w["tied"], w["tied"].T])
    for y, want in zip(got, [*stack.array[2:4], tied.array, tied.array.T], strict=True):
        assert_holds(y, want, ROWS)
    assert stack.counts.sum(axis=(1, 2)).tolist() == [0, 0, 64, 64, 0, 0]
    assert (tied.counts == 1).all()
    assert not unused.sizes


@pytest.mark.parametrize("way", ["through devices"], indirect=True)
def test_programs_do_not_grow_with_layers_or_rounds(way, monkeypatch):
    made = []
    monkeypatch.setattr(staging.eager.assembly, "from_devices", counting(made))
    for layers in (2, 5):
        stores = [Counted(numbers(184, 8) + i) for i in range(layers)]
        dst = NamedSharding(MESH, P(None, "a", "b"))
        y = load(stores, dst, lambda w: jnp.stack([each.T for each in w]))
        assert_holds(y, np.stack([each.array.T for each in stores]), dst)
        assert len(stores[0].sizes) > 8
    assert len(made) <= 2 * 3  # for each shape of the stack: zeros, a round and a shorter one


def counting(made, real=staging.eager.assembly.from_devices):
    return lambda *arguments: made.append(arguments) or real(*arguments)


@pytest.mark.parametrize("way", ["through devices"], indirect=True)
def test_the_next_slab_is_read_while_one_moves(way, monkeypatch):
    second, real = threading.Event(), host_tiles.put

    class Telling(Counted):
        def __getitem__(self, index):
            if self.sizes:
                second.set()
            return super().__getitem__(index)

    def after_the_second_read(*arguments):
        assert second.wait(60)
        return real(*arguments)

    monkeypatch.setattr(host_tiles, "put", after_the_second_read)
    assert_holds(load(Telling(numbers(32, 8)), ROWS), numbers(32, 8), ROWS)


def stored_by(library, path, value):
    if library == "h5py":
        return h5py.File(path / "a.h5", "w").create_dataset("a", data=value, chunks=(5, 7))
    if library == "h5py, big-endian":
        return h5py.File(path / "a.h5", "w").create_dataset("a", data=value, dtype=">f4")
    if library == "zarr":
        return zarr.create_array(path / "a.zarr", data=value, chunks=(2, 4), shards=(6, 8))
    if library == "tensorstore":
        array = tensorstore.open(
            {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}},
            create=True,
            dtype=value.dtype,
            shape=value.shape,
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=(5, 7)),
        ).result()
        array[...] = value
        return array.translate_by[3]
    if library == "a view of a memory map":
        array = np.memmap(path / "a", value.dtype, "w+", shape=(40, 40))[3:19, 30:6:-1]
    else:
        order = "F" if "Fortran" in library else "C"
        array = np.memmap(path / "a", ">f4", "w+", offset=24, shape=value.shape, order=order)
    array[...] = value
    return array


MAPS = ["a memory map", "a memory map in Fortran's order", "a view of a memory map"]


@pytest.mark.parametrize("library", ["h5py", "h5py, big-endian", "zarr", "tensorstore", *MAPS])
def test_each_library(library, way, tmp_path):
    value = numbers(16, 24)
    array = stored_by(library, tmp_path, value)
    assert_holds(load(array, COLUMNS), value, COLUMNS)
    save(array, jax.device_put(value + 1, ROWS))
    np.testing.assert_array_equal(np.asarray(array), value + 1)


def test_groups_are_trees_of_which_dst_names_what_to_load(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fields/u"], file["fields/v"], file["step"] = (
            numbers(8, 4),
            -numbers(8, 4),
            np.int32(7),
        )
        file["title"] = "not a number"
        got = load(file, {"fields": ROWS, "step": jax.devices()[3]})
        assert_holds(got["fields"]["v"], -numbers(8, 4), ROWS)
        assert (got["step"], got["step"].devices()) == (7, {jax.devices()[3]})
        assert_holds(load(file, ROWS, lambda f: f["fields"]["u"]), numbers(8, 4), ROWS)
        save(file, {"fields": {"u": got["fields"]["v"]}, "step": got["step"] + 1})
        assert (file["fields/u"][1, 1], file["step"][()]) == (-5, 8)
        with pytest.raises(RedistError, match=r"source\['fields'\] has no 'uu'; .* are 'u', 'v'"):
            load(file, {"fields": {"uu": ROWS}})
        with pytest.raises(RedistError, match=r"source\['title'\]"):
            load(file, NamedSharding(MESH, P()))
        closed = file["step"]
    for source, dst in [(file, {"step": ROWS}), (closed, ROWS)]:
        with pytest.raises(RedistError, match=r"cannot (list|use) source: .*identifier|ID"):
            load(source, dst)


class Cache(NamedTuple):
    keys: object
    values: object


@pytest.mark.parametrize("library", ["h5py", "zarr", "numpy"])
def test_numbers_and_any_field_name_find_their_arrays(library, tmp_path):
    value = numbers(8, 4)
    group = {0: Cache(0 * value, 0 * value)}
    if library != "numpy":
        group = (h5py.File if library == "h5py" else zarr.open_group)(tmp_path / "a", mode="w")
        group["0/keys"] = group["0/values"] = 0 * value
    save(group, [Cache(value, -value)])
    assert_holds(load(group, {0: Cache(None, ROWS)})[0].values, -value, ROWS)


def test_any_pytree_and_any_kind_of_dst(way):
    class State(NamedTuple):
        arrays: list
        skipped: object

    value, mesh = numbers(8, 8), grid("explicit", (2, 4), ("a", "b"))
    targets = [
        P(None, "b"),
        redist.Layout.from_jax(ROWS, value.shape),
        jax.ShapeDtypeStruct(value.shape, jnp.bfloat16, sharding=COLUMNS),
        Format(Layout((1, 0)), ROWS),
        NamedSharding(MESH, P("a"), memory_kind="pinned_host"),
        NamedSharding(mesh, P("b", unreduced={"a"})),
        mesh,
    ]
    with jax.set_mesh(mesh):
        got = load(State([Counted(value)] * len(targets), Counted(value)), State(targets, None))
        wanted = redist.redistribute([value] * len(targets), targets)
    assert got.skipped is None
    for y, want in zip(got.arrays, wanted, strict=True):
        assert (jax.typeof(y), y.format.layout) == (jax.typeof(want), want.format.layout)
        assert y.sharding.is_equivalent_to(want.sharding, 2)
        assert_holds(redist.redistribute(y, ROWS), value.astype(y.dtype), ROWS)


def test_ghost_cells_are_filled_by_load_and_left_out_by_save(way):
    value = numbers(16, 4)
    halo = redist.CustomLayout.with_halo(redist.Layout.from_jax(ROWS, (16, 4)), (1, 0), True)
    y = load(Counted(value), halo)
    assert_holds(y, value[(np.arange(0, 16, 2)[:, None] + np.arange(-1, 3)).ravel() % 16], ROWS)
    save(target := Counted(0 * value), y.at[::4].set(-1), src=halo)
    np.testing.assert_array_equal(target.array, value)


def test_replicas_on_the_cpu_share_their_memory(way):
    y = load(value := numbers(16, 8), COLUMNS)
    assert_holds(y, value, COLUMNS)
    assert len({shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards}) == 4


def test_tiles_in_another_device_layout_and_arrays_on_the_host_are_saved(way):
    value = numbers(8, 16)
    x = [jax.device_put(value, Format(Layout((1, 0)), COLUMNS)), value[::-1, ::2], 1.5]
    stores = [np.zeros((8, 24), "f4"), np.zeros((), "f4")]
    save(stores, x, lambda x: [jnp.concatenate(x[:2], axis=1), x[2]])
    np.testing.assert_array_equal(stores[0], np.concatenate([value, x[1]], axis=1))
    assert stores[1] == 1.5


def test_offloaded_and_reduced_arrays_are_saved(way):
    value, mesh = numbers(16, 16), grid("explicit", (2, 4), ("a", "b"))
    for sharding in (
        COLUMNS.with_memory_kind("pinned_host"),
        NamedSharding(mesh, P(None, "b"), memory_kind="pinned_host"),
        NamedSharding(mesh, P(None, "b", reduced={"a"})),
    ):
        save(store := Counted(0 * value, (4, 8)), jax.device_put(value, sharding))
        np.testing.assert_array_equal(store.array, value)


def test_64_bits_are_never_narrowed_unasked(way):
    value = np.linspace(0, 1, 64).reshape(8, 8)
    with pytest.raises(RedistError, match="float64, which JAX would narrow"):
        load(value, ROWS)
    narrow = value.astype("f4")
    assert_holds(load(value, jax.ShapeDtypeStruct((8, 8), "f4", sharding=ROWS)), narrow, ROWS)
    assert_holds(
        load(value, ROWS, lambda x: (x - 0.1).astype("f4")), (value - 0.1).astype("f4"), ROWS
    )
    padded = load([narrow, value], ROWS, lambda x: jnp.concatenate([x[0], jnp.zeros((8, 8))]))
    assert padded.dtype == "f4"
    with jax.enable_x64():
        assert_holds(load(value, ROWS), value, ROWS)
    save(store := np.zeros((8, 8)), value, lambda x: x.T)
    np.testing.assert_array_equal(store, value.T)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8])
def test_a_cast_rounds_as_jax_does(dtype):
    value = noise((16, 16), "f4")
    wanted = np.asarray(jnp.asarray(value).astype(dtype))
    assert_holds(load(value, ROWS, lambda x: x.astype(dtype)), wanted, ROWS)


def test_the_results_outlive_the_store_and_may_be_donated():
    store = numbers(64, 16)
    y = load(store, ROWS)
    store[...] = 0
    assert_holds(jax.jit(lambda y: y + 1, donate_argnums=0)(y), numbers(64, 16) + 1, ROWS)


def test_a_budget_bounds_each_access_and_a_refusal_names_the_least():
    store = Counted(numbers(256, 256), chunks=(32, 64))
    with pytest.raises(RedistError, match=r"too little for the slabs of source; .* is 65536"):
        load(store, COLUMNS, max_temp_bytes=65535)
    assert not store.sizes
    assert_holds(load(store, COLUMNS, max_temp_bytes=65536), store.array, COLUMNS)
    assert set(store.sizes) == {32 * 64 * 4}


def test_the_least_budget_for_moves_can_be_met(monkeypatch):
    monkeypatch.setattr(on_jax, "_host_bytes", lambda side: 2**40)
    with pytest.raises(RedistError, match="too little for moving slabs") as refusal:
        load(numbers(64, 64), COLUMNS, max_temp_bytes=4096)
    least = int(str(refusal.value).split()[-1])
    assert_holds(load(numbers(64, 64), COLUMNS, max_temp_bytes=least), numbers(64, 64), COLUMNS)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int4"])
def test_the_default_budget_grows_by_the_tiles_that_a_cpu_copies(dtype, way, monkeypatch):
    monkeypatch.setattr(pipeline, "DEFAULT_BYTES", 2**20)
    monkeypatch.setattr(pipeline.Budget, "slab", 2**17)
    whole = noise((512, 1024), dtype)
    assert_holds(loaded := load(whole, COLUMNS), whole, COLUMNS)
    save(target := np.zeros_like(whole), loaded)
    assert target.tobytes() == whole.tobytes()


def test_a_store_that_fails_is_named_with_the_cause(way):
    with pytest.raises(RedistError, match=r"cannot read source\['w'\]: Input/output error"):
        load({"w": Failing(numbers(64, 8), after=2)}, ROWS)
    with pytest.raises(RedistError, match="cannot write target: Input/output error"):
        save(Failing(numbers(64, 8), after=2), x := put(numbers(64, 8), MESH, P("a")))
    np.testing.assert_array_equal(x, numbers(64, 8))


def test_a_store_that_scales_its_integers_is_not_truncated():
    store = Counted(numbers(8, 8) / 4)
    store.dtype = np.dtype("i2")
    with pytest.raises(RedistError, match="its dtype is int16, but its slices have float32"):
        load(store, ROWS)


def test_a_file_is_not_overwritten_while_it_is_read(tmp_path):
    np.save(path := tmp_path / "a.npy", value := numbers(8, 8))
    x = np.load(path, "r").T
    with pytest.raises(RedistError, match="target maps the file that x is read from"):
        save(np.load(str(path), "r+"), x)
    save(np.load(path, "r+"), x.copy())
    np.testing.assert_array_equal(x, value)
    save(path, x)
    np.testing.assert_array_equal(np.load(path), value)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, x: load({"a": a, "b": 3}, ROWS), r"source\['b'\] must be a stored array"),
        (lambda a, x: load([a, np.zeros(8, "V2")], ROWS), r"\[1\]: it has dtype .V2, which JAX"),
        (lambda a, x: load(a, [ROWS]), "source is one array, so it has no 0"),
        (lambda a, x: load([a], [ROWS, ROWS]), "source has no 1"),
        (lambda a, x: load({"a": a}, {"a": "rows"}), r"cannot load source\['a'\]: dst must be a"),
        (lambda a, x: load([a, a], [ROWS, x[:4]]), r"dst\[1\] has shape \(4, 8\), but source\[1\]"),
        (lambda a, x: load([a, numbers(3)], ROWS), r"source\[1\].* size 3, which the 8 tiles"),
        (lambda a, x: load({"wq": a}, ROWS, lambda w: w["w_q"]), "nearest names are 'wq'"),
        (lambda a, x: load(a, ROWS, lambda w: w @ w), "via cannot run dot_general"),
        (lambda a, x: load(a, ROWS, budget=1), "unknown option 'budget'"),
        (lambda a, x: load(a, ROWS, strategy="direct"), "excludes load and save"),
        (lambda a, x: jax.jit(lambda: load(a, ROWS))(), "load cannot be traced"),
        (lambda a, x: jax.jit(lambda x: save(a, x))(x), "save cannot be traced"),
        (lambda a, x: save(None, x), "target is None"),
        (lambda a, x: save([a, a], [x, x[:4]]), r"target\[1\] has shape \(8, 8\) .* x\[1\] has"),
        (lambda a, x: save(a, x.astype("f2")), "dtype float32, but x has .* float16"),
        (lambda a, x: save([a, read_only(numbers(8, 8))], [x, x]), r"target\[1\] is read-only"),
        (lambda a, x: save([a, a], [x, "name"]), r"cannot save x\[1\]: it must be an array"),
        (lambda a, x: save([a, a], [x, jax.random.key(0)]), "pass its jax.random.key_data"),
        (lambda a, x: save(a, x, src=COLUMNS), "src is .* but x lies as"),
        (lambda a, x: (x.delete(), save(a, x)), "has been deleted"),
    ],
)
def test_bad_input_is_refused_before_anything_moves(call, message):
    store = Counted(numbers(8, 8))
    with pytest.raises(RedistError, match=message):
        call(store, jax.device_put(numbers(8, 8), ROWS))
    assert not store.sizes


@pytest.mark.parametrize("dtype", [">f4", ">i4, (2,)>i2, <i2"])
def test_a_slab_changes_its_byte_order_in_place(tmp_path, dtype):
    whole = np.arange(2**18).reshape(512, 512).astype(dtype)
    whole.tofile(tmp_path / "a")
    with open(tmp_path / "a", "rb") as file:
        store = stores.InFile("a", whole.shape, whole.dtype, file, 0)
        tracemalloc.start()
        slab = store.read((range(512), range(512)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert slab.tobytes() == whole.astype(store.dtype).tobytes() and peak < 1.1 * whole.nbytes
