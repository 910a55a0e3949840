"""What the calls on one communicator share: its topology, dtypes, and a cache of programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context
from redist.synthesis import Options
from redist.typesys import Mesh
from redist.typesys.dtypes import DType

_Program = TypeVar("_Program")

# For each communicator. A program holds handles but no buffers, and MPICH has 2,048 communicators.
CACHED_PROGRAMS = 64


def options_on(options: Options, src: Mesh, dst: Mesh, context: Context) -> Options:
    """`options` with the topology that follows from which ranks share a node."""
    hosts, beyond = ([context.hosts[rank] for rank in mesh.order] for mesh in (src, dst))
    return options.on("mpi", src, hosts, beyond=[] if src.same_devices(dst) else beyond)


def shared_dtypes(
    own: Mapping[str, tuple[Mesh, DType | None]], agreement: Agreement
) -> list[DType | None]:
    """The dtype of the source at each path. A rank outside its mesh is told that of the first."""
    types = [dtype for _, dtype in own.values()]
    roots = {mesh.order[0] for mesh, _ in own.values() if mesh.size < agreement.comm.size}
    told = {root: agreement.broadcast(types, root) for root in sorted(roots)}
    for number, (path, (mesh, dtype)) in enumerate(own.items()):
        types[number] = told[mesh.order[0]][number] if dtype is None else dtype
        agreement.state(f"the dtype of x{path}", types[number])
    return types


def cached(context: Context, key: Hashable, make: Callable[[], _Program]) -> _Program:
    """The context keeps the most recently used programs. Ranks must agree on the key."""
    program: _Program | None = context.cache.pop(key, None)
    if program is None:
        if len(context.cache) >= CACHED_PROGRAMS:
            context.cache.pop(next(iter(context.cache))).free()
        program = make()
    context.cache[key] = program
    return program
