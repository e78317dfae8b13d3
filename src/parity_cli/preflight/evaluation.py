"""Evaluates an expression with simpleeval, and keeps what it read, so that a finding can say what was found."""

import ast
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from simpleeval import EvalWithCompoundTypes, InvalidExpression

from parity_cli.preflight.document import Branch, Document, Key, Presence, Undecided, Unfilled, dotted, kind
from parity_cli.preflight.expressions import LITERALS, Expression, Template, variable_of
from parity_cli.preflight.operations import FUNCTIONS, OPERATORS, SHALLOW_FUNCTIONS, WrongType, boolean, need
from parity_stubs.errors import ParityError


@dataclass(frozen=True)
class Scope:
    """What names mean. `top` names the whole document, and `item` is the key that `each` has reached."""

    document: Document
    variables: Mapping[str, Any]
    names: Mapping[str, Any]
    item: Key | None = None
    top: str = "config"


class Evaluation(EvalWithCompoundTypes):  # type: ignore[misc]
    """Evaluates in one scope. `keys` and `environment` hold what has been read."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._read: dict[Key, tuple[int, Any]] = {}
        self._mentions = itertools.count()
        self.environment: dict[str, str | None] = {}
        super().__init__({node: _on(_whole, call) for node, call in OPERATORS.items()}, {}, {})
        self.functions = {
            **{name: _on(_whole, call) for name, call in FUNCTIONS.items()},
            **{name: _on(_shallow, call) for name, call in SHALLOW_FUNCTIONS.items()},
            "env": _on(_whole, self._env),
            "has": self._has,
        }

    @property
    def keys(self) -> dict[Key, Any]:
        """In the order of their mention, which is not that of their reading: in `a % (b * 2)`, `b` is read first."""
        return {key: value for key, (_, value) in sorted(self._read.items(), key=lambda entry: entry[1][0])}

    def note(self, place: "_Place", value: Any) -> None:
        self._read[place.key] = self._read.get(place.key, (place.mention,))[0], value

    def holds(self, condition: Expression) -> bool:
        return boolean(self.value(condition))

    def value(self, expression: Expression) -> Any:
        return _whole(self._run(expression))

    def items(self, expression: Expression) -> list[Key]:
        """Return the keys of the items of the list that `expression` names."""
        place = self._run(expression)
        if not isinstance(place, _Place):
            raise ParityError(f"`each` takes the key of a list in the config, and got {expression.text!r}.")
        return [item.key for item in place]

    def fill(self, template: Template) -> Any:
        """Return a template's text. One that is a single `{...}` keeps that value's type."""
        values = [self.value(part) if isinstance(part, Expression) else part for part in template.parts]
        if len(values) == 1:
            return values[0]
        return "".join(str(need(value, kind(""), kind(0))) for value in values)

    def _run(self, expression: Expression) -> Any:
        try:
            return self.eval(expression.text, expression.tree)
        except (InvalidExpression, OverflowError):
            raise Undecided("a number, a string or a list too large to evaluate") from None

    def _eval_name(self, node: ast.Name) -> Any:
        if node.id in (known := {**LITERALS, **self.scope.names}):
            return known[node.id]
        if node.id == "item" and self.scope.item is not None:
            return _Place(self, self.scope.item, next(self._mentions))
        return _Place(self, () if node.id == self.scope.top else (node.id,), next(self._mentions))

    def _eval_attribute(self, node: ast.Attribute) -> Any:
        if (variable := variable_of(node)) is not None:
            return self.scope.variables[variable]
        return _step(self._eval(node.value), node.attr)

    def _eval_subscript(self, node: ast.Subscript) -> Any:
        return _step(self._eval(node.value), _whole(self._eval(node.slice)))

    def _eval_ifexp(self, node: ast.IfExp) -> Any:
        return self._eval(node.body if boolean(_whole(self._eval(node.test))) else node.orelse)

    def _eval_boolop(self, node: ast.BoolOp) -> bool:
        """A wrong type counts only if no other operand decides, so `x == 'auto' or x > 0` holds for both types."""
        deciding = isinstance(node.op, ast.Or)
        wrong = None
        for operand in node.values:
            try:
                if boolean(_whole(self._eval(operand))) is deciding:
                    return deciding
            except WrongType as error:
                wrong = wrong or error
        if wrong:
            raise wrong
        return not deciding

    def _eval_comprehension(self, node: ast.ListComp) -> Any:
        """simpleeval would run over a string's letters, and take any value for a condition."""
        (loop,) = node.generators
        need(_shallow(self._eval(loop.iter)), kind([]))
        strict = ast.comprehension(loop.target, loop.iter, [ast.BoolOp(ast.And(), loop.ifs)], is_async=0)
        return super()._eval_comprehension(ast.ListComp(node.elt, [strict]))

    def _has(self, place: Any) -> bool:
        if not isinstance(place, _Place) or not place.key:
            raise WrongType("has() of something that is not a key")
        if present := self.scope.document.has(place.key):
            try:
                self.scope.document.get(place.key)
            except Undecided as problem:
                if isinstance(problem, Unfilled):  # an interpolation is present whether or not it resolves here
                    raise
        if place.key not in self._read:
            self.note(place, Presence.PRESENT if present else Presence.ABSENT)
        return present

    def _env(self, name: Any, *default: Any) -> Any:
        value = self.environment[name] = dict(os.environ).get(need(name, kind("")))
        if value is None and not default:
            raise Undecided(f"no {name} in the environment")
        return default[0] if value is None else value


@dataclass(frozen=True)
class _Place:
    """A key that is not yet read: `a.b.c` must not resolve `a`, or need `a.b` where `a.b.c` has a default."""

    evaluation: Evaluation
    key: Key
    mention: int

    def read(self, *, whole: bool) -> Any:
        document = self.evaluation.scope.document
        value = document.whole(self.key) if whole else document.get(self.key)
        self.evaluation.note(self, value)
        return value

    def __iter__(self) -> Iterator["_Place"]:
        value = need(self.read(whole=False), kind([]))
        if not isinstance(value, Branch):
            raise Undecided(f"no such key (a default cannot stand for the items of {dotted(self.key)})", self.key)
        return (replace(self, key=(*self.key, index)) for index in value.names)


def _step(value: Any, name: Any) -> Any:
    if type(name) not in (str, int):
        raise WrongType(f"{kind(name)} used as a key", name)
    if isinstance(value, _Place):
        return replace(value, key=(*value.key, name))
    try:
        return need(value, kind([]), kind({}))[name]
    except (LookupError, TypeError):
        raise WrongType(f"{kind(value)} that has no item {name!r}", value) from None


def _whole(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return value.read(whole=True) if isinstance(value, _Place) else value


def _shallow(value: Any) -> Any:
    return value.read(whole=False) if isinstance(value, _Place) else value


def _on(read: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(read, operands))
