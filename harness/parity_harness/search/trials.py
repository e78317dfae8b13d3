"""Runs one law over many batches, and keeps what it found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from parity_harness.judge.subject import LiveSubject
from parity_harness.model.case import Case
from parity_harness.model.vetted import Breach
from parity_harness.relations.laws.base import Law, Unfit


@dataclass
class Trial:
    """`set_aside` counts the cases that the law could not judge, by the reason."""

    law: Law
    held: int = 0
    breaches: list[tuple[Case, Breach]] = field(default_factory=list)
    set_aside: Counter[str] = field(default_factory=Counter)

    @property
    def run(self) -> int:
        return self.held + len(self.breaches)


def run_trial(subject: LiveSubject, law: Law, batches: Sequence[Case]) -> Trial:
    """A batch ends at its first finding. Options that are known to break the law are not tried again with others."""
    trial = Trial(law)
    for batch in batches[:1] if law.is_tried_once else batches:
        changed = subject.changed_options(batch).items()
        known = (subject.changed_options(case) for case, breach in trial.breaches if not breach.is_warning)
        if any(options.items() <= changed for options in known):
            continue
        for case in law.cases(subject.interface, batch):
            try:
                breach = law.test(subject, case)
            except Unfit as unfit:
                trial.set_aside[unfit.why] += 1
                continue
            if breach is None:
                trial.held += 1
                continue
            trial.breaches.append((case, breach))
            if not breach.is_warning:
                break
    return trial
