"""The normal-form plan of least traffic: slices, then all-to-alls and one permute at most, then
a gather. The tile shrinks, stays and grows, so it never exceeds the larger of the two ends.

Two cheap searches come first, one with a permute and one without. Each has a lower bound on all
plans of its sort. Z3 is asked only about a sort whose bound lies below the best plan so far.

Without a permute every sub-axis has to end in its own place. A dimension is a stack, so whatever
lies above the sub-axes that both ends begin with, its *tail*, has to leave or to arrive.

With one, only the *weak type* counts: the number of tiles in each dimension. A *path* is the
source's weak type, that after the slices, one after each all-to-all, and the target's. Any layout
of a weak type is one permute away from any other, so a path is walked forwards from the source and
backwards from the target, on whichever sub-axes are minor, and the permute joins the two where they
meet. Primes do not compete for devices or for room in a dimension, so each is planned alone.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from redist.synthesis import solver
from redist.synthesis.builder import Builder
from redist.synthesis.encoding import WithoutPermute, WithPermute
from redist.synthesis.problem import (
    Parts,
    Problem,
    Segments,
    Stacks,
    Transition,
    parts,
    prime_subaxes,
    tails,
    take,
    traffic,
)
from redist.typesys import AnyPlan, Layout, addends, dtypes, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.steps import Steps
from redist.typesys.subaxes import SubAxes

_MOST_ROUNDS = 8


def search(problem: Problem, dtype: DType, *, use_solver: bool = True) -> Steps:
    segments = problem.segments
    if segments and (stages := _without_permute(problem, segments)):
        return _follow(problem, stages, dtype)

    path, stages = weak_path(problem), None
    best = traffic(path, permute=True)
    if use_solver and best > (bound := _bound_with_permute(problem)):
        relabelling = WithPermute(problem, _rounds(problem, best, permute=True))
        model = solver.minimise(
            relabelling.formula(),
            lambda model: traffic(relabelling.decode(model), permute=True),
            below=best,
            bound=bound,
        )
        path = relabelling.decode(model) if model else path
        best = traffic(path, permute=True)
    if use_solver and segments and best > (bound := _bound_without_permute(problem, segments)):
        exact = WithoutPermute(problem, segments, _rounds(problem, best, permute=False))
        model = solver.minimise(
            exact.formula(),
            lambda model: traffic(map(parts, exact.decode(model)), permute=False),
            below=best,
            bound=bound,
        )
        stages = exact.decode(model) if model else None
    return _follow(problem, stages, dtype) if stages else steps_along(problem, path, dtype)


def _follow(problem: Problem, stages: list[Stacks], dtype: DType) -> Steps:
    transitions = (Transition(a, b, *tails(a, b)) for a, b in itertools.pairwise(stages))
    return Builder(problem.src, dtype, problem.padded).follow(transitions).finish(problem.dst)


def _rounds(problem: Problem, cost: Fraction, *, permute: bool) -> int:
    """The most all-to-alls in a plan cheaper than `cost`, as far as the encodings go."""
    return min(_rounds_needed(problem, cost, permute=permute), _MOST_ROUNDS)


def _rounds_needed(problem: Problem, cost: Fraction, *, permute: bool) -> int:
    """Each all-to-all receives half a tile at least, and the gather saves one tile at most."""
    excess = (cost - Fraction(1, math.prod(parts(problem.dst.dims)))) * problem.most_tiles
    return max(math.ceil(2 * (excess + 1 - permute)) - 1, 0 if permute else 1)


def refute_cheaper(plan: AnyPlan) -> bool:
    """Whether Z3 proves that no normal-form plan has less traffic. It trusts neither bound."""
    if not (isinstance(plan.src, Layout) and isinstance(plan.dst, Layout)):
        return False
    origin = addends.origin(plan.src, plan.dst)  # from which on nothing travels
    problem = Problem.of(plan.src, origin.layout if origin else plan.dst)
    if not (problem and problem.segments and plan.src.even and plan.dst.even):
        return False
    cost = Fraction(8 * plan.traffic_bytes, math.prod(plan.src.shape) * dtypes.bits(plan.dtype))
    with_one, without = (_rounds_needed(problem, cost, permute=p) for p in (True, False))
    if without > _MOST_ROUNDS:
        return False
    encodings = WithPermute(problem, with_one), WithoutPermute(problem, problem.segments, without)
    return all(solver.refutes(encoding.formula(), cost) for encoding in encodings)


def _without_permute(problem: Problem, segments: Segments) -> list[Stacks] | None:
    """The stages of a plan with one all-to-all at most. If there is one, nothing is cheaper.

    A new sub-axis that belongs above one that arrives by the all-to-all has to travel with it, so
    it is first sliced onto a dimension that gives. Seen from the target, the same holds for an
    old sub-axis, which waits for the gather on a dimension that takes. Nothing else moves.
    """
    src, dst = (tuple(map(prime_subaxes, end)) for end in segments[:2])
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
    end: Stacks, others: Stacks, moving: set[subaxes.SubAxis]
) -> tuple[list[SubAxes], SubAxes]:
    """`end` with the other end's tails up to their first moving sub-axis, and the riders above."""
    stacks: list[SubAxes] = []
    riders: SubAxes = ()
    for dim, tail in zip(end, others, strict=True):
        below = next((i for i, axis in enumerate(tail) if axis in moving), len(tail))
        stacks.append(dim + tail[:below])
        riders += tuple(axis for axis in tail[below:] if axis not in moving)
    return stacks, riders


