"""Machines as the cost model sees them."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from redist.synthesis.platforms.tpu import Torus
from redist.synthesis.problem import prime_subaxes
from redist.typesys import Mesh, RedistError, SubAxis
from redist.typesys.errors import sequence, show
from redist.typesys.subaxes import refine

Hosts = tuple[tuple[Hashable, ...], tuple[Hashable, ...]]  # by position, in the source and target


class Link(NamedTuple):
    bytes_per_second: float
    latency_seconds: float


class Preset(NamedTuple):
    """Figures for one kind of machine. They rank plans; `redist.tune` measures."""

    kind: Literal["cpu", "accelerator", "mpi"]  # whose local copies to count
    link: Link  # between devices of one host
    network: Link  # between hosts
    copy_bytes_per_second: float  # a local copy
    scratch_bytes: int | None  # temporaries up to this size stay in cache; None for no such size
    exchange_messages: int  # `auto` weighs an exchange only up to this many messages in all


PRESETS = {
    # Twice this scratch was as quick, and four times it took 8% longer.
    "cpu": Preset("cpu", Link(10e9, 150e-6), Link(0.5e9, 500e-6), 1.6e9, 5 * 2**18, 2**12),
    # An H100, from XLA's tables: docs/internals/planner.md has the fit.
    "gpu": Preset("accelerator", Link(268e9, 18e-6), Link(24e9, 82e-6), 1676e9, None, 2**12),
    "tpu": Preset("accelerator", Link(90e9, 5e-6), Link(6e9, 50e-6), 600e9, None, 2**12),
    # A node's ranks share its network card.
    "mpi": Preset("mpi", Link(6e9, 2e-6), Link(0.25e9, 20e-6), 6e9, 2**23, 2**20),
}


@dataclass(frozen=True, init=False)
class Topology:
    """The speed of the links along each mesh axis. Plans minimise the time that this predicts.

    Args:
        links: for an axis name, `(bytes_per_second, latency_seconds)`, as one device sees them.
            An axis that is left out has the usual link of the platform.

    A message goes at the speed of the slowest axis on which its two devices differ.

    >>> Topology({"node": (12.5e9, 20e-6), "gpu": (300e9, 5e-6)})
    Topology({'gpu': (300000000000.0, 5e-06), 'node': (12500000000.0, 2e-05)})
    """

    _links: tuple[tuple[str, Link], ...]

    def __init__(self, links: Mapping[str, tuple[float, float]]) -> None:
        if not isinstance(links, Mapping) or not all(isinstance(axis, str) for axis in links):
            raise RedistError(
                "a topology maps axis names to (bytes_per_second, latency_seconds), got "
                f"{show(links)}"
            )
        checked = tuple((axis, _link(axis, links[axis])) for axis in sorted(links))
        object.__setattr__(self, "_links", checked)

    def __repr__(self) -> str:
        return f"Topology({ {axis: tuple(link) for axis, link in self._links} })"


def _link(axis: str, pair: Any) -> Link:
    figures = sequence(pair, f"the link of axis {show(axis)}", "(12.5e9, 20e-6)")
    finite = len(figures) == 2 and all(isinstance(n, numbers.Real) and n < 1e300 for n in figures)
    if finite and figures[0] > 0 and figures[1] >= 0:
        return Link(*map(float, figures))
    raise RedistError(
        f"the link of axis {show(axis)} must be (bytes_per_second, latency_seconds), finite, the "
        f"first above 0 and the second at least 0; got {show(pair)}"
    )


class Machine(NamedTuple):
    """A preset with a link for every sub-axis of one mesh."""

    preset: Preset
    links: tuple[tuple[SubAxis, Link], ...]  # the slowest first
    torus: Torus | None = None
    bridge: "Bridge | None" = None

    @classmethod
    def of(
        cls,
        preset: Preset,
        topology: Topology | None,
        remote: Sequence[SubAxis],
        mesh: Mesh,
        other: Mesh,
    ) -> "Machine":
        """`topology` may name axes of either mesh; `remote` sub-axes lead to another host."""
        named = dict(topology._links) if topology else {}
        for axis in named.keys() - mesh.subaxes.keys() - other.subaxes.keys():
            raise RedistError(
                f"topology names the axis {show(axis)}, but the mesh has {show(mesh.shape)}"
            )
        links = [
            (part, named.get(axis) or (preset.network if part in remote else preset.link))
            for axis, subaxis in mesh.subaxes.items()
            for part in (prime_subaxes(refine([subaxis], remote)) if remote else [subaxis])
            if part.size > 1
        ]
        if mesh.order == other.order:
            links += [
                (f, named[a])
                for a, f in other.subaxes.items()
                if a in named and a not in mesh.subaxes
            ]
        return cls(preset, tuple(sorted(links, key=lambda pair: _slowness(pair[1]))))

    def bridged(self, target: "Machine", src: Mesh, mesh: Mesh, hosts: Hosts | None) -> "Machine":
        """With the way to a `target` on another `mesh`, unless that is known to be quick.

        Without `hosts`, only a device that `src` lacks is taken to be on another host.
        """
        apart = len({*hosts[0], *hosts[1]}) > 1 if hosts else any(d not in src for d in mesh.order)
        between = self.preset.network if apart else self.preset.link
        link = min(between, self.slowest, target.slowest, key=_slowness)
        if link == self.preset.link:
            return self
        return self._replace(bridge=Bridge(link, target, mesh, hosts if apart else None))

    @property
    def uniform(self) -> bool:
        return len({link for _, link in self.links}) <= 1

    @property
    def slowest(self) -> Link:
        return self.links[0][1] if self.links else self.preset.link

    def slower_than_fastest(self) -> list[tuple[SubAxis, ...]]:
        """For each speed but the highest, the sub-axes whose links are no faster than that."""
        speeds = sorted({_slowness(link) for _, link in self.links})
        return [tuple(a for a, link in self.links if _slowness(link) <= s) for s in speeds[:-1]]


class Bridge(NamedTuple):
    """One slow `link` that all messages to another `mesh` share, unless they stay on their host."""

    link: Link
    target: Machine
    mesh: Mesh
    hosts: Hosts | None


def _slowness(link: Link) -> tuple[float, float]:
    return link.bytes_per_second, -link.latency_seconds


def remote_subaxes(mesh: Mesh, hosts: Sequence[Hashable]) -> tuple[SubAxis, ...]:
    """The prime sub-axes along which some device's neighbour is on another host."""
    if len(hosts) != mesh.size:
        raise RedistError(f"hosts must name one host for each of {mesh.size} devices")
    number = {host: n for n, host in enumerate(dict.fromkeys(hosts))}
    if len(number) == 1:
        return ()
    host = np.array([number[name] for name in hosts])
    run = int(np.gcd.reduce(np.flatnonzero(np.diff(host)) + 1))  # as in 3 hosts of 8 on one axis
    primes = prime_subaxes(refine(mesh.subaxes.values(), [SubAxis(1, run)]))
    grid = host.reshape([a.size for a in primes])
    return tuple(a for axis, a in enumerate(primes) if np.diff(grid, axis=axis).any())
