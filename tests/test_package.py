"""The package as it is imported and as it is installed."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import redist

ROOT = Path(__file__).parent.parent
SOURCES = ("redist", "typesys", "backends")


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    ).stdout


def loaded_by(code):
    heavy = "{'jax', 'z3', 'mpi4py', 'hypothesis'}"
    return python(
        "-c", f"import sys, redist\n{code}\nprint(*sorted({heavy} & set(sys.modules)))"
    ).split()


def test_importing_and_planning_load_no_framework():
    assert loaded_by("redist.redistribute, redist.backends.reference") == []
    transpose = """
mesh = redist.Mesh({"x": 4, "y": 6})
redist.plan(*(redist.Layout(mesh, (12, 12), list(spec)) for spec in ("xy", "yx")), "bf16")
"""
    assert loaded_by(transpose) == ["z3"]
    assert loaded_by("redist.jit") == ["jax"]


def test_the_public_names():
    assert dir(redist) == [
        *("Layout", "Mesh", "Plan", "RedistError", "Topology", "__version__", "audit", "backends"),
        *("jit", "plan", "redistribute", "testing", "tune", "verify"),
    ]
    assert all(callable(getattr(redist, name)) for name in set(redist.__all__) - {"backends"})


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("typesys", ["redist.typesys"]),
        ("redist/synthesis", ["redist.typesys", "redist.synthesis"]),
        ("backends", ["redist.typesys", "redist.backends"]),
    ],
)
def test_imports_point_one_way(folder, allowed):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("redist"):
                assert node.module.startswith(tuple(allowed)), f"{path} imports {node.module}"


def test_the_wheel_holds_every_module_and_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    modules = [
        path.relative_to(ROOT) for folder in SOURCES for path in (ROOT / folder).rglob("*.py")
    ]
    expected = {path if path.parts[0] == "redist" else "redist" / path for path in modules}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == expected

    demo = (ROOT / "examples/demo.py").read_text() + "\nprint(redist.backends.jax.__file__)"
    output = python("-c", demo, cwd=site, env=os.environ | {"PYTHONPATH": str(site)})
    assert "Every device holds the right values." in output
    assert str(site) in output
