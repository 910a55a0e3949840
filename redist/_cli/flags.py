"""The command's arguments, as people type them or paste them from Python."""

import re
from argparse import Namespace
from collections.abc import Iterable
from fractions import Fraction
from typing import NoReturn, TypeVar

import ml_dtypes

from redist.synthesis import Topology
from redist.synthesis.topology import PRESETS
from redist.typesys import Layout, Mesh, RedistError, dtypes, limits, notation
from redist.typesys.dtypes import DType
from redist.typesys.errors import show
from redist.typesys.notation import Scanner

AXIS_NAMES = "xyzwvutsrq"  # for a mesh that is given by its sizes alone

_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u00d7\u00b5\u03bc", "''\"\"xuu")
_INTEGER = r"[0-9]{1,19}+(?:_[0-9]{3}){0,6}+"
_DECIMAL = r"(?:[0-9][0-9_]{0,24}+(?:\.[0-9]{0,24}+)?|\.[0-9]{1,24}+)(?:e[-+]?[0-9]{1,2})?"
_AXIS = (
    rf"""[\s,(]*+(?:"([^"]++)"|'([^']++)'|([^\s,=:'"(){{}}]++))\s*+[=:,]\s*+({_INTEGER})[\s,)]*+"""
)
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_TORCH = {"float": "f32", "int": "i32", "long": "i64", "cfloat": "c64", "cdouble": "c128"}
_AMBIGUOUS = {  # unless spelled as in NumPy
    "float": "float32 or float64",
    "int": "int32 or int64",
    "uint": "uint32 or uint64",
    "complex": "complex64 or complex128",
    "byte": "int8 or uint8",
    **{f"{kind[0]}{n}": f"{kind}{n} or {kind}{8 * n}" for kind in ("int", "uint") for n in (1, 2)},
}


def plain(text: str) -> str:
    """Without typographic quotes, and without the pair of quotes that some shells leave on."""
    limits.check(len(text), limits.TEXT, "the length of an argument")
    text = text.translate(_STRAIGHT).strip()
    quoted = text[:1] in ("'", '"') and text.endswith(text[0]) and len(text) > 1
    return text[1:-1].strip() if quoted else text


def integers(text: str, flag: str, example: str) -> list[int]:
    """16,8 or 16x8 or (16, 8)."""
    found = _integers(text)
    return _refuse(flag, text, f"whole numbers such as {example}") if found is None else found


def _integers(text: str) -> list[int] | None:
    inner = plain(text).removeprefix("(").removesuffix(")").removeprefix("[").removesuffix("]")
    words = re.sub(r"\s*+[,xX*]\s*+|\s++", ",", inner.strip()).removesuffix(",")
    if words and not re.fullmatch(rf"{_INTEGER}(?:,{_INTEGER})*+", words):
        return None
    return [int(word) for word in words.split(",") if word]


def mesh(text: str, flag: str = "--mesh") -> Mesh:
    """x=4,y=2 or 4x2, or a dictionary or a JAX mesh as Python prints it."""
    if sizes := _integers(text):
        if len(sizes) > len(AXIS_NAMES):
            _refuse(flag, text, "named axes, as there are so many")
        return Mesh(dict(zip(AXIS_NAMES, sizes, strict=False)))
    rest = re.sub(r"^(?:\w*Mesh|OrderedDict|dict)\(", "", plain(text))
    rest = re.split(r"axis_types=", rest)[0].strip("[]{}() ")
    axes: dict[str, int] = {}
    while rest or not axes:
        if not (match := re.match(_AXIS, rest)):
            _refuse(flag, text, "x=4,y=2 or 4x2", at=rest)
        name, rest = match[1] or match[2] or match[3], rest[match.end() :]
        if name in axes:
            raise RedistError(f"{flag} {show(text)} names the axis {show(name)} twice")
        axes[name] = int(match[4])
        limits.check(len(axes), limits.MESH_AXES, "the number of mesh axes")
    return Mesh(axes)


