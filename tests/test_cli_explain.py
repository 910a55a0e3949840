"""`redist explain`. The logs in data/ are what the named versions of JAX printed."""

import io
import os
import re
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from redist import Layout, Mesh
from redist._cli import logs
from redist.testing import _oracle, problems
from redist.typesys import limits
from tests.command import DATA, command, refusal

OLD, NEW = ((DATA / f"xla-{version}.log").read_text() for version in ("0.10.2", "0.12.1"))
FIRST = "f32[16@y, 16, 16@x] -> f32[16, 16@(x,y), 16]  on x=4, y=2"
COMMON = [
    FIRST,
    "bf16[16@x, 16, 16] -> bf16[16, 16@y, 16]  on x=4, y=2",
    "f32[18@y, 16, 12@x] -> f32[18, 16@(x,y), 12]  on x=4, y=2",  # [17, 16, 10], padded
]
IN_SHARD_MAP = "f32[8@b, 16, 16@a] -> f32[8, 16@(a,b), 16]  on a=2, b=2"


def explained(log, *arguments):
    status, out, err = command("explain", *arguments, stdin=log.encode())
    assert (status, err) == (0, "")
    return out


def headings(out):
    return re.findall(r"^\S+\[.* -> .*$", out, re.MULTILINE)


def warning(source, target, result="f32[4,4]{1,0}"):
    return (
        f"[SPMD] Involuntary full rematerialization. The compiler cannot go from sharding {source} "
        f"to {target} efficiently for HLO operation %copy.1 = {result} copy(%p). As the last resort"
    )


def test_the_named_notation():
    out = explained(NEW)
    assert headings(out) == [
        *COMMON,
        "i8[16, 16@model] -> i8[16@data, 16]  on data=2, model=4",
        "c64[16@(y,x), 16, 16] -> c64[16, 16@x, 16@y]  on x=4, y=2",
        IN_SHARD_MAP,
        "f32[2@x:(1)2, 4@x:(2)2, 16, 16@y] -> f32[2, 4, 16@(y,x), 16]  on x=4, y=2",
    ]
    assert "Reshard 7 of 7, seen 2 times, first in standard input, line 7\n  in jit(g)/sin\n" in out
    assert "XLA replicates the array: a device receives 14 KiB and holds 16 KiB." in out
    assert "redist.jit(f)" in out and "redist.audit(f" in out


def test_the_grid_notation_takes_a_mesh():
    out = explained(OLD, "--mesh", "x=4,y=2")
    assert headings(out)[:3] == COMMON and headings(out)[-1] == IN_SHARD_MAP
    assert out.count("these names are invented; --mesh has 8 devices") == 1


def test_without_a_mesh_names_are_invented():
    out = explained(OLD)
    assert headings(out)[0] == "f32[16@b, 16, 16@a] -> f32[16, 16@(a,b), 16]  on a=4, b=2"
    assert out.count("these names are invented; pass yours with --mesh") == 6


def test_a_live_warning(capfd):
    mesh = Mesh({"x": 4, "y": 2})
    src, dst = (
        Layout.parse(text, mesh).to_jax() for text in ("[16@y, 16, 16@x]", "[16, 16@(x,y), 16]")
    )

    def program(x):
        x = jax.lax.with_sharding_constraint(x + 1, src)
        return 2 * jax.lax.with_sharding_constraint(x, dst)

    jax.jit(program).lower(jax.ShapeDtypeStruct((16, 16, 16), "float32", sharding=src)).compile()
    assert headings(explained(capfd.readouterr().err, "--mesh", "x=4,y=2")) == [FIRST]


