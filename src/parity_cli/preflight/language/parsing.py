"""Parses the expressions and `{...}` templates of a rules file, and refuses a mistyped one before any rule runs."""

import ast
import inspect
import re
import warnings
from collections.abc import Collection

from parity_cli.preflight.document import MAX_DEPTH
from parity_cli.preflight.language.operations import FUNCTIONS, OPERATORS, STRUCTURE_FUNCTIONS
from parity_stubs.errors import ParityError, suggest

MAX_CHARACTERS = 2_000
LITERALS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

_ARITIES = {
    "has": (1,),
    "env": (1, 2),
    **{name: (len(inspect.signature(call).parameters),) for name, call in (FUNCTIONS | STRUCTURE_FUNCTIONS).items()},
}
_KEYS = (ast.Name, ast.Attribute, ast.Subscript)
_LOOPS = (ast.ListComp, ast.GeneratorExp)
_VALUES = (ast.Constant, ast.List, ast.Tuple)
_OPERATIONS = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call)
_PARTS = (ast.And, ast.Or, ast.comprehension, ast.Load, ast.Store)
_ALLOWED = (*_KEYS, *_LOOPS, *_VALUES, *_OPERATIONS, *_PARTS, *OPERATORS)


# Neither is a dataclass, which msgspec would expect to find as a table in the rules file.
class Expression:
    def __init__(self, text: str, tree: ast.expr) -> None:
        self.text = text
        self.tree = tree


class Template:
    def __init__(self, parts: tuple[str | int | Expression, ...]) -> None:
        self.parts = parts

    @property
    def expressions(self) -> list[Expression]:
        return [part for part in self.parts if isinstance(part, Expression)]

    def __str__(self) -> str:
        return "".join(f"{{{part.text}}}" if isinstance(part, Expression) else str(part) for part in self.parts)


def parse_condition(text: str, variables: Collection[str]) -> Expression:
    """Parse an expression that is to be true or false."""
    expression = _parse(text, variables)
    tree = expression.tree
    if isinstance(tree, (ast.BinOp, ast.List, ast.Tuple, *_LOOPS)):
        raise ParityError(f"{text!r} is a value, and a condition is needed. Compare it with something.")
    if not names_read(tree):
        raise ParityError(f"{text!r} reads no key or variable, so it checks nothing. Write keys without quotes.")
    return expression


def parse_template(text: str, variables: Collection[str]) -> Template:
    """Parse text in which each `{...}` is an expression."""
    pieces = re.split(r"(\{[^{}]*\})", text)
    plain_text = "".join(pieces[::2])
    if "${" in text or "{" in plain_text or "}" in plain_text:
        raise ParityError(f"{text[:200]!r} has a stray brace or '$'. A template is written like 'logs/{{vars.tag}}'.")
    parts = (_parse(piece[1:-1], variables) if piece.startswith("{") else piece for piece in pieces if piece)
    return Template(tuple(parts))


def names_read(node: ast.AST) -> set[str]:
    """Return the names through which `node` reads anything: the first parts of keys, `vars`, `item` or `env`."""
    match node:
        case ast.Name(id=name):
            return set() if name in LITERALS else {name}
        case ast.Call(func=ast.Name(id=function), args=arguments):
            own = {function} if function == "env" else set()
            return own.union(*map(names_read, arguments))
        case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
            inner = names_read(node.elt).union(*map(names_read, loop.ifs))
            return names_read(loop.iter) | (inner - names_read(loop.target))
    return set().union(*map(names_read, ast.iter_child_nodes(node)))


def variable_of(node: ast.AST) -> str | None:
    """Return NAME where `node` is `vars.NAME`."""
    match node:
        case ast.Attribute(value=ast.Name(id="vars"), attr=name):
            return name
    return None


def _parse(text: str, variables: Collection[str]) -> Expression:
    if len(text) > MAX_CHARACTERS:
        raise ParityError(f"An expression has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    source = text.strip()
    if "\n" in source:
        source = f"({source}\n)"
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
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
            raise ParityError(
                f"{type(node).__name__} is not part of the rules' language, which docs/preflight.md lists."
            )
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
