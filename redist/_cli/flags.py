"""The command's arguments, as people type them or paste them from Python."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NoReturn

import ml_dtypes

from redist.synthesis import Topology
from redist.synthesis.topology import PRESETS
from redist.typesys import Mesh, RedistError, dtypes, limits
from redist.typesys.dtypes import DType
from redist.typesys.errors import show

AXIS_NAMES = "xyzwvutsrq"  # for a mesh that is given by its sizes alone

_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u00d7\u00b5\u03bc", "''\"\"xuu")
_INTEGER = r"[0-9]{1,19}+(?:_[0-9]{3}){0,6}+"
_DECIMAL = r"(?:[0-9][0-9_]{0,24}+(?:\.[0-9]{0,24}+)?|\.[0-9]{1,24}+)(?:e[-+]?[0-9]{1,2})?"
_NAME = r"""(?:"([^"]++)"|'([^']++)'|([^\s,=:'"(){}]++))"""  # a shell may have eaten the quotes
_AXIS = rf"[\s,(]*+{_NAME}\s*+[=:,]\s*+({_INTEGER})[\s,)]*+"
_SIZES_THEN_NAMES = (
    r"(?:axis_s(?:izes|hapes)\s*+=\s*+)?[(\[]([0-9\s,]*+)[)\]],\s*+"
    r"(?:axis_names\s*+=|(?=[(\[]\s*+[^0-9]))"
)
_CALL = r"^[\w.]{0,40}(?:Mesh|make_mesh|[dD]ict)\("
_DEVICES = r"\b(?:on\s++devices|devices\s*+=)\s*+(?=[(\[])"
_NUMPY_INTEGER = r"\bnp\.u?int\d\d?\(([0-9]++)\)"
_AROUND = "[]{}(), \t\r\n\xa0"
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


def fraction(text: str) -> Fraction:
    """0.05 or 5%."""
    match = re.fullmatch(rf"({_DECIMAL})\s*+(%?)", plain(text).lower())
    if match is None:
        _refuse("--tolerance", text, "a fraction such as 0.05, or 5%")
    return Fraction(match[1].replace("_", "")) / (100 if match[2] else 1)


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
    """x=4,y=2 or 4x2, or a dictionary or a mesh as Python prints it."""
    if sizes := _integers(text):
        if len(sizes) > len(AXIS_NAMES):
            _refuse(flag, text, "named axes, as there are so many")
        return Mesh(dict(zip(AXIS_NAMES, sizes, strict=False)))
    rest, called = re.subn(_CALL, "", plain(text).partition("axis_types=")[0])
    rest, *listed = re.split(_DEVICES, re.sub(_NUMPY_INTEGER, r"\1", rest), maxsplit=1)
    devices = _integers(listed[0].strip(_AROUND)) if listed else None
    if listed and devices is None:
        _refuse(flag, text, "every device's id, as repr(mesh) does", at=listed[0])
    axes: dict[str, int] = {}
    for name, size in _axes(rest.strip(), flag, text):
        if name in axes:
            raise RedistError(f"{flag} {show(text)} names the axis {show(name)} twice")
        axes[name] = size
        limits.check(len(axes), limits.MESH_AXES, "the number of mesh axes")
    if not (axes or called or rest.strip() in ("{}", "no axes")):
        _refuse(flag, text, "x=4,y=2 or 4x2")
    return Mesh(axes, devices)


def _axes(rest: str, flag: str, text: str) -> Iterator[tuple[str, int]]:
    """Each name beside its size, or all the sizes and then all the names."""
    if apart := re.match(_SIZES_THEN_NAMES, rest):
        sizes, rest = integers(apart[1], flag, "(4, 2)"), rest[apart.end() :].strip(_AROUND)
        for size in sizes:
            if not (match := re.match(rf"{_NAME}[\s,]*+", rest)):
                _refuse(flag, text, f"a name for each of the {len(sizes)} sizes", at=rest)
            rest = rest[match.end() :]
            yield match[1] or match[2] or match[3], size
        if rest:
            _refuse(flag, text, "a size for each name", at=rest)
    rest = rest.strip(_AROUND)
    while rest not in ("", "no axes"):
        if not (match := re.match(_AXIS, rest)):
            _refuse(flag, text, "x=4,y=2 or 4x2", at=rest)
        rest = rest[match.end() :]
        yield match[1] or match[2] or match[3], int(match[4])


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
