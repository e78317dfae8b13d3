"""The source that one function runs, across modules, and a digest of it."""

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache

from parity_stubs.syntax import Definition, Import, Module, Statement, find_module
from parity_stubs.tree import Tree


def reachable(tree: Tree, module: Module, name: str) -> list[Statement]:
    """Return every statement that `name` may run. Config classes are left out: their options are read apart."""
    statements: dict[Statement, None] = {}
    queue, seen = [(module, name)], set()
    while queue:
        module, name = queue.pop()
        if (module.source.module, name) in seen:
            continue
        seen.add((module.source.module, name))
        for statement in (chosen := _needed(module, name)):
            if not statement.is_config:
                statements[statement] = None
                queue += _imported(tree, module, statement, chosen)
        unbound = {used for statement in chosen for used in statement.uses} | {name}
        for origin in module.star_imports:
            if other := find_module(tree, origin):
                queue += [(other, used) for used in sorted(unbound) if not module.binding(used)]
    return list(statements)


def fingerprint(tree: Tree, module: Module, name: str) -> str:
    """Return a digest that is the same for two revisions only if `name` runs the same code in both."""
    statements = reachable(tree, module, name)
    texts = (_members_used(statement, statements) or _code(statement) for statement in statements)
    return hashlib.sha256("\n".join(filter(None, texts)).encode()).hexdigest()


def _members_used(statement: Statement, statements: list[Statement]) -> str | None:
    """Return the members of a plain Enum that the statements name. None if it is no such class, or is used whole.

    A trainer lists its estimators in one, and a new member changes none of the others.
    """
    node = statement.node
    if not isinstance(node, ast.ClassDef) or not any(ast.unparse(base).endswith("Enum") for base in node.bases):
        return None
    members = {ast.unparse(item.targets[0]): item.value for item in node.body if isinstance(item, ast.Assign)}
    has_methods = not all(isinstance(item, ast.Assign | ast.Expr) for item in node.body)
    if has_methods or not all(isinstance(value, ast.Constant) for value in members.values()):
        return None
    nodes = [inner for other in statements for inner in ast.walk(other.node)]
    annotations = [inner.annotation for inner in nodes if isinstance(inner, ast.arg) and inner.annotation]
    named = [inner for inner in nodes if isinstance(inner, ast.Attribute) and inner.attr in members]
    harmless = {inner for outer in (*annotations, *named) for inner in ast.walk(outer)}
    if any(isinstance(inner, ast.Name) and inner.id == node.name and inner not in harmless for inner in nodes):
        return None
    used = sorted(f"{inner.attr} = {ast.unparse(members[inner.attr])}" for inner in named)
    return repr((node.name, *map(ast.unparse, node.bases), used))


@lru_cache(maxsize=1024)
def _needed(module: Module, name: str) -> list[Statement]:
    return module.needed_for([name])


@lru_cache(maxsize=4096)
def _nodes(statement: Statement) -> tuple[list[Import], list[tuple[str, str]]]:
    """Return a statement's imports, and each `owner.attribute` in it."""
    nodes = list(ast.walk(statement.node))
    attributes = [
        (ast.unparse(node.value), node.attr)
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute)
    ]
    return [node for node in nodes if isinstance(node, Import)], attributes


def _imported(tree: Tree, module: Module, statement: Statement, users: list[Statement]) -> Iterator[tuple[Module, str]]:
    for node in _nodes(statement)[0]:
        for alias in node.names:
            whole = alias.name
            if isinstance(node, ast.ImportFrom):
                origin = module.imported_module(node)
                whole = f"{origin}.{alias.name}"
                if other := find_module(tree, origin):
                    yield other, alias.name
                    if other.binding(alias.name) and not other.source.is_package:
                        continue
            if other := find_module(tree, whole):
                local = alias.asname or alias.name
                yield from ((other, name) for user in users for owner, name in _nodes(user)[1] if owner == local)


@lru_cache(maxsize=4096)
def _code(statement: Statement) -> str:
    """Return the statement's text without comments, layout, docstrings, or the name and place of a config class."""
    if isinstance(statement.node, ast.ImportFrom) and statement.node.names[0].name.endswith("Config"):
        return ""
    if statement.imported_name.startswith("typing."):
        return ""
    copy = ast.parse(ast.unparse(statement.node))
    for node in ast.walk(copy):
        if isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation).endswith("Config"):
            node.annotation = None
        if isinstance(node, Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(copy)
