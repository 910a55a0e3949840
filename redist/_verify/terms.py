"""Symbolic integers, which the index maps take in place of a device or an index.

A term is a linear combination of *atoms*: the variables, and names for the results of everything
that is not linear, such as a quotient. Z3 is told what each name stands for, in SMT-LIB.

Mixed-radix arithmetic is mostly division of numbers whose digits are already known. Terms keep
track of their bounds, so that such a division needs no new name. Those bounds are only hints: each
use of one is a *lemma*, which Z3 has to prove.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_MOST_FORMS = 32


@dataclass(frozen=True)
class Claim:
    """A formula about terms."""

    text: str

    def __and__(self, other: Claim) -> Claim:
        return every([self, other])

    def __or__(self, other: Claim) -> Claim:
        return Claim(f"(or {self.text} {other.text})")

    def __invert__(self) -> Claim:
        return Claim(f"(not {self.text})")

    def implies(self, other: Claim) -> Claim:
        return ~self | other

    def __bool__(self) -> bool:
        raise TypeError("an index map must not branch on a device or an index")


def every(claims: Iterable[Claim]) -> Claim:
    return Claim(f"(and true {' '.join(claim.text for claim in claims)})")


def known(truth: bool) -> Claim:
    return Claim("true" if truth else "false")


@dataclass(eq=False)
class _Atom:
    name: str
    low: int
    high: int
    digits: Term | None = None  # once split, the atom stands for this


@dataclass
class Algebra:
    """The atoms of one proof, and what Z3 has yet to hear of them."""

    facts: list[str] = field(default_factory=list)  # SMT-LIB commands
    details: list[Callable[[], None]] = field(default_factory=list)  # state bulky facts, at need
    lemmas: list[Claim] = field(default_factory=list)
    _equations: list[tuple[Term, Term]] = field(default_factory=list)
    _names: int = 0
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def term(self, number: Any) -> Term:
        return number if isinstance(number, Term) else Term(self, {}, operator.index(number))

    def variable(self, count: int) -> Term:
        """Any one of 0, 1, ..., count - 1."""
        variable = self._atom(0, count - 1)
        self.state(variable.below(count))
        return variable

    def result(self, low: int, high: int) -> Term:
        """A name that the caller defines by `state`, for every value of the variables."""
        result = self._atom(low, high)
        self.lemmas.append((result >= low) & (result <= high))
        return result

    def state(self, fact: Claim) -> None:
        self.facts.append(f"(assert {fact.text})")

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """So that the same operation on the same terms gives the same atoms."""
        if key not in self._results:
            self._results[key] = make()
        result: T = self._results[key]
        return result

    def _atom(self, low: int, high: int) -> Term:
        self._names += 1
        self.facts.append(f"(declare-const n{self._names} Int)")
        return Term(self, {_Atom(f"n{self._names}", low, high): 1}, 0)

    def either(self, condition: Claim, yes: Term, no: Term, low: int, high: int) -> Term:
        def make() -> Term:
            result = self.result(low, high)
            self.state(Claim(f"(= {result} (ite {condition.text} {yes} {no}))"))
            return result

        return self.once((condition, str(yes), str(no)), make)

    def minimum(self, a: Term, b: Term) -> Term:
        for less, more in ((a, b), (b, a)):
            if (more - less).low >= 0:
                self.lemmas.append(less <= more)
                return less
        return self.either(a <= b, a, b, min(a.low, b.low), min(a.high, b.high))

    def divide(self, number: Term, by: int) -> tuple[Term, Term]:
        """The quotient and the remainder: from digits that are known, or else under new names."""
        for form in itertools.islice(self._forms(number), _MOST_FORMS):
            whole, rest = _multiples(form, by)
            if rest.high >= by and self._split_top(rest, by):
                whole, rest = _multiples(form, by)
            if rest.high < by:
                self.lemmas.append((number == whole * by + rest) & rest.below(by))
                return whole, rest
        for common in sorted({math.gcd(w, by) for w in number.weights.values()} - {1, by})[::-1]:
            major, minor = _multiples(number, common)
            if minor.high < common:  # the minor digits take no part
                self.lemmas.append(minor.below(common))
                quotient, remainder = self.divide(major, by // common)
                return quotient, remainder * common + minor
        whole, rest = _multiples(number, by)
        quotient, remainder = self._name_division(rest, by)
        self._equations.append((rest, quotient * by + remainder))
        return whole + quotient, remainder

    def _forms(self, number: Term) -> Iterator[Term]:
        """Ways to write `number` by earlier divisions, the one in the oldest atoms first."""
        for divided, digits in reversed(self._equations):
            number += (divided - digits) * _times(digits, number)
        forms, seen = [number], {str(number)}
        for form in forms:
            yield form
            for left, right in self._equations:
                for old, new in ((left, right), (right, left)):
                    times = _times(old, form)
                    if times and str(other := form + (new - old) * times) not in seen:
                        seen.add(str(other))
                        forms.append(other)

    def _split_top(self, number: Term, by: int) -> bool:
        """If `by` falls inside the top digit and divides it, that is two digits from now on."""
        atom, weight = max(number.weights.items(), key=lambda pair: pair[1])
        count, minor = atom.high + 1, by // max(weight, 1)
        if atom.low or minor * weight != by or count <= minor or count % minor:
            return False
        major, rest = self._name_division(Term(self, {atom: 1}, 0), minor)
        atom.digits = major * minor + rest
        return True

    def _name_division(self, number: Term, by: int) -> tuple[Term, Term]:
        quotient, remainder = self.result(number.low // by, number.high // by), self.variable(by)
        self.state(number == quotient * by + remainder)
        return quotient, remainder


def _multiples(number: Term, by: int) -> tuple[Term, Term]:
    """`number` as by * whole + rest, with the lowest value of the rest in 0, 1, ..., by - 1."""
    whole = Term(number.algebra, {a: w // by for a, w in number.weights.items() if not w % by}, 0)
    whole += (number - whole * by).low // by
    return whole, number - whole * by


def _times(part: Term, number: Term) -> int:
    """How many times the atoms of `part` occur in `number`, if all equally often; else 0."""
    ratios = {divmod(number.weights.get(atom, 0), w) for atom, w in part.weights.items()}
    times, left_over = ratios.pop()
    return 0 if ratios or left_over else times


class Term:
    """A constant plus weighted atoms, with the operators of an integer and of a NumPy array."""

    def __init__(self, algebra: Algebra, weights: dict[_Atom, int], constant: int) -> None:
        self.algebra, self._weights, self.constant = algebra, weights, constant

    @property
    def weights(self) -> dict[_Atom, int]:
        """The weight of each atom, with split atoms replaced by their digits."""
        if any(atom.digits is not None for atom in self._weights):
            self._weights = _sum(
                (atom.digits.weights if atom.digits is not None else {atom: 1}, weight)
                for atom, weight in self._weights.items()
            )
        return self._weights

    @property
    def low(self) -> int:
        return self.constant + sum(min(w * a.low, w * a.high) for a, w in self.weights.items())

    @property
    def high(self) -> int:
        return self.constant + sum(max(w * a.low, w * a.high) for a, w in self.weights.items())

    def evaluate(self, values: dict[str, int]) -> int:
        return self.constant + sum(w * values[atom.name] for atom, w in self.weights.items())

    def __str__(self) -> str:
        products = sorted(f"(* {_numeral(w)} {atom.name})" for atom, w in self.weights.items())
        return f"(+ 0 {_numeral(self.constant)} {' '.join(products)})"

    def __add__(self, other: Any, times: int = 1) -> Term:
        if not isinstance(other, Term):
            return Term(self.algebra, self._weights, self.constant + times * operator.index(other))
        weights = _sum([(self.weights, 1), (other.weights, times)])
        return Term(self.algebra, weights, self.constant + times * other.constant)

    def __mul__(self, factor: Any) -> Term:
        factor = operator.index(factor)
        return Term(self.algebra, _sum([(self.weights, factor)]), self.constant * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Any) -> Term:
        return self.__add__(other, -1)

    def __rsub__(self, other: Any) -> Term:
        return self.algebra.term(other) - self

    def __divmod__(self, by: int) -> tuple[Term, Term]:
        if by <= 0:
            raise ZeroDivisionError(f"an index map must divide by positive numbers, not by {by}")
        return (self, self * 0) if by == 1 else self.algebra.divide(self, operator.index(by))

    def __floordiv__(self, by: int) -> Term:
        return divmod(self, by)[0]

    def __mod__(self, by: int) -> Term:
        return divmod(self, by)[1]

    def __eq__(self, other: object) -> Claim:  # type: ignore[override]
        return Claim(f"(= {self - other} 0)")

    def __le__(self, other: Any) -> Claim:
        return Claim(f"(<= {self - other} 0)")

    def __ge__(self, other: Any) -> Claim:
        return Claim(f"(>= {self - other} 0)")

    def __lt__(self, other: Any) -> Claim:
        return Claim(f"(< {self - other} 0)")

    def __gt__(self, other: Any) -> Claim:
        return Claim(f"(> {self - other} 0)")

    def below(self, count: Any) -> Claim:
        """That this is one of 0, 1, ..., count - 1."""
        return every([self >= 0, self < count])

    def __bool__(self) -> bool:
        return bool(self == 0)

    def clip(self, low: int, high: int) -> Term:
        raised = -self.algebra.minimum(-self, self.algebra.term(-low))
        return self.algebra.minimum(raised, self.algebra.term(high))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any) -> Any:
        if method != "__call__" or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*map(self.algebra.term, args))


_UFUNCS: dict[np.ufunc, Callable[[Term, Term], Term]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.minimum: lambda a, b: a.algebra.minimum(a, b),
}


def _sum(parts: Iterable[tuple[dict[_Atom, int], int]]) -> dict[_Atom, int]:
    total: dict[_Atom, int] = {}
    for weights, factor in parts:
        for atom, weight in weights.items():
            total[atom] = total.get(atom, 0) + weight * factor
    return {atom: weight for atom, weight in total.items() if weight}


def _numeral(number: int) -> str:
    return str(number) if number >= 0 else f"(- {-number})"
