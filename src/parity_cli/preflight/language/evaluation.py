"""Evaluates an expression, and keeps what it read, so that a finding can say what was found."""

import ast
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from parity_cli.preflight.document import (
    LIST,
    NUMBER,
    STRING,
    TABLE,
    Container,
    Document,
    EvaluationError,
    Key,
    MissingValue,
    Presence,
    dotted,
    kind,
)
from parity_cli.preflight.language.operations import (
    FUNCTIONS,
    OPERATORS,
    STRUCTURE_FUNCTIONS,
    WrongType,
    boolean,
    require,
)
from parity_cli.preflight.language.parsing import LITERALS, Expression, Template, variable_of
from parity_stubs.errors import ParityError

MAX_LOOP_STEPS = 10_000

_LoopVariables = Mapping[str, Any]


@dataclass(frozen=True)
class Scope:
    """What names mean. `document_name` stands for the whole document, and `item` is the key that `each` is at."""

    document: Document
    variables: Mapping[str, Any]
    names: Mapping[str, Any]
    item: Key | None = None
    document_name: str = "config"


@dataclass(frozen=True)
class Comparison:
    """One comparison that was made: the operands as written, and their values."""

    left_node: ast.expr
    operator: ast.cmpop
    right_node: ast.expr
    left: Any
    right: Any


@dataclass(frozen=True)
class _Reference:
    """A key that is not yet read: `a.b.c` must not resolve `a`, or need `a.b` where `a.b.c` has a default."""

    key: Key
    position: int  # among the keys that the expression mentions