def test_the_tests_see_warnings_that_the_environment_turns_off():
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_LOGGING_LEVEL": "CRITICAL"}
    run = [sys.executable, "-m", "pytest", f"{__file__}::test_a_live_warning"]
    done = subprocess.run(run, env=quiet, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@settings(max_examples=40)
@given(problems(max_devices=8).filter(lambda pair: pair[0].tile_size < np.prod(pair[0].shape)))
def test_any_grid_that_xla_prints_gives_the_same_tiles(problem):
    def grid(layout, listed):
        sharding = layout.to_jax()._to_xla_hlo_sharding(len(layout.shape))
        ids = [layout.mesh.devices[k] for k in sharding.tile_assignment_devices()]
        spelled = re.sub(r"<=\[[\d,]+\](T\([\d,]+\))?", ",".join(map(str, ids)), str(sharding))
        return spelled if listed else str(sharding)

    def by_position(layout):
        return Layout(Mesh(layout.mesh.shape), layout.shape, layout.spec)

    tile = f"f32[{','.join(map(str, problem[0].tile_shape))}]"
    for listed in (False, True):
        found = logs.reshard(*(grid(end, listed) for end in problem), tile, None)
        for read, end in zip(found, problem, strict=False):
            assert _oracle.boxes(read) == _oracle.boxes(end if listed else by_position(end))


@pytest.mark.parametrize(
    ("source", "target", "heading"),
    [
        (
            "{mesh['x'=4], device_ids=([2,2]T(1,0)), [{'x', ?}, {?}]}",
            "{mesh['x'=4], device_ids=(3,2,1,0), [{}, {'x':(2)2}], replicated={'x':(1)2}}",
            "f32[16@x, 4] -> f32[16, 4@x:(2)2]  on x=4 on devices (0, 2, 1, 3) -> x=4 on devices "
            "(3, 2, 1, 0)",
        ),
        (
            "{mesh['x'=2,'y'=2], [{'x'}, {}], unreduced={'y'}}",
            "{mesh['x'=2,'y'=2], replicated}",
            "f32[8@x, 4]{U:y} -> f32[8, 4]  on x=2, y=2",
        ),
        (
            "{devices=[2,1,2]<=[4] last_tile_dims={manual}}",
            "{devices=[1,2,2]<=[4] last_tile_dims={manual}}",
            "f32[2@b, 8@a, 4] -> f32[2@b, 8, 4@a]  on a=2, b=2",
        ),
        (
            "{maximal device=1}",
            "{devices=[2,1]<=[2]}",
            "f32[4, 4] -> f32[4@a, 4]  on no axes on devices (1,) -> a=2",
        ),
    ],
)
def test_rarer_shardings(source, target, heading):
    assert headings(explained(warning(source, target))) == [heading]


def test_an_older_wording_has_no_shape():
    out = explained(
        "E0531 [spmd] Involuntary full rematerialization. The compiler was not able to go from "
        "sharding {devices=[2,1,4]<=[4,2]T(1,0)} to {devices=[1,8,1]<=[8]} without doing a full "
        "rematerialization of the tensor. You probably want to enrich the sharding annotations"
    )
    assert headings(out) == ["f32[2@b, 8, 4@a] -> f32[2, 8@(a,b), 4]  on a=4, b=2"]
    assert "The warning gives no shape" in out


@pytest.mark.parametrize(
    "save",
    [
        lambda log: log.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda log: log.encode("utf-16"),
        lambda log: b"\xff\xd8 binary noise \x00\n" + log.encode(),
        lambda log: re.sub("(.{80})", "\\1\n", log).encode(),
        lambda log: textwrap.fill(log, 60).encode(),
        lambda log: log.replace("\n", "").replace('"', '\\"').encode(),
        lambda log: re.sub("(?m)^(.*)$", "[rank 3] \x1b[33m\\1\x1b[0m", log).encode(),
    ],
    ids=["windows", "utf-16", "binary", "broken lines", "wrapped", "one line", "colours"],
)
def test_logs_as_people_save_them(save):
    status, out, err = command("explain", stdin=save(NEW))
    assert (status, err, headings(out)) == (0, "", headings(explained(NEW)))


def test_a_log_of_many_blocks(monkeypatch):
    monkeypatch.setattr(limits, "TEXT", 1000)
    findings = logs.Findings(None)
    findings.read(io.BytesIO((("step\n" * 333 + NEW) * 5).encode()), "log")
    seen = [(s.first, s.count) for s in findings.reshards.values()]
    assert seen == [(f"log, line {334 + k}", 10 if k == 6 else 5) for k in range(7)]


def test_a_warning_that_is_cut_short_spoils_no_other():
    status, out, err = command("explain", stdin=(NEW[:200] + "\n" + NEW).encode())
    assert (status, len(headings(out))) == (0, 7)
    assert "passed over 1 of the warnings; the first: standard input, line 1: the warning is" in err


def test_a_log_without_warnings():
    assert "has no" in explained("all is well\n") and "has no" in explained("")


def test_refusals():
    broken = "fine\n" + warning("{devices=[2,2]<=[8]}", "{replicated}")
    assert (
        "standard input, line 2: cannot read sharding '{devices=[2,2]<=[8]}' at column 17 "
        "('[8]}'): this is no order of 4 devices"
    ) in refusal("explain", stdin=broken.encode())
    assert "--mesh has 6 devices, but the warning at standard input, line 2 has 8" in refusal(
        "explain", "--mesh", "2x3", stdin=OLD.encode()
    )
    assert "Is a directory" in refusal("explain", DATA)
