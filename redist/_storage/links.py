"""The pieces between stored arrays and the arrays of a call. Only `via` imports JAX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from redist._storage.stores import Stored
from redist.typesys import RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import show
from redist.typesys.layout import Shape
from redist.typesys.via import slabs
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Ranges, Rounds

READ, WRITE = 0, 1  # the end at which a piece has its store


class Linked(NamedTuple):
    """A store, and its pieces by the number of the array at their other end, which is None for
    constants. The source of any other piece is 0, so that layers have the same."""

    store: Stored
    end: int
    pieces: dict[int | None, list[Piece]]

    @property
    def box(self) -> Ranges:
        """What must be read or written of the store."""
        storage, pieces = self.store.storage, (p for own in self.pieces.values() for p in own)
        return storage.widened(slabs.hull(bounds(p, storage.shape, self.end) for p in pieces))

    @property
    def nbytes(self) -> int:
        return self.store.storage.nbytes(slabs.extent(self.box))

    def rounds(self, rounds: Rounds) -> Iterator[tuple[Ranges, dict[int | None, list[Piece]]]]:
        """Each round that has any pieces, and those, with its staged array for the store."""
        shape = self.store.storage.shape
        boxes = [(i, p, bounds(p, shape, self.end)) for i, own in self.pieces.items() for p in own]
        for first in rounds.rounds():
            reach, found = rounds.reach(first), dict[int | None, list[Piece]]()
            for i, piece, box in boxes:
                if slabs.meet(box, reach) and (parts := rounds.staged(first, [piece], self.end)):
                    found.setdefault(i, []).extend(parts)
            if found:
                yield first, found


def bounds(piece: Piece, shape: Shape, end: int) -> Ranges:
    return slabs.bounds(piece.seen_from(end)._replace(read=0, chain=()), shape)


def check_shape(name: str, shape: Shape, made: Pieced, stores: Sequence[Stored]) -> None:
    if shape != made.shape:
        i = made.unchanged
        of = stores[i].name if i is not None and stores[i].shape == made.shape else "what it is for"
        raise RedistError(f"{name} has shape {shape}, but {of} has shape {made.shape}")


def to_load(stores: Sequence[Stored], results: dict[int, Pieced]) -> dict[int, Linked]:
    """The stores that the results read, by number. Their constants are left out."""
    found: dict[int, Linked] = {}
    for j, result in results.items():
        for piece in result.pieces:
            if isinstance(i := piece.source, int):
                stores[i].check()
                own = found.setdefault(i, Linked(stores[i], READ, {})).pieces.setdefault(j, [])
                own += stores[i].laid([piece._replace(source=0)], READ)
    return found


def constants(result: Pieced) -> list[Piece]:
    return [piece for piece in result.pieces if isinstance(piece.source, bytes)]


def to_save(store: Stored, result: Pieced) -> Linked:
    store.check()
    linked = Linked(store, WRITE, {})
    for piece in store.laid(result.pieces, WRITE):
        i = piece.source if isinstance(piece.source, int) else None
        linked.pieces.setdefault(i, []).append(piece if i is None else piece._replace(source=0))
    return linked


def numbered(pieces: dict[int | None, list[Piece]]) -> tuple[Piece, ...]:
    """Those of a store that is written, with their sources again."""
    return tuple(p if i is None else p._replace(source=i) for i, own in pieces.items() for p in own)


def converted(
    via: Any, numbers: Any, types: Sequence[tuple[Shape, DType]], *, x64: bool
) -> tuple[Any, list[Pieced]]:
    """The results of `via`, and a tree of their numbers, from such a tree of the sources.

    Without `x64`, 64-bit types are on only if a result is made from one, as they change promotion.
    """
    if via is None:
        return numbers, [Pieced.whole(i, *each) for i, each in enumerate(types)]
    import jax

    from redist._via import tracing

    order, tree = jax.tree.flatten(numbers)
    for wide in (x64 or bool(jax.config.values["jax_enable_x64"]), True):
        with jax.enable_x64(wide):
            shapes = [
                jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
                if tracing.has_dtype(dtype)
                else f"an array of {dtype}, which JAX lacks"
                for shape, dtype in map(types.__getitem__, order)
            ]
            traced = tracing.trace(via, tree, shapes)
            read = {types[order[i]][1] for result in traced.results for i in result.sources}
            if all(jax.dtypes.canonicalize_dtype(dtype) == dtype for dtype in read):
                break
    for other in traced.others.values():
        raise RedistError(f"via must give arrays, but gives {show(other)}; drop that leaf")

    def renumbered(piece: Piece) -> Piece:
        return (
            piece._replace(source=order[piece.source]) if isinstance(piece.source, int) else piece
        )

    results = [r._replace(pieces=tuple(map(renumbered, r.pieces))) for r in traced.results]
    return traced.tree.unflatten(range(len(results))), results
