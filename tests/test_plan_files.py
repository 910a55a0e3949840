"""Plan files. Those in data/ must open for good: never write them again."""

import json

import numpy as np
import pytest
from hypothesis import given

import redist
from redist import Layout, Mesh, Plan, RedistError
from redist.backends import reference
from redist.testing import assert_redistributes
from redist.testing._strategies import SPLITS, problems_across
from redist.typesys import Schedule
from tests.budget import examples
from tests.command import DATA

FILES = {
    "collectives.v1": (
        "<Plan bf16[6@x, 6@y, 8@w] -> [6@y, 6@x, 8]: slice, all_to_all, permute, all_gather>",
        Schedule(None, "packed", True, 4096),
    ),
    "relabelled.v1": (
        "<Plan f32[24@x, 24@y] -> [24@y, 24@x]: all_to_all, permute, all_to_all>",
        Schedule((1, 2)),
    ),
    "sums.v1": (
        '<Plan c64[12, 2]{U:("data parallel",y)} -> [12@(z,y), 2]: slice, reduce_scatter, '
        "all_reduce>",
        Schedule(),
    ),
    "exchange.v1": (
        "<Plan >i2[10@y/balanced, 5@x/4] -> [10@p/(2,8,0,0), 5]: exchange>",
        Schedule(),
    ),
    "unreduce.v2": ("<Plan f32[4@x, 6@y] -> [4, 6]{U:(x,z)}: all_gather, unreduce>", Schedule()),
    "halo.v2": (
        "<Plan f32[6, 8]{blocks of 2x3 cyclic on 2x2 from (1, 0) by columns} -> "
        "[6@x, 8@y]{halo 1x2 periodic in 0}: exchange>",
        Schedule(piece=8232),
    ),
    "listed.v2": (
        "<Plan f32[6@x, 8]{U:y} -> [6, 8]{listed}{halo 1x0}: reduce_scatter, exchange>",
        Schedule(piece=8222),
    ),
    "ragged.v2": (
        "<Plan f32[6@x/balanced, 10] -> [6, 10@x/balanced]: all_to_all>",
        Schedule(piece=8212),
    ),
    "direct.v3": ("<Plan f32[4@x, 6] -> [4, 6@x]: exchange>", Schedule(host_copy=True)),
    "in_place.v4": (
        "<Plan f32[2018@x, 6] -> [2018, 6@x]: all_to_all>",
        Schedule((56, 3), in_place=True),
    ),
}
TEXT = (DATA / "relabelled.v1.json").read_text()


@pytest.mark.parametrize("name", FILES)
def test_a_saved_file_opens_and_runs_and_is_saved_whole_in_the_newest_version(name):
    text = (DATA / f"{name}.json").read_text()
    plan = Plan.from_json(text)
    assert (repr(plan), plan.schedule) == FILES[name]
    old = json.loads(text)
    schedule = {"host_copy": False} | old["schedule"] | {"method": plan.schedule.method}
    assert json.loads(plan.to_json()) == old | {
        "version": max(old["version"], 3),
        "schedule": schedule,
    }
    run = lambda tiles, src, dst: reference.run(plan, tiles)  # noqa: E731
    assert_redistributes(run, plan.src, plan.dst, dtype=plan.dtype)
    redist.verify(plan)


def test_the_retired_method_is_read_as_the_default():
    assert Plan.from_json(TEXT.replace('"method": null', '"method": "direct"')) == Plan.from_json(
        TEXT
    )
    plan = Plan.from_json((DATA / "direct.v3.json").read_text())
    assert plan == redist.plan(plan.src, plan.dst, plan.dtype, strategy="direct")
    assert "on MPI and a few words on JAX, by direct copies" in str(plan)


