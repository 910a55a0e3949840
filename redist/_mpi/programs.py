"""What the calls on one communicator share: its topology, and its cache of programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from redist.backends.mpi.comm import Context
from redist.synthesis import Options
from redist.typesys import Mesh

_Program = TypeVar("_Program")

# For each communicator. A program holds handles but no buffers, and MPICH has 2,048 communicators.
CACHED_PROGRAMS = 64


def options_on(options: Options, src: Mesh, dst: Mesh, context: Context) -> Options:
    """`options` with the topology that follows from which ranks share a node."""
    hosts, beyond = ([context.hosts[rank] for rank in mesh.order] for mesh in (src, dst))
    return options.on("mpi", src, hosts, beyond=[] if src.same_devices(dst) else beyond)


def cached(context: Context, key: Hashable, make: Callable[[], _Program]) -> _Program:
    """The context keeps the most recently used programs. Ranks must agree on the key."""
    program: _Program | None = context.cache.pop(key, None)
    if program is None:
        if len(context.cache) >= CACHED_PROGRAMS:
            context.cache.pop(next(iter(context.cache))).free()
        program = make()
    context.cache[key] = program
    return program
