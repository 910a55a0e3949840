"""Compiles a program's rewrite and XLA's version, and keeps the one that fits and moves less.

Measuring is what makes "never more traffic than `jax.jit`" and the limits on memory hold for every
program. The search only estimates memory, so it may be squeezed and compiled again.
"""

from __future__ import annotations

import contextlib
import json
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from redist._pass.rewrite.draft import Draft
from redist._pass.search.choices import Choice, repeated
from redist._xla import aborts, mlir
from redist._xla.compiling import Compile, no_xla_warnings, quickly
from redist._xla.figures import Figures
from redist._xla.mlir import Module
from redist.typesys.errors import OverMemory
from redist.typesys.text.printing import format_bytes

STAYS = "The whole program stays with XLA"
# The least share of a program's traffic that is worth saving: it takes code, and time to compile.
_WORTHWHILE = 0.01
# Temporaries that count as no more than XLA's.
_SLACK = 2**20
_ATTEMPTS = 4
# The search's estimate of memory may be a tenth too low, and a second compilation is slow.
_AIM = 0.9
# How many times too high the search's estimate of a stencil's traffic may be.
_MISJUDGED = 2


class Verdict(NamedTuple):
    """The executable to run, and XLA's figures if another program of XLA's was compiled.

    Attributes:
        ideal: what the search chose before memory had a say.
        cramped: whether those choices were given up for lack of memory.
    """

    executable: Any
    planned: bool = False
    xla: Figures | None = None
    note: str | None = None
    ideal: Sequence[Choice] = ()
    cramped: bool = False


class _Version(NamedTuple):
    """A compiled version. Its memory is the same in every process, and 0 if it is not reported."""

    executable: Any
    figures: Figures
    temp_bytes: int
    memory_bytes: int