def dtype(text: str) -> DType:
    """A name as the library in front of it means it; with none, as `redist.plan` reads it."""
    library, name = re.split(r"^(?:(jnp|np|numpy|jax\.numpy|torch|ml_dtypes)\.)?", plain(text))[1:]
    word, as_in_numpy = name.lower(), library in (None, "np", "numpy")
    if library == "torch" and word in _TORCH:
        return dtypes.as_dtype(_TORCH[word])
    if as_in_numpy and re.fullmatch(r"[A-Z]|[<>=|].*|M8(\[.*)?", name):  # NumPy's codes keep case
        return dtypes.as_dtype(name)
    if small := re.fullmatch(r"(?:fp|float|F)([2468])", word if len(name) > 2 else name):
        known = [known for known in dir(ml_dtypes) if known.startswith(f"float{small[1]}_")]
        _refuse("the dtype", text, f"one of {', '.join(known or ['float16'])}")
    if word in _AMBIGUOUS and not (as_in_numpy and name == word):
        _refuse("the dtype", text, _AMBIGUOUS[word])
    return dtypes.as_dtype(re.sub(r"^fp(?=\d)", "f", word))


def size(text: str) -> int:
    found = _bytes(plain(text))
    return _refuse("--max-temp", text, "a size such as 64MiB") if found is None else int(found)


def _bytes(text: str) -> Fraction | None:
    """MB is a million bytes. MiB and a bare M are 2**20."""
    match = re.fullmatch(rf"({_DECIMAL})\s*(?:([kmgt])(i?b|i|)|b|bytes|)", text, re.I | re.A)
    if not match:
        return None
    base = 1000 if match[3] in ("b", "B") else 1024
    power = " kmgt".index((match[2] or " ").lower())
    return Fraction(match[1].replace("_", "")) * Fraction(base) ** power


def topology(text: str) -> str | Topology:
    """A preset, or for some axes x=12.5GB/s:20us."""
    if plain(text).lower() in PRESETS:
        return plain(text).lower()
    links = {}
    for entry in plain(text).split(","):
        axis, _, link = entry.partition("=")
        speed, _, delay = link.partition(":")
        # Network speeds are often quoted in bits, so a small b is refused rather than guessed at.
        rate = None if "b" in speed else _bytes(speed.strip().removesuffix("/s"))
        latency = re.fullmatch(rf"({_DECIMAL})\s*([mun]?s|)", delay.strip())
        if rate is None or not latency or plain(axis) in links:
            wanted = f"{', '.join(PRESETS)}, or once for each axis a link such as x=12.5GB/s:20us"
            _refuse("--topology", text, wanted, at=entry)
        links[plain(axis)] = float(rate), float(latency[1].replace("_", "")) * _SECONDS[latency[2]]
    return Topology(links)


def _refuse(flag: str, text: str, wanted: str, at: str = "") -> NoReturn:
    place = f" at {show(at[:16])}" if at and at != text else ""
    raise RedistError(f"cannot read {flag} {show(text)}{place}: give {wanted}")


T = TypeVar("T")

_SPEC = r"""(?!ShapedArray)[\w.]*+\s*+\(|\[\s*+(?:None|['"(\[])"""
_SHARDING = r"NamedSharding\(\s*mesh=(\w*Mesh\(.*?\)),\s*spec=(.*?\))(?:,\s*memory_kind=\w+)?\)"
_LONGEST_SHARDING = 4096


def read(arguments: Namespace) -> tuple[Layout, Layout, DType]:
    """Each of the shape and the dtype may be given once or several times, if always alike."""
    (src_mesh, src), (dst_mesh, dst) = _unwrap(arguments.src), _unwrap(arguments.dst)
    texts = {"src": src, "dst": dst}
    meshes = dict(zip(texts, _meshes(arguments, src_mesh, dst_mesh), strict=True))
    typed = [end for end, text in texts.items() if not re.match(_SPEC, text)]
    layouts = {end: Layout.parse(texts[end], meshes[end]) for end in typed}

    shapes = {end: layout.shape for end, layout in layouts.items()}
    if arguments.shape is not None:
        shapes["--shape"] = tuple(integers(arguments.shape, "--shape", "16,8"))
    shape = _agreed(shapes.items(), "shape", "--shape 16,8")
    names = {end: notation.parse_layout(texts[end], meshes[end]).dtype for end in typed}
    given = {**names, "--dtype": arguments.dtype}.items()
    found = ((source, dtype(name)) for source, name in given if name is not None)
    element = _agreed(found, "dtype", "--dtype f32")

    for end in sorted(texts.keys() - typed, reverse=True):
        spec, unreduced = _Spec(texts[end], meshes[end]).read()
        layouts[end] = Layout(meshes[end], shape, spec, unreduced=unreduced)
    return layouts["src"], layouts["dst"], element


