"""Draws the audit of stored batches as a report."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from parity_cli.advantages.batches import MAX_TASKS, Batch, Moments
from parity_cli.advantages.membership import Rows, owners, unmatched
from parity_cli.advantages.whitening import Task, judge_tasks, pool_is_whitened
from parity_cli.readers import place
from parity_cli.reports.model import Facts, Message, Report, Table, Text
from parity_harness.contract import Contract
from parity_stubs.errors import ParityError

ERROR_DATA: Mapping[str, Any] = {"tasks": [], "pool": None, "cause": None}
_UNJUDGED = {
    "all zero": "every advantage is 0. Whitening equal returns gives that, and so does a lost reward",
    "no tokens": "no token is active",
}


def report(
    batches: Sequence[Batch], whole: Batch | None, contract: Contract, notices: Sequence[str], *, per_task: bool | None
) -> Report:
    tasks = judge_tasks(batches, contract.whitening)
    if len(tasks) > MAX_TASKS:
        raise ParityError(f"The files have over {MAX_TASKS:,} tasks. Check which field holds the task.")
    own_tasks = owners(batches, assume=per_task)
    failed = [task for task in tasks if task.status == "not whitened"]
    pooled = bool(failed) and len(tasks) > 1 and pool_is_whitened(batches, contract.whitening)
    findings = [
        *([_pooled(failed)] if pooled else (_not_whitened(task, contract) for task in failed)),
        *(_strays(batches, own_tasks) if own_tasks else ()),
        *(_concatenation(batches, whole) if whole else ()),
    ]
    source = str(batches[0].file) if len(batches) == 1 else f"{len(batches):,} files"
    if not findings and not any(task.status == "whitened" for task in tasks):
        raise ParityError(f"Nothing can be said of {source}: no active token has an advantage other than 0.")

    pool = sum((task.moments for task in tasks), Moments())
    rows = [(task.name, task.status, *_cells(task.moments)) for task in tasks]
    facts = [
        ("Files", "one per task" if own_tasks else "taken as mixed batches, so any task may be in any file"),
        ("Concatenation", f"{whole.file}, held against its parts" if whole else "not checked"),
    ]
    warnings = [f"{task.name} was not judged: {_UNJUDGED[task.status]}." for task in tasks if task.status in _UNJUDGED]
    return Report(
        "advantages",
        title=f"{'MISMATCH' if findings else 'MATCH'}  advantages by task in {source}",
        findings=findings,
        warnings=[Message(warning) for warning in (*notices, *warnings, *_misspelt(tasks))],
        blocks=[
            Table(("task", "", "rows", "tokens", "mean", "deviation"), [*rows, ("(all)", "", *_cells(pool))], labels=2),
            Facts(facts),
        ],
        data={
            "contract": contract.name,
            "cause": "pooled" if pooled else None,
            "one_file_per_task": bool(own_tasks),
            "tasks": [{"task": task.name, "status": task.status, **_figures(task.moments)} for task in tasks],
            "pool": _figures(pool),
        },
    )


def _misspelt(tasks: Sequence[Task]) -> Iterator[str]:
    """Labels are compared exactly, as a trainer compares them."""
    seen: dict[str, str] = {}
    for task in tasks:
        first = seen.setdefault(unicodedata.normalize("NFKC", task.name).casefold().rstrip("."), task.name)
        if first != task.name:
            yield f"{first!a} and {task.name!a} count as two tasks. If they are one, spell it one way."


def _figures(moments: Moments) -> dict[str, float]:
    return {"rows": moments.rows, "tokens": moments.tokens, "mean": moments.mean, "deviation": moments.deviation}


def _cells(moments: Moments) -> tuple[str, ...]:
    return f"{moments.rows:,}", f"{moments.tokens:,}", f"{round(moments.mean, 4) + 0:.4f}", f"{moments.deviation:.4f}"


def _pooled(failed: Sequence[Task]) -> Message:
    names = [task.name for task in failed]
    return Message(
        f"The pool is whitened instead of each task: it has mean 0 and deviation 1, unlike {', '.join(names)}.",
        [Text("Compute the advantages on each task's rows alone, and concatenate afterwards.")],
        {"cause": "pooled", "tasks": names},
    )


def _not_whitened(task: Task, contract: Contract) -> Message:
    moments = task.moments
    tolerance = contract.whitening[moments.precision]
    centred = abs(moments.mean) <= tolerance
    hint = "It is centred but not scaled to 1. Estimators that normalise within a group, such as GRPO, do that."
    return Message(
        f"{task.name} is not whitened: its mean is {moments.mean:.4g} and its deviation {moments.deviation:.4g}, "
        f"which should be 0 and 1 within {tolerance:g}.",
        [Text(hint)] if centred else [],
        {"cause": "not_whitened", "task": task.name},
    )


def _strays(batches: Sequence[Batch], own_tasks: Sequence[str]) -> Iterator[Message]:
    for batch, own in zip(batches, own_tasks, strict=True):
        for task, moments in batch.tasks.items():
            if task != own:
                rows = Rows(batch.file, moments.rows, batch.first_rows[task])
                yield _about(rows, f"of the task {task}, in the file of {own}", "stray_rows")


def _concatenation(parts: Sequence[Batch], whole: Batch) -> Iterator[Message]:
    missing, extra = unmatched(parts, whole)
    for rows in missing:
        yield _about(rows, f"missing from {whole.file}, or changed there", "lost_rows")
    if extra.count:
        yield _about(extra, "in none of the parts, or repeated", "extra_rows")


def _about(rows: Rows, what: str, cause: str) -> Message:
    first, *others = rows.numbers
    more = f" and {rows.count - len(rows.numbers):,} more" if rows.count > len(rows.numbers) else ""
    listed = ", ".join([place(rows.file, first), *map(str, others)]) + more
    return Message(
        f"{rows.count:,} {'row is' if rows.count == 1 else 'rows are'} {what}: {listed}.",
        data={"cause": cause, "file": str(rows.file), "count": rows.count, "rows": list(rows.numbers)},
    )
