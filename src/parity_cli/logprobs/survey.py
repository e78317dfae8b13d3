"""Reads the files once, and gathers all that the verdict needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from parity_cli.logprobs.causes import RELIABLE_TOKENS, Cause, diagnose
from parity_cli.logprobs.sample import Sample
from parity_cli.logprobs.tokens import active_tokens
from parity_cli.logprobs.totals import KINDS, Group, Token, Totals
from parity_cli.readers import Chunk
from parity_harness.contract.model import CauseLimits, LogprobLimits
from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from jaxtyping import Shaped


@dataclass(frozen=True)
class Survey:
    """`groups` is by kind (environment, step, file), and `group_causes` by kind and then the group's name."""

    files: Sequence[Path]
    empty_files: Sequence[Path]
    rows: int
    missing: int
    highest: float
    fields: Mapping[str, Sequence[str]]
    aggregates: Mapping[str, float | None]
    worst: Sequence[Token]
    groups: Mapping[str, Sequence[Group]]
    sample: Shaped[np.ndarray, " tokens"]
    cause: Cause | None
    group_causes: Mapping[str, Mapping[str, Cause]]


# Logprobs far from any real ones overflow exp, and then fail their limits as inf.
@np.errstate(all="ignore")
def survey(files: Sequence[Path], chunks: Iterable[Chunk], limits: LogprobLimits, *, skip_missing: bool) -> Survey:
    totals, sample = Totals(limits), Sample()
    fields: dict[str, dict[str, None]] = {"trainer": {}, "sampler": {}, "mask": {}}
    used = set()
    rows = missing = 0
    for chunk in chunks:
        active = active_tokens(chunk, skip_missing=skip_missing)
        rows += 0 if chunk.position else len(chunk.numbers)
        missing += active.missing
        for role in fields.keys() & chunk.fields.keys():
            fields[role][chunk.fields[role]] = None
        if len(active.d):
            codes = {kind: totals.breakdowns[kind].codes(active.labels(kind), len(chunk.numbers)) for kind in KINDS}
            totals.add(active, codes)
            sample.add(active, codes)
            used.add(chunk.file)
    if not totals.tokens:
        where = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more files"
        why = f"all {rows:,} rows, from row 1 on, are masked out or empty" if rows else "there is no row"
        raise ParityError(f"No active token in {where}: {why}. Check the mask, or name another with --field mask=NAME.")

    groups = {kind: totals.breakdowns[kind].groups() for kind in KINDS}
    return Survey(
        files=files,
        empty_files=[file for file in files if file not in used],
        rows=rows,
        missing=missing,
        highest=totals.highest,
        fields={role: list(names) for role, names in fields.items()},
        aggregates=totals.aggregates(),
        worst=totals.worst,
        groups={kind: sorted(by_code.values(), key=_numbers_first) for kind, by_code in groups.items()},
        sample=sample.tokens,
        cause=_diagnose(sample.tokens, limits.causes),
        group_causes={kind: _by_group(sample.tokens, kind, groups[kind], limits.causes) for kind in KINDS},
    )


def _diagnose(tokens: Shaped[np.ndarray, " tokens"], limits: CauseLimits) -> Cause | None:
    return diagnose(tokens["t"].copy(), tokens["q"].copy(), tokens["slot"].copy(), limits)


def _by_group(
    tokens: Shaped[np.ndarray, " tokens"], kind: str, groups: Mapping[int, Group], limits: CauseLimits
) -> dict[str, Cause]:
    """Diagnose each group alone, since a fault in one of them can vanish in the pool."""
    if len(groups) < 2:
        return {}
    order = np.argsort(tokens[kind], kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(tokens[kind][order])) + 1)
    return {
        groups[int(tokens[kind][part[0]])].name: cause
        for part in parts
        if len(part) >= RELIABLE_TOKENS and (cause := _diagnose(tokens[part], limits))
    }


def _numbers_first(group: Group) -> tuple[int, int]:
    return (0, int(group.name)) if group.name.isdecimal() else (1, 0)
