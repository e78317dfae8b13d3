"""Says what is wrong with stored batches, and what is doubtful."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from parity_cli.advantages.batches import Batch
from parity_cli.advantages.membership import Rows, unmatched
from parity_cli.advantages.whitening import Task
from parity_cli.readers import place
from parity_cli.reports.model import Message, Text
from parity_stubs.wording import counted, listed

_MAX_TASK_FINDINGS = 5
_WHY_NOT_JUDGED = {
    "all zero": "every advantage is 0. Whitening equal returns gives that, and so does a lost reward",
    "no tokens": "no token is active",
}


def pooled(failed: Sequence[Task]) -> Message:
    means = listed([f"{task.name} (mean {task.moments.mean:.2g})" for task in failed])
    return Message(
        f"The pool is whitened instead of each task: it has mean 0 and deviation 1, unlike {means}.",
        [Text("Compute the advantages on each task's rows alone, and concatenate afterwards.")],
        {"cause": "pooled", "tasks": [task.name for task in failed]},
    )


def not_whitened(failed: Sequence[Task], tolerances: Mapping[str, float]) -> Iterator[Message]:
    hint = "It is centred but not scaled to 1. Estimators that normalise within a group, such as GRPO, do that."
    for task in failed[:_MAX_TASK_FINDINGS]:
        moments = task.moments
        tolerance = tolerances[moments.precision]
        yield Message(
            f"{task.name} is not whitened: its mean is {moments.mean:.4g} and its deviation {moments.deviation:.4g}, "
            f"which should be 0 and 1 within {tolerance:g}.",
            [Text(hint)] if abs(moments.mean) <= tolerance else [],
            {"cause": "not_whitened", "task": task.name},
        )
    if others := [task.name for task in failed[_MAX_TASK_FINDINGS:]]:
        data = {"cause": "not_whitened", "task": others[0], "tasks": others}
        yield Message(f"Not whitened either: {listed(others)}.", data=data)


def stray_rows(batches: Sequence[Batch], own_tasks: Sequence[str]) -> Iterator[Message]:
    for batch, own in zip(batches, own_tasks, strict=True):
        for task, moments in batch.tasks.items():
            if task != own:
                rows = Rows(batch.file, moments.rows, batch.first_rows[task])
                yield _about(rows, f"of the task {task}, in the file of {own}", "stray_rows")


def unmatched_rows(parts: Sequence[Batch], whole: Batch) -> Iterator[Message]:
    missing, extra = unmatched(parts, whole)
    for rows in missing:
        yield _about(rows, f"missing from {whole.file}, or changed there", "lost_rows")
    if extra.count:
        yield _about(extra, "in none of the parts, or repeated", "extra_rows")


def warnings(tasks: Sequence[Task], *, one_task_is_meant: bool) -> Iterator[str]:
    if len(tasks) == 1 and tasks[0].status == "whitened" and not one_task_is_meant:
        yield (
            f"Every row has the task {tasks[0].name!r}, so whitening over the pool would pass too. Name the field "
            "that tells tasks apart with --field task=NAME, or pass --per-task if these are one task's rows."
        )
    for status, why in _WHY_NOT_JUDGED.items():
        if names := [task.name for task in tasks if task.status == status]:
            yield f"{listed(names)} {'was' if len(names) == 1 else 'were'} not judged: {why}."
    yield from _misspelt(tasks)


def _misspelt(tasks: Sequence[Task]) -> Iterator[str]:
    """Labels are compared exactly, as a trainer compares them."""
    seen: dict[str, str] = {}
    for task in tasks:
        first = seen.setdefault(unicodedata.normalize("NFKC", task.name).casefold().rstrip("."), task.name)
        if first != task.name:
            yield f"{first!a} and {task.name!a} count as two tasks. If they are one, spell it one way."


def _about(rows: Rows, what: str, cause: str) -> Message:
    first, *others = rows.numbers
    where = listed([place(rows.file, first), *others], rows.count)
    return Message(
        f"{counted(rows.count, 'row')} {'is' if rows.count == 1 else 'are'} {what}: {where}.",
        data={"cause": cause, "file": str(rows.file), "count": rows.count, "rows": list(rows.numbers)},
    )