class _Entrant:
    """A draft whose search has run. `version` is its best rewrite, if one has been compiled."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.search = draft, (search := draft.begin())
        traffic, self.shardys_bytes = search.traffic_bytes(), search.held_bytes().max()
        search.run()
        self.ideal, self.expected = search.chosen, search.traffic_bytes()
        self.is_promising = self.expected < (1 - _WORTHWHILE) * traffic or draft.beats_xla(search)
        self.version: _Version | None = None


class Contest:
    """Use it only while `working_on` the draft's module. `draft` ends as the one that is used."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._limit = draft, draft.options.max_memory_bytes
        planner = draft.options.planner
        # XLA knows no budget, so it is no rival then, and no strategy, so it loses ties.
        self._budgeted = planner.max_temp_bytes is not None
        self._wins_ties = self._budgeted or planner.strategy != "auto"
        self._theirs: _Version | None = None

    def uncontested(self) -> Module:
        """The rewrite, if it is expected to gain, with its memory only estimated."""
        drafts = [self.draft, self.draft.with_halos()] if self.draft.has_stencils else [self.draft]
        ours = min(map(_Entrant, drafts), key=lambda each: each.expected)
        self.draft, squeezed = ours.draft, ours.search.squeeze(self._aim(ours))
        gains = self._wins_ties or ours.is_promising or squeezed
        return self._rewritten(ours) if gains else self.draft.plain

    def run(self, compile: Compile, options: Any, audited: bool) -> Verdict:
        """If XLA's version is likely to be thrown away, it is compiled in a hurry at first."""
        draft, self._compile = self.draft, compile
        first = _Entrant(draft) if draft.moves else None
        hurried = first and (self._wins_ties or first.is_promising)
        note = self._compile_theirs(quickly(options) if hurried else options)
        theirs = self._theirs
        if not first and theirs and self._fits(theirs) and not theirs.figures.traffic_bytes:
            return Verdict(theirs.executable)
        changed = theirs and draft.hold_results(theirs.executable.get_output_shardings() or ())
        first = first if first and not changed else _Entrant(draft)
        would_win = not self._is_beaten(first)
        ours = self._best(first, options)
        cramped = would_win and ours.search.chosen != ours.ideal
        if theirs and hurried and (audited or self._objection(ours)):
            with no_xla_warnings() if audited else contextlib.nullcontext():
                self._theirs = self._compiled(draft.plain, options)
        if not (ours.version or self._rival):  # XLA's version fitted only in a hurry
            ours = self._best(first, options)
        if audited and not ours.version:
            self._rewritten(ours)  # for its list of reshards
        self.draft = ours.draft
        return self._verdict(ours, cramped, note)

    def _verdict(self, ours: _Entrant, cramped: bool, note: str | None) -> Verdict:
        theirs, version = self._theirs, ours.version
        if theirs and (reason := self._objection(ours)):
            if cramped and not version:
                reason = "need more memory to move less"
            cramped |= bool(version and self._saves(ours, version.figures.long_run_bytes))
            note = f"{STAYS}: with these plans it would {reason}."
            note = note if theirs.figures.traffic_bytes else None
            return Verdict(theirs.executable, False, None, note, ours.ideal, cramped)
        assert version is not None
        if not self._fits(version):
            versions = [version, theirs] if theirs and not self._budgeted else [version]
            least = min(each.memory_bytes for each in versions)
            raise OverMemory(self._limit, least, ours.draft.definition)
        xla = theirs and theirs.figures
        return Verdict(version.executable, True, xla, note, ours.ideal, cramped)

    def _compile_theirs(self, options: Any) -> str | None:
        """Returns why XLA has no version, if it has none."""
        if aborts.xla_aborts(self.draft.plain, self.draft.shardings):
            return "XLA by itself aborts the process on this program."
        try:
            with no_xla_warnings():
                self._theirs = self._compiled(self.draft.plain, options)
        except jax.errors.JaxRuntimeError as error:  # as when it would run out of memory
            gist = textwrap.shorten(str(error), 400, placeholder=" ...")
            return f"XLA by itself cannot compile this program: {gist}"
        return None

    def _best(self, first: _Entrant, options: Any) -> _Entrant:
        """Halos fix a stencil's layouts, and may serve only some uses of a padded array. So the
        draft without them is compiled too, unless it is expected to move far more."""

        def rank(ours: _Entrant) -> tuple[float, ...]:
            if (version := ours.version) is None:
                return (math.inf,)
            return max(version.temp_bytes - self._room(version), 0), version.figures.long_run_bytes

        if not first.draft.has_stencils:
            return self._fitted(first, options)
        haloed = self._fitted(_Entrant(first.draft.with_halos()), options)
        if rank(haloed) < (0, first.expected / _MISJUDGED):
            return haloed
        return min(self._fitted(first, options), haloed, key=rank)

    def _fitted(self, ours: _Entrant, options: Any) -> _Entrant:
        """With the first rewrite that has room, or the smallest, unless XLA's is sure to win.

        Making a reshard again in place of keeping it costs traffic, so the first attempt does not.
        """
        search, tried = ours.search, list[_Version]()
        if not self._is_beaten(ours):
            search.squeeze(self._aim(ours))
        while len(tried) < _ATTEMPTS and not self._is_beaten(ours):
            tried.append(new := self._compiled(self._rewritten(ours, bool(tried)), options))
            if new.temp_bytes <= (room := self._room(new)):
                break
            if len(tried) == 1 and any(repeated(ours.draft.graph.edges, search.chosen)):
                continue  # the estimate has not yet had its way
            share = room / max(new.temp_bytes, 1)
            if not search.squeeze(0.98 * share * search.held_bytes().max()):
                break
        ours.version = min(tried, key=lambda version: version.memory_bytes, default=None)
        return ours

    def _aim(self, ours: _Entrant) -> float:
        """What the search's estimate of the temporaries should come to."""
        if self._limit is not None:
            return _AIM * (self._limit - ours.draft.ends_bytes)
        xlas = self._theirs.temp_bytes if self._theirs else 0
        return float(max(ours.shardys_bytes + _SLACK, _AIM * xlas))

    def _room(self, version: _Version) -> float:
        """What its temporaries may take."""
        if self._limit is not None:
            return self._limit - (version.memory_bytes - version.temp_bytes)
        return self._theirs.temp_bytes + _SLACK if self._theirs else math.inf

    def _rewritten(self, ours: _Entrant, frugal: bool = False) -> Module:
        return ours.draft.rewritten(ours.search, self._wins_ties, frugal)

    def _compiled(self, module: Module, options: Any) -> _Version:
        """Tuning on real devices may leave each process with other temporaries."""
        executable, agree = self._compile(module, options), self.draft.target.agree
        figures = Figures.of_executable(executable)
        memory = json.dumps([figures.temp_bytes or 0, figures.memory_bytes or 0])
        memory = agree(lambda: (mlir.outline(module), options.env_option_overrides), memory)
        return _Version(executable, figures, *json.loads(memory))

    def _fits(self, version: _Version) -> bool:
        return self._limit is None or version.memory_bytes <= self._limit

    @property
    def _rival(self) -> _Version | None:
        """XLA's version, if it may run."""
        theirs = self._theirs
        return theirs if theirs and self._fits(theirs) and not self._budgeted else None

    def _is_beaten(self, ours: _Entrant) -> bool:
        """Whether XLA's version would win against the search's present choices."""
        return bool(self._rival) and not self._saves(ours, ours.search.traffic_bytes())

    def _saves(self, ours: _Entrant, traffic: float) -> bool:
        most = self._rival.figures.long_run_bytes if self._rival else math.inf
        if self._wins_ties:
            return traffic <= most
        return traffic + ours.search.kernels_cost() < (1 - _WORTHWHILE) * most

    def _objection(self, ours: _Entrant) -> str | None:
        """If XLA's version is the one to run, what the rewrite would do."""
        if not self._rival:
            return None
        if (version := ours.version) is None:
            return "move about as much"
        if not self._saves(ours, version.figures.long_run_bytes):
            return f"move {format_bytes(version.figures.traffic_bytes)}"
        if version.temp_bytes > self._room(version):
            return f"take {format_bytes(version.temp_bytes)} of temporaries"
        return None
