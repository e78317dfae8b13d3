"""Judges a survey: what fails, what is doubtful, and what could not be checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from parity_cli.logprobs.causes import RELIABLE_TOKENS
from parity_cli.logprobs.causes.prompt import WORTH_A_NAME
from parity_cli.logprobs.diagnosis import Diagnosis, Located
from parity_cli.logprobs.explanations import advice_without_cause, explain, explain_rows
from parity_cli.logprobs.survey import Survey
from parity_cli.logprobs.totals import Group
from parity_cli.reports.model import Message
from parity_stubs.wording import listed


@dataclass(frozen=True)
class Profile:
    """The limits in force, by aggregate."""

    name: str
    limits: Mapping[str, float]

    def allows(self, aggregate: str, value: float | None) -> bool:
        return value is not None and value <= self.limits[aggregate]


def findings(survey: Survey, diagnosis: Diagnosis, profile: Profile) -> list[Message]:
    """Return the causes, and then the aggregates that are over their limits."""
    causes = [explain(located) for located in diagnosis.causes]
    if diagnosis.rows.odd.any():
        causes.insert(0, explain_rows(survey, diagnosis))
    over = [
        Message(
            f"{name} is {survey.aggregates[name]:.6g}, over the {profile.name} limit of {limit:g}.",
            data={"aggregate": name, "value": survey.aggregates[name], "limit": limit},
        )
        for name, limit in profile.limits.items()
        if not profile.allows(name, survey.aggregates[name])
    ]
    if causes or not over:
        return causes + over
    if diagnosis.prompt and diagnosis.prompt.estimate >= WORTH_A_NAME:
        return [explain(Located(diagnosis.prompt)), *over]
    return [*over[:-1], replace(over[-1], blocks=[advice_without_cause(diagnosis)])]


def warnings(survey: Survey, diagnosis: Diagnosis, profile: Profile, *, failed: bool) -> Iterator[str]:
    yield from survey.evidence.warnings()
    if empty := [file for file in survey.files if file not in survey.evidence.files]:
        yield f"No active token in {listed(empty)}."
    tokens = len(survey.sample)
    if tokens < RELIABLE_TOKENS and not diagnosis.causes:
        yield f"A cause needs about {RELIABLE_TOKENS} active tokens to show, and there are {tokens}."
    if failed:
        return
    for kind, groups in survey.groups.items():
        if over := [group.name for group in groups if _is_over(group, profile)]:
            yield f"The whole is within the limits, but taken alone, {kind} {listed(over)} is not."
    if diagnosis.prompt and diagnosis.prompt.estimate >= WORTH_A_NAME:
        yield (
            f"The gap is {diagnosis.prompt.estimate:.1f} times as large on each row's first tokens. "
            "Check that both sides have the same prompt."
        )


def unchecked(survey: Survey, diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the causes that this dump could not have shown."""
    if survey.odd_rows.judged < 2:
        yield "rows that stand out (needs several rows of 8 tokens)"
    if survey.sample["token_id"].max() < 0:
        yield "penalties (needs token_ids)"
    if not diagnosis.has_entropy:
        yield "sampling settings that raw logprobs hide (needs the entropy behind the trainer's logprobs)"


def _is_over(group: Group, profile: Profile) -> bool:
    within = all(profile.allows(name, getattr(group, name, 0.0)) for name in profile.limits)
    return group.active_tokens >= RELIABLE_TOKENS and not within
