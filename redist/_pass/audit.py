"""Reads the figures of compiled programs, and makes a report of them."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from jax.errors import JaxRuntimeError

from redist._pass import hlo
from redist._pass.frames import Frame, Stack
from redist._pass.hlo_parts import parts
from redist._pass.hlo_sources import Sources
from redist._pass.hlo_waste import Waste
from redist._report.report import Report
from redist._report.rows import Collective, Reshard


@dataclass(frozen=True, eq=False)
class Figures:
    """A back end may show no text, and report no temporaries."""

    text: str | None
    temp_bytes: int | None

    @classmethod
    def of(cls, compiled: Any) -> Figures:
        memory = compiled.memory_analysis()
        return cls(compiled.as_text(), None if memory is None else memory.temp_size_in_bytes)

    @classmethod
    def of_executable(cls, executable: Any) -> Figures:
        """Of one that JAX has not wrapped."""
        text = temp_bytes = None
        with contextlib.suppress(JaxRuntimeError):
            text = compiled_text(executable)
        with contextlib.suppress(JaxRuntimeError):
            temp_bytes = executable.get_compiled_memory_stats().temp_size_in_bytes
        return cls(text, temp_bytes)

    @property
    def traffic_bytes(self) -> int:
        return max(self._traffic.received)

    @property
    def doubts(self) -> tuple[str, ...]:
        silent = self.temp_bytes is None
        return self._traffic.doubts + ("this back end reports no temporaries",) * silent

    def collectives(self, definition: str, causes: Mapping[str, Stack]) -> tuple[Collective, ...]:
        """One that serves no line of the user's gets `definition`."""
        busiest = self._traffic.received.index(self.traffic_bytes)
        sources, waste, rows = Sources(self.text or "", causes), Waste(), []
        for each in self._traffic.collectives:
            shares: defaultdict[tuple[Frame | None, bool], float] = defaultdict(float)
            for part in parts(each):
                shares[sources.blame(each, part), waste.is_in(each, part)] += part.share
            count, size = each.count * bool(each.counted[busiest]), each.received[busiest]
            ends = [0, *(round(size * share) for share in accumulate(shares.values()))]
            for (frame, wasteful), (low, high) in zip(shares, pairwise(ends), strict=True):
                source = (frame.function, frame.code) if frame else ("", "")
                row = each.kind, high - low, count, str(frame or definition), wasteful
                rows.append(Collective(*row, *source))
        return tuple(rows)

    @functools.cached_property
    def _traffic(self) -> hlo.Traffic:
        if self.text:
            return hlo.read(self.text)
        return hlo.Traffic(
            (0,), [], ("this back end shows no compiled code, so traffic counts as 0",)
        )


def compiled_text(executable: Any) -> str:
    return "\n\n".join(module.to_string() for module in executable.hlo_modules())


def report(
    reshards: tuple[Reshard, ...],
    notes: tuple[str, ...],
    ours: Figures,
    xla: Figures | None,
    definition: str,
    causes: Mapping[str, Stack],
) -> Report:
    doubts = dict.fromkeys(ours.doubts + (xla.doubts if xla else ()))
    notes += tuple(f"The totals are not exact: {doubt}." for doubt in doubts)
    rows = ours.collectives(definition, causes)
    return Report(
        reshards,
        notes,
        ours.traffic_bytes,
        ours.temp_bytes,
        xla.traffic_bytes if xla else None,
        xla.temp_bytes if xla else None,
        not doubts,
        rows,
        rows if xla is ours else xla.collectives(definition, causes) if xla else (),
    )
