"""The planner's options, checked once."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redist.synthesis.platforms.tpu import Torus
from redist.synthesis.topology import PRESETS, Hosts, Machine, Topology, remote_subaxes
from redist.typesys import Mesh, RedistError, SubAxis, in_place, memory
from redist.typesys.chunks import Buffers
from redist.typesys.errors import show

NAMES = ("strategy", "max_temp_bytes", "topology")
STRATEGIES = ("auto", "collectives", "exchange", "direct", "in_place")
OPS = ("copy", "add")

_BUFFERS = {"cpu": memory.XLA_CPU, "accelerator": memory.ACCELERATOR, "mpi": memory.MPI_AND_PACKING}


@dataclass(frozen=True)
class Options:
    """What the user asked for, and what a front end knows of the machine."""

    strategy: str = "auto"
    max_temp_bytes: int | None = None
    topology: str | Topology | None = None
    platform: str = "cpu"
    remote: tuple[SubAxis, ...] = ()  # the sub-axes of the source's mesh that lead to another host
    coords: tuple[tuple[int, ...], ...] = ()  # of its chips, on a torus
    portable: bool = False  # whether the plan may come to run on another platform
    frugal: bool = False  # whether traffic goes before time
    hosts: Hosts | None = None  # if they are known, and the target has other devices
    op: str = "copy"  # not among the `NAMES`, which the pass takes too

    @classmethod
    def parse(cls, op: Any = "copy", **options: Any) -> "Options":
        check_names(options, NAMES)
        if not _among(op, OPS):
            raise RedistError(f"op must be one of {show(OPS)}, got {show(op)}")
        strategy, topology = options.get("strategy", "auto"), options.get("topology")
        if not _among(strategy, STRATEGIES):
            raise RedistError(f"strategy must be one of {show(STRATEGIES)}, got {show(strategy)}")
        if not (topology is None or isinstance(topology, Topology) or _among(topology, PRESETS)):
            raise RedistError(
                f"topology must be a redist.Topology or one of {show(tuple(PRESETS))}, got "
                f"{show(topology)}"
            )
        budget = in_bytes(options.get("max_temp_bytes"), "max_temp_bytes")
        return cls(strategy, budget, topology, op=op)

    def __str__(self) -> str:
        """As the user wrote them."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in NAMES)

    def on(
        self,
        preset: str,
        mesh: Mesh,
        hosts: Sequence[Hashable] | None = None,
        coords: Sequence[Sequence[int]] = (),
        beyond: Sequence[Hashable] = (),
    ) -> "Options":
        """These options on a platform, with the host and the chip at each position of `mesh`.

        A target on other devices has the hosts `beyond`.
        """
        return replace(
            self,
            platform=preset,
            remote=remote_subaxes(mesh, hosts) if hosts else (),
            coords=tuple(map(tuple, coords)),
            hosts=(tuple(hosts), tuple(beyond)) if hosts and beyond else None,
        )

    @property
    def direct(self) -> bool:
        return self.strategy == "direct"

    @property
    def in_place(self) -> bool:
        return self.strategy == "in_place"

    def not_in_place(self, what: str) -> "Options":
        if self.in_place:
            raise in_place.refusal(f"excludes {what}; call redistribute with it on its own")
        return self

    @property
    def steps(self) -> str:
        """The strategy that finds the steps. "direct" is an exchange with another schedule."""
        return "exchange" if self.direct else self.strategy

    @property
    def buffers(self) -> Buffers:
        """Those that the budget is for: the platform's, whatever the topology."""
        return memory.ANYWHERE if self.portable else _BUFFERS[PRESETS[self.platform].kind]

    def machine(self, src: Mesh, dst: Mesh) -> Machine:
        machine = self._within(src, dst, self.remote)
        if self.coords and self.topology is None:
            machine = machine._replace(torus=Torus(src, self.coords))
        if src.same_devices(dst):
            return machine
        remote = remote_subaxes(dst, self.hosts[1]) if self.hosts else ()
        return machine.bridged(self._within(dst, src, remote), src, dst, self.hosts)

    def _within(self, mesh: Mesh, other: Mesh, remote: Sequence[SubAxis]) -> Machine:
        """A preset's name makes the links of a mesh alike, whatever is known of its devices."""
        if isinstance(self.topology, str):
            return Machine.of(PRESETS[self.topology], None, (), mesh, other)
        return Machine.of(PRESETS[self.platform], self.topology, remote, mesh, other)


def _among(value: object, names: Any) -> bool:
    return isinstance(value, str) and value in names


def check_names(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise RedistError(f"unknown option {show(name)}; the options are {', '.join(known)}")


def in_bytes(value: Any, name: str) -> int | None:
    if value is None or (isinstance(value, float | np.floating) and value == math.inf):
        return None
    number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(
        value, bool
    )
    if not (number and value >= 0):
        raise RedistError(f"{name} must be a number of bytes such as 64 * 2**20, got {show(value)}")
    return int(value)


_DEFAULTS = Options()


def checked_options(
    plan: object, donate: object, options: dict[str, Any], via: object = None
) -> Options:
    if not isinstance(donate, bool):
        raise RedistError(f"donate must be True or False, got {show(donate)}")
    if not options:
        return _DEFAULTS
    chosen = Options.parse(**options)
    if via is not None:
        chosen.not_in_place("via=")
    if via is not None and chosen.op == "add":
        raise RedistError(
            "op='add' excludes via=; add into a layout without ghost cells first, and pass that "
            "result to a second call with via"
        )
    if plan is not None:
        raise RedistError(
            f"plan= runs a plan as it is, so it excludes the options {show(options)}; pass them to "
            "redist.plan instead"
        )
    return chosen