@examples(60)
@given(problems_across(splits=SPLITS, unreduced=True, max_devices=48))
def test_every_plan_comes_back(problem):
    plan = redist.plan(*problem, "float32", strategy="collectives")
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int4", "float8_e4m3fn", "longdouble", ">f4", "M8[ns]", "U3", "V5", "i4,(2,)f8",
     np.dtype("u1,f8", align=True)],
)  # fmt: skip
def test_every_dtype_comes_back(dtype):
    layout = Layout(Mesh({"x": 2}), (2,), ["x"])
    plan = redist.plan(layout, layout, dtype)
    assert Plan.from_json(plan.to_json()).dtype == plan.dtype


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), sort_keys=True, indent="\t"),
    ],
    ids=["mark", "crlf", "both", "utf-16", "reformatted"],
)
def test_files_as_editors_save_them(saved):
    assert Plan.from_json(saved) == Plan.from_json(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 5', "format version 5, newer than this redist's 4; upgrade"),
        ('"version": 1', '"version": "1"', "version must be an integer of at least 1, got '1'"),
        ("redist-plan", "other", "this is not a plan file"),
        ("\n}", "", "not valid JSON: Expecting ',' delimiter: line 16"),
        ('"chunk"', '"chunks"', "damaged at schedule: 'chunk' is missing"),
        ('"dtype"', '"note": 1, "dtype"', "damaged: 'note' is unknown"),
        ('"dtype"', '"version": 1, "dtype"', "an object has the key 'version' 2 times"),
        ("float32", "float33", "at dtype: dtype 'float33' is not an element type"),
        ('["y", 6]', '["x", 6]', "at meshes[0].axes[1]: expected each axis once"),
        ('["y", 6]', '["y", 6.5]', "at meshes[0].axes[1][1]: expected an integer, got 6.5"),
        ('"devices": null', '"devices": [0]', "the mesh has 24 places, but devices lists 1"),
        ('"src": {"mesh": 0', '"src": {"mesh": 1', "at src.mesh: there is no mesh 1 among the 1"),
        ("[24@x, 24@y]", "[24@x, 24@q]", "at src.type: cannot read layout '[24@x, 24@q]' at col"),
        ('"permute"', '"all_gather"', "at steps[1]: all_gather cannot lead from"),
        ('"permute"', '"teleport"', "at steps[1]: unknown kind of step 'teleport'"),
        ('"factors": ["x:(2)2"]', '"factors": ["x:(1)2"]', "at steps[0]: all_to_all cannot lead"),
        ("[1, 2]", "[1, 3]", "the chunk (1, 3) must lie between (1, 1) and (2, 2)"),
        ('"piece": null', '"piece": 0', "at schedule.piece: the piece must be an integer of at"),
    ],
)
def test_a_damaged_file_is_refused_at_the_place(old, new, message):
    with pytest.raises(RedistError) as caught:
        Plan.from_json(TEXT.replace(old, new, 1))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("halo", '"src": {"custom": 0', '"src": {"custom": 2', "no custom layout 2 among the 2"),
        ("halo", '"first": [1, 0]', '"first": [2, 0]', "at custom[0]: first is (2, 0), which"),
        ("halo", '"exchange"', '"permute"', "a custom layout takes part only in an exchange"),
        ("halo", '"chunk": null', '"chunk": [1, 1]', "a plan that only MPI runs has no chunks"),
        ("listed", "0:2 5:8", "0:2 5-8", "at custom[0].layout.tiles.0: expected a slice such as"),
        ("listed", '"3"', '"three"', "tiles: expected a device id, got 'three'"),
    ],
)
def test_a_damaged_custom_layout_is_refused_at_the_place(name, old, new, message):
    with pytest.raises(RedistError) as caught:
        Plan.from_json((DATA / f"{name}.v2.json").read_text().replace(old, new, 1))
    assert message in str(caught.value)


def test_a_file_that_lacks_a_step_is_refused():
    fields = json.loads(TEXT)
    del fields["steps"][1]
    with pytest.raises(RedistError, match="step 2 starts from"):
        Plan.from_json(json.dumps(fields))


def test_a_subclass_reads_a_file_as_its_own_kind():
    class Mine(Plan):
        pass

    text = (DATA / f"{next(iter(FILES))}.json").read_text()
    plan = Mine.from_json(text)
    assert type(plan) is Mine
    assert plan.to_json() == Plan.from_json(text).to_json()
