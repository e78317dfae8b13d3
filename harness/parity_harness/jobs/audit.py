"""Measures a pass: mutates the adapter in memory, and sees which mutants the sweep lets through."""

from __future__ import annotations

import ast
import itertools
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from parity_harness.case import Case
from parity_harness.jobs.check import Checker, load_of, sweep_all
from parity_harness.jobs.session import Context
from parity_harness.mutation import mutations
from parity_harness.request import Audit
from parity_harness.result import Audited, Mutant, Progress
from parity_harness.sides.candidate import Candidate
from parity_harness.sweep import Sweeper
from parity_stubs.errors import ParityError

MAX_MUTANTS = 2000
# A mutant that needs this many times the whole clean sweep for one answer has hung.
_PATIENCE = 5


def audit(request: Audit, context: Context) -> Audited:
    with Candidate(context.nursery, load_of(request.check)) as candidate:
        start = time.monotonic()
        clean = Checker(request.check, candidate)
        sweep_all(clean, context)
        patience = _PATIENCE * (time.monotonic() - start)
        result = clean.result()
        if result.findings:
            return Audited(result)
        cases = list(clean.plan.cases() if clean.steering else clean.cases())
        reached = candidate.lines_run(cases)
        files = [file for file in candidate.loaded.hashes if any(file == seen for seen, _ in reached)]
        folder = Path(candidate.loaded.file).parent
        files += [file for file in candidate.loaded.hashes if file not in files and Path(file).parent == folder]

    modules = {file: ast.parse(Path(file).read_bytes(), file) for file in files}
    planned = [(file, mutation) for file, module in modules.items() for mutation in mutations(module)]
    if not 0 < len(planned) <= MAX_MUTANTS:
        raise ParityError(
            f"The adapter's files give {len(planned):,} mutants, and an audit needs 1 to {MAX_MUTANTS:,}."
        )
    trial = _Trial(clean, cases, context, patience)
    mutants = []
    for number, (file, mutation) in enumerate(planned):
        context.report(Progress("Mutants", number, len(planned)))
        runs = mutation.lines is None or any((file, line) in reached for line in mutation.lines)
        runs &= mutation.lines is not None or _is_used(modules[file], mutation.line, file, reached)
        fate = trial.fate({file: mutation.applied_to(modules[file])}) if runs else "not run"
        mutants.append(Mutant(file, mutation.line, mutation.change, fate))
    return Audited(result, tuple(mutants))


class _Trial:
    """Runs mutants on the clean sweep's cases, whose answers are worked out once."""

    def __init__(self, clean: Checker, cases: list[Case], context: Context, patience: float) -> None:
        self.clean, self.cases, self.context, self.patience = clean, cases, context, patience
        self.known, self.expect = set(cases), cache(clean.comparison.reference.expect)

    def fate(self, mutated: dict[str, ast.Module]) -> str:
        clean = self.clean
        request = replace(clean.request, adapter=replace(clean.request.adapter, mutated=mutated))
        try:
            with Candidate(self.context.nursery, load_of(request), self.patience) as candidate:
                checker = Checker(request, candidate, clean.comparison.live)
                if set(checker.plan.takes.notes) - set(clean.plan.takes.notes):
                    return "warned"
                comparison = replace(clean.comparison, candidate=candidate)
                sweeper = Sweeper(
                    comparison,
                    clean.sweeper.invariances,
                    expect=lambda case: self.expect(case) if case in self.known else comparison.reference.expect(case),
                )
                for _ in sweeper.run(itertools.chain(self.cases, checker.steered())):
                    if sweeper.tally.failures:
                        return "failed"
                    if sweeper.tally.notes.keys() - clean.sweeper.tally.notes.keys():
                        return "warned"
        except TimeoutError:
            return "hung"
        except ParityError:
            return "crashed"
        return "survived"


def _is_used(module: ast.Module, line: int, file: str, reached: set[tuple[str, int]]) -> bool:
    """Tell whether code that ran mentions a name which the module-level statement at `line` binds."""
    statement = next(node for node in module.body if node.lineno <= line <= (node.end_lineno or line))
    bound = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    uses = [node for node in ast.walk(module) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    bodies = {at for node in functions for at in range(node.body[0].lineno, (node.end_lineno or 0) + 1)}
    lines = [node.lineno for node in uses if node.id in bound]
    return not lines or any(at not in bodies or (file, at) in reached for at in lines)
