"""Whatever the parsers are given, nothing but `RedistError` comes out."""

import contextlib
import io
import json
import os
import random
import re
import tracemalloc

import pytest

from redist import Layout, Mesh, Plan, RedistError
from redist._cli import flags, logs
from redist.typesys import limits
from tests.command import DATA, command

ROUNDS = int(os.environ.get("REDIST_FUZZ_ROUNDS", 600))
MESH = Mesh({"x": 4, "y": 6, "a b": 1})
TYPES = [
    "f32[24@(x,y), 8]",
    'ShapedArray(bf16[7@x/balanced, 9@(y,"a b")/2, 0])',
    "[12@(y,x:(1)2):(3)4, 5@x:(2)2/(1,4)]{U:(y,x:(1)2):(1)3}",
    "key<fry>[]{R:x, U:y}",
]
PLANS = [path.read_text() for path in sorted(DATA.glob("*.json"))]
WARNINGS = [line for path in sorted(DATA.glob("*.log")) for line in path.read_text().splitlines()]
TOKENS = [
    *"[](){}<>,:@/'\"\\=?- \n\x00\ud800\u0663\u00b2xy01236",
    *("12", "9" * 19, "9" * 5000, "1e99", "-1", "null", "true", "None", "T(1,0)", "<=", ":(1)2"),
]
VALUES = [None, True, 0, 1, 2, -1, 2**70, 1.5, "", "x", "y:(2)3", [], [[]], [0], ["x"], {}, *TYPES]
VALUES += ["slice", "exchange", "O", "S0", "a5", "V99999999999", "(3,)f4", "[", "[('a', 'O')]"]


def mutants(samples, seed):
    """Samples with a few tokens dropped, doubled, swapped or replaced; most often numbers."""
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        tokens = re.findall(r"\d+|[A-Za-z_][A-Za-z_ .]*|.", rng.choice(samples), re.DOTALL)
        for _ in range(rng.choice([1, 1, 2, 4])):
            k, other = rng.randrange(len(tokens)), rng.choice(tokens)
            if tokens[k].isdigit() and rng.random() < 0.7:
                tokens[k] = rng.choice(["0", "1", "2", "3", "4", "8", "1048576", "9" * 18])
            else:
                tokens[k] = rng.choice(["", tokens[k] * 2, other, rng.choice(TOKENS)])
        yield "".join(tokens)


def accepted(parse, texts):
    """What `parse` makes of the texts that it does not refuse. Both cases must occur."""
    results = []
    for text in texts:
        try:
            with contextlib.suppress(RedistError):
                results.append(parse(text))
        except Exception as error:
            error.add_note(f"from {text!r}")
            raise
    assert 0 < len(results) < ROUNDS
    return results


def test_the_notation():
    for layout in accepted(lambda text: Layout.parse(text, MESH), mutants(TYPES, 0)):
        assert Layout.parse(str(layout), MESH) == layout


def test_plan_files_as_text():
    for plan in accepted(Plan.from_json, mutants(PLANS, 1)):
        assert Plan.from_json(plan.to_json()) == plan


def test_plan_files_as_json():
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def files(rng):
        for _ in range(ROUNDS):
            fields = json.loads(rng.choice(PLANS))
            (node, key), (other, other_key) = rng.sample(list(places(fields)), 2)
            node[key] = json.loads(json.dumps(rng.choice([other[other_key], rng.choice(VALUES)])))
            yield json.dumps(fields)

    accepted(Plan.from_json, files(random.Random(2)))


def read_log(text):
    findings = logs.Findings(None)
    findings.read(io.BytesIO(text.encode(errors="replace")), "log")
    findings.check()


def test_logs():
    accepted(read_log, mutants([line[50:330] for line in WARNINGS], 3))


@pytest.mark.parametrize(
    ("parse", "samples"),
    [
        (flags.mesh, ["x=4,y=2", "4x2", "Mesh('x': 4, 'y': 2, axis_types=(Auto, Auto))"]),
        (flags.size, ["64MiB", "1.5e3 kB"]),
        (flags.topology, ["x=12.5GB/s:20us,y=1e9:0"]),
        (flags.dtype, ["jnp.float32", "f8e4m3fn", "i4,f8"]),
    ],
)
def test_flags(parse, samples):
    accepted(parse, mutants(samples, 4))


def test_specs():
    specs = ["P('x', None, unreduced=frozenset({'y'}))", '[("y", "x"), None]']
    texts = list(mutants(specs, 5))[: ROUNDS // 4]
    statuses = {command("plan", "--mesh=2x2", "--", text, "f32[4,4]").status for text in texts}
    assert statuses == {0, 2}


def layout(text):
    return Layout.parse(text, MESH)


HUGE = {
    "text": (layout, lambda: " " * (limits.TEXT + 1), "length of the layout's text"),
    "rank": (layout, lambda: "[" + "1," * 10**6, "the rank is 33"),
    "nesting": (layout, lambda: "[4@" + "(" * 10**6, "nesting of parentheses"),
    "marks": (layout, lambda: "[4]" + "{R:x}" * 500_000, "number of tokens"),
    "empty groups": (layout, lambda: "[4@(" + ("(" + "()," * 99 + "),") * 99, "tokens"),
    "tiles": (layout, lambda: "[4@x/(" + "0," * 2 * 10**6, "number of tile sizes"),
    "digits": (layout, lambda: "[" + "9" * 10**6, "expected a dimension's size"),
    "elements": (layout, lambda: "[" + "999999999," * 9 + "]", "number of elements"),
    "file": (Plan.from_json, lambda: bytes(limits.FILE + 1), "length of the plan file"),
    "deep file": (Plan.from_json, lambda: "[" * 10**5, "nested too deeply"),
    "wide file": (Plan.from_json, lambda: "[" + "[]," * 10**7, "number of brackets"),
    "long number": (Plan.from_json, lambda: "9" * 10**6, "not valid JSON"),
    "mesh": (Plan.from_json, lambda: PLANS[0].replace('"x", 2', f'"x", {2**61 - 1}'), "devices"),
    "grid": (read_log, lambda: WARNINGS[1].replace("[2,1,4]", "[99999,99999]"), "a grid must"),
    "endless warning": (read_log, lambda: WARNINGS[1][:150] + "{" * 2 * limits.TEXT, "cut short"),
}  # fmt: skip


@pytest.mark.parametrize("name", HUGE)
def test_past_a_limit_little_memory_is_used(name):
    parse, make, message = HUGE[name]
    text = make()
    tracemalloc.start()
    try:
        with pytest.raises(RedistError, match=message) as caught:
            parse(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * limits.TEXT and len(str(caught.value)) < 400
