"""The library's one exception, and the checks that many entry points share."""

import difflib
import itertools
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any


class RedistError(ValueError):
    """A refusal. The message names the argument, shows its value and says what would do."""

    __module__ = "redist"

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class OverBudget(RedistError):
    """`max_temp_bytes` cannot be met, and `least` can."""

    def __init__(self, budget: int, task: str, least: int) -> None:
        super().__init__(
            f"max_temp_bytes={budget} is too little for {task}; "
            f"the least that can be met is {least}"
        )
        self.budget, self.task, self.least = budget, task, least

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.budget, self.task, self.least)


class OverMemory(RedistError):
    """`max_memory_bytes` cannot be met by the program that is defined at `where`."""

    def __init__(self, limit: int | None, least: int, where: str) -> None:
        super().__init__(limit, least, where)
        self.least = least

    def __str__(self) -> str:
        limit, least, where = self.args
        return (
            f"{where}: max_memory_bytes={limit} is too little for one device's arguments, results "
            f"and temporaries; the least that was found is {least}. Donate arguments, split them "
            "further, or use jax.checkpoint"
        )


def not_for_jax(subject: str) -> RedistError:
    return RedistError(
        f"{subject} has tiles that JAX cannot represent: a sharding gives each device one box of a "
        "regular grid. Only redistribute takes a halo of one, as src or dst and without via. Run "
        "it on MPI, with comm="
    )


_LONGEST = 2**20 + 1  # past every limit, so that an endless iterator is refused like a long list

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxtuple = _brief.maxlist = _brief.maxdict = _brief.maxset = 12


def show(value: object) -> str:
    """A `repr` that stays short whatever the user passed."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"<a huge {type(value).__name__}>"


def nearest(name: object, known: Iterable[object]) -> str:
    """The end of a message on a `name` that is not among the `known` ones."""
    names = {each for each in known if isinstance(each, str)}
    close = difflib.get_close_matches(str(name), names, cutoff=0)
    return f"; the nearest names are {', '.join(map(show, close))}" if close else ""


def printable(text: str) -> str:
    """One line that means nothing to a terminal and is allowed in XML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def integer(value: Any, what: str, least: int = 0) -> int:
    """`value` as a Python integer of at least `least`. NumPy's integers pass; a bool does not."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise RedistError(f"{what} must be an integer of at least {least}, got {show(value)}")


def sequence(value: Any, what: str, example: str) -> tuple[Any, ...]:
    """`value` as a tuple, if it is an ordered collection other than text."""
    if isinstance(value, Iterable) and not isinstance(
        value, str | bytes | Mapping | set | frozenset
    ):
        try:
            return tuple(itertools.islice(value, _LONGEST))
        except TypeError:  # an array of rank 0 only claims to be iterable
            pass
    raise RedistError(f"{what} must be a sequence such as {example}, got {show(value)}")