def _park(
    riders: SubAxes, stacks: list[SubAxes], problem: Problem, ours: list[bool], theirs: list[bool]
) -> bool:
    """Put each rider on a dimension with room that is, or can become, one of `ours`."""
    for rider in riders:
        fits = [
            d
            for d, room in enumerate(problem.room)
            if not theirs[d] and room % (subaxes.size(stacks[d]) * rider.size) == 0
        ]
        if not fits:
            return False
        d = max(fits, key=ours.__getitem__)
        stacks[d] += (rider,)
        ours[d] = True
    return True


def _bound_without_permute(problem: Problem, segments: Segments) -> Fraction:
    """No plan without a permute receives less.

    A dimension with a tail at both ends gives in one all-to-all and takes in a later one. With k
    all-to-alls over groups of n_i on tiles of t, a device receives the target tile plus
    t (k - 1 - sum 1/n_i), and the tails bound the n_i from below.
    """
    leaving, arriving = tails(segments.src, segments.dst)
    both = [d for d, pair in enumerate(zip(leaving, arriving, strict=True)) if all(pair)]
    if not both:
        return Fraction(0)
    first, second = ({a for d in both for a in side[d]} for side in (leaving, arriving))
    others = (set(sum(leaving, ())) & set(sum(arriving, ()))) - first - second
    small, large = sorted((subaxes.size(first), subaxes.size(second)))
    large *= subaxes.size(others)
    two = 1 - Fraction(1, small) - Fraction(1, large)
    three = 1 - min(Fraction(4, small * large), Fraction(1, 2))  # groups of 2, 2 and all the rest
    target = Fraction(1, math.prod(map(subaxes.size, segments.dst)))
    return target + min(two, three) / problem.most_tiles


def weak_path(problem: Problem, *, thrifty: bool = False) -> list[Parts]:
    """A path that moves as few sub-axes as possible, on the smallest tile there is.

    A `thrifty` path slices no more than the two ends call for: more traffic, but fewer steps.
    """
    src, dst = parts(problem.src.dims), parts(problem.dst.dims)
    if thrifty:
        tiles = math.lcm(math.prod(src), math.prod(dst))
    else:
        common = math.prod(map(math.lcm, src, dst))
        tiles = common if problem.devices % common == 0 else problem.most_tiles
    first = _grow(src, dst, problem.room, tiles)
    last = _grow(dst, first, problem.room, tiles)
    return [src, first, *_all_to_alls(first, last), dst]


