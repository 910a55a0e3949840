"""Trees of tiles: nested dicts, lists and tuples, matched against trees of layouts without JAX."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from redist.typesys import limits
from redist.typesys.errors import RedistError, show

_CONTAINERS = (dict, list, tuple, Mapping)


@dataclass(slots=True)
class TreeLeaf:
    """A value of the tree, what each spec says of it, and the container that it came from."""

    path: str
    value: Any
    specs: dict[str, Any]
    container: Any = None
    key: Any = None

    def write_back(self) -> bool:
        """Put the value in the caller's own dict or list, if the leaf came from one."""
        if not isinstance(self.container, list | MutableMapping):
            return False
        self.container[self.key] = self.value
        return True


class Tree:
    """The leaves of `x`, in one order on all ranks however their dicts were filled.

    Each of `specs` is a tree like `x`, or a prefix of it. Where `x` is None and a spec goes on, as
    on a rank that holds nothing, the spec gives the structure. `rebuild()` makes new containers
    around the leaves' present values.
    """

    def __init__(self, x: Any, name: str = "x", /, **specs: Any) -> None:
        self.leaves: list[TreeLeaf] = []
        self._name = name
        self.rebuild = self._walk(TreeLeaf("", x, specs), 0)

    def _walk(self, at: TreeLeaf, depth: int) -> Callable[[], Any]:
        """Collect the leaves from `at` down, and return what rebuilds that part of the tree."""
        branching = {name: spec for name, spec in at.specs.items() if isinstance(spec, _CONTAINERS)}
        like = next(iter(branching.values()), None) if at.value is None else at.value
        keys = _keys(like)
        for name, spec in branching.items():
            if _keys(spec) != keys:
                raise RedistError(
                    f"{name}{at.path} is {_outline(spec)}, but {self._name}{at.path} is "
                    f"{_outline(like)}; {name} must have the structure of {self._name}, or that of "
                    "a prefix of it"
                )
        if keys is None:
            self.leaves.append(at)
            return lambda: at.value
        limits.check(depth + 1, limits.NESTING, "the depth of x")
        children = {}
        for key in keys:
            specs = at.specs | {name: spec[key] for name, spec in branching.items()}
            value = None if at.value is None else at.value[key]
            child = TreeLeaf(f"{at.path}[{key!r}]", value, specs, at.value, key)
            children[key] = self._walk(child, depth + 1)
        return lambda: rebuilt(like, {key: child() for key, child in children.items()})


class Numbered(Tree):
    """A tree whose leaves are numbers, as in a plan for `via=`. What a spec has there is a leaf.

    Its `leaves` go by number.
    """

    def __init__(self, x: Any, name: str = "x", /, **specs: Any) -> None:
        super().__init__(x, name, **specs)
        self.leaves.sort(key=lambda leaf: leaf.value)

    def _walk(self, at: TreeLeaf, depth: int) -> Callable[[], Any]:
        if isinstance(at.value, _CONTAINERS):
            return super()._walk(at, depth)
        if isinstance(at.value, int):
            self.leaves.append(at)
        elif at.value is not None:
            raise RedistError(
                f"{self._name}{at.path} is a {type(at.value).__name__}, but off JAX a tree has "
                "only dicts, lists and tuples"
            )
        return lambda: at.value


def filled(numbers: Any, values: Sequence[Any]) -> Any:
    """The tree `numbers`, with one of the `values` for each."""
    tree = Numbered(numbers)
    for leaf in tree.leaves:
        leaf.value = values[leaf.value]
    return tree.rebuild()


def _keys(node: Any) -> list[Any] | range | None:
    if not isinstance(node, _CONTAINERS):
        return None
    return sorted(node, key=repr) if isinstance(node, Mapping) else range(len(node))


def _outline(node: Any) -> str:
    keys = _keys(node)
    if keys is None:
        return "a leaf"
    contents = f"length {len(keys)}" if isinstance(keys, range) else f"keys {show(keys)}"
    return f"a {type(node).__name__} with {contents}"


def rebuilt(like: Any, values: dict[Any, Any]) -> Any:
    """A container of the same type, with other values."""
    if isinstance(like, dict):
        new = copy.copy(like)  # keeps the subclass and the order
        new.update(values)
        return new
    if isinstance(like, Mapping):
        return {key: values[key] for key in like}
    return getattr(type(like), "_make", type(like))(values.values())
