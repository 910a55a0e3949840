"""`redist.verify` proves right plans, and refutes every way of spoiling one that is tried here."""

import contextlib
import copy
import itertools
import math
import re
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import redist
from redist import Layout, Mesh, Plan, RedistError
from redist._verify import lookups, meaning, prove, prover
from redist._verify.prover import Prover
from redist._verify.terms import Term
from redist._verify.transfers import faults
from redist.backends import reference
from redist.testing import _oracle, assert_redistributes, layouts
from redist.testing._strategies import SPLITS, problems_across
from redist.typesys import Schedule, Step, chunks, indexing, steps, transfers
from redist.typesys.chunks import Chunks
from redist.typesys.steps import Kind
from redist.typesys.transfers import Transfers
from tests.budget import examples

MESH = Mesh({"x": 2, "y": 3, "z": 2})


def planned(src, dst, mesh=MESH, dst_mesh=None, strategy="collectives", chunk=None):
    ends = Layout.parse(src, mesh), Layout.parse(dst, dst_mesh or mesh)
    return forged(redist.plan(*ends, "float32", strategy=strategy), schedule=Schedule(chunk))


def forged(frozen, **fields):
    """A plan or a step that the typing rules have not seen."""
    twin = copy.copy(frozen)
    vars(twin).update(fields)
    return twin


def refutation(plan):
    with pytest.raises(prover.Refuted) as caught:
        redist.verify(plan)
    return str(caught.value)


@examples(40)
@given(
    problems_across(splits=SPLITS, unreduced=True),
    st.sampled_from(["collectives", "exchange"]),
    st.booleans(),
)
def test_every_plan_is_proved(problem, strategy, chunked):
    plan = redist.plan(*problem, "float32", strategy=strategy)
    if chunked and plan.steps and plan.src.tile_size:
        plan = Plan(*problem, plan.dtype, plan.steps, Schedule(chunks.chunk_shape(plan.steps, 2)))
    redist.verify(plan)