def _bound_with_permute(problem: Problem) -> Fraction:
    """No plan with a permute receives less: it is `weak_path`'s cost if one all-to-all sufficed."""
    path = weak_path(problem)
    first, last, dst = path[1], path[-2], path[-1]
    moved = math.prod(a // math.gcd(a, b) for a, b in zip(first, last, strict=True))
    return Fraction(1, math.prod(dst)) + Fraction(moved - 1, moved * math.prod(first))


def _grow(start: Parts, towards: Parts, room: Parts, tiles: int) -> Parts:
    """Slice until there are `tiles` tiles, first where that comes closer to `towards`."""
    grown = list(start)
    for limits in (map(math.lcm, start, towards), room):
        for d, limit in enumerate(limits):
            grown[d] *= math.gcd(tiles // math.prod(grown), limit // grown[d])
    return tuple(grown)


def _all_to_alls(first: Parts, last: Parts) -> list[Parts]:
    """The types on the way. Primes share an all-to-all unless a dimension would give and take."""
    rounds: list[list[Fraction]] = []
    ratios = list(map(Fraction, last, first))
    for prime in dict.fromkeys(subaxes.primes(math.prod(r.numerator for r in ratios))):
        power = prime ** max(first + last).bit_length()
        change = [
            Fraction(math.gcd(r.numerator, power), math.gcd(r.denominator, power)) for r in ratios
        ]
        for others in rounds:
            if all((a - 1) * (b - 1) >= 0 for a, b in zip(others, change, strict=True)):
                others[:] = (a * b for a, b in zip(others, change, strict=True))
                break
        else:
            rounds.append(change)
    path = [first]
    for change in rounds:
        path.append(tuple(int(n * ratio) for n, ratio in zip(path[-1], change, strict=True)))
    return path[1:]


def steps_along(problem: Problem, path: Sequence[Parts], dtype: DType) -> Steps:
    """The path as typed steps, with the permute where the fewest groups need relabelling."""
    src, dst = problem.src, problem.dst
    middle = path[1:-1]
    forwards, backwards = _walk(src, dst, middle), _walk(dst, src, middle[::-1])

    def halves(meet: int) -> tuple[list[Transition], list[Transition]]:
        return forwards[: meet + 1], backwards[: len(middle) - meet]

    def relabelled(meet: int) -> int:
        return sum(bool(a.base) for half in halves(meet) for m in half for a in sum(m.lost, ()))

    head, tail = halves(min(reversed(range(len(middle))), key=relabelled))
    builder = Builder(src, dtype, problem.padded).follow(head).permute(tail[-1].after, dst.mesh)
    return builder.follow(each.reverse() for each in reversed(tail)).finish(dst)


def _walk(start: Layout, other: Layout, path: Sequence[Parts]) -> list[Transition]:
    """One move to each weak type on `path`: a slice, then all-to-alls."""
    # Slice first by what the other end uses, so that axes which neither uses carry nothing, and
    # then by minor axes, whose devices are usually the closest.
    used = tuple(subaxes.roots(sum(other.dims, ())))
    spare = sorted(
        prime_subaxes(subaxes.refine(start.free, (*used, *start.mesh.subaxes.values()))),
        key=lambda axis: (not any(subaxes.overlap(axis, u) for u in used), axis.stride),
    )
    found, dims = [], start.dims
    for counts in path:
        halves = [
            subaxes.split(dim, subaxes.size(dim) // math.gcd(subaxes.size(dim), count))
            for dim, count in zip(dims, counts, strict=True)
        ]
        kept, lost = tuple(h[0] for h in halves), tuple(prime_subaxes(h[1]) for h in halves)
        pool = list(sum(lost, ()))[::-1] or spare  # of which the earlier ones become minor
        gained = tuple(
            take(pool, count // has)[::-1] for count, has in zip(counts, parts(kept), strict=True)
        )
        after = tuple(subaxes.canonical(a + b) for a, b in zip(kept, gained, strict=True))
        found.append(Transition(dims, after, lost, gained))
        dims = after
    return found
