"""What a broken rule is reported as: its key, what was expected and what was found."""

import ast
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from parity_cli.preflight.document import Key, Undecided, dotted
from parity_cli.preflight.evaluation import Evaluation, Scope
from parity_cli.preflight.expressions import Expression, variable_of
from parity_cli.preflight.operations import WrongType
from parity_cli.preflight.paths import Breach
from parity_cli.preflight.spelling import hidden, spell
from parity_stubs.errors import ParityError

_MAX_READS_SHOWN = 8


@dataclass(frozen=True)
class Finding:
    """`key` is the config's. A finding about a data file has `file`, and one about a manifest's key has `field` too."""

    breaches: Sequence[Breach]
    key: Key | None = None
    file: str | None = None
    field: Key | None = None
    undecided: bool = False
    rule: str = ""
    why: str = ""


def false_condition(condition: Expression, evaluation: Evaluation) -> Finding:
    """Report a condition that came out false, under the first key that it read."""
    key = next(iter(evaluation.keys), None)
    expected = _expected(condition, evaluation.scope, key)
    return Finding([Breach(expected, _found(evaluation, key) or "that it is false")], key)


def undecided(wanted: Expression | str, problem: Undecided, evaluation: Evaluation) -> Finding:
    """Report a rule that could not be evaluated. If it read nothing that could be to blame, the rule is mistyped."""
    key, found = problem.key, str(problem)
    if key is None and not evaluation.keys and not evaluation.environment:
        text = wanted.text if isinstance(wanted, Expression) else wanted
        raise ParityError(f"{text!r} cannot be evaluated: it has {problem}.")
    if isinstance(problem, WrongType):
        blamed = (at for culprit in problem.culprits for at, value in evaluation.keys.items() if value is culprit)
        key = next(blamed, next(iter(evaluation.keys), None))
        found = f"{_found(evaluation, key)} ({problem})"
    expected = _expected(wanted, evaluation.scope, key) if isinstance(wanted, Expression) else wanted
    return Finding([Breach(expected, found)], key, undecided=True)


def without_echoes(findings: Iterable[Finding]) -> list[Finding]:
    """Report a missing or mistyped key once, and not again for each rule that it kept from being evaluated."""
    findings = list(findings)
    named = {_place(finding) for finding in findings if not finding.undecided}
    kept = []
    for finding in findings:
        if not finding.undecided or _place(finding) not in named or not (finding.key or finding.field):
            kept.append(finding)
            named.add(_place(finding))
    return kept


def _place(finding: Finding) -> tuple[Any, ...]:
    return finding.key, finding.file, finding.field


def _expected(condition: Expression, scope: Scope, key: Key | None) -> str:
    """Spell the condition with its variables filled in. `key == 'a'` is just `'a'`, and `key > 0` just `> 0`."""
    tree = _Filler(scope).visit(copy.deepcopy(condition.tree))
    text = ast.unparse(tree)
    if key and isinstance(tree, ast.Compare) and ast.unparse(tree.left) == dotted(key):
        return text.removeprefix(f"{dotted(key)} ").removeprefix("== ")
    return text


def _found(evaluation: Evaluation, key: Key | None) -> str:
    keys = {at: spell(hidden(at[-1] if at else "", value)) for at, value in evaluation.keys.items()}
    if list(keys) == [key] and not evaluation.environment and key is not None:
        return keys[key]
    reads = [f"{dotted(at) or 'config'} = {value}" for at, value in keys.items()]
    reads += [
        f"{name} unset" if value is None else f"{name} = {spell(hidden(name, value))}"
        for name, value in evaluation.environment.items()
    ]
    more = len(reads) - _MAX_READS_SHOWN
    return ", ".join(reads[:_MAX_READS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


class _Filler(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (name := variable_of(node)) is None:
            return self.generic_visit(node)
        return ast.Name(spell(hidden(name, self._scope.variables[name])))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "item" and self._scope.item:
            return ast.Name(dotted(self._scope.item))
        return ast.Name(spell(self._scope.names[node.id])) if node.id in self._scope.names else node
