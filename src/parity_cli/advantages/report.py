"""Draws the audit of stored batches as a report."""

from collections.abc import Mapping, Sequence
from typing import Any

from parity_cli.advantages import findings
from parity_cli.advantages.batches import MAX_TASKS, Batch, Moments
from parity_cli.advantages.membership import owners
from parity_cli.advantages.whitening import Task, judge_tasks, pool_is_whitened
from parity_cli.reports.model import Block, Facts, Message, Report, Table
from parity_harness.contract import Contract
from parity_stubs.errors import ParityError
from parity_stubs.wording import counted

ERROR_DATA: Mapping[str, Any] = {"tasks": [], "pool": None, "cause": None}


def report(
    batches: Sequence[Batch],
    whole: Batch | None,
    contract: Contract,
    notices: Sequence[str],
    *,
    per_task: bool | None,
) -> Report:
    tasks = judge_tasks(batches, contract.whitening)
    if len(tasks) > MAX_TASKS:
        raise ParityError(f"The files have over {MAX_TASKS:,} tasks. Check which field holds the task.")
    failed = [task for task in tasks if task.status == "not whitened"]
    whitened = sum(task.status == "whitened" for task in tasks)
    pooled = bool(failed) and len(tasks) > 1 and pool_is_whitened(batches, contract.whitening)
    found = [findings.pooled(failed)] if pooled else list(findings.not_whitened(failed, contract.whitening))

    gaps = []
    if own_tasks := owners(batches, assume=per_task):
        found += findings.stray_rows(batches, own_tasks)
    else:
        gaps.append("stray rows (the files were taken as mixed; see --per-task)")
    if whole:
        found += findings.unmatched_rows(batches, whole)
    else:
        gaps.append("lost or repeated rows (needs --concatenated)")

    source = batches[0].file if len(batches) == 1 else counted(len(batches), "file")
    if not found and not whitened:
        raise ParityError(f"Nothing can be said of {source}: no active token has an advantage other than 0.")
    pool = sum((task.moments for task in tasks), Moments())
    warnings = [*notices, *findings.warnings(tasks, one_task_is_meant=bool(per_task))]
    blocks: list[Block] = [Facts([("Not checked", "; ".join(gaps))])] if gaps else []
    details: list[Block] = [_table(tasks, pool)]
    return Report(
        "advantages",
        title=f"{'MISMATCH' if found else 'MATCH'}  advantages by task in {source}",
        findings=found,
        warnings=[Message(warning) for warning in warnings],
        blocks=blocks,
        details=details,
        closing=f"{counted(pool.tokens, 'token')} in {counted(pool.rows, 'row')}: "
        f"{whitened:,} of {counted(len(tasks), 'task')} whitened",
        data={
            "contract": contract.name,
            "cause": "pooled" if pooled else None,
            "one_file_per_task": bool(own_tasks),
            "tasks": [{"task": task.name, "status": task.status, **_figures(task.moments)} for task in tasks],
            "pool": _figures(pool),
            "not_checked": gaps,
        },
    )


def _figures(moments: Moments) -> dict[str, float]:
    return {"rows": moments.rows, "tokens": moments.tokens, "mean": moments.mean, "deviation": moments.deviation}


def _table(tasks: Sequence[Task], pool: Moments) -> Table:
    rows = [(task.name, task.status, *_cells(task.moments)) for task in tasks]
    rows.append(("(all)", "", *_cells(pool)))
    return Table(("task", "", "rows", "tokens", "mean", "deviation"), rows, labels=2)


def _cells(moments: Moments) -> tuple[str, ...]:
    return f"{moments.rows:,}", f"{moments.tokens:,}", f"{moments.mean:z.4f}", f"{moments.deviation:.4f}"
