"""Cuts a constructor down to the statements that set what a loss reads.

A trainer's `__init__` loads models and starts servers, so it cannot run. But it also says that `epsilon_high` falls
back to `epsilon`, and that must come from the revision at hand.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from parity_harness.trainers.source.code import Lineage, methods, names_in, parameters, words_in
from parity_stubs.syntax import Module, tail


@dataclass(frozen=True)
class Step:
    """One statement of a `function`."""

    module: Module
    function: ast.FunctionDef
    node: ast.stmt


def setup_steps(lineage: Lineage, method: str, wanted: Collection[str], given: Collection[str] = ()) -> list[Step]:
    """Return, in the order in which they run, the statements that the `wanted` attributes depend on.

    Those that are `given` are set by parity, and not looked for.
    """
    steps = list(_unrolled(lineage, methods(lineage, method)))
    needed = set(wanted)
    variables: dict[ast.FunctionDef, set[str]] = {step.function: set() for step in steps}
    while True:
        size = len(needed) + sum(map(len, variables.values()))
        kept = []
        for step in steps:
            if node := _pruned(step.node, needed - set(given), variables[step.function]):
                kept.append(Step(step.module, step.function, node))
                needed |= words_in([node])
                variables[step.function] |= names_in([node]) - {"self", "args", "model", *given}
        if size == len(needed) + sum(map(len, variables.values())):
            return kept


def assigned(node: ast.AST) -> tuple[set[str], set[str]]:
    """Return the attributes and the variables that some code sets or fills."""
    targets = [item for item in ast.walk(node) if isinstance(getattr(item, "ctx", None), ast.Store)]
    filled = [item.value for item in targets if isinstance(item, ast.Subscript)]
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner, "update" | "append" | "extend" | "add"))):
            filled.append(owner)
    attributes = {item.attr for item in (*targets, *filled) if isinstance(item, ast.Attribute)}
    return attributes, {item.id for item in targets if isinstance(item, ast.Name)}


def _unrolled(
    lineage: Lineage, chain: Sequence[tuple[Module, ast.FunctionDef]], inside: tuple[str, ...] = ()
) -> Iterator[Step]:
    """Yield the statements of the first method, with those of the parent's and of its helpers where it calls them."""
    if not chain:
        return
    module, function = chain[0]
    for node in function.body:
        call = node.value if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
        name = tail(call.func) if call else ""
        if name == function.name:
            yield from _unrolled(lineage, chain[1:], inside)
        elif call and ast.unparse(call) == f"self.{name}()" and name not in inside:
            helpers = [found for found in methods(lineage, name) if len(parameters(found[1])) == 1]
            yield from _unrolled(lineage, helpers, (*inside, name))
        else:
            yield Step(module, function, node)


def _pruned(node: ast.stmt, attributes: set[str], variables: set[str]) -> ast.stmt | None:
    sets = assigned(node)
    if isinstance(node, ast.FunctionDef) or (sets[0].isdisjoint(attributes) and sets[1].isdisjoint(variables)):
        return None
    if not isinstance(node, ast.If):
        return node
    cut = copy.copy(node)
    body, cut.orelse = (
        [kept for item in part if (kept := _pruned(item, attributes, variables))] for part in (node.body, node.orelse)
    )
    cut.body = body or [ast.copy_location(ast.Pass(), node)]
    return cut