def _unwrap(argument: str) -> tuple[str | None, str]:
    """The mesh of a printed `NamedSharding`, if this is one, and the rest."""
    text = plain(argument)
    match = len(text) < _LONGEST_SHARDING and re.fullmatch(_SHARDING, text, re.DOTALL)
    return (match[1], match[2]) if match else (None, text)


def _meshes(arguments: Namespace, src_own: str | None, dst_own: str | None) -> tuple[Mesh, Mesh]:
    def parsed(*texts: tuple[str, str | None]) -> list[tuple[str, Mesh]]:
        return [(name, mesh(text, name)) for name, text in texts if text is not None]

    def placed(mesh: Mesh, text: str | None, flag: str) -> Mesh:
        return mesh if text is None else Mesh(mesh.shape, integers(text, flag, "0,2,1,3"))

    targets = parsed(("dst", dst_own), ("--dst-mesh", arguments.dst_mesh))
    src = _agreed(parsed(("src", src_own), ("--mesh", arguments.mesh)), "mesh", "--mesh x=4,y=2")
    src = placed(src, arguments.devices, "--devices")
    dst = _agreed(targets, "target's mesh", "--dst-mesh") if targets else src
    dst = Mesh(dst.shape, src.order) if dst.size == src.size else dst
    return src, placed(dst, arguments.dst_devices, "--dst-devices")


def _agreed(claims: Iterable[tuple[str, T]], what: str, hint: str) -> T:
    found = list(claims)
    if not found:
        raise RedistError(f"the {what} is missing; give it as in {hint}")
    first, value = found[0]
    for source, other in found:
        if other != value:
            raise RedistError(f"the {what} is {value} in {first}, but {other} in {source}")
    return value


class _Spec(Scanner):
    """A `PartitionSpec`, tuple or list as Python has it. A shell may have eaten the quotes."""

    def __init__(self, text: str, mesh: Mesh) -> None:
        super().__init__(text, "spec")
        self.mesh, self.unreduced = mesh, list[str]()

    def read(self) -> tuple[list[list[str]], list[str]]:
        opening = self.expect(r"(?:[\w.]*\b(?:P|PS|PartitionSpec)\s*)?\(|\[", "P(...) or f32[...]")
        close = "]" if opening == "[" else ")"
        entries = self.whole(lambda: self.items(self.entry, close, limits.RANK + 2, "the rank"))
        return [entry for entry in entries if entry is not None], self.unreduced

    def entry(self) -> list[str] | None:
        keyword = self.take(r"(?:un)?reduced\s*=")
        if not keyword:
            return self.axes()
        wrapped = self.take(r"(?:frozen)?set\(")
        axes = [] if wrapped and self.take(r"(?=\))") is not None else self.axes()
        if wrapped:
            self.expect(r"\)", "')'")
        self.unreduced += axes if keyword.startswith("un") else []
        return None

    def axes(self) -> list[str]:
        if self.take(r"None\b"):
            return []
        if opening := self.take(r"[(\[{]"):
            close = {"(": ")", "[": "]", "{": "}"}[opening]
            return self.items(self.name, close, limits.MESH_AXES, "the number of axes")
        return [self.name()]

    def name(self) -> str:
        start = self.at
        name = self.expect(r""""[^"]*"|'[^']*'|[\w.-]+""", "None or a mesh axis").strip("'\"")
        try:
            self.mesh.subaxis(name)
        except RedistError as error:
            self.fail(str(error), start)
        return name