class Evaluation:
    """Evaluates in one scope. Its attributes hold what it has read and compared."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.environment: dict[str, str | None] = {}
        self.comparisons: list[Comparison] = []
        self.empty_loops: list[Key] = []
        self._values: dict[Key, Any] = {}
        self._positions: dict[Key, int] = {}
        self._mentions = itertools.count()
        self._loop_steps = 0

    @property
    def keys(self) -> dict[Key, Any]:
        """The keys that were read, with their values, in the order of their mention."""
        return {key: self._values[key] for key in sorted(self._values, key=self._positions.__getitem__)}

    def holds(self, condition: Expression) -> bool:
        return boolean(self._resolve(self._run(condition)))

    def item_keys(self, expression: Expression) -> list[Key]:
        """Return the keys of the items of the list that `expression` names."""
        reference = self._run(expression)
        if not isinstance(reference, _Reference):
            raise ParityError(f"`each` takes the key of a list in the config, and got {expression.text!r}.")
        return [item.key for item in self._items(reference)]

    def fill(self, template: Template) -> Any:
        """Return a template's text. One that is a single `{...}` keeps that value's type."""
        values = [self._resolve(self._run(part)) if isinstance(part, Expression) else part for part in template.parts]
        if len(values) == 1:
            return values[0]
        return "".join(str(require(value, STRING, NUMBER)) for value in values)

    def _run(self, expression: Expression) -> Any:
        try:
            return self._evaluate(expression.tree, {})
        except OverflowError:
            raise EvaluationError("a number, a string or a list too large to evaluate") from None

    def _evaluate(self, node: ast.expr, bound: _LoopVariables) -> Any:
        """Return the value of `node`, in which each key is still a `_Reference`."""
        if (variable := variable_of(node)) is not None:
            return self.scope.variables[variable]
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return bound[node.id] if node.id in bound else self._name(node.id)
            case ast.Attribute():
                return _child(self._evaluate(node.value, bound), node.attr)
            case ast.Subscript():
                return _child(self._evaluate(node.value, bound), self._value(node.slice, bound))
            case ast.List() | ast.Tuple():
                return [self._evaluate(item, bound) for item in node.elts]
            case ast.UnaryOp():
                return OPERATORS[type(node.op)](self._value(node.operand, bound))
            case ast.BinOp():
                return OPERATORS[type(node.op)](self._value(node.left, bound), self._value(node.right, bound))
            case ast.Compare():
                return self._compare(node, bound)
            case ast.BoolOp():
                return self._and_or(node, bound)
            case ast.IfExp():
                branch = node.body if boolean(self._value(node.test, bound)) else node.orelse
                return self._evaluate(branch, bound)
            case ast.ListComp() | ast.GeneratorExp():
                return self._loop(node, bound)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, [self._evaluate(argument, bound) for argument in node.args])
        raise AssertionError(f"parsing let {type(node).__name__} through")

    def _value(self, node: ast.expr, bound: _LoopVariables) -> Any:
        return self._resolve(self._evaluate(node, bound))

    def _name(self, name: str) -> Any:
        if name in LITERALS:
            return LITERALS[name]
        if name in self.scope.names:
            return self.scope.names[name]
        key: Key = (name,)
        if name == "item" and self.scope.item is not None:
            key = self.scope.item
        elif name == self.scope.document_name:
            key = ()
        return _Reference(key, next(self._mentions))

    def _compare(self, node: ast.Compare, bound: _LoopVariables) -> bool:
        left_node = node.left
        left = self._value(left_node, bound)
        for operator, right_node in zip(node.ops, node.comparators, strict=True):
            right = self._value(right_node, bound)
            self.comparisons.append(Comparison(left_node, operator, right_node, left, right))
            if not OPERATORS[type(operator)](left, right):
                return False
            left_node, left = right_node, right
        return True

    def _and_or(self, node: ast.BoolOp, bound: _LoopVariables) -> bool:
        """A wrong type counts only if no other operand decides, so `x == 'auto' or x > 0` holds for both types."""
        deciding_value = isinstance(node.op, ast.Or)
        errors = []
        for operand in node.values:
            try:
                if boolean(self._value(operand, bound)) is deciding_value:
                    return deciding_value
            except WrongType as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return not deciding_value

    def _loop(self, node: ast.ListComp | ast.GeneratorExp, bound: _LoopVariables) -> list[Any]:
        (loop,) = node.generators
        source = self._evaluate(loop.iter, bound)
        items = self._items(source)
        if not items and isinstance(source, _Reference):
            self.empty_loops.append(source.key)
        self._loop_steps += len(items)
        if self._loop_steps > MAX_LOOP_STEPS:
            raise OverflowError
        name = ast.unparse(loop.target)
        condition = ast.BoolOp(ast.And(), loop.ifs)
        results = []
        for item in items:
            inner = {**bound, name: item}
            if self._and_or(condition, inner):
                results.append(self._evaluate(node.elt, inner))
        return results

    def _items(self, source: Any) -> list[Any]:
        value = require(self._read(source), LIST)
        if isinstance(value, Container):
            return [replace(source, key=(*source.key, index)) for index in value.names]
        if isinstance(source, _Reference):
            found = f"no such key (a default cannot stand for the items of {dotted(source.key)})"
            raise EvaluationError(found, source.key)
        return list(value)

    def _call(self, name: str, arguments: list[Any]) -> Any:
        if name == "has":
            return self._has(*arguments)
        if name == "env":
            return self._env(*self._resolve(arguments))
        if name in STRUCTURE_FUNCTIONS:
            return STRUCTURE_FUNCTIONS[name](*map(self._read, arguments))
        return FUNCTIONS[name](*self._resolve(arguments))

    def _has(self, reference: Any) -> bool:
        if not isinstance(reference, _Reference) or not reference.key:
            raise WrongType("has() of something that is not a key")
        present = self.scope.document.has(reference.key)
        if present:
            try:
                self.scope.document.get(reference.key)
            except MissingValue:
                raise
            except EvaluationError:  # an interpolation is present whether or not it resolves here
                pass
        if reference.key not in self._values:
            self._record(reference, Presence.PRESENT if present else Presence.ABSENT)
        return present

    def _env(self, name: Any, *default: Any) -> Any:
        require(name, STRING)
        value = dict(os.environ).get(name)  # os.environ raises on a name that cannot be encoded
        self.environment[name] = value
        if value is not None:
            return value
        if not default:
            raise EvaluationError(f"no {name} in the environment")
        return default[0]

    def _read(self, value: Any) -> Any:
        """Read a key, and leave the items of a list or a table unresolved."""
        if isinstance(value, _Reference):
            return self._record(value, self.scope.document.get(value.key))
        return value

    def _resolve(self, value: Any) -> Any:
        """Read every key in `value`, whole."""
        if isinstance(value, _Reference):
            return self._record(value, self.scope.document.resolve(value.key))
        if isinstance(value, list):
            return [self._resolve(item) for item in value]
        return value

    def _record(self, reference: _Reference, value: Any) -> Any:
        self._positions.setdefault(reference.key, reference.position)
        self._values[reference.key] = value
        return value


def _child(value: Any, name: Any) -> Any:
    if type(name) not in (str, int):
        raise WrongType(f"{kind(name)} used as a key", name)
    if isinstance(value, _Reference):
        return replace(value, key=(*value.key, name))
    try:
        return require(value, LIST, TABLE)[name]
    except (LookupError, TypeError):
        raise WrongType(f"{kind(value)} that has no item {name!r}", value) from None
