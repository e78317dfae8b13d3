"""Small changes to a module's syntax tree, of the kinds that people really make."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS: dict[type, tuple[type, ...]] = {
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.Pow: (ast.Mult,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.Is: (ast.IsNot,),
    ast.IsNot: (ast.Is,),
}
_METHODS = {"sum": "mean", "mean": "sum", "exp": "expm1", "square": "abs", "minimum": "maximum", "maximum": "minimum"}
_REMOVABLE = ("detach", "abs", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill")
_NOT_BEHAVIOUR = ("annotation", "returns", "decorator_list")
_SHOWN_CHARACTERS = 70

Step = tuple[str, int | None]


@dataclass(frozen=True)
class Mutation:
    """`lines` are those of which one must run for the change to matter. None stands for code that runs on import."""

    line: int
    lines: range | None
    change: str
    path: tuple[Step, ...]
    replacement: ast.expr

    def applied_to(self, module: ast.Module) -> ast.Module:
        mutated = parent = copy.deepcopy(module)
        for name, index in self.path[:-1]:
            parent = getattr(parent, name) if index is None else getattr(parent, name)[index]
        name, index = self.path[-1]
        if index is None:
            setattr(parent, name, self.replacement)
        else:
            getattr(parent, name)[index] = self.replacement
        return ast.fix_missing_locations(mutated)


def mutations(node: ast.AST, path: tuple[Step, ...] = (), lines: range | None = None) -> Iterator[Mutation]:
    """Yield every mutation under `node`. Annotations, messages and assertions are no part of the result."""
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr):
        return
    if isinstance(node, ast.FunctionDef):
        lines = range(node.body[0].lineno, (node.end_lineno or node.lineno) + 1)
    elif isinstance(node, ast.stmt) and lines is not None:
        body = getattr(node, "body", None)
        lines = range(node.lineno, max(body[0].lineno, node.lineno + 1) if body else (node.end_lineno or 0) + 1)
    if isinstance(node, ast.expr):
        for replacement in _replacements(node):
            change = f"{_shown(node)}  ->  {_shown(replacement)}"
            yield Mutation(node.lineno, lines, change, path, ast.copy_location(replacement, node))
    for name, value in ast.iter_fields(node):
        children = enumerate(value) if isinstance(value, list) else [(None, value)]
        for index, child in children if name not in _NOT_BEHAVIOUR else ():
            if isinstance(child, ast.AST):
                yield from mutations(child, (*path, (name, index)), lines)


def _replacements(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left, op, right):
            yield from (ast.BinOp(left, other(), right) for other in _OPERATORS.get(type(op), ()))
            yield from (left,) if isinstance(op, ast.Div | ast.Pow) else (left, right)
        case ast.BoolOp(op, values):
            yield from (ast.BoolOp(other(), values) for other in _OPERATORS[type(op)])
        case ast.Compare(left, [op], comparators):
            yield from (ast.Compare(left, [other()], comparators) for other in _OPERATORS.get(type(op), ()))
        case ast.UnaryOp(ast.USub() | ast.Invert() | ast.Not(), operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(value + 1)
        case ast.Constant(float(value)):
            yield ast.Constant(float(f"{value * 1.01:.6g}") or 0.01)
        case ast.Call(ast.Attribute(owner, name), args, keywords):
            on_torch = isinstance(owner, ast.Name) and owner.id in ("torch", "F")
            if name in _METHODS:
                yield ast.Call(ast.Attribute(owner, _METHODS[name], ast.Load()), args, keywords)
            if name in _REMOVABLE and (args or not on_torch):
                yield args[0] if on_torch else owner
            if name in ("exp", "square", "pow", "log_softmax", "logsumexp"):
                yield ast.Call(ast.Attribute(node, "detach", ast.Load()), [], [])
            if name == "where" and on_torch and len(args) == 3:
                yield from args[1:]


def _shown(node: ast.expr) -> str:
    text = ast.unparse(node)
    return (
        text
        if len(text) <= _SHOWN_CHARACTERS
        else f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    )
