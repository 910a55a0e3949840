"""Find the fastest of several candidates from as few timings as will do.

After each round the candidates are sorted into promising, uncertain and poor, as HyperDrive
sorts training runs (Rasley et al., Middleware 2017). The poor are dropped, the promising are
timed in every round, and the uncertain in every second one.

The race reads no clock and has no randomness: processes that feed it the same samples make the
same calls in the same order, and get the same winner.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from statistics import fmean, median

TOLERANCE = 0.03  # candidates this close to each other are not worth telling apart
CONFIDENCE = 2.0  # in standard errors
MAX_ROUNDS = 30
_MEAN_SAMPLES = 6  # for each candidate; the few that stay in the race get most of them
_MIN_ROUNDS = 3  # a leader must show that it was not lucky
_PRIOR_NOISE = 0.15  # the spread of a log time, until it has been measured
_PRIOR_WEIGHT = 3  # in samples


class Standing(Enum):
    PROMISING = "promising"
    UNCERTAIN = "uncertain"
    POOR = "poor"


@dataclass
class Candidate:
    """A candidate in the race. Timing noise is multiplicative, so times are kept as logarithms."""

    index: int
    log_times: list[float] = field(default_factory=list)
    standing: Standing = Standing.UNCERTAIN

    @property
    def estimate(self) -> float:
        """A mean without the slowest quarter, since a disturbance only ever slows a run down."""
        return fmean(sorted(self.log_times)[: max(1, 3 * len(self.log_times) // 4)])


def race(
    count: int,
    sample: Callable[[int], float],
    report: Callable[[list[Candidate]], None] = lambda candidates: None,
) -> int:
    """The index of the fastest of `count` candidates, where `sample(index)` times one once."""
    candidates = [Candidate(index) for index in range(count)]
    leader = candidates[0]
    for round_ in range(MAX_ROUNDS if count > 1 else 0):
        for candidate in candidates:
            if _is_due(candidate, round_):
                candidate.log_times.append(math.log(max(sample(candidate.index), 1e-9)))
                report(candidates)
        leader = _sort(candidates)
        report(candidates)
        alone = sum(candidate.standing is not Standing.POOR for candidate in candidates) == 1
        spent = sum(len(candidate.log_times) for candidate in candidates) >= count * _MEAN_SAMPLES
        if (alone or spent) and len(leader.log_times) >= _MIN_ROUNDS:
            break
    return leader.index


def _is_due(candidate: Candidate, round_: int) -> bool:
    if candidate.standing is Standing.UNCERTAIN:
        return round_ == 0 or round_ % 2 == 1
    return candidate.standing is Standing.PROMISING


def _sort(candidates: list[Candidate]) -> Candidate:
    """Give each candidate its standing, and return the leader.

    Poor means: unlikely to beat the leader by more than the tolerance. That is decided afresh in
    each round, so a candidate that lost to a leader's lucky sample comes back.
    """
    leader = min(candidates, key=lambda candidate: candidate.estimate)
    noise = _noise(candidates)
    for candidate in candidates:
        error = noise * math.sqrt(1 / len(candidate.log_times) + 1 / len(leader.log_times))
        behind = candidate.estimate - leader.estimate
        if candidate is not leader and behind + TOLERANCE > CONFIDENCE * error:
            candidate.standing = Standing.POOR
        elif behind <= error / 2:
            candidate.standing = Standing.PROMISING
        else:
            candidate.standing = Standing.UNCERTAIN
    return leader


def _noise(candidates: list[Candidate]) -> float:
    """The standard deviation of a log time, from successive samples, ignoring outliers."""
    steps = [
        abs(after - before)
        for candidate in candidates
        for before, after in zip(candidate.log_times, candidate.log_times[1:], strict=False)
    ]
    # For normal noise, the median step between two samples is 0.954 standard deviations.
    return median([step / 0.954 for step in steps] + [_PRIOR_NOISE] * _PRIOR_WEIGHT)
