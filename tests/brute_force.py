"""The least traffic of any normal-form plan, by Dijkstra's search over every layout.

It shares nothing with the synthesizer. A layout is a tuple of prime factors for each dimension.
"""

import heapq
import itertools
import math
from fractions import Fraction

SLICING, MOVING, GATHERING = range(3)


def least_traffic(src, dst):
    """In elements, over every order of each axis's prime factors."""
    orders = [set(itertools.permutations(_primes(n))) for n in src.mesh.shape.values()]
    return min(
        _search(src, dst, dict(zip(src.mesh.shape, choice, strict=True)))
        for choice in itertools.product(*orders)
    )


def _primes(n):
    prime = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if prime is None else [prime, *_primes(n // prime)]


def _parts(layout):
    return tuple(math.prod(size for _, _, size in dim) for dim in layout)


def _search(src, dst, order):
    factors = {axis: [(axis, i, p) for i, p in enumerate(ps)] for axis, ps in order.items()}
    start, goal = (
        tuple(tuple(f for axis in axes for f in factors[axis]) for axes in end.axes)
        for end in (src, dst)
    )
    every = [f for some in factors.values() for f in some]
    queue, done = [(Fraction(0), SLICING, start)], set()
    while queue:
        cost, phase, layout = heapq.heappop(queue)
        if layout == goal:
            return cost
        if (phase, layout) not in done:
            done.add((phase, layout))
            tile = Fraction(math.prod(src.shape), math.prod(_parts(layout)))
            for tiles, later, after in _moves(layout, every):
                fits = all(n % p == 0 for n, p in zip(src.shape, _parts(after), strict=True))
                if later >= phase and fits and (later, after) not in done:
                    heapq.heappush(queue, (cost + tiles * tile, later, after))
    raise AssertionError("no normal-form plan")


def _moves(layout, every):
    """Each step from `layout`: the tiles that a device receives, the phase and the new layout."""
    dims = range(len(layout))
    for factor, d in itertools.product(every, dims):
        if not any(factor in dim for dim in layout):
            yield 0, SLICING, _add(layout, [factor], [d])
    for kept in itertools.product(*(range(len(dim) + 1) for dim in layout)):
        rest = tuple(dim[:n] for dim, n in zip(layout, kept, strict=True))
        moved = [f for dim, n in zip(layout, kept, strict=True) for f in dim[n:]]
        if moved:
            group = math.prod(size for _, _, size in moved)
            yield group - 1, GATHERING, rest
            takers = [d for d in dims if rest[d] == layout[d]]
            for order in itertools.permutations(moved):
                for to in itertools.combinations_with_replacement(takers, len(moved)):
                    yield Fraction(group - 1, group), MOVING, _add(rest, order, to)
    count = sum(map(len, layout))
    for order in itertools.permutations(every, count):
        for to in itertools.combinations_with_replacement(dims, count):
            other = _add(((),) * len(layout), order, to)
            if _parts(other) == _parts(layout):
                yield 1, MOVING, other


def _add(layout, factors, dims):
    pairs = list(zip(factors, dims, strict=True))
    return tuple(dim + tuple(f for f, to in pairs if to == d) for d, dim in enumerate(layout))
