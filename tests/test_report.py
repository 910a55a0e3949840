"""A report's text, its file, and `redist compare`, on reports that are made by hand."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from redist._audit.report import Later, Report, reportfile
from redist._audit.report.rows import Advice, Collective, Reshard
from redist._cli import main

MIB = 2**20
STORED = Path(__file__).parent / "data" / "audits" / "v1.json"
STORED_V2 = STORED.with_name("v2.json")


def row(
    number, size, code="y = f(x)", file="/ci/a/model.py", kind="all-reduce", function="layer", **new
):
    new = {"axes": ("data",), "shape": (4, 8), "dtype": "bfloat16"} | new
    wasteful = kind == "all-gather"
    return Collective(kind, size, 2, f"{file}:{number}", wasteful, function, code, **new)


def report(*rows, xla=None, temp=MIB, **fields):
    xla = rows if xla is None else tuple(xla)
    ours, theirs = (sum(r.count * r.traffic_bytes for r in side) for side in (rows, xla))
    for prefix, side in ("", rows), ("xla_", xla):
        fields.setdefault(f"{prefix}network_bytes", sum(r.count * r.network_bytes for r in side))
        fields.setdefault(f"{prefix}memory_bytes", 8 * MIB)
        fields.setdefault(f"{prefix}modelled_seconds", 0.25)
    return Report((), (), ours, temp, theirs, temp, True, rows, xla, "8 x H100", **fields)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *flags):
        paths = [tmp_path / name for name in ("old.json", "new.json")]
        for path, given in zip(paths, (old, new), strict=True):
            path.write_bytes(given if isinstance(given, bytes) else given.to_json().encode())
        status = main(["compare", *map(str, paths), *flags])
        return status, "".join(capsys.readouterr())

    return run


def test_a_whole_model_fits_one_screen_with_the_dearest_line_first():
    big = replace(
        report(*(row(n, n * MIB) for n in range(1, 701))), notes=("x",) * 3 + tuple("abcdefgh")
    )
    lines = str(big).split("\n")
    assert len(lines) <= 30
    assert [line.split()[0] for line in lines[1:4]] == [
        f"/ci/a/model.py:{n}" for n in (700, 699, 698)
    ]
    assert lines[10].split()[:5] == ["691", "more", "lines", f"{691 * 692 / 1024:.2f}", "GiB"]
    assert "CPU" not in str(big)


@pytest.mark.parametrize("devices", ["8 x H100", "8 x cpu"])
@pytest.mark.parametrize("has_pass", [False, True])
def test_long_names_and_notes_fit_it_too_and_keep_their_line_numbers(devices, has_pass):
    file, kinds = f"/{'folder/' * 20}model.py", ("all-gather", "collective-permute", "all-to-all")
    rows = [
        row(n, n * MIB, file=file, kind=kind, axes=("replica" * (n % 7), "data"), network_bytes=n)
        for n in range(100, 200)
        for kind in kinds
    ]
    layout = f"bf16[{'4096@(replica,data), ' * 4}]"
    reshards = tuple(Reshard(f"{file}:{n}", layout, layout, None, 1, True, None) for n in range(9))
    big = report(*rows[::2], replace(rows[0], backward=True), xla=rows, has_pass=has_pass)
    notes = (*(f"{n} words " * 50 for n in range(9)), "The last note.")
    advice = Later((Advice("model.py:1", "x = f(x)", "x = x", MIB, MIB, -MIB, True),) * 4)
    big = replace(big, reshards=reshards, notes=notes, devices=devices, _later=advice)
    lines = str(big).split("\n")
    assert lines[-4:] == [
        "model.py:1: saves 1 MiB, network -1 MiB, memory -1 MiB; needs redist.jit",
        "- x = f(x)",
        "+ x = x",
        "3 more are in report.advice.",
    ]
    assert len(lines) <= 40 and max(map(len, lines)) <= 110
    assert lines[1].startswith("model.py:199 ") and "The last note." in lines


def test_it_shows_the_network_by_line_by_axes_and_in_all():
    near = row(1, 4 * MIB, axes=("model",))
    far = row(2, MIB, axes=("replica", "data"), network_bytes=MIB // 2, backward=True)
    shown = report(near, xla=[near, far], modelled_seconds=2e-5)
    assert [" ".join(line.split()) for line in str(shown).split("\n")] == [
        "where jax.jit network redist.jit axes collectives",
        "/ci/a/model.py:2 2 MiB 1 MiB 0 B (replica,data) 2 all-reduce -> none",
        "/ci/a/model.py:1 8 MiB 0 B 8 MiB model 2 all-reduce",
        "",
        "over axes jax.jit network redist.jit network",
        "(replica,data) 2 MiB 1 MiB 0 B 0 B",
        "model 8 MiB 0 B 8 MiB 0 B",
        "",
        "whole program traffic forward backward network memory temporaries modelled time",
        "jax.jit 10 MiB 8 MiB 2 MiB 1 MiB 8 MiB 1 MiB 250.0 ms",
        "redist.jit 8 MiB 8 MiB 0 B 0 B 8 MiB 1 MiB 0.020 ms",
    ]
    assert all(word in shown._repr_html_() for word in ("(replica,data)", "modelled time"))


def test_the_users_text_stays_text():
    nasty = "<script>alert(1)</script>&amp;\x1b[2J\n"
    shown = replace(
        report(row(1, MIB, file=nasty), row(2, MIB // 4, axes=(nasty,))), notes=(nasty,)
    )
    assert "\x1b" not in str(shown)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(shown._repr_html_())
    assert {tag for tag, _ in tags} == {"div", "table", "tr", "th", "td", "p"}
    assert sum(text.startswith("<script>alert(1)</script>&amp;") for text in texts) == 4
    bars = [a["style"].rpartition(":")[2] for tag, a in tags if tag == "div" and "style" in a]
    assert bars == ["12.00em", "12.00em", "3.00em", "3.00em"]


def test_moved_lines_in_another_checkout_are_no_change(compare):
    old = report(row(10, MIB), row(11, 2 * MIB, "z = g(y)"), row(20, 3 * MIB))
    there = {"file": r"C:\\work\\b\\model.py"}
    new = report(
        row(11, MIB, **there), row(20, 2 * MIB, "z = g( y )", **there), row(31, 3 * MIB, **there)
    )
    status, text = compare(old, new)
    assert status == 0 and "model.py" not in text


def test_two_spellings_of_one_place_are_two_lines(compare):
    rows = [row(1, MIB, file=file) for file in ("a/model.py", "a\\model.py")]
    status, text = compare(report(*rows), report(rows[0], has_pass=True))
    assert status == 0 and text.count("model.py") == 1


def test_it_names_the_line_that_grew_and_no_other(compare):
    old = report(row(10, MIB), row(11, MIB, "z = g(y)"), row(12, MIB, "old()"))
    gather = row(13, 8 * MIB, "z = g(y)", kind="all-gather")
    status, text = compare(old, report(row(11, MIB), gather, row(14, MIB, "renamed()")))
    named = {" ".join(line.split()) for line in text.split("\n") if "model.py" in line}
    assert named == {"/ci/a/model.py:13 2 MiB 16 MiB 2 all-reduce -> 2 all-gather (wasteful)"}
    assert status == 1 and "Grown by more than 1%: traffic under redist.jit" in text


@pytest.mark.parametrize(
    ("size", "temp", "flags", "status"),
    [
        (1010, 1010, [], 0),
        (1011, 1000, [], 1),
        (1000, 1011, [], 1),
        (500, 1011, [], 1),
        (1001, 1000, ["--tolerance", "0"], 1),
        (1100, 1000, ["--tolerance", "0.1"], 0),
        (1100, 1000, ["--tolerance=10%"], 0),
        (1101, 1000, ["--tolerance", "1e-1"], 1),
        (1000, None, [], 0),
        *((1000, 1000, [f"--tolerance={bad}"], 2) for bad in ("-1", "nan", "inf", "much", "")),
    ],
)
def test_the_gate(compare, size, temp, flags, status):
    old, new = report(row(1, 1000), temp=1000), report(row(1, size), temp=temp)
    assert compare(old, new, *flags)[0] == status


@pytest.mark.parametrize("has_pass", [False, True])
@pytest.mark.parametrize("prefix", ["", "xla_"])
@pytest.mark.parametrize("total", ["network", "memory"])
def test_the_gate_on_the_network_and_on_memory(compare, total, prefix, has_pass):
    def outcome(size):
        sizes = (1000, size)
        return compare(*(report(has_pass=has_pass, **{f"{prefix}{total}_bytes": n}) for n in sizes))

    assert [outcome(size)[0] for size in (0, 1010, None)] == [0, 0, 0]
    status, text = outcome(1011)
    assert status == (not (prefix and has_pass))
    assert not status or f"Grown by more than 1%: {total}" in text


def test_it_names_a_line_whose_traffic_has_only_moved_to_the_network(compare):
    status, text = compare(report(row(1, MIB)), report(row(1, MIB, network_bytes=MIB)))
    assert status == 1
    assert "/ci/a/model.py:1 2 MiB 2 MiB 0 B 2 MiB 2 all-reduce" in " ".join(text.split())


def test_growth_from_nothing_fails(compare):
    assert compare(report(), report(row(1, 1)), "--tolerance", "100")[0] == 1


@pytest.mark.parametrize(("has_pass", "status"), [(False, 1), (True, 0)])
def test_xlas_program_counts_unless_the_pass_replaces_it(compare, has_pass, status):
    new = report(row(1, MIB), xla=[row(1, 8 * MIB)], has_pass=has_pass)
    assert compare(report(row(1, MIB)), new)[0] == status


def test_a_commit_that_drops_the_pass_is_held_to_what_ran_before(compare):
    old = report(row(1, MIB), xla=[row(1, 8 * MIB)], has_pass=True)
    status, text = compare(old, replace(old, has_pass=False))
    assert status == 1 and "traffic under redist.jit, now jax.jit." in text


def test_it_says_what_makes_a_comparison_doubtful(compare):
    _, text = compare(report(), replace(report(), exact=False, devices="8 x cpu"))
    assert "is for 8 x H100, and the new for 8 x cpu" in text and "not exact" in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_file_of_version_1_opens(compare, encoding):
    stored = STORED.read_text().replace("\n", "\r\n").encode(encoding)
    assert compare(stored, report(row(7, MIB)))[0] == 0
    assert compare(stored, report(row(7, 2 * MIB)))[0] == 1


def test_what_version_1_lacks_is_said_and_fails_nothing(compare):
    files = STORED.read_bytes(), STORED_V2.read_bytes()
    for name, order in ("old", files), ("new", files[::-1]):
        status, text = compare(*order)
        assert status == 0 and f"The {name} report has version 1" in text and "model.py" not in text


def test_a_stored_file_of_version_2_opens_whole():
    expected = replace(
        report(row(7, MIB, network_bytes=MIB // 8, backward=True)), notes=("A note.",)
    )
    stored = reportfile.loads(STORED_V2.read_bytes())
    assert vars(stored) == {name: getattr(expected, name) for name in vars(stored)}
    assert expected.to_json() == STORED_V2.read_text()


def edited(**fields):
    return json.dumps(json.loads(STORED_V2.read_text()) | fields).encode()


def edited_row(**fields):
    return edited(collectives=[json.loads(STORED_V2.read_text())["collectives"][0] | fields])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not valid JSON"),
        (STORED.read_bytes()[:200], "not valid JSON"),
        (b"\xff\xfe\x00", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "not an audit file"),
        (edited(format="redist-plan"), "not an audit file"),
        (edited(version=3), "version 3, newer than this redist's 2; upgrade"),
        (edited(version=1), "'network_bytes' is unknown"),
        (STORED.read_bytes().replace(b'"version": 1', b'"version": 2'), "is missing"),
        (edited(memory_bytes=0.5), "at memory_bytes: expected an integer"),
        *(
            (edited(modelled_seconds=bad), "at modelled_seconds: expected a number of seconds")
            for bad in (-1, float("nan"), 10**400, "1", True)
        ),
        (edited_row(axes="data"), "at collectives[0].axes: expected a list"),
        (edited_row(shape=[-1]), "at collectives[0].shape[0]"),
        (edited_row(network_bytes=None), "at collectives[0].network_bytes"),
        (edited(traffic_bytes=None), "at traffic_bytes: expected an integer"),
        (edited(temp_bytes=-1), "at temp_bytes"),
        (edited(temp_bytes=10**400), "at temp_bytes"),
        (edited(temp_bytes=float("nan")), "at temp_bytes"),
        (edited(traffic_bytes=1), "do not add up to traffic_bytes"),
        (edited(collectives=[{}]), r"at collectives[0]: 'kind' is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_newer_file_is_refused(compare, text, message):
    status, said = compare(report(), text)
    assert status == 2 and "new.json: " in said and message in said
