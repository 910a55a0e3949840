"""`load` and `save` with paths, against the formats' own libraries."""

import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
from jax import P
from jax.sharding import NamedSharding
from jax_helpers import assert_holds, grid, noise, numbers
from safetensors.numpy import load_file, save_file

from redist import RedistError, load, save
from redist._storage import drafts, stores
from redist.typesys import limits

MESH = grid("auto", (2, 4), ("a", "b"))
WHOLE, COLUMNS = NamedSharding(MESH, P()), NamedSharding(MESH, P("a", "b"))
INDEX = "model.safetensors.index.json"
OLD = {"w": numbers(8, 16), "v": numbers(4, 8), "u": numbers(2, 4)}
NEW = {name: -value for name, value in OLD.items()}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(drafts, "SHARD_BYTES", 600)


def contents(path):
    """By the library: the dtype, the shape and the bytes of each tensor."""
    files = [path]
    if path.is_dir():
        files = {
            path / name for name in json.loads((path / INDEX).read_text())["weight_map"].values()
        }
    return {
        name: each for file in files for name, each in safetensors.deserialize(file.read_bytes())
    }


def publish(folder, tensors):
    """As the Hub's cache has it: links to files elsewhere."""
    (blobs := folder.with_name("blobs")).mkdir()
    folder.mkdir()
    shards = {name: f"model-{k % 2:05}-of-00002.safetensors" for k, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: tensors[n] for n in tensors if shards[n] == shard}, blobs / shard[:11])
        (folder / shard).symlink_to(f"../blobs/{shard[:11]}")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def assert_loads(path, tensors):
    got = load(path, WHOLE)
    assert got.keys() == tensors.keys()
    for name, value in tensors.items():
        assert_holds(got[name], value, WHOLE)


@pytest.mark.parametrize("name", ["model.safetensors", "folder", "Llama-3.1/model.SAFETENSORS"])
def test_every_dtype_comes_back_bit_for_bit(name, tmp_path):
    narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    plain = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
    types = [*narrow, ml_dtypes.float8_e8m0fnu, *plain, "?", "f2", "f4", "f8", "c8"]
    tensors = {f"größe {np.dtype(each)}": noise((6, 12), each) for each in types}
    odd = {"scalar": np.array(3, "f4"), "empty": numbers(0, 4), "odd": numbers(3, dtype="i1")}
    save_file(tensors | odd, original := tmp_path / "original.safetensors")
    with jax.enable_x64():
        got = load(original, dict.fromkeys(tensors, COLUMNS) | dict.fromkeys(odd, WHOLE))
    for key, value in (tensors | odd).items():
        assert_holds(got[key], value, COLUMNS if key in tensors else WHOLE)
    save(str(tmp_path / name), got)
    assert contents(tmp_path / name) == contents(original)


def test_from_published_names_to_a_stacked_model_and_back(tmp_path):
    names = [f"layers.{i}.{kind}.weight" for i in range(3) for kind in ("gate", "up")]
    tensors = {name: numbers(8, 4) + 50 * k for k, name in enumerate(names)}

    def stacked(w):
        layers = [
            jnp.concatenate([w[a].T, w[b].T], 1)
            for a, b in zip(names[::2], names[1::2], strict=True)
        ]
        return {"mlp": jnp.stack(layers)}

    def published(model):
        halves = (half.T for layer in model["mlp"] for half in jnp.split(layer, 2, 1))
        return dict(zip(names, halves, strict=True))

    dst = NamedSharding(MESH, P(None, "a", "b"))
    model = load(folder := publish(tmp_path / "snapshot", tensors), dst, via=stacked)
    assert_holds(model["mlp"], np.asarray(stacked(tensors)["mlp"]), dst)
    save(tmp_path / "export", model, via=published)
    assert contents(tmp_path / "export") == contents(folder)
    index = json.loads((tmp_path / "export" / INDEX).read_text())
    assert index["metadata"]["total_size"] == 6 * 128
    assert len(set(index["weight_map"].values())) == 2


