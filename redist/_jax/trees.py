"""Match a pytree of arrays with a tree of targets, or a prefix of one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import keystr

from redist.typesys.errors import RedistError

PyTreeDef = Any  # JAX's class is not valid in annotations


def per_leaf(name: str, prefix: Any, x: Any, tree: PyTreeDef) -> list[Any]:
    """The entry of `prefix`, the argument `name`, that governs each leaf of `x`."""
    outline: PyTreeDef
    entries, outline = jax.tree.flatten(prefix, is_leaf=_is_none)
    if jax.tree_util.treedef_is_leaf(outline) and entries:
        return entries * int(tree.num_leaves)
    try:
        subtrees = outline.flatten_up_to(x)
    except (ValueError, TypeError):
        raise RedistError(
            f"{name} does not match x: {_mismatch(name, prefix, x, '')}. Pass a tree shaped like x "
            "or like its top levels, with None for what is to stay as it is"
        ) from None
    return [
        entry
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


class AtLeaf(RedistError):
    """A refusal of the leaf at `place` in the flattened tree, which the caller can name."""

    def __init__(self, place: int, reason: RedistError) -> None:
        super().__init__(str(reason))
        self.place = place

    def named(self, x: Any) -> RedistError:
        """With the leaf's path in front, such as `x['layers'][0].w`. A lone array has none."""
        path, _ = jax.tree.leaves_with_path(x)[self.place]
        return RedistError(f"x{keystr(path)}: {self}" if path else str(self))


@contextlib.contextmanager
def at(place: int) -> Iterator[None]:
    try:
        yield
    except RedistError as error:
        raise AtLeaf(place, error) from None


def _is_none(node: Any) -> bool:
    return node is None


def _mismatch(name: str, prefix: Any, x: Any, path: str) -> str | None:
    """The first place below `path` where the two trees part, in words."""
    if prefix is None or jax.tree_util.all_leaves([prefix]):
        return None
    if jax.tree_util.all_leaves([x]):
        return (
            f"x{path} is one array, but {name}{path} is the {type(prefix).__name__} {prefix!r:.80}"
            ", not a NamedSharding, a PartitionSpec or a Layout"
        )
    (entries, outline), (children, shape) = _one_level(prefix), _one_level(x)
    if type(prefix) is type(x):
        if missing := [key for key in children if key not in entries]:
            return f"x{path}{missing[0]} has no entry in {name}"
        if extra := [key for key in entries if key not in children]:
            return f"{name}{path}{extra[0]} has no counterpart in x"
    if outline != shape:
        return f"x{path} is {shape!s:.120}, but {name}{path} is {outline!s:.120}"
    below = (_mismatch(name, entries[key], children[key], path + key) for key in children)
    return next(filter(None, below), None)


def _one_level(node: Any) -> tuple[dict[str, Any], PyTreeDef]:
    children, shape = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    return {keystr(path): child for path, child in children}, shape
