"""Runs the few statements of a constructor that a loss depends on."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

from parity_harness.trainers.source.code import parameters
from parity_harness.trainers.source.setup import Step, assigned
from parity_stubs.stand_ins import StandInUsed, stand_in
from parity_stubs.syntax import Module


def run_steps(steps: Sequence[Step], instance: Any, arguments: Mapping[str, Any]) -> None:
    """Each function gets those of `arguments` that it takes. What a statement fails to set becomes a stand-in."""
    scopes: dict[ast.FunctionDef, dict[str, Any]] = {}
    for step in steps:
        if step.function not in scopes:
            scopes[step.function] = _scope(step, instance, arguments)
        scope = scopes[step.function]
        try:
            run(step.module, step.node, scope)
        except (Exception, StandInUsed) as error:
            reason = f"line {step.node.lineno} of {step.module.source.path}, which sets it, cannot run ({error})"
            attributes, variables = assigned(step.node)
            vars(instance).update({name: stand_in(f"self.{name}", reason) for name in attributes})
            scope.update({name: stand_in(name, reason) for name in variables})


def run(module: Module, node: ast.stmt, scope: dict[str, Any]) -> None:
    exec(_compiled(module, node), scope)


def globals_of(module: Module) -> dict[str, Any]:
    imported = importlib.import_module(module.source.module)
    getattr(imported, "__file__", None)  # a trainer's module defines its names on demand only once it has been asked
    return dict(vars(imported))


def _scope(step: Step, instance: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    scope, own = globals_of(step.module), step.function.args
    named = parameters(step.function)
    for name, (_, default) in named.items():
        if name in arguments:
            scope[name] = arguments[name]
        elif default is None:
            scope[name] = stand_in(name, f"{step.function.name} has no default for it")
        else:
            try:
                scope[name] = eval(_compiled(step.module, default), scope)
            except (Exception, StandInUsed) as error:
                scope[name] = stand_in(name, f"its default cannot be evaluated ({error})")
    if own.vararg:
        scope[own.vararg.arg] = ()
    if own.kwarg:
        scope[own.kwarg.arg] = {name: value for name, value in arguments.items() if name not in named}
    return scope | {"self": instance}


@cache
def _compiled(module: Module, node: ast.stmt | ast.expr) -> CodeType:
    if isinstance(node, ast.expr):
        return compile(ast.Expression(node), module.source.path, "eval")
    return compile(ast.Module([node], []), module.source.path, "exec")
