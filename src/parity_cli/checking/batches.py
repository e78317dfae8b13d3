"""Turns the user's real sequences into cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from parity_cli.checking.batch_rows import MAX_TOKENS, Sample, read_samples
from parity_cli.readers import find_files
from parity_harness.case import Array, Case
from parity_harness.draw.scales import draw_options, generator
from parity_harness.interface import LABELS, Field, Interface
from parity_harness.result import Compared
from parity_stubs.errors import ParityError

_REGIME = "batch"
_ROWS_PER_LOSS = 8
# Healthy data never reaches a threshold at its default, so some of it runs under other options too.
_RERUNS_EACH, _MAX_RERUNS = 4, 64


@dataclass(frozen=True)
class Batch:
    """The cases, and what the report must say of data that did not reach them as it was."""

    cases: tuple[Case, ...]
    warnings: tuple[str, ...]
    unchecked: tuple[str, ...]

    def remarked(self, result: Compared) -> Compared:
        warnings = [*result.warnings, *self.warnings]
        if missing := len(self.cases) - (result.regimes[_REGIME].run if _REGIME in result.regimes else 0):
            warnings.append(f"{missing:,} of the {len(self.cases):,} cases from --batch were set aside, not compared.")
        return replace(result, warnings=tuple(warnings), unchecked=(*result.unchecked, *self.unchecked))


def read_batch(paths: Sequence[str], interface: Interface, names: Mapping[str, str]) -> Batch:
    if "mask" not in interface.by_role:
        raise ParityError(f"--batch takes logprobs or rewards, and {interface.target} needs logits.")
    found = find_files(Path(path).expanduser() for path in paths)
    samples = list(read_samples(found.files, interface, names))
    if not any(sample.arrays[interface.by_role["mask"].name].any() for sample in samples):
        raise ParityError(f"{', '.join(paths)}: no token is active, so there is nothing to check.")
    cases = [_case(group, interface) for group in _groups(samples, interface)]
    rng, reruns = generator(_REGIME), (cases * _RERUNS_EACH)[:_MAX_RERUNS] if interface.options else []
    cases += [replace(case, options=draw_options(rng, interface.options)) for case in reruns]

    warnings = [found.notice] if found.notice else []
    if (task := interface.by_role.get("task")) and len({str(sample.arrays[task.name]) for sample in samples}) == 1:
        warnings.append("The --batch rows are all of one task, so they cannot show pooling. Give one file per task.")
    return Batch(tuple(cases), tuple(warnings), tuple(_unchecked(samples, interface)))


def read_batches(paths: Sequence[str], interface: Interface, names: Mapping[str, str]) -> tuple[Case, ...]:
    return read_batch(paths, interface, names).cases


def _groups(samples: Sequence[Sample], interface: Interface) -> Iterator[Sequence[Sample]]:
    """A loss gets each sequence, or a few at a time. An estimator gets all rows at once, as it normalises them."""
    alike: dict[frozenset[str], list[Sample]] = {}
    for sample in samples:
        alike.setdefault(frozenset(sample.arrays), []).append(sample)
    if interface.policy is None and len(alike) > 1:
        first, second, *_ = (group[0] for group in alike.values())
        names = ", ".join(sorted(first.arrays.keys() ^ second.arrays.keys()))
        raise ParityError(f"Only one of {first.place} and {second.place} has {names}. Give it for all rows, or none.")
    size = len(samples) if interface.policy is None else _ROWS_PER_LOSS if "row" in interface.axes else 1
    for group in alike.values():
        yield from (group[at : at + size] for at in range(0, len(group), size))


def _case(samples: Sequence[Sample], interface: Interface) -> Case:
    width = max(sample.arrays[interface.by_role["mask"].name].size for sample in samples)
    if width * len(samples) > 4 * MAX_TOKENS:
        raise ParityError(f"Padded to one length, --batch would hold over {4 * MAX_TOKENS:,} tokens. Give it less.")
    arrays = {
        field.name: _stacked([sample.arrays[field.name] for sample in samples], field, width)
        for field in interface.fields
        if field.name in samples[0].arrays
    }
    options = {option.name: 1.0 for option in interface.options if option.required}
    return Case(arrays, options, "float32", _REGIME, scale=0.5)


def _stacked(column: Sequence[Array], field: Field, width: int) -> Array:
    if field.role in LABELS:
        return np.unique(column, return_inverse=True)[1]
    if "row" not in field.axes:
        return column[0]
    return np.stack([np.pad(item, (0, width - item.size)) if item.ndim else item for item in column])


def _unchecked(samples: Sequence[Sample], interface: Interface) -> Iterator[str]:
    if made_up := sum(sample.lacks_advantages for sample in samples):
        yield f"real advantages in {made_up:,} of {len(samples):,} --batch rows (they have none; +1 and -1 stood in)"
    if absent := [f.name for f in interface.fields if not any(f.name in sample.arrays for sample in samples)]:
        yield f"{', '.join(absent)} on the --batch rows (not in the files; left absent)"
    if zeroed := sum(sample.zeroed for sample in samples):
        yield f"{zeroed:,} masked values in --batch that were NaN, infinite or placeholders (replaced by 0)"
