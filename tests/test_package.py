"""The package as it is imported and as it is installed."""

import ast
import functools
import graphlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections import Counter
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
        "CustomLayout",
        *("Layout", "Mesh", "Plan", "RedistError", "Topology", "__version__", "audit", "backends"),
        *("enabled", "estimate"),
        *("jit", "load", "plan", "redistribute", "save", "suggest", "target_devices", "testing"),
        *("tune", "verify"),
    ]
    assert all(callable(getattr(redist, name)) for name in set(redist.__all__) - {"backends"})


def test_the_changelog_starts_with_this_version():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == redist.__version__


@functools.cache
def statements():
    """The imports and the classes in each file of the source, however deep they lie."""
    kinds = ast.Import | ast.ImportFrom | ast.ClassDef
    return {
        path: [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]
        for folder in SOURCES
        for path in (ROOT / folder).rglob("*.py")
    }


def nodes():
    return [(path, node) for path, found in statements().items() for node in found]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts[parts[0] == "redist" :]).removesuffix("__init__").strip(".")


@functools.cache
def import_graph():
    """What each module imports, inside functions and for type checkers too. "" is `redist`."""
    found = {module_name(path): set() for path in statements()}
    for path, node in nodes():
        names = []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        for top, _, name in (name.partition(".") for name in names):
            if top == "redist":
                top = name if name in found else name.rpartition(".")[0]
                found[module_name(path)].add(top)
            else:
                found[module_name(path)] |= {top} & FRAMEWORKS
    return found


FRAMEWORKS = {"hypothesis", "jax", "mpi4py", "z3"}
# A folder, or a module that has a row of its own, may import itself, these, and all that they may.
MAY_IMPORT = {
    "typesys": [],
    "typesys.interop": ["typesys", "jax"],
    "backends": ["backends.reference"],
    "backends.host": ["typesys"],
    "backends.reference": ["backends.host"],
    "backends.jax": ["backends.host", "jax"],
    "backends.mpi": ["backends.host", "mpi4py"],
    "synthesis": ["typesys"],
    "synthesis.solver": ["synthesis", "z3"],
    "_version": [],
    "_verify": ["typesys", "z3"],
    "_xla": ["typesys", "jax"],
    "_via": ["synthesis", "_xla", "backends.jax"],
    "_jax": ["_via", "backends", "_version"],
    "_mpi": ["synthesis", "backends.mpi", "_via"],
    "_pass": ["_jax", "_xla"],
    "_pass.ops": ["_pass"],
    "_pass.search": ["_pass.ops"],
    "_pass.rewrite": ["_pass.search"],
    "_pass.entry": ["_pass.rewrite"],
    "_audit.report": ["typesys"],
    "_audit": ["_pass.entry", "_audit.report"],
    "_api": ["_jax", "_mpi"],
    "_tune": ["_api"],
    "_storage": ["_jax", "_mpi"],
    "_estimate": ["_jax", "_xla"],
    "testing": ["backends.reference", "hypothesis"],
    "": ["_audit", "_estimate", "_storage", "_tune", "_verify", "testing"],
    "_cli": [""],
    "__main__": ["_cli"],
}


def row_of(module):
    return module if module in MAY_IMPORT.keys() | FRAMEWORKS else row_of(module.rpartition(".")[0])


def allowed(row):
    inner = {each for each in MAY_IMPORT if row in MAY_IMPORT[each] and each.startswith(f"{row}.")}
    return {row, *inner}.union(*map(allowed, MAY_IMPORT.get(row, ())))


def test_imports_follow_the_table():
    edges = [(module, each) for module, imported in import_graph().items() for each in imported]
    assert [edge for edge in edges if row_of(edge[1]) not in allowed(row_of(edge[0]))] == []
    assert {row_of(module) for module in import_graph()} == MAY_IMPORT.keys()
    assert ("_api", "_mpi") in edges  # which is imported inside a function
    assert [module for module in import_graph() if module and not row_of(module)] == []


def test_no_import_leads_in_a_circle():
    graphlib.TopologicalSorter(import_graph()).prepare()


def test_no_two_classes_share_a_name():
    names = Counter(n.name.lstrip("_") for _, n in nodes() if isinstance(n, ast.ClassDef))
    assert {name for name, n in names.items() if n > 1} == {"Plan", "ViaPlan"}  # and public forms


FOR_TESTS = ("benchmarks", "docs", "examples", "tests")


def files(root, folders):
    paths = (path for folder in folders for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}


def build(kind, source, into):
    """Builds an sdist, a wheel or an editable wheel, and unpacks it."""
    code = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
    python("-c", code, into, cwd=source)
    [archive] = into.iterdir()
    if kind == "sdist":
        with tarfile.open(archive) as sdist:
            sdist.extractall(
                into, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {})
            )
        return into / archive.name.removesuffix(".tar.gz")
    with zipfile.ZipFile(archive) as wheel:
        wheel.extractall(into)
    return into


def installed(site, code, cwd):
    """Runs `code` with the redist in `site`. Under -S, no other editable install fills its gaps."""
    libraries = [path for path in sys.path if "-packages" in path]
    start = f"import site, sys; site.addsitedir({str(site)!r}); sys.path += {libraries!r}\n"
    return python("-S", "-c", start + code, cwd=cwd, env=os.environ | {"PYTHONPATH": ""})


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """A copy of the checkout, and the source distribution that is made from it."""
    source = tmp_path_factory.mktemp("source")
    for folder in SOURCES + FOR_TESTS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    return source, build("sdist", source, tmp_path_factory.mktemp("sdist"))


def test_the_source_distribution_holds_what_the_tests_need_once(trees, tmp_path):
    source, sdist = trees
    assert files(sdist, SOURCES + FOR_TESTS) == files(source, SOURCES + FOR_TESTS)
    assert (sdist / "Makefile").exists()

    site = build("editable", sdist, tmp_path)  # as `make test` installs it
    code = "import pytest; sys.exit(pytest.main(['-q', 'tests/test_docs.py', '-k', 'links']))"
    assert " passed" in installed(site, code, cwd=sdist)


def test_its_wheel_holds_every_module_and_runs_the_demo(trees, tmp_path):
    source, sdist = trees
    site = build("wheel", sdist, tmp_path)
    modules = files(source, SOURCES)
    expected = {path if path.parts[0] == "redist" else "redist" / path for path in modules}
    assert files(site, ["redist"]) == expected

    demo = (ROOT / "examples/demo.py").read_text() + "\nprint(redist.backends.jax.__file__)"
    output = installed(site, demo, cwd=site)
    assert "Every device holds the right values." in output
    assert str(site) in output
