"""The cheap search for a plan without a permute, and a bound that tells when to look no further.

Without a permute every factor has to end in its own place. A dimension is a stack, so whatever
lies above the factors that both ends begin with, its *tail*, has to leave or to arrive.
"""

import math
from fractions import Fraction

from redist.synthesis.problem import Problem, Segments, Stacks, prime_digits, tails
from redist.typesys import factors as digits
from redist.typesys.factors import Factors


def search(problem: Problem, segments: Segments) -> list[Stacks] | None:
    """The stages of a plan with one all-to-all at most. If there is one, nothing is cheaper.

    A new factor that belongs above one that arrives by the all-to-all has to travel with it, so
    it is first sliced onto a dimension that gives. Seen from the target, the same holds for an
    old factor, which waits for the gather on a dimension that takes. Nothing else moves.
    """
    src, dst = (tuple(map(prime_digits, end)) for end in segments[:2])
    leaving, arriving = tails(src, dst)
    if any(map(all, zip(leaving, arriving, strict=True))):
        return None
    moving = set(sum(leaving, ())) & set(sum(arriving, ()))
    sliced, riders_in = _in_place(src, arriving, moving)
    gathered, riders_out = _in_place(dst, leaving, moving)
    gives = [bool(moving.intersection(tail)) for tail in leaving]
    takes = [bool(moving.intersection(tail)) for tail in arriving]
    if _park(riders_in, sliced, problem, gives, takes) and _park(
        riders_out, gathered, problem, takes, gives
    ):
        return [src, tuple(sliced), tuple(gathered), dst]
    return None


def _in_place(
    end: Stacks, others: Stacks, moving: set[digits.Factor]
) -> tuple[list[Factors], Factors]:
    """`end` with the other end's tails up to their first moving factor, and the riders above."""
    stacks: list[Factors] = []
    riders: Factors = ()
    for dim, tail in zip(end, others, strict=True):
        below = next((i for i, factor in enumerate(tail) if factor in moving), len(tail))
        stacks.append(dim + tail[:below])
        riders += tuple(factor for factor in tail[below:] if factor not in moving)
    return stacks, riders


def _park(
    riders: Factors, stacks: list[Factors], problem: Problem, ours: list[bool], theirs: list[bool]
) -> bool:
    """Put each rider on a dimension with room that is, or can become, one of `ours`."""
    for rider in riders:
        fits = [
            d
            for d, room in enumerate(problem.room)
            if not theirs[d] and room % (digits.size(stacks[d]) * rider.size) == 0
        ]
        if not fits:
            return False
        d = max(fits, key=ours.__getitem__)
        stacks[d] += (rider,)
        ours[d] = True
    return True


def floor(problem: Problem, segments: Segments) -> Fraction:
    """No plan without a permute receives less.

    A dimension with a tail at both ends gives in one all-to-all and takes in a later one. With k
    all-to-alls over groups of n_i on tiles of t, a device receives the target tile plus
    t (k - 1 - sum 1/n_i), and the tails bound the n_i from below.
    """
    leaving, arriving = tails(segments.src, segments.dst)
    both = [d for d, pair in enumerate(zip(leaving, arriving, strict=True)) if all(pair)]
    if not both:
        return Fraction(0)
    first, second = ({f for d in both for f in side[d]} for side in (leaving, arriving))
    others = (set(sum(leaving, ())) & set(sum(arriving, ()))) - first - second
    small, large = sorted((digits.size(first), digits.size(second)))
    large *= digits.size(others)
    two = 1 - Fraction(1, small) - Fraction(1, large)
    three = 1 - min(Fraction(4, small * large), Fraction(1, 2))  # groups of 2, 2 and all the rest
    target = Fraction(1, math.prod(map(digits.size, segments.dst)))
    return target + min(two, three) / problem.most_tiles
