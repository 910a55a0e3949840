"""Compiles a program's rewrite and XLA's version, and keeps the one that fits and moves less.

Measuring is what makes "never more traffic than `jax.jit`" and the limits on memory hold for every
program. The search only estimates memory, so it may be squeezed and compiled again.
"""

from __future__ import annotations

import contextlib
import copy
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


class Contest:
    """Use it only while `working_on` the draft's module. `draft` ends as the one that is used."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._limit = draft, draft.options.max_memory_bytes
        planner = draft.options.planner
        # XLA knows no budget, so it is no rival then, and no strategy, so it loses ties.
        self._budgeted = planner.max_temp_bytes is not None
        self._wins_ties = self._budgeted or planner.strategy != "auto"

    def _begin(self) -> None:
        search = self._search = self.draft.begin()
        traffic, self._shardys_bytes = search.traffic_bytes(), search.held_bytes().max()
        search.run()
        self._ideal, self._expected = search.chosen, search.traffic_bytes()
        saves = self._expected < (1 - _WORTHWHILE) * traffic
        self._promising = self._wins_ties or saves or self.draft.beats_xla(search)

    def uncontested(self) -> Module:
        """The rewrite, if it is expected to gain, with its memory only estimated."""
        self._begin()
        if (other := self._with_halos()) and other._expected < self._expected:
            self._adopt(other)
        squeezed = self._search.squeeze(self._aim(None))
        return self._rewritten() if self._promising or squeezed else self.draft.plain

    def run(self, compile: Compile, options: Any, audited: bool) -> Verdict:
        """If XLA's version is likely to be thrown away, it is compiled in a hurry at first."""
        draft, self._compile = self.draft, compile
        if draft.moves:
            self._begin()
        hurried = draft.moves and self._promising
        theirs, note = self._xlas(quickly(options) if hurried else options)
        if not draft.moves:
            if theirs and self._fits(theirs) and not theirs.figures.traffic_bytes:
                return Verdict(theirs.executable)
            self._begin()
        if theirs and draft.hold_results(theirs.executable.get_output_shardings() or ()):
            self._begin()
        would_win = not self._is_beaten(theirs)
        ours, ideal = self._best_of_drafts(options, theirs), self._ideal
        cramped = would_win and self._search.chosen != ideal
        if theirs and hurried and (audited or self._prevails(theirs, ours)):
            with no_xla_warnings() if audited else contextlib.nullcontext():
                theirs = self._compiled(draft.plain, options)
        if theirs and (reason := self._prevails(theirs, ours)):
            if audited and not ours:
                self._rewritten()  # for its list of reshards
            if cramped and not ours:
                reason = "need more memory to move less"
            cramped |= bool(ours and self._saves(ours.figures.long_run_bytes, theirs))
            note = f"{STAYS}: with these plans it would {reason}."
            note = note if theirs.figures.traffic_bytes else None
            return Verdict(theirs.executable, False, None, note, ideal, cramped)
        ours = ours or self._best_of_drafts(options, None)
        assert ours is not None
        if not self._fits(ours):
            versions = [ours, theirs] if theirs and not self._budgeted else [ours]
            raise OverMemory(self._limit, min(e.memory_bytes for e in versions), draft.definition)
        xla = theirs and theirs.figures
        return Verdict(ours.executable, True, xla, note, self._ideal, cramped)

    def _xlas(self, options: Any) -> tuple[_Version | None, str | None]:
        """XLA's version, or why there is none."""
        if aborts.xla_aborts(self.draft.plain, self.draft.shardings):
            return None, "XLA by itself aborts the process on this program."
        try:
            with no_xla_warnings():
                return self._compiled(self.draft.plain, options), None
        except jax.errors.JaxRuntimeError as error:  # as when it would run out of memory
            gist = textwrap.shorten(str(error), 400, placeholder=" ...")
            return None, f"XLA by itself cannot compile this program: {gist}"

    def _with_halos(self) -> Contest | None:
        if not self.draft.has_stencils:
            return None
        other = copy.copy(self)
        other.draft = self.draft.with_halos()
        other._begin()
        return other

    def _adopt(self, other: Contest) -> None:
        vars(self).update(vars(other))

    def _best_of_drafts(self, options: Any, theirs: _Version | None) -> _Version | None:
        """Halos fix a stencil's layouts, and may serve only some uses of a padded array. So the
        draft without them is compiled too, unless it is expected to move far more."""

        def rank(version: _Version | None) -> tuple[float, ...]:
            if version is None:
                return (math.inf,)
            excess = max(version.temp_bytes - self._room(version, theirs), 0)
            return excess, version.figures.long_run_bytes

        other = self._with_halos()
        if not (other and (haloed := other._best(options, theirs))):
            return self._best(options, theirs)
        if rank(haloed) >= (0, self._expected / _MISJUDGED):
            ours = self._best(options, theirs)
            if rank(ours) <= rank(haloed):
                return ours
        self._adopt(other)
        return haloed

    def _best(self, options: Any, theirs: _Version | None) -> _Version | None:
        """The first rewrite with room enough, or the smallest. None if XLA's is sure to win.

        Making a reshard again in place of keeping it costs traffic, so the first attempt does not.
        """
        search, tried = self._search, list[_Version]()
        if not self._is_beaten(theirs):
            search.squeeze(self._aim(theirs))
        while len(tried) < _ATTEMPTS and not self._is_beaten(theirs):
            tried.append(ours := self._compiled(self._rewritten(frugal=bool(tried)), options))
            if ours.temp_bytes <= (room := self._room(ours, theirs)):
                break
            if len(tried) == 1 and any(repeated(self.draft.graph.edges, search.chosen)):
                continue  # the estimate has not yet had its way
            share = room / max(ours.temp_bytes, 1)
            if not search.squeeze(0.98 * share * search.held_bytes().max()):
                break
        return min(tried, key=lambda version: version.memory_bytes, default=None)

    def _aim(self, theirs: _Version | None) -> float:
        """What the search's estimate of the temporaries should come to."""
        if self._limit is not None:
            return _AIM * (self._limit - self.draft.ends_bytes)
        return float(max(self._shardys_bytes + _SLACK, _AIM * theirs.temp_bytes if theirs else 0))

    def _room(self, ours: _Version, theirs: _Version | None) -> float:
        """What the temporaries may take."""
        if self._limit is not None:
            return self._limit - (ours.memory_bytes - ours.temp_bytes)
        return theirs.temp_bytes + _SLACK if theirs else math.inf

    def _rewritten(self, frugal: bool = False) -> Module:
        return self.draft.rewritten(self._search, self._wins_ties, frugal)

    def _compiled(self, module: Module, options: Any) -> _Version:
        """Tuning on real devices may leave each process with other temporaries."""
        executable, agree = self._compile(module, options), self.draft.target.agree
        figures = Figures.of_executable(executable)
        memory = json.dumps([figures.temp_bytes or 0, figures.memory_bytes or 0])
        memory = agree(lambda: (mlir.outline(module), options.env_option_overrides), memory)
        return _Version(executable, figures, *json.loads(memory))

    def _fits(self, version: _Version) -> bool:
        return self._limit is None or version.memory_bytes <= self._limit

    def _is_rival(self, theirs: _Version) -> bool:
        return self._fits(theirs) and not self._budgeted

    def _is_beaten(self, theirs: _Version | None) -> bool:
        """Whether XLA's version would win against the search's present choices."""
        if not (theirs and self._is_rival(theirs)):
            return False
        return not self._saves(self._search.traffic_bytes(), theirs)

    def _saves(self, traffic: float, theirs: _Version) -> bool:
        most = theirs.figures.long_run_bytes
        if self._wins_ties:
            return traffic <= most
        return traffic + self._search.kernels_cost() < (1 - _WORTHWHILE) * most

    def _prevails(self, theirs: _Version, ours: _Version | None) -> str | None:
        """If XLA's version is the one to run, what the rewrite would do."""
        if not self._is_rival(theirs):
            return None
        if ours is None:
            return "move about as much"
        if not self._saves(ours.figures.long_run_bytes, theirs):
            return f"move {format_bytes(ours.figures.traffic_bytes)}"
        if ours.temp_bytes > self._room(ours, theirs):
            return f"take {format_bytes(ours.temp_bytes)} of temporaries"
        return None