def test_a_tree_is_saved_under_dotted_names_and_loaded_by_them(tmp_path):
    tree = {"layers": [{"w": OLD["w"]}, {"w": NEW["w"]}], "step": 7}
    save(path := tmp_path / "a.safetensors", tree)
    assert load_file(path).keys() == {"layers.0.w", "layers.1.w", "step"}
    got = load(path, {"layers": [None, {"w": COLUMNS}], "step": WHOLE})
    assert (got["layers"][0], got["step"]) == (None, 7)
    assert_holds(got["layers"][1]["w"], NEW["w"], COLUMNS)
    layers = load(path, {"layers": COLUMNS})["layers"]
    assert layers.keys() == {"0.w", "1.w"}
    assert_holds(layers["1.w"], NEW["w"], COLUMNS)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c8"])
def test_npy(order, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(stores.InFile, "ample_bytes", 100)
    value = numbers(4, 8, 3, dtype=dtype[1:])
    np.save(path := tmp_path / "a.npy", value.astype(dtype, order))
    assert_holds(y := load(path, COLUMNS), value, COLUMNS)
    save(path, y, lambda y: y[::-1].T)
    np.testing.assert_array_equal(np.load(path), value[::-1].T, strict=True)
    assert os.listdir(tmp_path) == ["a.npy"]


@pytest.mark.parametrize("value", [np.array(2.5, "f4"), numbers(0, 3)])
def test_npy_of_one_element_or_none(value, tmp_path):
    save(path := tmp_path / "a.npy", value)
    np.testing.assert_array_equal(np.load(path), value, strict=True)
    assert_holds(load(path, WHOLE), value, WHOLE)


def test_distant_columns_of_a_file_are_read_run_by_run(tmp_path):
    np.save(path := tmp_path / "a.npy", value := numbers(2, 3, 2**16))
    assert_holds(load(path, COLUMNS, lambda x: x[:, 1, 40:80]), value[:, 1, 40:80], COLUMNS)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save("~/runs/step 10/", OLD)
    text = (index := Path("runs/step 10", INDEX)).read_text()
    index.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_loads("runs/step 10", OLD)
    assert_loads(index, OLD)


def test_a_save_replaces_the_earlier_files_and_no_others(tmp_path):
    folder = publish(tmp_path / "snapshot", OLD)
    (folder / "config.json").write_text("{}")
    (folder / INDEX).chmod(0o600)
    blobs = {blob: blob.read_bytes() for blob in (tmp_path / "blobs").iterdir()}
    save(folder, NEW)
    assert_loads(folder, NEW)
    shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    assert set(os.listdir(folder)) == {*shards, INDEX, "config.json"}
    assert {(folder / name).stat().st_mode & 0o777 for name in shards} == {0o600}
    assert blobs == {blob: blob.read_bytes() for blob in blobs}

    # Another program saves a single file there, and leaves the index.
    save_file(OLD, folder / "model.safetensors")
    assert_loads(folder, OLD)
    save(folder, NEW)
    assert_loads(folder, NEW)


def test_a_single_file_is_loaded_whatever_its_old_index_lists(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": "model.safetensors"}}))
    save(tmp_path / "model.safetensors", NEW)
    assert_loads(tmp_path, NEW)

    save_file({"v": OLD["v"]}, tmp_path / "extra.safetensors")
    files = {"w": "model.safetensors", "v": "extra.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    assert_loads(tmp_path, {"w": NEW["w"], "v": OLD["v"]})


def test_a_load_is_of_one_version_while_a_save_replaces_it(tmp_path):
    def saving_meanwhile(w):
        with jax.core.eval_context():
            drafts.os.replace(tmp_path / "new.safetensors", path)
        return w

    save(path := tmp_path / "a.safetensors", OLD)
    save(tmp_path / "new.safetensors", NEW)
    assert_holds(load(path, WHOLE, saving_meanwhile)["w"], OLD["w"], WHOLE)


FILE_SYSTEM = [(os, "pwritev"), (os, "fsync"), (Path, "rename"), (Path, "replace")]


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_at_any_call_leaves_one_whole_checkpoint(name, error, tmp_path):
    path, outcomes = tmp_path / name, []
    for failing in itertools.count():
        save(path, OLD)
        before, calls = sorted(tmp_path.rglob("*")), itertools.count()

        def faulty(real, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) == failing:
                    raise error
                return real(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, function in FILE_SYSTEM:
                patch.setattr(owner, function, faulty(getattr(owner, function)))
            try:
                save(path, NEW)
                outcomes.append("saved")
            except (RedistError, KeyboardInterrupt) as raised:
                assert raised is error or "No space left on device" in str(raised)
                outcomes.append("kept" if load(path, WHOLE)["w"][0, 1] > 0 else "interrupted")
        assert_loads(path, OLD if outcomes[-1] == "kept" else NEW)
        assert outcomes[-1] != "kept" or sorted(tmp_path.rglob("*")) == before
        if next(calls) <= failing:
            break
    assert outcomes[:5] == ["kept"] * 5
    assert isinstance(error, KeyboardInterrupt) or "interrupted" not in outcomes


@pytest.mark.parametrize("name", ["a.npy", "folder"])
def test_a_file_that_cannot_grow_is_an_error(name, tmp_path):
    def x(rows):
        return numbers(rows, 64) if name == "a.npy" else {"w": numbers(rows, 64)}

    save(path := tmp_path / name, x(1))
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limit[1]))
    try:
        with pytest.raises(RedistError, match="File too large"):
            save(path, x(2**15))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert_holds(*jax.tree.leaves(load(path, WHOLE)), numbers(1, 64), WHOLE)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("call", ["pwritev", "replace"])
def test_a_killed_save_leaves_the_earlier_checkpoint_and_a_later_one_clears_up(call, tmp_path):
    save(tmp_path, OLD)
    before = set(tmp_path.iterdir())
    code = f"""
import os, sys, numpy as np, redist
os.{call} = lambda *_: os.kill(os.getpid(), 9)
redist.save(sys.argv[1], dict(w=np.zeros((8, 16), "f4")))
"""
    killed = subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parent.parent
    )
    assert killed.returncode == -signal.SIGKILL
    assert_loads(tmp_path, OLD)
    left = set(tmp_path.iterdir()) - before
    assert len(left) == 2

    # That makes room even for a save that then fails, but only once they are old.
    for remaining in (left, set()):
        with pytest.raises(RedistError, match="too little"):
            save(tmp_path, NEW, max_temp_bytes=1)
        assert set(tmp_path.iterdir()) == before | remaining
        for file in before | remaining:
            os.utime(file, (0, 0))


def test_a_mirror_that_caught_a_save_midway_keeps_its_checkpoint(tmp_path):
    save(tmp_path, OLD)
    token = next(tmp_path.glob("*.safetensors")).name.split(".")[1]
    (stale := tmp_path / f".{INDEX}.{token}-0.partial").touch()
    os.utime(stale, (0, 0))
    with pytest.raises(RedistError, match="too little"):
        save(tmp_path, NEW, max_temp_bytes=1)
    assert not stale.exists()
    assert_loads(tmp_path, OLD)


def header_of(fields, data=b""):
    text = json.dumps(fields).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, *offsets):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[:-1], "file not fully covered"),
        (lambda good: good + b"0", "file not fully covered"),
        (lambda good: good[:20], "header"),
        (lambda good: b"", "header too small"),
        (lambda good: good[:8] + b"[" + good[9:], "header"),
        (lambda good: (limits.FILE + 1).to_bytes(8, "little") + good[8:], "limit is 67,108,864"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda good: header_of({"w": entry("F32", [3], 0, 8)}, bytes(8)), "invalid shape"),
        (lambda good: header_of({"w": entry("F4", [4], 0, 2)}, bytes(2)), "only whole bytes"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    save_file(OLD, path := tmp_path / "a.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RedistError, match=f"a.safetensors.*{message}"):
        load(path, WHOLE)


def test_a_file_that_is_cut_while_it_is_read_is_an_error(tmp_path):
    save(path := tmp_path / "a.safetensors", OLD)
    with pytest.raises(RedistError, match="has been cut short"):
        load(path, WHOLE, lambda w: os.truncate(path, 400) or w)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"w": "/blobs/model-00000"}, "may name only files in its folder"),
        ({"w": "../blobs/model-00000"}, "may name only files in its folder"),
        ({"w": "a\\..\\..\\b"}, "may name only files in its folder"),
        ({"w": "model-00002-of-00002.safetensors"}, "00002-of-00002.safetensors: No such file"),
        ({"w": ""}, "not a regular file"),
        ({"w": "model-00001-of-00002.safetensors"}, "lists 'w' in .* lacks it"),
        ({"w": 3}, 'must have a "weight_map"'),
        ('{"weight_map": {"w": ', "index is not valid JSON"),
    ],
)
def test_a_bad_index_is_refused(index, message, tmp_path):
    folder = publish(tmp_path / "snapshot", OLD)
    (folder / INDEX).write_text(
        index if isinstance(index, str) else json.dumps({"weight_map": index})
    )
    with pytest.raises(RedistError, match=message):
        load(folder, WHOLE)


