"""Plans for `via=`: their figures, their text, their files and their proofs. None needs devices."""

import copy
import functools
import itertools
import json
import math
import pickle
import re
import subprocess
import sys
from collections import Counter, defaultdict, namedtuple
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import redist
from benchmarks.conversions_catalogue import SMALL, conversions
from benchmarks.conversions_random import conversion, spec
from redist import Layout, Mesh, Plan, RedistError
from redist._verify.parts import check_parts
from redist._verify.prover import Refuted
from redist.typesys import dtypes
from redist.typesys.text.printing import format_bytes
from redist.typesys.via import footprints
from redist.typesys.via.pieces import Cast, Loop, Piece
from tests.command import DATA, command, refusal

OLD, NEW = Mesh({"x": 4}), Mesh({"a": 2}, [4, 5])
TEXT = (DATA / "layers.v4.json").read_text()
SEEDS = range(40)
GOLDEN = """\
2 -> 3 arrays  on x=4 -> a=2 on devices (4, 5)

parts  source          result        travels as  steps     each receives
    1  f32[6, 4@x]     f32[8@a, 4]   f32         exchange           64 B
    2  f32[2, 8@x, 4]  bf16[4@a, 8]  bf16        exchange           32 B
    1  constant        f32[8@a, 4]   f32         local               0 B

traffic      128 B a device, lower bound 128 B (1.00x)
sent         56 B a device
peak tile    64 B
temporaries  at most {}
optimal      yes: it meets the lower bound on bytes received"""


def planned(via, src, dst, mesh=OLD, dst_mesh=None, strategy="exchange"):
    src, dst = (
        [Layout.parse(t, mesh) for t in src],
        [Layout.parse(t, dst_mesh or mesh) for t in dst],
    )
    return redist.plan(src, dst, "float32", via=via, strategy=strategy)


@functools.cache
def random_plan(seed):
    xs, via = conversion(seed)
    random, old = np.random.default_rng(seed), Mesh({"x": 2, "y": 3, "z": 2})
    new = Mesh({"a": 4, "b": 2}, range(6, 14)) if seed % 2 else old
    split = "ceil" if seed % 5 else "balanced"
    src, dst = (
        [Layout(mesh, x.shape, spec(random, x.shape, mesh.shape, seed % 3), split=split) for x in a]
        for mesh, a in ((old, xs), (new, via(xs)))
    )
    return redist.plan(src, dst, "float32", via=via, strategy="exchange")


def addresses(piece):
    steps = np.ix_(*(np.arange(n) * step for n, _, step in piece.loops))
    return np.ravel(sum(steps, piece.write))


def tile(layout, device):
    everything = np.arange(math.prod(layout.shape)).reshape(layout.shape)
    return np.ravel(everything[layout.index(device)] if device in layout.mesh else [])


