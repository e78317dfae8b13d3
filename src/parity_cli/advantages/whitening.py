"""Judges whether each task was whitened alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from parity_cli.advantages.batches import Batch, Moments

Status = Literal["whitened", "not whitened", "all zero", "no tokens"]


@dataclass(frozen=True)
class Task:
    name: str
    moments: Moments
    status: Status


def judge_tasks(batches: Sequence[Batch], tolerances: Mapping[str, float]) -> list[Task]:
    """A task that spans files may be whitened over all of them (shards of a batch), or within each (several steps)."""
    parts: dict[str, list[Moments]] = {}
    for batch in batches:
        for name, moments in batch.tasks.items():
            parts.setdefault(name, []).append(moments)
    return [Task(name, sum(own, Moments()), _overall(own, tolerances)) for name, own in parts.items()]


def pool_is_whitened(batches: Sequence[Batch], tolerances: Mapping[str, float]) -> bool:
    return _overall([sum(batch.tasks.values(), Moments()) for batch in batches], tolerances) == "whitened"


def _overall(parts: Sequence[Moments], tolerances: Mapping[str, float]) -> Status:
    statuses = {_status(part, tolerances) for part in parts}
    if "whitened" in statuses and "not whitened" not in statuses:
        return "whitened"
    return _status(sum(parts, Moments()), tolerances)


def _status(moments: Moments, tolerances: Mapping[str, float]) -> Status:
    if not moments.tokens:
        return "no tokens"
    # Whitening equal returns gives zeros, at any precision.
    if max(abs(moments.mean), moments.deviation) <= tolerances["float32"]:
        return "all zero"
    tolerance = tolerances[moments.precision]
    scaled = min(abs(moments.deviation - 1), abs(moments.population_deviation - 1)) <= tolerance
    return "whitened" if scaled and abs(moments.mean) <= tolerance else "not whitened"