class Telltale:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_bad_npy_files_and_other_formats_are_refused(tmp_path):
    np.save(pickled := tmp_path / "pickled.npy", np.array([Telltale()]), allow_pickle=True)
    np.save(cut := tmp_path / "cut.npy", OLD["w"])
    cut.write_bytes(cut.read_bytes()[:-1])
    (long := tmp_path / "long.npy").write_bytes(b"\x93NUMPY\x01\x00\xff\xff" + b" " * 2**16)
    for path, message in [
        (pickled, "Python objects"),
        (cut, "shorter than its header says"),
        (long, r"length \(65535\) is large"),
        (tmp_path / "none.npy", "No such file"),
        (tmp_path, "has neither model.safetensors nor"),
        (tmp_path / "pytorch_model.bin", "open anything else with its own library"),
        ("gs://bucket/model", "on a mounted file system"),
        (Path("gs://bucket/model"), "on a mounted file system"),
    ]:
        with pytest.raises(RedistError, match=message):
            load(path, WHOLE)


def test_a_missing_tensor_comes_with_the_nearest_names(tmp_path):
    names = [f"model.layers.{i}.mlp.{kind}.weight" for i in range(4) for kind in ("up", "down")]
    save(tmp_path, dict.fromkeys(names, OLD["u"]))
    wrong, hint = "layers.2.mlp.up.weight", "the nearest names are 'model.layers.2.mlp.up.weight', "
    with pytest.raises(RedistError, match=f"has no '{wrong}'; {hint}"):
        load(tmp_path, {wrong: WHOLE})
    with pytest.raises(RedistError, match=f"KeyError: '{wrong}'; {hint}"):
        load(tmp_path, WHOLE, lambda w: w[wrong])
    with pytest.raises(RedistError, match=rf"\(4, 2\), but '{names[0]}' in .* has shape \(2, 4\)"):
        load(tmp_path, {names[0]: jax.ShapeDtypeStruct((4, 2), "f4", sharding=WHOLE)})


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("a.npy", OLD, "can hold one array"),
        ("a.npy", OLD["w"].astype(jnp.bfloat16), "cannot tell that it holds bfloat16"),
        ("a.safetensors", OLD["w"], "x has no name"),
        ("a.safetensors", {"a.b": 1, "a": {"b": 2}}, "would be named 'a.b', as is"),
        ("a.safetensors", {"__metadata__": 1}, "as is the format's metadata"),
        ("a.safetensors", {"w": np.zeros(2, jnp.int4)}, "int4, which the format lacks"),
        ("a.safetensors", None, "there is nothing to save"),
        ("folder", {"params": {}}, "there is nothing to save"),
        ("a.h5", OLD, "open anything else with its own library"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(name, x, message, tmp_path):
    with pytest.raises(RedistError, match=message):
        save(tmp_path / name, x)
    assert not os.listdir(tmp_path)
