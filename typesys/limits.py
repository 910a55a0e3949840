"""The sizes past which redist refuses, quickly and in bounded memory. See docs/limits.md."""

from redist.typesys.errors import RedistError, show

DEVICES = 2**20
MESH_AXES = 64
RANK = 32
ELEMENTS = 2**56  # index arithmetic is done in int64
TEXT = 2**22
FILE = 2**26
AUDIT_ROWS = 2**18
NESTING = 32
STEPS = 64
MESSAGES = 2**22
PAGES = 2**22  # of a tile that JAX moves in place
# Of a custom layout:
LISTED_DEVICES = 2**14
SLICES = 2**19
SLICE_PAIRS = 2**16
WRAPS = 64
# Of `via`: the pieces of one array, and the parts into which tiles cut one of those.
PIECES = 2**12
PARTS = 2**10
COMPILED_PARTS = 2**8
OPERATIONS = 2**7  # on one element, where a value that is used twice may count twice
SLABS = 2**20  # of one stored array


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RedistError(f"{what} is {show(count)}, and redist's limit is {limit:,}")
