"""Normal-form plans as SMT-LIB formulas, and their models as plans.

Formulas are written as text because building Z3's terms one by one in Python takes far longer than
solving them. Both encodings have the stages 0 (the source), 1 (after the slices), and one after
each of `rounds` all-to-alls, any of which may be empty. The gather leads on to the target.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from redist.synthesis.problem import Parts, Problem, Segments, Stacks, parts, prime_subaxes
from redist.typesys import SubAxis, subaxes

Model = Mapping[str, Any]  # the numeric variables; one that the solver left open is 0


def term(operator: str, *operands: object) -> str:
    return f"({operator} {' '.join(map(str, operands))})"


def all_of(terms: Iterable[str]) -> str:
    return term("and", "true", *terms)


def any_of(terms: Iterable[str]) -> str:
    return term("or", "false", *terms)


def _not(claim: str) -> str:
    return term("not", claim)


def real(number: Fraction) -> str:
    return f"(/ {number.numerator}.0 {number.denominator}.0)"


def less_than(traffic: Fraction) -> str:
    return term("assert", term("<", "traffic", real(traffic)))


def divided(
    problem: Problem, name: str, whole: str, at_least: Callable[[int, int], str]
) -> Iterator[str]:
    """Define `name` as `whole` over the size of some sub-axes, `at_least(p, k)` of size p.

    Dividing by one constant power at a time keeps this linear.
    """
    for prime, most in Counter(subaxes.primes(problem.most_tiles)).items():
        value = whole
        for k in range(1, most + 1):
            smaller = term("*", real(Fraction(1, prime**k)), whole)
            value = term("ite", at_least(prime, k), smaller, value)
        whole = f"{name}_over_{prime}"
        yield term("define-fun", whole, "() Real", value)
    yield term("define-fun", name, "() Real", whole)


def _traffic(
    problem: Problem, rounds: int, permute: bool, at_least: Callable[[int, int, int], str]
) -> Iterator[str]:
    """Define `traffic`. `at_least(stage, p, k)` says that k sub-axes of size p move to `stage`.

    An all-to-all over n devices receives the tile less the 1/n that stays, and the gather receives
    the target tile less the tile.
    """
    src, dst = (Fraction(1, math.prod(parts(end.dims))) for end in (problem.src, problem.dst))
    yield from divided(problem, "tile", real(src), partial(at_least, 1))
    received = [term("-", real(dst), "tile"), "tile" if permute else "0.0"]
    for stage in range(2, rounds + 2):
        yield from divided(problem, f"stays_{stage}", "tile", partial(at_least, stage))
        received.append(term("-", "tile", f"stays_{stage}"))
    yield term("define-fun", "traffic () Real", term("+", *received))


def _useful_dims(problem: Problem) -> list[int]:
    """The dimensions with any room. Of interchangeable empty ones, one for each prime will do."""
    seen: Counter[int] = Counter()
    useful = []
    for d, room in enumerate(problem.room):
        empty = not problem.src.dims[d] and not problem.dst.dims[d]
        seen[room] += empty
        if room > 1 and (not empty or seen[room] <= len(subaxes.primes(problem.devices))):
            useful.append(d)
    return useful


class WithPermute:
    """Paths of weak types: `count_s_d_p` sub-axes of size p split dimension d at stage s."""

    def __init__(self, problem: Problem, rounds: int) -> None:
        self.problem, self.rounds = problem, rounds
        self.dims = _useful_dims(problem)
        self.powers = Counter(subaxes.primes(problem.most_tiles))
        self.stages = range(1, rounds + 2)

    def formula(self) -> Iterator[str]:
        for s in self.stages:
            for d in self.dims:
                yield f"(declare-const gives_{s}_{d} Bool)"
                yield from (f"(declare-const count_{s}_{d}_{p} Int)" for p in self.powers)
        yield from (term("assert", rule) for p in self.powers for rule in self._rules(p))
        yield from _traffic(self.problem, self.rounds, True, self.at_least)

    def _count(self, stage: int, d: int, prime: int) -> str:
        if stage not in self.stages:
            end = self.problem.dst if stage else self.problem.src
            return str(subaxes.primes(subaxes.size(end.dims[d])).count(prime))
        return f"count_{stage}_{d}_{prime}"

    def _total(self, stage: int, prime: int) -> str:
        return term("+", 0, *(self._count(stage, d, prime) for d in self.dims))

    def _rules(self, p: int) -> Iterator[str]:
        yield term("<=", self._total(1, p), self.powers[p])  # the mesh has only so many
        for s in self.stages[1:]:
            yield term("=", self._total(s, p), self._total(1, p))  # an all-to-all keeps the tile
        for d in self.dims:
            counts = [self._count(s, d, p) for s in (0, *self.stages)]
            target = self._count(self.rounds + 2, d, p)
            yield term("<=", counts[0], counts[1])  # slices only add
            yield term(">=", counts[-1], target)  # the gather only removes
            for count in counts[1:]:
                yield term("<=", 0, count, subaxes.primes(self.problem.room[d]).count(p))
            for s in self.stages[1:]:  # in one all-to-all, a dimension gives or takes
                old, new = counts[s - 1 : s + 1]
                yield term("ite", f"gives_{s}_{d}", term("<=", new, old), term(">=", new, old))

    def at_least(self, stage: int, prime: int, k: int) -> str:
        changes = (
            term("-", self._count(stage, d, prime), self._count(stage - 1, d, prime))
            for d in self.dims
        )
        gains = (term("ite", term(">", change, 0), change, 0) for change in changes)
        return term(">=", term("+", 0, *gains), k)

    def decode(self, model: Model) -> list[Parts]:
        def weak_type(s: int) -> Parts:
            return tuple(
                math.prod(p ** model.get(f"count_{s}_{d}_{p}", 0) for p in self.powers)
                for d in range(len(self.problem.room))
            )

        middle = [counts for counts, _ in itertools.groupby(map(weak_type, self.stages))]
        return [parts(self.problem.src.dims), *middle, parts(self.problem.dst.dims)]


class _Token(NamedTuple):
    """One prime-sized part of a segment. Which part it is, the solver decides."""

    name: int
    prime: int
    segment: SubAxis
    src: tuple[int, int] | None  # the segment's dimension, and its height there
    dst: tuple[int, int] | None


class WithoutPermute:
    """Plans in which every sub-axis reaches its own place.

    `dim_s_f` is the dimension that sub-axis f splits at stage s, or `FREE`. `moves_s_f` says that
    it changed to get there. `rank_f` orders the sub-axes of one segment from major to minor.
    Heights in a stack need no variables: sub-axes that arrive together may take any order, so all
    that counts is that none is taken from under one that came later.
    """

    FREE = 63

    def __init__(self, problem: Problem, segments: Segments, rounds: int) -> None:
        self.problem, self.rounds = problem, rounds
        self.dims = _useful_dims(problem)
        self.last = rounds + 1
        src, dst = (
            {segment: (d, h) for d, stack in enumerate(end) for h, segment in enumerate(stack)}
            for end in segments[:2]
        )
        everything = sorted({*src, *dst, *segments.unused})
        primes = ((p, segment) for segment in everything for p in subaxes.primes(segment.size))
        self.tokens = [
            _Token(name, p, segment, src.get(segment), dst.get(segment))
            for name, (p, segment) in enumerate(primes)
        ]

    def formula(self) -> Iterator[str]:
        for f in self.tokens:
            yield f"(declare-const rank_{f.name} (_ BitVec 5))"
            for s in range(1, self.last + 1):
                yield f"(declare-const dim_{s}_{f.name} (_ BitVec 6))"
                changed = term("distinct", self._dim(s - 1, f), self._dim(s, f))
                yield term("define-fun", self._moves(s, f), "() Bool", changed)
        rules = (self._ends(), self._room(), self._all_to_alls(), self._stacks(), self._ranks())
        yield from (term("assert", rule) for rule in itertools.chain(*rules))
        yield from _traffic(self.problem, self.rounds, False, self.at_least)

    def _dim(self, stage: int, f: _Token) -> str:
        return f"dim_{stage}_{f.name}" if stage else f"(_ bv{f.src[0] if f.src else self.FREE} 6)"

    def _on(self, stage: int, f: _Token, d: int) -> str:
        return term("=", self._dim(stage, f), f"(_ bv{d} 6)")

    def _moves(self, stage: int, f: _Token) -> str:
        """Stage `last + 1` is the gather, which takes whatever the target does not use."""
        if stage > self.last:
            return "false" if f.dst else _not(self._on(self.last, f, self.FREE))
        return f"moves_{stage}_{f.name}"

    def _rests(self, stages: range, f: _Token) -> str:
        return all_of(_not(self._moves(s, f)) for s in stages)

    def at_least(self, stage: int, prime: int, k: int) -> str:
        moves = [self._moves(stage, f) for f in self.tokens if f.prime == prime]
        return term(f"(_ at-least {k})", *moves or ["false"])

    def _crosses(self, stage: int, d: int, when: int) -> str:
        """Whether a sub-axis that splits `d` at the stage `when` moves to get to `stage`."""
        return any_of(all_of([self._moves(stage, f), self._on(when, f, d)]) for f in self.tokens)

    def _ends(self) -> Iterator[str]:
        for f in self.tokens:
            if f.src:  # only free sub-axes are sliced
                yield _not(self._moves(1, f))
            if f.dst:
                yield self._on(self.last, f, f.dst[0])
            for s in range(1, self.last + 1):
                yield any_of(self._on(s, f, d) for d in (*self.dims, self.FREE))
                yield term("=", self._on(s, f, self.FREE), self._on(1, f, self.FREE))

    def _room(self) -> Iterator[str]:
        """A dimension's sub-axes divide its size."""
        for prime, d in itertools.product(sorted({f.prime for f in self.tokens}), self.dims):
            alike = [f for f in self.tokens if f.prime == prime]
            most = subaxes.primes(self.problem.room[d]).count(prime)
            for s in range(1, self.last + 1) if most < len(alike) else ():
                yield term(f"(_ at-most {most})", *(self._on(s, f, d) for f in alike))

    def _all_to_alls(self) -> Iterator[str]:
        """In one all-to-all a dimension gives or takes, and the empty ones come last."""
        for s in range(2, self.last + 1):
            for d in self.dims:
                yield _not(all_of([self._crosses(s, d, s - 1), self._crosses(s, d, s)]))
            if s > 2:
                now, earlier = (any_of(self._moves(k, f) for f in self.tokens) for k in (s, s - 1))
                yield term("=>", now, earlier)

    def _below(self, f: _Token, g: _Token, a: tuple[int, int], b: tuple[int, int]) -> str:
        """Whether f is major to g at an end that has them at `a` and `b`."""
        if a != b:
            return str(a[0] == b[0] and a < b).lower()
        return term("bvult", f"rank_{f.name}", f"rank_{g.name}")

    def _stacks(self) -> Iterator[str]:
        for f, g in itertools.permutations(self.tokens, 2):
            # g lies above f from the start, or because it arrived at stage k while f was there.
            above = [(0, self._below(f, g, f.src, g.src))] if f.src and g.src else []
            for k in range(1, self.last + 1):
                together = term("=", self._dim(k, f), self._dim(k, g))
                above.append((k, all_of([self._moves(k, g), _not(self._moves(k, f)), together])))
            for k, reason in above:
                if reason == "false":
                    continue
                # Then f cannot leave before g does, and the target must not want f above g.
                for s in range(max(k + 1, 2), self.last + 2):
                    f_first = [self._rests(range(k + 1, s), f), self._moves(s, f)]
                    yield _not(all_of([reason, *f_first, self._rests(range(k + 1, s + 1), g)]))
                if f.dst and g.dst and (inverted := self._below(g, f, g.dst, f.dst)) != "false":
                    both_stay = (self._rests(range(k + 1, self.last + 1), h) for h in (f, g))
                    yield _not(all_of([reason, inverted, *both_stay]))

    def _ranks(self) -> Iterator[str]:
        """Equal primes of one segment are interchangeable, so their order is fixed."""
        for f, g in itertools.combinations(self.tokens, 2):
            if f.segment == g.segment:
                relation = "bvult" if f.prime == g.prime else "distinct"
                yield term(relation, f"rank_{f.name}", f"rank_{g.name}")

    def decode(self, model: Model) -> list[Stacks]:
        def rank(f: _Token) -> int:
            return int(model.get(f"rank_{f.name}", 0))

        def dim(stage: int, f: _Token) -> int:
            if 0 < stage <= self.last:
                return int(model.get(f"dim_{stage}_{f.name}", 0))
            place = f.dst if stage else f.src
            return place[0] if place else self.FREE

        def height(stage: int, f: _Token) -> tuple[int, ...]:
            """Lower is major: who came first, then who leaves last, then the order at the end."""
            here = dim(stage, f)
            came = next((s for s in range(stage, 0, -1) if dim(s - 1, f) != here), 0)
            later = range(stage + 1, self.last + 2)
            leaves = next((s for s in later if dim(s, f) != here), self.last + 2)
            if came == 0 and f.src:
                return (0, 0, *f.src, rank(f))
            return (came, -leaves, *(f.dst or (0, -f.segment.stride)), rank(f))

        subaxis: dict[_Token, SubAxis] = {}
        for segment, group in itertools.groupby(self.tokens, lambda f: f.segment):
            ordered = sorted(group, key=rank)
            primes = prime_subaxes([segment], [f.prime for f in ordered])
            subaxis.update(zip(ordered, primes, strict=True))

        def stacks(stage: int) -> Stacks:
            ordered = sorted(self.tokens, key=lambda f: height(stage, f))
            return tuple(
                tuple(subaxis[f] for f in ordered if dim(stage, f) == d)
                for d in range(len(self.problem.room))
            )

        return [stacks(stage) for stage in range(self.last + 2)]
