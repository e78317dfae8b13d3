"""Judges a survey, and says in words what was found and where to look."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity_cli.logprobs.causes import MAX_FILLER, RELIABLE_TOKENS, Cause, unsampled
from parity_cli.logprobs.survey import Survey
from parity_cli.reports.model import Facts, Message, Text

ESTIMATES = {"shift": "shift", "truncation": "kept_mass", "temperature": "temperature_ratio"}
_MAX_NAMED = 5
# Rounding can leave a logprob a little above 0.
_POSITIVE = 1e-3


def located_causes(survey: Survey) -> list[tuple[Cause, str]]:
    """Return each kind of fault with where it was seen, which is empty for the data as a whole."""
    # A whole that mixes two faults, or one fault and none, is better described by its parts.
    in_parts = {cause.name for causes in survey.group_causes.values() for cause in causes.values()}
    whole = survey.cause if survey.cause and (not in_parts or survey.cause.name in in_parts) else None
    found = {whole.name: (whole, "")} if whole else {}
    for kind, causes in survey.group_causes.items():
        for cause in {cause.name: cause for cause in causes.values()}.values():
            alike = [name for name, other in causes.items() if other.name == cause.name]
            if cause.name not in found or (not found[cause.name][1] and 2 * len(alike) <= _testable(survey, kind)):
                found[cause.name] = (cause, f"{kind} {_listed(alike)}")
    return list(found.values())


def findings(survey: Survey, limits: Mapping[str, float], profile: str) -> list[Message]:
    causes = [_explain(cause, where) for cause, where in located_causes(survey)]
    over = [
        Message(
            f"{name} is {survey.aggregates[name]:.6g}, over the {profile} limit of {limit:g}.",
            data={"aggregate": name, "value": survey.aggregates[name], "limit": limit},
        )
        for name, limit in limits.items()
        if not within(survey.aggregates[name], limit)
    ]
    if over and not causes:
        over[-1] = Message(over[-1].message, [Text(_unstructured(survey))], over[-1].data)
    return causes + over


def within(value: float | None, limit: float) -> bool:
    return value is not None and value <= limit


def warnings(survey: Survey, limits: Mapping[str, float], *, failed: bool) -> Iterator[str]:
    tokens = len(survey.sample)
    if survey.missing:
        yield f"Left out {survey.missing:,} active tokens that have no sampler logprob (--skip-missing)."
    if survey.empty_files:
        yield f"No active token in {_listed([str(file) for file in survey.empty_files])}."
    if tokens < RELIABLE_TOKENS and not survey.cause:
        yield f"A cause needs about {RELIABLE_TOKENS} active tokens to show, and there are {tokens}."
    if not survey.worst:
        yield "The two sides are equal on every token. Check that one is not a copy of the other."
    if survey.highest > _POSITIVE:
        yield f"A logprob cannot be positive, and one is {survey.highest:g}. Check for logits, probabilities or losses."
    for kind, groups in survey.groups.items():
        over = [
            group.name
            for group in groups
            if group.active_tokens >= RELIABLE_TOKENS
            and not all(within(getattr(group, name, 0.0), limit) for name, limit in limits.items())
        ]
        if over and not failed:
            yield f"The whole is within the limits, but taken alone, {kind} {_listed(over)} is not."


def _testable(survey: Survey, kind: str) -> int:
    """Count the groups so large that a fault in all of them would have shown in each."""
    return int(np.count_nonzero(np.bincount(survey.sample[kind]) >= 2 * RELIABLE_TOKENS))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _explain(cause: Cause, where: str) -> Message:
    claim, evidence, advice = {"shift": _shift, "truncation": _truncation, "temperature": _temperature}[cause.name](
        cause
    )
    rows = [*([("Seen in", where)] if where else []), ("Evidence", evidence), ("Look at", advice)]
    data = {"cause": cause.name, ESTIMATES[cause.name]: cause.estimate, "where": where or None}
    return Message(f"Consistent with {claim}.", [Facts(rows)], data)


def _shift(cause: Cause) -> tuple[str, str, str]:
    distance = abs(int(cause.estimate))
    return (
        f"a shift: the trainer's logprobs are {distance} token{'s' * (distance > 1)} "
        f"{'late' if cause.estimate > 0 else 'early'}",
        f"moving them back cuts the typical gap from {cause.evidence['gap_before']:.2g} "
        f"to {cause.evidence['gap_after']:.2g}",
        "where logits are paired with labels (logits at i score token i + 1), and where the prompt is sliced off",
    )


def _truncation(cause: Cause) -> tuple[str, str, str]:
    evidence = f"mean(exp d) should be 1, and is {cause.estimate:.3f} +/- {cause.evidence['standard_error']:.3f}"
    if certain := int(cause.evidence["certain"]):
        evidence += f"; on {certain:,} tokens the sampler's logprob is exactly 0 and the trainer's is not"
    advice = "the sampler's top_p, top_k and min_p: turn them off, or apply the same cut in the trainer"
    if cause.evidence["tempered"]:
        advice += ". The two temperatures seem to differ as well"
    return f"truncated sampling: the sampler kept about {cause.estimate:.1%} of the probability mass", evidence, advice


def _temperature(cause: Cause) -> tuple[str, str, str]:
    likely, unlikely = ("higher", "lower") if cause.estimate > 1 else ("lower", "higher")
    return (
        f"a temperature mismatch: the sampler's is about {cause.estimate:.2f} times the trainer's",
        f"the trainer is {likely} on {cause.evidence['likely_share']:.0%} of the likeliest tokens, "
        f"and {unlikely} by {abs(cause.evidence['unlikely_mean']):.2g} on the least likely",
        f"whether both sides divide the logits by the same temperature: this fits a sampler at {cause.estimate:.2f} "
        f"with a trainer at 1, or a trainer at {1 / cause.estimate:.2f} with a sampler at 1",
    )


def _unstructured(survey: Survey) -> str:
    t, q = survey.sample["t"], survey.sample["q"]
    if (share := unsampled(t, q).mean()) > MAX_FILLER:
        return (
            f"On {share:.1%} of the tokens the sampler's logprob is exactly 0 and the trainer's is far below. "
            "Look at whether the mask covers prompt, tool or forced tokens, and whether sampling was greedy."
        )
    return (
        "No shift, truncation or temperature mismatch was recognised. These numbers cannot tell stale weights from "
        "rounding: look at weight syncing, then at the dtypes, quantisation and kernels of both sides."
    )
