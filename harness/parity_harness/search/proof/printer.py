"""Writes conditions and normal forms as a person would."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

from parity_harness.model.interface import Interface
from parity_harness.search.proof import terms
from parity_harness.search.proof.decider import polynomials
from parity_harness.search.proof.decider.polynomials import ARGUMENTS, ONE, ZERO, Monomial, Polynomial, of_atom
from parity_harness.search.proof.terms import NEGATIVE, NIL, POSITIVE, Signs, Term, Variable

_BY_ROLE = {"new": "logp", "old": "old_logp", "ref": "ref_logp", "advantage": "A", "weight": "weight", "mask": "mask"}
_RELATIONS = {
    NEGATIVE: "<",
    NEGATIVE | NIL: "<=",
    NIL: "=",
    NEGATIVE | POSITIVE: "!=",
    POSITIVE | NIL: ">=",
    POSITIVE: ">",
}
_LOG_RATIO = "log_ratio"
_LONGEST_SUM = 50


class Printer:
    def __init__(self, interface: Interface) -> None:
        roles = [item.role for item in interface.fields]
        unique = [item for item in interface.fields if roles.count(item.role) == 1]
        self._names = {item.name: _BY_ROLE.get(item.role, item.name) for item in unique}
        self._inputs = {item.name for item in interface.fields}
        self._ratio = [item.name for item in interface.ratio or ()]

    def conditions(self, conditions: Mapping[Polynomial, Signs]) -> str:
        """An active token is taken for granted."""
        shown = [(whole, signs) for whole, signs in conditions.items() if not (whole.term.is_truth and 0 not in signs)]
        return " and ".join(self.condition(whole, signs) for whole, signs in shown)

    def condition(self, whole: Polynomial, signs: Signs) -> str:
        """Put the inputs on the left, and the options and constants on the right."""
        if whole.term.is_truth:
            return ("not " if 0 in signs else "") + self.formula(whole)
        whole = self._shortest(whole)
        left = [item for item in whole.items if self._holds_an_input(item[0])] or list(whole.items[-1:])
        right = -polynomials.polynomial(item for item in whole.items if item not in left)
        scale = min(left, key=self._precedence)[1]
        sides = [side * polynomials.constant(1 / scale) for side in (polynomials.polynomial(left), right)]
        relation = _RELATIONS[frozenset(sign if scale > 0 else -sign for sign in signs)]
        return f"{self._sum(sides[0])} {relation} {self._sum(sides[1])}"

    def formula(self, whole: Polynomial) -> str:
        whole = self._shortest(whole)
        common, rest = polynomials.without_common_factor(whole)
        if len(whole.items) < 2 or not common.atoms:
            return self._sum(whole)
        ((monomial, coefficient),) = common.items
        return self._product(monomial, Fraction(1), f"({self._sum(rest * polynomials.constant(coefficient))})")

    def _precedence(self, item: tuple[Monomial, Fraction]) -> tuple[bool, str]:
        """The product that holds the new logprob gets the plus."""
        names = {variable.name for atom, _ in item[0] for variable in terms.variables_of(atom)}
        return names.isdisjoint(self._ratio[:1]), self._product(item[0], Fraction(1))

    def _holds_an_input(self, monomial: Monomial) -> bool:
        names = {variable.name for atom, _ in monomial for variable in terms.variables_of(atom)}
        return not names.isdisjoint({*self._inputs, _LOG_RATIO})

    def _shortest(self, whole: Polynomial) -> Polynomial:
        """Return the polynomial in terms of the log-ratio, if that is no longer."""
        result = ZERO
        for monomial, coefficient in whole.items:
            product = polynomials.constant(coefficient)
            for atom, power in monomial:
                product *= self._in_log_ratios(atom) if power == 1 else self._power_in_log_ratios(atom, power)
            result += product
        return result if len(result.items) <= len(whole.items) else whole

    def _power_in_log_ratios(self, atom: Term, power: int) -> Polynomial:
        return self._in_log_ratios(atom) ** power if power > 0 else of_atom(atom, power)

    def _in_log_ratios(self, atom: Term) -> Polynomial:
        if atom.op != "variable" or self._ratio[:1] != [atom.detail.name]:
            return of_atom(atom)
        new = atom.detail
        old = Variable(self._ratio[1], new.axes, new.index, le=new.le)
        return of_atom(terms.variable(Variable(_LOG_RATIO, new.axes, new.index))) + of_atom(terms.variable(old))

    def _ordered(self, whole: Polynomial) -> list[tuple[Monomial, Fraction]]:
        """Return the products with a plus first, and among those a constant first, as in `1 + eps` and `1 - eps`."""
        return sorted(whole.items, key=lambda item: (item[1] < 0, self._product(item[0], Fraction(1))))

    def _sum(self, whole: Polynomial) -> str:
        products = [self._product(*item) for item in self._ordered(whole)]
        return " + ".join(products).replace("+ -", "- ") or "0"

    def _product(self, monomial: Monomial, coefficient: Fraction, last: str = "") -> str:
        above: list[str] = []
        below: list[str] = []
        for atom, power in monomial:
            text = f"({self.formula(ARGUMENTS[atom])})" if atom.op == "div" and atom in ARGUMENTS else self._atom(atom)
            is_below = (power < 0) != (atom.op == "div" and atom in ARGUMENTS)
            (below if is_below else above).append(text if abs(power) == 1 else f"{text}^{abs(power)}")
        above = [*sorted(above), *filter(None, [last])]
        if abs(coefficient) != 1 or not above:
            above.insert(0, _number(abs(coefficient)))
        return ("-" if coefficient < 0 else "") + "/".join(["*".join(above), *sorted(below)])

    def _atom(self, atom: Term) -> str:
        if atom.op == "variable":
            name = self._names.get(atom.detail.name, atom.detail.name.rpartition(".")[2])
            return name + (str(list(atom.detail.index)) if atom.detail.index else "")
        if atom.op == "sign":
            return f"({self.condition(_loosely(atom.args[0]), atom.detail)})"
        if not atom.args or atom.op == "if":
            return "..."
        inner = self.formula(ARGUMENTS.get(atom) or _loosely(atom.args[0]))
        if (
            atom.op == "exp"
            and inner.startswith(_LOG_RATIO)
            and " " not in inner
            and "*" not in inner
            and "/" not in inner
        ):
            return inner.removeprefix("log_") if "^" not in inner else f"exp({inner})"
        name = {"call": atom.detail, "sum": "sum" if atom.detail == "token" else "sum_rows"}.get(atom.op, atom.op)
        return f"{name}({inner if len(inner) <= _LONGEST_SUM else '...'})"


def _loosely(term: Term) -> Polynomial:
    """Return a term as a polynomial in its conditions, which serves only to print it."""
    if term.op == "constant":
        return polynomials.constant(term.detail)
    if term.op not in ("add", "mul", "div", "exp", "if"):
        return of_atom(term)
    first, *others = map(_loosely, term.args)
    if term.op == "if":
        return first * others[0] + (ONE + -first) * others[1]
    if term.op == "exp":
        return polynomials.exp(first)
    return first + others[0] if term.op == "add" else first * others[0] ** (1 if term.op == "mul" else -1)


def _number(value: Fraction) -> str:
    text = f"{float(value):.10g}"
    is_repeating = Fraction(text) != value and 1 < value.denominator < 100
    return f"({value})" if is_repeating else text