def least_received(plan):
    """Element by element."""
    needs = defaultdict(dict)
    for number, piece, _ in plan.parts:
        if isinstance(piece.source, int):
            source, result = plan.sources[piece.source], plan.results[number]
            bits = min(dtypes.bits(each.dtype) for each in (source, *piece.chain))
            for device in result.layout.mesh.devices:
                own = np.isin(addresses(piece), tile(result.layout, device))
                for read in np.setdiff1d(
                    addresses(piece.reverse)[own], tile(source.layout, device)
                ):
                    key = piece.source, read
                    needs[device][key] = max(bits, needs[device].get(key, 0))
    return max((sum(each.values()) // 8 for each in needs.values()), default=0)


def test_the_figures_are_of_the_busiest_device_over_all_parts():
    # Each half of the result is on one device, so the parts' own figures do not add up.
    plan = planned(lambda x: [jnp.concatenate(x)], ["[8@x]"] * 2, ["[16@a]"], OLD, NEW)
    assert [part.move.plan.traffic_bytes for part in plan.parts] == [32, 32]
    assert (plan.received(), plan.sent()) == ({4: 32, 5: 32}, dict.fromkeys(range(4), 16))
    figures = plan.traffic_bytes, plan.sent_bytes, plan.lower_bound_bytes, plan.peak_tile_bytes
    assert (*figures, plan.optimal) == (32, 16, 32, 32, True)


@pytest.mark.parametrize(
    ("via", "results", "traffic", "bound"),
    [
        (lambda x: [x[0], x[0]], ["[4, 8]"] * 2, 256, 128),
        (lambda x: [jnp.concatenate(x * 2)], ["[8, 8]"], 128, 128),
        (lambda x: [jnp.repeat(x[0], 3, 0)], ["[12, 8]"], 128, 128),
        (lambda x: [x[0].astype("bfloat16").astype("float32")], ["[4, 8]"], 64, 64),
        (lambda x: [x[0].astype("bfloat16"), x[0].T], ["[4, 8]", "[8, 4]"], 192, 128),
        (lambda x: [x[0][:, ::2], x[0][:, 1::2]], ["[4, 4]"] * 2, 128, 128),
        (lambda x: [x[0].astype("int8"), *x[0]], ["[4, 8]"] + ["[8]"] * 4, 160, 128),
        (lambda x: [jnp.zeros_like(x[0])], ["[4, 8]"], 0, 0),
        (lambda x: [], [], 0, 0),
    ],
    ids="tied twice repeated narrowed two-dtypes interleaved whole-and-rows zeros none".split(),  # noqa: SIM905
)
def test_the_bound_counts_an_element_once(via, results, traffic, bound):
    plan = planned(via, ["[4, 8@x]"], results, OLD, NEW)
    assert (plan.traffic_bytes, plan.lower_bound_bytes) == (traffic, bound)
    assert ("not proved" in str(plan)) == (traffic != bound) != plan.optimal


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bound_is_true_and_is_the_best_where_no_parts_overlap(seed):
    plan = random_plan(seed)
    reads = Counter(
        (piece.source, read)
        for _, piece, _ in plan.parts
        if isinstance(piece.source, int)
        for read in np.unique(addresses(piece.reverse))
    )
    assert plan.lower_bound_bytes <= (least := least_received(plan)) <= plan.traffic_bytes
    assert plan.lower_bound_bytes == least or max(reads.values()) > 1


def test_the_text():
    plan = Plan.from_json(TEXT)
    assert repr(plan) == "<Plan via: sources 2, results 3, parts 4>"
    assert str(plan) == GOLDEN.format(format_bytes(plan.temp_bytes))


def test_the_text_stays_short():
    layers = planned(lambda x: list(x[0]), ["[40@x, 8]"], ["[8@x]"] * 40)
    assert len({part.move for part in layers.parts}) == 4
    assert [line.split()[0] for line in str(layers).splitlines()[2:6] if line][:2] == [
        "parts",
        "40",
    ]
    types = [f"[{n}]" for n in range(1, 41)]
    lines = str(planned(lambda x: x, types, types)).splitlines()
    assert (len(lines), lines[19].split()) == (26, ["24", "others"])


def test_a_heading_leaves_out_a_side_with_no_arrays():
    assert str(planned(lambda x: [], ["[4@x]"], [])).startswith("1 -> 0 arrays  on x=4\n")


Pair = namedtuple("Pair", "first second")


def test_trees_are_given_back_and_only_plain_ones_are_saved():
    a, b = Layout(OLD, (4,), ["x"]), Layout(OLD, (4,))
    src, dst = {"z": [a, None], "y": {2: (b,), 10: []}}, (b, {"k": a})
    plan = redist.plan(src, dst, "int8", via=lambda x: (x["z"][0], {"k": x["y"][2][0]}))
    for each in (plan, Plan.from_json(plan.to_json())):
        assert (each.src, each.dst) == (src, dst)
    plan = redist.plan(Pair(a, b), a, "int8", via=lambda x: x.second)
    assert (plan.src.second, plan.dst) == (b, a)
    with pytest.raises(RedistError, match=r"lists, tuples and dicts .* has a Pair"):
        plan.to_json()


def test_plans_are_values():
    plan, other = (planned(lambda x, n=n: [x[0] * n + 1], ["[4@x]"], ["[4]"]) for n in (2, 3))
    twin = pickle.loads(pickle.dumps(plan))
    assert isinstance(twin, Plan)
    assert (twin, hash(twin), str(twin)) == (plan, hash(plan), str(plan))
    assert other != plan != replace(plan, trees=(0, 0))
    with pytest.raises(RedistError, match="no arithmetic, and via computes result 0"):
        plan.to_json()


def test_a_saved_file_opens_and_is_proved_without_jax():
    code = (
        "import sys, redist; text = sys.stdin.read(); plan = redist.Plan.from_json(text)\n"
        "redist.verify(plan), str(plan), plan.src, plan.dst\n"
        "assert plan.to_json() == text and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], input=TEXT, text=True, check=True)


def test_the_manuals_file_opens():
    page = (DATA.parents[1] / "docs/plan-files.md").read_text()
    [text] = [block for block in re.findall("```json\n(.*?)```", page, re.S) if "parts" in block]
    assert Plan.from_json(text).to_json() == text


def test_the_command_explains_and_proves_a_file():
    status, out, _ = command("verify", DATA / "layers.v4.json")
    assert (status, out.startswith(str(Plan.from_json(TEXT)))) == (0, True)
    assert out.endswith("tables of transfers checked: 3 of 3\n")
    damaged = TEXT.replace('"read": 32', '"read": 33').encode()
    assert "damaged at parts: part 3 is wrong" in refusal("verify", stdin=damaged)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_plan_is_checked_and_comes_back(seed):
    check_parts(plan := random_plan(seed))
    if all(isinstance(stage, Cast) for part in plan.parts for stage in part.piece.chain):
        assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("name", conversions(SMALL))
def test_real_conversions_are_proved_and_come_back(name):
    via, sources, targets = conversions(SMALL)[name]
    mesh, made = Mesh({"a": 4, "b": 2}), via([np.zeros(shape, "f4") for shape, _ in sources])
    dst = [Layout(mesh, y.shape, target) for y, target in zip(made, targets, strict=True)]
    plan = redist.plan([Layout(mesh, *each) for each in sources], dst, "float32", via=via)
    redist.verify(plan)
    assert "scale" in name or Plan.from_json(plan.to_json()) == plan


def test_a_plan_with_empty_arrays_is_proved():
    def via(x):
        return [x[0][:0], jnp.concatenate(x)]

    redist.verify(planned(via, ["[8@x, 4]", "[0, 4@x]"], ["[0@x, 4]", "[8, 4@x]"]))


def test_a_thousand_parts_fit_a_file_that_holds_their_plan_once():
    one = planned(lambda x: [x[0].T.astype("bfloat16")], ["[8@x, 8, 8]"], ["[8@x, 8, 8]"])
    parts = (
        one.parts[0]._replace(result=k, piece=one.parts[0].piece._replace(source=k))
        for k in range(1000)
    )
    tree = {k: {"attention": {"kernel": k}} for k in range(1000)}
    plan = type(one)(one.sources * 1000, one.results * 1000, tuple(parts), (tree, tree))
    assert len(json.loads(text := plan.to_json())["plans"]) == 1
    assert Plan.from_json(text) == plan


def test_a_file_that_could_not_be_read_is_not_written():
    ends = [Layout(Mesh({"x": 1}, [k]), ()) for k in range(131)]
    with pytest.raises(RedistError, match="number of meshes in a plan file is 131"):
        redist.plan(ends, [], "int8", via=lambda x: []).to_json()


HUGE = 10**30


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("parts.3.read", 33, "part 3 is wrong: its loops go from 33 to 64, but the source has 64"),
        ("parts.3.write", -1, "part 3 is wrong: its loops go from -1 to 30, but the result has 32"),
        ("parts.3.loops.0.0", HUGE, "part 3 is wrong: its loops do not nest in the source"),
        ("parts.3.loops.1.0", HUGE, "part 3 is wrong: its loops go from 32 to 4000"),
        ("parts.3.loops.0.2", 7, "part 3 is wrong: its loops do not nest in the result"),
        ("parts.3.loops.0.2", 0, "each loop must have two trips at least, and move on"),
        ("parts.3.loops.0.0", 0, "each loop must have two trips at least, and move on"),
        ("parts.3.loops.0.0", 3, "result 2 has 32 elements, but its parts write 24"),
        ("parts.3.loops.0.1", -1, "at parts[3].loops[0]: the stride in the source must be"),
        ("parts.3.loops.0", [4, 1], "at parts[3].loops[0]: expected [trips, read, write]"),
        ("parts.3.loops", [[2, 1, 1]] * 33, "at parts[3].loops: the length of the list is 33"),
        ("parts.3.result", 1, "result 1 has 32 elements, but its parts write 64"),
        ("parts.3.result", HUGE, "part 3 is wrong: there is no result 1000"),
        ("parts.3.source", -1, "part 3 is wrong: there is no source -1 among the 2 listed"),
        ("parts.3.casts", [], "part 3 is wrong: it gives float32, but the result is of bfloat16"),
        ("parts.3.casts", ["U3", "bf16"], "at parts[3].casts[0]: a cast must be to a type of"),
        ("parts.3.plan", 3, "at parts[3].plan: there is no plan 3 among the 3 listed"),
        (
            "plans.2.steps.0.kind",
            "slice",
            "parts[2]: the plan that it names is damaged at plans[2]",
        ),
        ("parts.3.read", 31, "at parts[3]: the tiles of [2, 8@x, 4] or [4@a, 8] cut through"),
        ("parts.1.write", 20, "the parts of result 0 write some elements twice, and others never"),
        (
            "parts.1.source",
            "803f",
            "part 1 is wrong: its constant must be the 4 bytes of a float32",
        ),
        ("parts.1.source", "1.0", "at parts[1].source: expected a number, or bytes in hexadecimal"),
        ("plans.2.steps", [], "at plans[2]: the steps end at"),
        ("plans.2.steps.0.after", "end", "at plans[2].steps[0].after: expected an object"),
        ("sources.0.dtype", "f33", "at sources[0].dtype: dtype 'f33' is not an element type"),
        ("sources.0.layout.type", "[6, 4]{U:x}", "source 0 is unreduced"),
        ("results.0.layout.type", f"[{2**50}@a, 4]", f"result 0 has {2**52} elements, but its"),
        ("src.dict.1.1", 0, "at src.dict[1][1]: expected leaf 1, got 0"),
        ("src.dict.1.1", None, "at src: the tree has 1 leaves, but 2 are listed"),
        ("src.dict.1.0", "embed", "at src: expected pairs of [key, tree], whose keys are of one"),
        ("src.dict.1.0", 5, "at src: expected pairs of [key, tree], whose keys are of one"),
        ("src", functools.reduce(lambda t, _: {"list": [t]}, range(40), 0), "depth of the tree"),
        ("version", 3, "damaged: 'dtype' is missing"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_file_is_refused_at_the_place(place, value, message):
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    fields = json.loads(TEXT)
    functools.reduce(lambda node, key: node[key], path, fields)[last] = value
    with pytest.raises(RedistError) as caught:
        Plan.from_json(json.dumps(fields))
    assert message in str(caught.value)


def test_pieces_pass_as_a_cover_exactly_if_they_are_one():
    shapes = [((2, 1),), ((2, -3),), ((2, 2),), ((4, 1),), ((2, 4), (2, 1)), ((2, -3), (2, 2))]
    pieces = [
        Piece(0, 0, start, tuple(Loop(n, 0, step) for n, step in loops))
        for loops, start in itertools.product(shapes, range(8))
    ]
    inside, outcomes = [p for p in pieces if {*addresses(p)} <= {*range(8)}], Counter()
    for some in itertools.combinations_with_replacement(inside, 3):
        try:
            passed = not footprints.check_cover(some, 8, "it")
        except RedistError:
            passed = False
        outcomes[passed, sorted(np.concatenate([*map(addresses, some)])) == [*range(8)]] += 1
    assert outcomes.keys() == {(True, True), (False, False)}


def forged(frozen, **fields):
    """One that no check has seen."""
    twin = copy.copy(frozen)
    vars(twin).update(fields)
    return twin


@functools.cache
def proved():
    def via(x):
        return [jnp.concatenate([x[0][:8, :4].T, x[0][8:12]]), jnp.tile(x[0][0], (2, 1))]

    plan = planned(via, ["[16@x, 8]"], ["[8@x, 8]", "[2, 8]"])
    redist.verify(plan)
    return plan


def with_piece(**fields):
    return lambda part: part._replace(piece=part.piece._replace(**fields))


def with_move(change):
    return lambda part: part._replace(move=part.move._replace(**change(part.move)))


def with_view(end, change):
    return with_move(lambda move: {end: (v := getattr(move, end))._replace(**change(v))})


def resplit(layout):
    """Its split dimension, cut at other places."""
    split = [p.lengths()[::-1] for p in layout.partitions]
    return Layout(layout.mesh, layout.shape, layout.axes, split=split)


def replanned(src=lambda end: end, dst=lambda end: end, dtype="float32"):
    return with_move(lambda m: {"plan": redist.plan(src(m.plan.src), dst(m.plan.dst), dtype)})


MUTATIONS = {
    "shifted read": (with_piece(read=8), "part 0 .* of the source leaves the tile of device 0"),
    "shifted write": (with_piece(write=8), "part 0 .* of the result leaves the tile of device 0"),
    "swapped strides": (
        with_view("source", lambda view: {"dims": view.dims[::-1]}),
        r"of the source has the strides \[8, 1\], not \[1, 8\]",
    ),
    "reversed stride": (with_view("target", lambda _: {"strides": (1, -1)}), "has the strides"),
    "source's partition": (
        with_view("source", lambda view: {"trips": resplit(view.trips)}),
        "of the source leaves the tile of device 2",
    ),
    "target's partition": (
        with_view("target", lambda view: {"trips": resplit(view.trips)}),
        "of the result leaves the tile of device 2",
    ),
    "other array": (with_view("source", lambda view: {"array": view.trips}), "of another array"),
    "other origin": (replanned(src=resplit), "not those of its view of the source"),
    "other goal": (replanned(dst=resplit), "not those of its view of the result"),
    "other dtype": (replanned(dtype="int32"), "does not cast and compute as its piece does"),
    "extra cast": (with_move(lambda _: {"after": (Cast(np.dtype("i1")),)}), "does not cast"),
    "false copies": (with_view("target", lambda _: {"copies": (0,)}), "for copies of one"),
    "no steps": (
        with_move(lambda move: {"plan": forged(move.plan, steps=())}),
        "in the plan of part 0, the result is wrong",
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutated_part_is_refuted(name):
    (change, message), (first, *rest) = MUTATIONS[name], proved().parts
    with pytest.raises(Refuted, match=message):
        redist.verify(forged(proved(), parts=(change(first), *rest)))


@pytest.mark.parametrize(
    ("kept", "built", "refuted"),
    [
        ((1, 2), "result 0 has 64 elements, but", "device 0 holds 16 elements, and gets 0"),
        ((0, 1), "result 1 has 16 elements, but", "device 0 holds 16 elements, and gets 0"),
        ((0, 0, 2), "some elements twice", "an element is written twice, by part 0 and part 1"),
    ],
)
def test_a_dropped_or_doubled_part_is_refused_and_refuted(kept, built, refuted):
    parts = tuple(proved().parts[k] for k in kept)
    with pytest.raises(RedistError, match=built):
        replace(proved(), parts=parts)
    with pytest.raises(Refuted, match=refuted):
        redist.verify(forged(proved(), parts=parts))


def test_a_fault_in_the_arithmetic_of_views_is_refuted(monkeypatch):
    plan, view = proved(), type(proved().parts[0].move.source)
    monkeypatch.setattr(view, "offsets", lambda self, ids: [0 * ids for _ in self.edges])
    with pytest.raises(Refuted, match=r"part 1 .* source leaves the tile of device 2"):
        redist.verify(replace(plan, parts=(plan.parts[2], plan.parts[1], plan.parts[0])))
