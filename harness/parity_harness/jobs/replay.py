"""Runs one saved counterexample on a freshly loaded adapter."""

from __future__ import annotations

from dataclasses import replace

from parity_harness.comparison import Comparison
from parity_harness.explain import wording
from parity_harness.jobs.session import Context, compared
from parity_harness.reference.recorded import RecordedReference
from parity_harness.request import Replay
from parity_harness.result import Compared, Example, Finding
from parity_harness.sides.candidate import Candidate
from parity_harness.sides.server import Load
from parity_harness.sweep import Sweeper
from parity_harness.targets import target_for
from parity_stubs.errors import ParityError


def replay(request: Replay, context: Context) -> Compared:
    saved = request.counterexample
    case = replace(saved.answer.case, test_invariances=bool(saved.check))
    target, reference = (
        target_for(saved.interface),
        RecordedReference([replace(saved.answer, case=case)], saved.narrows),
    )
    with Candidate(context.nursery, Load(request.adapter, saved.interface, request.tree, request.runtime)) as candidate:
        candidate.start_observing([(earlier, "") for earlier in saved.before] * saved.repeats)
        comparison = Comparison(target, saved.rules, reference, candidate)
        sweeper = Sweeper(comparison, [saved.check] if saved.check else [])
        list(sweeper.run([case]))
        tally = sweeper.tally
        if not tally.regimes and not any(outcome.status == "match" for outcome in tally.probes):
            raise ParityError("The counterexample holds no answer of upstream's that the adapter can be held to.")
        findings = [
            Finding(
                wording.judgment(outcome, invariance=bool(saved.before)),
                wording.message(outcome, target) + ".",
                example=Example(
                    case, outcome.check, outcome.canonical or outcome.expectation.observation, outcome.observed
                ),
            )
            for outcome in tally.failures
        ]
        notes = [*candidate.loaded.takes.notes, *(note for note, _ in tally.notes.values())]
        crashes = [note for note in notes if note.kind == "crash" and saved.as_trainer is not None]
        findings += [Finding("trainer_call", note.message) for note in crashes]
        result = compared(comparison, tally, saved.origin, request.runtime, findings, {})
        warnings = tuple(note.message for note in notes if note not in crashes)
        return replace(result, warnings=warnings, unchecked=("every other case (run `parity check` for those)",))