@pytest.mark.parametrize(
    ("mesh", "src", "dst"),
    [
        ({"a": 256, "b": 256}, "[1048576@a, 1048576@b]", "[1048576@(b,a), 1048576]"),
        ({"a": 3, "b": 5, "c": 7, "d": 12}, "[2520@(a,b), 2520@(c,d)]", "[2520@(d,a), 2520@b]"),
        (
            {"a": 6, "b": 10, "c": 14, "d": 15},
            "[42, 60@b, 270@(d,a), 4]",
            "[42@a, 60@d, 270, 4]",
        ),  # relabelled groups
        ({"a": 256, "b": 256}, "[1000003@a]{U:b}", "[1000003@(b,a)/balanced]"),
        ({"p": 65521}, "[65521@p, 131042]", "[65521, 131042@p]"),
    ],
)
def test_large_meshes_are_proved_on_a_small_budget(monkeypatch, mesh, src, dst):
    monkeypatch.setattr(prover, "BUDGET", prover.BUDGET // 20)
    redist.verify(planned(src, dst, Mesh(mesh)))


def where(condition, yes, no):
    """`numpy.where`, also for the prover's terms."""
    if not isinstance(no, Term):
        return np.where(condition, yes, no)
    return no.algebra.either(condition, yes, no, min(yes.low, no.low), max(yes.high, no.high))


def swapped(number, a, b):
    return where(number == a, number * 0 + b, where(number == b, number * 0 + a, number))


def after(change):
    return lambda right: lambda *args: change(right(*args), *args)


GATHER = ("[12@(x,y), 2]", "[12@x, 2]")
TRANSPOSE = ("[12@(x,y), 6]", "[12@x, 6@y]")
PERMUTE = ("[12@(x,y)]", "[12@(y,x)]")
SCATTER = ("[12@x]{U:y}", "[12@(x,y)]")
EXCHANGE = ("[11@(x,y)/balanced, 5]", "[11@z/(3,8), 5@y]")

MUTATIONS = {
    "two groups swapped": (
        GATHER, indexing, "member",
        lambda right: lambda step, position, place: right(step, swapped(position, 0, 6), place),
    ),
    "members in reverse": (
        TRANSPOSE, indexing, "read_offset", after(lambda offsets, *_: [offsets[0], 4 - offsets[1]]),
    ),
    "pieces on top of each other": (
        GATHER, indexing, "write_offset", after(lambda offsets, *_: [n * 0 for n in offsets]),
    ),
    "short pieces": (GATHER, indexing, "message_shape", after(lambda shape, _: (1, shape[1]))),
    "the wrong slice": (
        ("[12]", "[12@y]"), indexing, "read_offset", after(lambda offsets, *_: [offsets[0] // 2]),
    ),
    "a permutation altered": (
        PERMUTE, steps, "permute_source", after(lambda sender, *_: swapped(sender, 3, 9)),
    ),
    "an addend twice": (
        SCATTER, indexing, "member",
        lambda right: lambda step, position, place: right(step, position, np.minimum(place, 1)),
    ),
    "an addend of another sum": (
        ("[2]{U:(x,y)}", "[2]{U:x}"), indexing, "member", after(lambda member, *_: member % 6),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutated_map_is_refuted_and_does_spoil_the_run(monkeypatch, name):
    ends, owner, attribute, mutate = MUTATIONS[name]
    plan = planned(*ends)
    redist.verify(plan)
    monkeypatch.setattr(owner, attribute, mutate(getattr(owner, attribute)))
    assert re.search(r"is wrong: device \d+, at index \[[\d, ]+\] of its tile", refutation(plan))
    with pytest.raises((AssertionError, ValueError)):
        given_tiles, expected = _oracle.example(plan.src, plan.dst)
        np.testing.assert_equal(reference.run(plan, given_tiles), expected)


def test_an_exchange_too_large_to_list_is_refuted_if_a_box_is_wrong(monkeypatch):
    plan, right = (
        planned("[512@a, 512]", "[512, 512@a]", Mesh({"a": 512}), strategy="exchange"),
        Layout.box,
    )
    assert prove(plan).tables == 0
    monkeypatch.setattr(Layout, "box", lambda layout, at: right(layout, swapped(at, 0, 2)))
    assert "is given another box than it holds" in refutation(plan)


def test_an_exchange_from_tiles_that_leave_elements_out_is_refuted():
    plan = planned("[512@a, 512]", "[512, 512@a]", Mesh({"a": 512}), strategy="exchange")
    short = Layout.parse("[511@a, 512]", plan.src.mesh)
    steps = (forged(plan.steps[0], before=short),)
    assert "which [511@a, 512] lacks" in refutation(forged(plan, src=short, steps=steps))


UNREDUCE = ("[12@x, 2]", "[12, 2]{U:(x,y)}")


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("replica", lambda number, *_: number // 2, "which the sum then has twice"),
        ("replica", lambda number, *_: number + 1, "no replica keeps the tile"),
        ("replica", lambda number, _, at: number + at % 2, "do not keep the same"),
        ("write_offset", lambda offsets, *_: [n * 0 for n in offsets], "which is not at"),
        ("message_shape", lambda shape, _: (1, shape[1]), "has an element that is lost"),
    ],
)
def test_a_mutated_unreduce_is_refuted_and_spoils_the_run(monkeypatch, attribute, change, message):
    plan = planned(*UNREDUCE)
    monkeypatch.setattr(indexing, attribute, after(change)(getattr(indexing, attribute)))
    assert message in refutation(plan)
    with pytest.raises(AssertionError):
        assert_redistributes(lambda tiles, *_: reference.run(plan, tiles), plan.src, plan.dst)


def test_one_wrong_pair_among_65536_is_found(monkeypatch):
    plan = planned("[512@a, 256@b]", "[512@b, 256@a]", Mesh({"a": 256, "b": 256}))
    right = steps.permute_source
    monkeypatch.setattr(
        steps, "permute_source", lambda a, b, to: where(to == 40000, to, right(a, b, to))
    )
    assert re.fullmatch(
        r"step 1 \(permute\) is wrong: device 40000, at index \[(0|1), 0\] of its tile, gets "
        r"element \[31(2|3), 64\] from index \[\1, 0\] of device 40000, but \[512@b, 256@a\] "
        r"has element \[12(8|9), 156\] there",
        refutation(plan),
    )


def test_a_permute_in_which_a_replica_sends_twice_is_refuted(monkeypatch):
    plan, right = planned(*PERMUTE), steps.permute_source
    monkeypatch.setattr(steps, "permute_source", lambda *ends: right(*ends) // 2 * 2)
    assert_redistributes(lambda tiles, *_: reference.run(plan, tiles), plan.src, plan.dst)
    assert "which is the sender of position" in refutation(plan)  # which `ppermute` does not allow


@pytest.mark.parametrize(
    "ends", [("[6@x]", "[6@y]"), ("[12@x, 6]{U:y}", "[12@y, 6@x]"), ("[2]{U:z}", "[2]")]
)
def test_a_dropped_step_is_refuted(ends):
    plan = planned(*ends)
    for k in range(len(plan.steps)):
        message = refutation(forged(plan, steps=plan.steps[:k] + plan.steps[k + 1 :]))
        assert re.search(r"is wrong: device \d+", message)


def test_a_step_over_the_wrong_axis_is_refuted():
    plan, z = planned("[4@x]", "[4]"), (MESH.subaxis("z"),)
    step = forged(plan.steps[0], subaxes=z, lost=(z,))
    assert "gets element" in refutation(forged(plan, steps=(step,)))


@examples(40)
@given(problems_across(unreduced=True, max_devices=8), st.data())
def test_a_forged_plan_is_proved_only_if_it_runs_right(problem, data):
    plan = redist.plan(*problem, "float32", strategy="collectives")
    assume(plan.steps and plan.src.tile_size)
    first, *rest = plan.steps
    kinds = st.sampled_from(typing.get_args(Kind))
    axes = st.sampled_from([first.subaxes, *((f,) for f in plan.src.mesh.subaxes.values())])
    first = forged(first, kind=data.draw(kinds), subaxes=data.draw(axes))
    plan = forged(plan, steps=(first, *rest), schedule=Schedule())
    with contextlib.suppress(prover.Refuted):
        redist.verify(plan)
        given_tiles, expected = _oracle.example(*problem)
        np.testing.assert_equal(reference.run(plan, given_tiles), expected)


def test_gathering_everything_breaks_the_bound():
    steps = planned("[6@x]", "[6]").steps + planned("[6]", "[6@y]").steps
    message = refutation(forged(planned("[6@x]", "[6@y]"), steps=steps))
    assert "is in a buffer of 6 elements; the bound is 3" in message


def test_device_orders_are_compared():
    src = Layout.parse("[4@x]", Mesh({"x": 2, "y": 2}))
    plan = redist.plan(src, Layout.parse("[4@x]", Mesh({"x": 2, "y": 2}, [1, 0, 3, 2])), "f32")
    assert not plan.steps
    redist.verify(plan)
    crossed = Layout.parse("[4@x]", Mesh({"x": 2, "y": 2}, [0, 2, 1, 3]))
    assert "the result is wrong: device 1 holds another" in refutation(forged(plan, dst=crossed))
    elsewhere = Layout.parse("[4@x]", Mesh({"x": 2, "y": 2}, [0, 1, 2, 7]))
    assert "device 3 is in only one of" in refutation(forged(plan, dst=elsewhere))


def test_an_empty_tile_hides_no_misplaced_one():
    plan = planned("[4@x/(0,2,2,0)]", "[4@x/(0,2,2,0)]", Mesh({"x": 4}))
    backwards = Layout.parse("[4@x/(0,2,2,0)]", Mesh({"x": 4}, [3, 2, 1, 0]))
    assert "the result is wrong: device 1 holds another" in refutation(forged(plan, dst=backwards))


def test_one_wrong_entry_in_a_listed_cut_is_found():
    plan = planned("[12@y/(3,5,4)]", "[12@y/(3,5,4)]")
    assert "is wrong: device" in refutation(forged(plan, dst=Layout.parse("[12@y/(3,4,5)]", MESH)))


@pytest.mark.parametrize(
    ("owner", "attribute", "mutate", "message"),
    [
        (Chunks, "sweeps", lambda s, *_: s[:-1], r"\[4, \d\] of a block of \(5, 2\) lies in 0"),
        (Chunks, "sweeps", lambda s, *_: [*s, s[0]], "lies in 2 chunks"),
        (chunks, "block_shape", lambda b, *_: (2 * b[0], b[1]), "do not make up|cannot lead"),
        (Chunks, "view", lambda s, *_: (s[0], s[1] - 1, *s[2:]), "not the same element"),
    ],
)
def test_mutated_chunking_is_refuted(monkeypatch, owner, attribute, mutate, message):
    plan = planned("[30@(x,y), 6]", "[30@x, 6@y]", chunk=(2, 2))
    redist.verify(plan)
    monkeypatch.setattr(owner, attribute, after(mutate)(getattr(owner, attribute)))
    with pytest.raises(RedistError, match=message):
        redist.verify(plan)


def test_the_chunks_of_an_exchange_must_cover_its_messages(monkeypatch):
    plan = planned("[240@x]{U:y}", "[240@z]", strategy="exchange")
    plan = forged(plan, schedule=Schedule(piece=2))
    redist.verify(plan)
    monkeypatch.setattr(Chunks, "sweeps", lambda each: [])
    assert "lies in 0 chunks" in refutation(plan)


def changed(column, change, row=0):
    def mutate(table):
        values = getattr(table, column).copy()
        values[row] = change(values[row])
        return table._replace(**{column: values})

    return mutate


def with_rows(rows):
    return lambda table: table.select(np.array(rows(list(range(len(table.sender))))))


def on_second_replicas_too(table):
    second = table._replace(sender=table.sender + 2, receiver=table.receiver + 2)
    return Transfers.joined([table, second])


TABLE_MUTATIONS = {
    "lacks a part of its tile": with_rows(lambda rows: rows[1:]),
    "gets an element twice": with_rows(lambda rows: [*rows, 0]),
    "outside the mesh": changed("sender", lambda _: 99),
    "outside the sender's tile": changed("source", lambda start: start - 1),
    "outside the receiver's tile": changed("target", lambda start: start + 99),
    "other indices|outside": changed("sender", lambda device: device + 6),
}


@pytest.mark.parametrize("ends", [GATHER, TRANSPOSE, PERMUTE, SCATTER, EXCHANGE])
@pytest.mark.parametrize("message", TABLE_MUTATIONS)
def test_a_mutated_table_is_refuted(monkeypatch, ends, message):
    plan, right = planned(*ends), Transfers.of
    monkeypatch.setattr(Transfers, "of", lambda *a, **k: TABLE_MUTATIONS[message](right(*a, **k)))
    assert re.match(f"the table of step 1 .* is wrong: .*({message})", refutation(plan))


@pytest.mark.parametrize(
    ("ends", "mutate", "message"),
    [
        (SCATTER, changed("sender", lambda device: device + 2), "twice"),
        (SCATTER, changed("adds", lambda _: True), "adds to nothing"),
        (SCATTER, changed("adds", lambda _: False, row=1), "writes over an addend"),
        (UNREDUCE, with_rows(lambda rows: [*rows, 0]), "keeps more than one box"),
        (UNREDUCE, with_rows(lambda rows: rows[1:]), "that a replica of it does not"),
        (UNREDUCE, with_rows(lambda rows: rows[2:]), "kept in no addend"),
        (UNREDUCE, on_second_replicas_too, "kept in two addends"),
        (("[2]{U:(x,y)}", "[2]{U:x}"), changed("sender", lambda d: d + 6), "belongs elsewhere"),
    ],
)
def test_a_table_with_a_wrong_addend_is_refuted(monkeypatch, ends, mutate, message):
    plan, right = planned(*ends), Transfers.of
    monkeypatch.setattr(Transfers, "of", lambda *a, **k: mutate(right(*a, **k)))
    assert message in refutation(plan)


def test_one_devices_own_rows_must_be_the_tables(monkeypatch):
    plan, right = planned(*TRANSPOSE), transfers._group
    monkeypatch.setattr(transfers, "_group", lambda *a: [side[:-1] for side in right(*a)])
    assert "device 11 lists other transfers" in refutation(plan)


@examples(150)
@given(problems_across(splits=SPLITS, max_devices=6, max_rank=3), st.data())
def test_a_table_passes_just_if_it_writes_each_element_once_and_right(problem, data):
    """Against a run of the table, element by element."""
    src, dst = problem
    assume(src.tile_size and src.shape)
    step = Step("exchange", src, dst, np.dtype("int32"))
    table = Transfers.of(step)
    pick, nudge = st.integers(0, len(table.sender) - 1), st.sampled_from([-1, 0, 1])
    columns = "sender", "receiver", "source", "target", "extent"
    for column in data.draw(st.lists(st.sampled_from(columns), max_size=3)):
        shape = getattr(table, column).shape[1:]
        by = np.reshape([data.draw(nudge) for _ in range(math.prod(shape))], shape)
        table = changed(column, lambda values, by=by: values + by, data.draw(pick))(table)

    def elements(layout, device, start, extent):
        box = _oracle.boxes(layout).get(device)
        index = [
            np.arange(i, i + n) + b.start for b, i, n in zip(box or (), start, extent, strict=False)
        ]
        inside = box and all(
            len(i) and b.start <= i[0] <= i[-1] < b.stop for b, i in zip(box, index, strict=True)
        )
        return list(itertools.product(*index)) if inside else None

    rows = zip(*(getattr(table, column).tolist() for column in columns), strict=True)
    moved = [(j, elements(src, i, a, n), elements(dst, j, b, n)) for i, j, a, b, n in rows]
    wanted = [
        (j, e)
        for j in dst.mesh.devices
        for e in elements(dst, j, [0] * 3, dst.local_shape(j)) or ()
    ]
    right = all(old and old == new for _, old, new in moved) and sorted(wanted) == sorted(
        (j, element) for j, _, new in moved for element in new
    )
    assert (next(faults(step, table), None) is None) == right


def test_a_table_too_long_to_list_is_not_counted_as_checked():
    assert prove(planned(*TRANSPOSE)).tables == 1
    assert prove(planned("[512@a, 512]", "[512, 512@a]", Mesh({"a": 512}))).tables == 0


def test_unknown_is_not_a_proof(monkeypatch):
    monkeypatch.setattr(prover, "BUDGET", 1)
    with pytest.raises(RedistError, match=r"Z3 answered unknown .* neither proved nor refuted"):
        redist.verify(planned(*EXCHANGE))


def test_only_a_plan_is_verified():
    with pytest.raises(RedistError, match=r"plan must be a redist\.Plan, got 'plan\.json'"):
        redist.verify("plan.json")


def test_threads_keep_their_answers_apart():
    right = planned("[6@x]", "[6@y]")

    def passes(plan):
        try:
            redist.verify(plan)
        except prover.Refuted:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(passes, [right, forged(right, steps=right.steps[1:])] * 4)
    assert list(answers) == [True, False] * 4


@examples(40)
@given(layouts(uneven=True).filter(lambda layout: 0 not in layout.shape))
def test_the_meaning_is_the_oracles(layout):
    for position, box in enumerate(_oracle.boxes(layout).values()):
        held = meaning.holding(layout, position)
        assert box == tuple(slice(i, i + n) for i, n in zip(held.start, held.length, strict=True))


TABLE = lookups.Lookup([0, 2, 4, 5, 7, 9, 10, 10, 10, 10])
OPERATIONS = [
    lambda a, b, k: a + b * k,
    lambda a, b, k: a - b + k,
    lambda a, b, k: a // k,
    lambda a, b, k: a % k,
    lambda a, b, k: a // k * k + b % k,
    lambda a, b, k: np.minimum(a, b + k),
    lambda a, b, k: np.add(a, b).clip(k, 40),
    lambda a, b, k: np.take(TABLE, a % len(TABLE)),
]


@examples(25)
@given(
    st.tuples(st.integers(0, 71), st.integers(0, 29)),
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 3), st.sampled_from([2, 3, 4, 6, 9])),
        min_size=4,
        max_size=10,
    ),
)
def test_terms_compute_what_integers_do(values, program):
    solver = Prover()
    algebra = solver.begin("the program")
    terms, numbers = [algebra.variable(72), algebra.variable(30)], list(values)
    at_values = (terms[0] == values[0]) & (terms[1] == values[1])
    for operation, back, k in program:
        for stack in (terms, numbers):
            stack.append(operation(stack[-min(back, len(stack))], stack[-1], k))
    assert solver.holds(at_values.implies(terms[-1] == numbers[-1]))
    assert not solver.holds(~at_values)  # the facts exclude no value, or the above were vacuous


def test_a_wrong_hint_about_bounds_cannot_give_a_proof(monkeypatch):
    plan = planned(*GATHER)
    monkeypatch.setattr("redist._verify.terms.Term.high", property(lambda term: term.low))
    assert "leave the range" in refutation(plan)
