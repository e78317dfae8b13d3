"""Parses the expressions and `{...}` templates of a rules file, and refuses a mistyped one before any rule runs."""

import ast
import inspect
import re
import warnings
from collections.abc import Collection

from parity_cli.preflight.document import MAX_DEPTH
from parity_cli.preflight.operations import FUNCTIONS, OPERATORS, SHALLOW_FUNCTIONS
from parity_stubs.errors import ParityError, suggest

MAX_CHARACTERS = 2_000
LITERALS = {"true": True, "false": False, "null": None}

_ARITIES = {
    "has": (1,),
    "env": (1, 2),
    **{name: (len(inspect.signature(call).parameters),) for name, call in (FUNCTIONS | SHALLOW_FUNCTIONS).items()},
}
_KEYS = (ast.Name, ast.Attribute, ast.Subscript)
_LOOPS = (ast.ListComp, ast.GeneratorExp)
_ALLOWED = (
    *(*_KEYS, *_LOOPS, *OPERATORS),
    *(ast.And, ast.Or, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call),
    *(ast.Constant, ast.List, ast.Tuple, ast.comprehension, ast.Load, ast.Store),
)


# Neither is a dataclass, which msgspec would expect to find as a table in the rules file.
class Expression:
    def __init__(self, text: str, tree: ast.expr) -> None:
        self.text, self.tree = text, tree

    def uses(self, name: str) -> bool:
        """Tell whether `name` is read, other than as the variable of a `for`."""
        uses = {type(node.ctx) for node in ast.walk(self.tree) if isinstance(node, ast.Name) and node.id == name}
        return uses == {ast.Load}


class Template:
    def __init__(self, parts: tuple[str | int | Expression, ...]) -> None:
        self.parts = parts

    def __str__(self) -> str:
        return "".join(f"{{{part.text}}}" if isinstance(part, Expression) else str(part) for part in self.parts)


def parse_condition(text: str, variables: Collection[str]) -> Expression:
    """Parse an expression that is to be true or false."""
    expression = _parse(text, variables)
    tree = expression.tree
    if isinstance(tree, (ast.BinOp, ast.List, ast.Tuple, *_LOOPS)):
        raise ParityError(f"{text!r} is a value, and a condition is needed. Compare it with something.")
    if not any(isinstance(node, ast.Name) and node.id not in LITERALS for node in ast.walk(tree)):
        raise ParityError(f"{text!r} reads no key or variable, so it checks nothing. Write keys without quotes.")
    return expression


def parse_template(text: str, variables: Collection[str]) -> Template:
    """Parse text in which each `{...}` is an expression."""
    parts = re.split(r"\{([^{}]*)\}", text)
    if "${" in text or any("{" in part or "}" in part for part in parts[::2]):
        raise ParityError(f"{text[:200]!r} has a stray brace or '$'. A template is written like 'logs/{{vars.tag}}'.")
    parsed = (_parse(part, variables) if place % 2 else part for place, part in enumerate(parts))
    return Template(tuple(part for part in parsed if part != ""))


def variable_of(node: ast.AST) -> str | None:
    """Return NAME where `node` is `vars.NAME`."""
    match node:
        case ast.Attribute(value=ast.Name(id="vars"), attr=name):
            return name
    return None


def _parse(text: str, variables: Collection[str]) -> Expression:
    if len(text) > MAX_CHARACTERS:
        raise ParityError(f"An expression has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"({text}\n)" if "\n" in text.strip() else text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ParityError(
            f"{text!r} is not an expression. Compare with ==, join with and/or, put strings in quotes, "
            "and write an index or an odd key in brackets: paths[0], algorithm['lambda']."
        ) from None
    try:
        _check(tree, variables, depth=0)
    except ParityError as error:
        raise ParityError(f"In {text!r}: {error}") from None
    return Expression(" ".join(line.strip() for line in text.strip().splitlines()), tree)


def _check(node: ast.AST, variables: Collection[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ParityError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
    if (variable := variable_of(node)) is not None:
        if variable not in variables:
            raise ParityError(f"[vars] has no {variable!r}. {suggest(variable, variables)}")
        return
    match node:
        case ast.Is() | ast.IsNot():
            raise ParityError("write == or != in place of 'is'.")
        case ast.Name(id="vars"):
            raise ParityError("a variable is written vars.NAME, and a key named 'vars' config.vars.")
        case ast.Constant(value=value) if not isinstance(value, str | int | float | None):
            raise ParityError(f"{value!r} is not a value that a config can hold.")
        case ast.Call(func=ast.Name(id=name)):
            _check_call(node, name)
        case ast.Call():
            raise ParityError(f"there are no methods. The functions are {', '.join(sorted(_ARITIES))}.")
        case ast.ListComp(generators=[_, _, *_]) | ast.GeneratorExp(generators=[_, _, *_]):
            raise ParityError("a list takes one 'for'.")
        case ast.comprehension() if not isinstance(node.target, ast.Name) or _has_loop(node.iter):
            raise ParityError("a 'for' takes one name, and cannot run over another 'for'.")
        case _ if not isinstance(node, _ALLOWED):
            raise ParityError(f"{type(node).__name__} is not part of the rules' language.")
    for child in ast.iter_child_nodes(node):
        _check(child, variables, depth + 1)


def _check_call(call: ast.Call, name: str) -> None:
    if name not in _ARITIES:
        raise ParityError(f"there is no function {name!r}. {suggest(name, _ARITIES)}")
    if call.keywords or len(call.args) not in _ARITIES[name]:
        raise ParityError(f"{name}() takes {' or '.join(map(str, _ARITIES[name]))} unnamed argument(s).")
    if name == "has" and (not isinstance(call.args[0], _KEYS) or variable_of(call.args[0])):
        raise ParityError("has() takes a key, written without quotes.")


def _has_loop(tree: ast.AST) -> bool:
    return any(isinstance(node, _LOOPS) for node in ast.walk(tree))
