"""The search on weak types, which finds a plan with one permute for every problem.

A weak type keeps only the number of tiles in each dimension. A *path* is the source's weak type,
that after the slices, one after each all-to-all, and the target's. Any layout of a weak type is one
permute away from any other, so a path is walked forwards from the source and backwards from the
target, on whichever factors are minor, and the permute joins the two where they meet.

Primes do not compete for devices or for room in a dimension, so each is planned alone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from redist.synthesis.problem import Move, Parts, Problem, Stacks, parts, prime_digits
from redist.synthesis.route import Route, Steps
from redist.typesys import Factor, Layout
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType


def search(problem: Problem, *, thrifty: bool = False) -> list[Parts]:
    """A path that moves as few factors as possible, on the smallest tile there is.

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


def floor(problem: Problem) -> Fraction:
    """No plan with a permute receives less: it is `search`'s cost if one all-to-all sufficed."""
    path = search(problem)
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
    for prime in dict.fromkeys(digits.primes(math.prod(r.numerator for r in ratios))):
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


def steps(problem: Problem, path: Sequence[Parts], dtype: DType) -> Steps:
    """The path as typed steps, with the permute where the fewest groups need relabelling."""
    src, dst = problem.src, problem.dst
    middle = path[1:-1]
    forwards, backwards = _walk(src, dst, middle), _walk(dst, src, middle[::-1])

    def halves(meet: int) -> tuple[list[Move], list[Move]]:
        return forwards[: meet + 1], backwards[: len(middle) - meet]

    def relabelled(meet: int) -> int:
        return sum(bool(f.base) for half in halves(meet) for m in half for f in sum(m.lost, ()))

    head, tail = halves(min(reversed(range(len(middle))), key=relabelled))
    route = Route(src, dtype, problem.padded)
    for move in head:
        route = route.move(move) if any(move.gained) else route
    route = route.permute(tail[-1].after, dst.mesh)
    for move in reversed(tail):
        route = route.move(move.reverse()) if any(move.gained) else route
    return route.finish(dst)


def _walk(start: Layout, other: Layout, path: Sequence[Parts]) -> list[Move]:
    """One move to each weak type on `path`: a slice, then all-to-alls."""
    # Slice first by what the other end uses, so that axes which neither uses carry nothing, and
    # then by minor axes, whose devices are usually the closest.
    used = tuple(digits.roots(sum(other.dims, ())))
    spare = sorted(
        prime_digits(digits.refine(start.free, (*used, *start.mesh.factors.values()))),
        key=lambda f: (not any(digits.overlap(f, u) for u in used), f.stride),
    )
    moves, dims = [], start.dims
    for counts in path:
        halves = [
            digits.split(dim, digits.size(dim) // math.gcd(digits.size(dim), count))
            for dim, count in zip(dims, counts, strict=True)
        ]
        kept, lost = tuple(h[0] for h in halves), tuple(prime_digits(h[1]) for h in halves)
        gained = _take(list(sum(lost, ()))[::-1] or spare, kept, counts)
        after = tuple(digits.canonical(a + b) for a, b in zip(kept, gained, strict=True))
        moves.append(Move(dims, after, lost, gained))
        dims = after
    return moves


def _take(pool: list[Factor], dims: Stacks, counts: Parts) -> Stacks:
    """Factors out of `pool` that bring each dimension to its count, earlier ones as minor."""
    gained = []
    for dim, count in zip(dims, counts, strict=True):
        need, taken = count // digits.size(dim), []
        for factor in list(pool):
            if need % factor.size == 0:
                need //= factor.size
                taken.append(factor)
                pool.remove(factor)
        gained.append(tuple(reversed(taken)))
    return tuple(gained)
