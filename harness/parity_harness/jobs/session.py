"""What every job sets up: the reference, the rules, the cases, and the result that is drawn from the score."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from parity_harness.case import SAMPLE, Case
from parity_harness.comparison import Comparison
from parity_harness.origin import Origin
from parity_harness.request import Runtime, Sweep
from parity_harness.result import Compared, Count, Finding, Progress, Provenance
from parity_harness.rules import Rules
from parity_harness.sides.device import architecture, open_device, uses_tf32
from parity_harness.sides.nursery import Nursery
from parity_harness.tally import Tally
from parity_harness.targets.base import Takes, Target


@dataclass(frozen=True)
class Context:
    nursery: Nursery
    report: Callable[[Progress], None]


@dataclass(frozen=True)
class Plan:
    """The cases of one sweep, fitted to what the candidate takes."""

    target: Target
    sweep: Sweep
    takes: Takes

    @cached_property
    def rules(self) -> Rules:
        device = open_device(self.sweep.runtime.device)
        return Rules.of(self.sweep.contract, self.target.op_class, self.sweep.dtypes, architecture(device))

    def cases(self) -> Iterator[Case]:
        """Yield the first seed, then the cases that need none, then the rest, so that most faults show early."""
        for seed in range(self.sweep.seeds):
            yield from map(self.fit, self.target.seeded_cases(seed, self.rules.dtypes))
            if seed == 0:
                yield from map(self.fit, self.target.fixed_cases(self.rules.dtypes))
        yield from map(self.fit, self.sweep.batches)

    def samples(self) -> list[Case]:
        """Return a few short cases that between them take the candidate down its usual paths."""
        drawn = [*self.target.seeded_cases(0, ["float32"])][1::6]
        drawn += [next(self.target.seeded_cases(0, ["bfloat16"]))]
        if mask := self.target.interface.by_role.get("mask"):
            drawn.append(replace(drawn[0], arrays=drawn[0].arrays | {mask.name: drawn[0].arrays[mask.name] & False}))
        return [replace(self.fit(case), regime=SAMPLE) for case in drawn]

    def fit(self, case: Case) -> Case:
        """Leave absent, or at its default, what the candidate does not take, and fix what the user fixed."""
        if not self.takes.ignores and not self.sweep.fixed:
            return case
        arrays = {name: array for name, array in case.arrays.items() if name not in self.takes.ignores}
        options = {name: value for name, value in case.options.items() if name not in self.takes.ignores}
        return replace(case, arrays=arrays, options={**options, **self.sweep.fixed})


def versions() -> dict[str, str]:
    loaded = {name: sys.modules[name] for name in ("beartype", "jaxtyping") if name in sys.modules}
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        **{name: str(getattr(module, "__version__", "")) for name, module in loaded.items()},
    }


def compared(
    comparison: Comparison,
    tally: Tally,
    origin: Origin,
    runtime: Runtime,
    findings: Sequence[Finding],
    upstream_files: dict[str, str],
) -> Compared:
    device, loaded = open_device(runtime.device), comparison.candidate.loaded
    return Compared(
        origin=origin,
        interface=comparison.target.interface,
        rules=comparison.rules,
        candidate_file=loaded.file,
        candidate_line=loaded.line,
        provenance=Provenance(
            versions=versions(),
            requested_device=runtime.device,
            device=str(device),
            architecture=architecture(device),
            tf32=uses_tf32(device),
            upstream_files=dict(upstream_files),
            candidate_files=loaded.hashes,
            output_dtypes={dtype: sorted(seen) for dtype, seen in tally.output_dtypes.items()},
            cast_down=tally.cast_down,
        ),
        regimes=dict(tally.regimes),
        invariances={name: count for name, count in tally.invariances.items() if _was_held(name, count, comparison)},
        set_aside=dict(tally.set_aside),
        tokens_set_aside=dict(tally.tokens_set_aside),
        max_abs_diff=tally.max_abs_diff,
        max_abs_diff_any=tally.max_abs_diff_any,
        findings=tuple(findings),
        warnings=(),
        hazards=dict(tally.hazards),
        unchecked=(),
        waived={waiver: tally.waived[waiver] for waiver in comparison.waivers},
    )


def _was_held(invariance: str, count: Count, comparison: Comparison) -> bool:
    """An invariance that upstream does not keep is not shown as kept, whichever cases happened to."""
    return count.matched < count.run or not comparison.upstream_breaks.get(invariance)
