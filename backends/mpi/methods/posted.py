"""The method "datatypes": one message to each peer, and all of them posted at once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from redist.backends.host import strided
from redist.backends.host.copy import Array
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.halos import Extras
from redist.backends.mpi.handles import Handles, free_before_finalize
from redist.backends.mpi.messages import Message, Messages
from redist.backends.mpi.methods.binding import MOST_BOXES, Binding, Packing, Recipe
from redist.backends.mpi.tiles import address

KEPT_BINDINGS = 16  # solvers take a few arrays in turn, and new ones come at the same few addresses
_KEPT_STRIDES = 8


class Posted:
    """Runs a rank's messages for any number of fields. It packs what fits a call's scratch."""

    def __init__(
        self,
        context: Context,
        messages: Messages,
        extras: Extras,
        packing: Packing,
        spare: int,
        owner: Handles,
        kept: int = KEPT_BINDINGS,
    ) -> None:
        sends, receives, (old, new) = messages
        if strided.count(old) > MOST_BOXES:
            sends = [*sends, Message(0, context.rank, old)]
            messages = Messages(sends, [*receives, Message(0, context.rank, new)], ((), ()))
        self._context, self._messages, self._packing = context, messages, packing
        self._extras, self._spare, self._kept = extras, spare, kept
        self.at_once = extras.nbytes <= extras.piece  # or addends take turns in the inbox
        self._recipes: dict[Hashable, Recipe] = {}
        self._bindings: dict[Hashable, Binding] = {}
        owner.own(self)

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
                free_before_finalize(self)
                _make_room(self._recipes, _KEPT_STRIDES)
                how = self._messages, self._extras, self._packing, self._spare
                self._recipes[key] = Recipe(*how, arrays)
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
