"""The method "datatypes": one message to each peer, and all of them posted at once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from redist.backends.host import strided
from redist.backends.host.copy import Array
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.halos import Extras
from redist.backends.mpi.messages import Message, Messages, RankStep
from redist.backends.mpi.methods.binding import MOST_BOXES, Binding, Recipe
from redist.backends.mpi.tiles import address

KEPT_BINDINGS = 16  # solvers take a few arrays in turn, and new ones come at the same few addresses
_KEPT_STRIDES = 8
_BINDING_BYTES = 2**13  # the requests and views of a chunk, generously


class Posted:
    """Runs a rank's messages for any number of fields. It packs what fits a call's scratch.

    Its Python objects may take `spare` bytes.
    """

    def __init__(
        self, context: Context, part: RankStep, messages: Messages, extras: Extras, spare: int
    ) -> None:
        sends, receives, (old, new) = messages
        if strided.count(old) > MOST_BOXES:
            sends = [*sends, Message(0, context.rank, old)]
            messages = Messages(sends, [*receives, Message(0, context.rank, new)])
        self._context, self._messages, self._extras, self._spare = context, messages, extras, spare
        self._kept = KEPT_BINDINGS
        if part.chunks.count > 1:  # each chunk has a binding of its own
            self._kept = min(max(spare // _BINDING_BYTES, 1), KEPT_BINDINGS)
        self.at_once = extras.nbytes <= extras.piece  # or addends take turns in the inbox
        self._recipes: dict[Hashable, Recipe] = {}
        self._bindings: dict[Hashable, Binding] = {}

    def __call__(self, sources: Sequence[Array], targets: Sequence[Array], scratch: Array) -> Work:
        return self.bind(sources, targets, scratch).work()

    def bind(self, sources: Sequence[Array], targets: Sequence[Array], scratch: Array) -> Binding:
        """The binding stays `live` until many others have been made."""
        arrays = (*sources, *targets, scratch)
        starts = tuple(map(address, arrays))
        form = sources[0].shape, scratch.size, *[array.strides for array in arrays]
        binding = self._bindings.get((starts, form))
        if binding is None:
            # A copy onto itself is left out, so it matters where a target lies within its source.
            shifts = [
                start - other if np.may_share_memory(source, target) else None
                for source, target, start, other in zip(
                    sources, targets, starts, starts[len(sources) :], strict=False
                )
            ]
            if (key := (form, *shifts)) not in self._recipes:
                _make_room(self._recipes, _KEPT_STRIDES)
                self._recipes[key] = Recipe(self._messages, self._extras, self._spare, arrays)
            _make_room(self._bindings, self._kept)
            binding = self._recipes[key].bind(self._context.comm, starts)
            self._bindings[starts, form] = binding
        return binding

    def free(self) -> None:
        _make_room(self._bindings, 1)
        _make_room(self._recipes, 1)


def _make_room(cache: dict[Hashable, Any], most: int) -> None:
    while len(cache) >= most:
        cache.pop(next(iter(cache))).free()
