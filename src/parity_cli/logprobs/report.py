"""Draws a survey as a report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from parity_cli.logprobs import findings as judged
from parity_cli.logprobs.plots import picture
from parity_cli.logprobs.survey import Survey
from parity_cli.logprobs.totals import Group
from parity_cli.reports.model import Block, Facts, Message, Report, Table
from parity_harness.contract import Contract

ERROR_DATA = {
    "aggregates": dict.fromkeys(("max_abs_dlogp", "approx_kl0", "clipfrac0", "active_tokens")),
    "cause": None,
}
_KNOWN_AS = {
    "max_abs_dlogp": "RL-Kernel",
    "approx_kl0": "k3; prime-rl mismatch_kl, verl k3_kl",
    "clipfrac0": "RL-Kernel",
    "multiplicative_error": "NeMo-RL token_mult_prob_error",
    "k1": "verl rollout_corr/kl",
    "effective_sample_size": "verl rollout_is_eff_sample_size",
    "pearson": "verl rollout_actor_probs_pearson_corr",
}
_MAX_GROUPS_SHOWN = 12


def report(
    survey: Survey,
    contract: Contract,
    profile: str,
    limits: Mapping[str, float],
    notices: Sequence[str],
    *,
    plots: bool,
) -> Report:
    findings = judged.findings(survey, limits, profile)
    warnings = [*notices, *judged.warnings(survey, limits, failed=bool(findings))]
    roles = dict(zip(("trainer", "sampler"), contract.roles["train_infer_logprob_parity"], strict=True))
    source = str(survey.files[0]) if len(survey.files) == 1 else f"{len(survey.files):,} files"
    blocks = [
        _provenance(survey, roles, f"{profile}, from the contract {contract.name}"),
        _aggregates(survey, limits),
        *([picture(survey)] if plots else []),
        *_breakdowns(survey),
        *([_worst(survey)] if survey.worst else []),
    ]
    return Report(
        "logprobs",
        title=f"{'MISMATCH' if findings else 'MATCH'}  trainer against sampler in {source}",
        findings=findings,
        warnings=[Message(warning) for warning in warnings],
        blocks=blocks,
        data={"contract": contract.name, "profile": profile, "limits": limits, "roles": roles, **_data(survey)},
    )


def _data(survey: Survey) -> dict[str, Any]:
    cause = next((cause for cause, _ in judged.located_causes(survey)), None)
    return {
        "aggregates": survey.aggregates,
        "cause": cause and cause.name,
        "estimate": cause and {judged.ESTIMATES[cause.name]: cause.estimate},
        "files": len(survey.files),
        "rows": survey.rows,
        "fields": survey.fields,
        "diagnosed_tokens": len(survey.sample),
        "worst_tokens": [asdict(token) for token in survey.worst],
        **{
            f"by_{kind}": [{**asdict(group), "cause": _cause(survey, kind, group)} for group in groups]
            for kind, groups in survey.groups.items()
        },
    }


def _cause(survey: Survey, kind: str, group: Group) -> str | None:
    cause = survey.cause if len(survey.groups[kind]) == 1 else survey.group_causes[kind].get(group.name)
    return cause.name if cause else None


def _provenance(survey: Survey, roles: Mapping[str, str], profile: str) -> Facts:
    tokens = survey.aggregates["active_tokens"]
    drawn = f"; causes were sought in a sample of {len(survey.sample):,}" if len(survey.sample) != tokens else ""
    return Facts(
        [
            *((side.title(), f"{', '.join(survey.fields[side])} ({role})") for side, role in roles.items()),
            ("Mask", ", ".join(survey.fields["mask"]) or "none, so every token counts"),
            ("Tokens", f"{tokens:,} active in {survey.rows:,} row{'s' * (survey.rows > 1)}{drawn}"),
            ("Profile", profile),
        ]
    )


def _aggregates(survey: Survey, limits: Mapping[str, float]) -> Table:
    rows = []
    for name, known_as in _KNOWN_AS.items():
        value = survey.aggregates[name]
        limit = f"{'<=' if judged.within(value, limits[name]) else 'OVER'} {limits[name]:g}" if name in limits else ""
        rows.append((name, known_as, "undefined" if value is None else f"{value:.6g}", limit))
    return Table(("aggregate", "known from", "value", "limit"), rows, "With d = trainer - sampler:", labels=2)


def _breakdowns(survey: Survey) -> Iterator[Block]:
    for kind, groups in survey.groups.items():
        if len(groups) < (2 if kind == "file" else 1) or (kind == "file" and _files_are_steps(survey)):
            continue
        ranked = sorted(groups, key=lambda group: (not _cause(survey, kind, group), -group.approx_kl0))
        shown = {group.name for group in ranked[:_MAX_GROUPS_SHOWN]}
        rows = [
            (
                group.name,
                _cause(survey, kind, group) or "-",
                f"{group.active_tokens:,}",
                *(f"{value:.4g}" for value in (group.max_abs_dlogp, group.approx_kl0, group.multiplicative_error)),
            )
            for group in groups
            if group.name in shown
        ]
        cut = f" (the worst {len(shown)} of {len(groups):,}; --json has all)" if len(shown) < len(groups) else ""
        header = (kind, "cause", "tokens", "max_abs_dlogp", "approx_kl0", "multiplicative_error")
        yield Table(header, rows, f"By {kind}{cut}:", labels=2)


def _files_are_steps(survey: Survey) -> bool:
    """Whether the table by file would only repeat the one by step."""
    by_file, by_step = (sorted(group.active_tokens for group in survey.groups[kind]) for kind in ("file", "step"))
    return by_file == by_step


def _worst(survey: Survey) -> Table:
    rows = [
        (
            token.file,
            str(token.row),
            str(token.position),
            "-" if token.token_id is None else str(token.token_id),
            *(f"{value:.6g}" for value in (token.trainer, token.sampler)),
            f"{token.dlogp:+.3g}",
        )
        for token in survey.worst
    ]
    return Table(("file", "row", "position", "token id", "trainer", "sampler", "d"), rows, "Worst tokens:")
