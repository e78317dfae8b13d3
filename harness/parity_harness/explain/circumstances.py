"""Causes that show in when the candidate fails, or in what cures it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity_harness.case import Case, Expectation, Observation
from parity_harness.decision import Decision, Site
from parity_harness.explain.evidence import Evidence
from parity_harness.interface import with_array, with_options
from parity_harness.reference.conditioning import estimate
from parity_harness.result import Cause
from parity_harness.sides.tracing import Tracer

_LONG = 8
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "min", "max", "fmin", "fmax")


def default(evidence: Evidence) -> Cause | None:
    candidate, defaults = evidence.comparison.candidate, evidence.interface.defaults
    takes, smallest = candidate.loaded.takes, evidence.smallest
    differing = {name: own for name, own in takes.defaults.items() if name in defaults and own != defaults[name]}

    def explicit(case: Case) -> Observation:
        return candidate.observe(
            with_options(case, {name: case.options.get(name, defaults[name]) for name in differing})
        )

    if differing.keys() <= smallest.case.options.keys() or not evidence.cured_by(explicit):
        return None
    listed = ", ".join(f"{name} is {own!r} against upstream's {defaults[name]!r}" for name, own in differing.items())
    return Cause("default", f"a different default: {listed}")


def backward(evidence: Evidence) -> Cause | None:
    def unscaled(case: Case) -> Observation:
        observed = evidence.comparison.candidate.observe(replace(case, scale=1.0))
        return observed if observed.gradient is None else replace(observed, gradient=observed.gradient * case.scale)

    if evidence.smallest.case.scale == 1.0 or not evidence.cured_by(unscaled):
        return None
    return Cause(
        "backward", "a backward pass that is right only for an unscaled loss: it misuses the incoming gradient"
    )


def empty_mask(evidence: Evidence) -> Cause | None:
    masks = [evidence.interface.array(outcome.case, "mask") for outcome in evidence.failing]
    if any(mask is None or mask.any() for mask in masks):
        return None
    return Cause("mask", "an empty mask that is not handled: it fails only when no token is active")


def size_or_dtype(evidence: Evidence) -> Cause | None:
    case, comparison = evidence.smallest.case, evidence.comparison
    shortest = min(evidence.interface.tokens(outcome.case) for outcome in evidence.failing)
    length = f"none was found to fail below {shortest:,} tokens" if shortest > _LONG else ""
    if comparison.live:
        precise = case.dtype != "float64" and "float64" in comparison.rules.dtypes
        own_dtype = precise and all(evidence.passes(replace(o.case, dtype="float64")) for o in evidence.failing)
    else:  # the recorded float64 cases are as varied as the others
        own_dtype = {outcome.case.dtype for outcome in evidence.failing} in ({"bfloat16"}, {"float16"})
    if own_dtype:
        text = f"a fault that depends on the dtype: it fails in {case.dtype}, and not in float64"
        return Cause("dtype", f"{text}; the length matters too: {length}" if length else text)
    return Cause("length", f"a fault that depends on the length: {length}") if length else None


def needs_mask_or_weights(evidence: Evidence) -> Cause | None:
    """Test whether the sides agree once every token is active, or once every weight is 1."""
    texts = {
        "mask": "the mask {} is applied differently: with every token active, the two sides agree",
        "weight": "the weights in {} are applied differently: with all of them 1, the two sides agree",
    }
    for field in (field for field in evidence.interface.present(evidence.smallest.case) if field.role in texts):
        arrays = [(outcome.case, outcome.case.arrays.get(field.name)) for outcome in evidence.failing]
        if len(arrays) > 2 and all(
            values is not None and evidence.passes_precisely(with_array(case, field.name, np.ones_like(values)))
            for case, values in arrays
        ):
            return Cause({"weight": "weights"}.get(field.role, field.role), texts[field.role].format(field.name))
    return None


def half_precision(evidence: Evidence) -> Cause | None:
    case = evidence.smallest.case
    if case.dtype in ("float64", "float32") and evidence.comparison.candidate.trace(case).halves:
        return Cause("dtype", f"a cast to a 16-bit dtype inside the adapter, on {case.dtype} inputs")
    return None


def extra_operation(evidence: Evidence) -> Cause | None:
    """Switch off each clamp and detach of the candidate in turn, and see if it then matches."""
    candidate = evidence.comparison.candidate
    trace = candidate.trace(evidence.smallest.case)
    for sites, clamps in _suspects(trace.decisions, trace.detaches):
        if evidence.cured_by(lambda case, sites=sites: candidate.observe(case, disabled=sites)):  # type: ignore[misc]
            text = _clamp(evidence, clamps) if clamps else "a term that is detached from the graph"
            where = f"without the {sites[0].op} at {_place(sites[0])}, it matches"
            return Cause("clamp" if clamps else "detach", f"{text}; {where}", (sites[0].file, sites[0].line))
    return None


def missing_operation(evidence: Evidence) -> Cause | None:
    """Do the same to upstream."""
    if (live := evidence.comparison.live) is None:
        return None
    trace = live.side.trace(evidence.smallest.case)
    for sites, clamps in _suspects(trace.decisions, trace.detaches):

        def without(case: Case, sites: list[Site] = sites) -> Expectation:
            with Tracer(disabled=sites):
                return estimate(live.side, case)

        if evidence.predicts(without):
            what = f"{_clamp(evidence, clamps)} is missing" if clamps else "a detach is missing"
            return Cause("clamp" if clamps else "detach", f"{what}: upstream has one at {_place(sites[0])}")
    return None


def _suspects(
    decisions: tuple[Decision, ...], detaches: tuple[Site, ...]
) -> Iterator[tuple[list[Site], list[Decision]]]:
    clamps: dict[tuple[str, int, int], list[Decision]] = {}
    for decision in decisions:
        if decision.site.op in _CLAMPS and decision.constant is not None:
            clamps.setdefault((decision.site.file, decision.site.line, decision.site.offset), []).append(decision)
    yield from (([group[0].site], group) for group in list(clamps.values())[:_LONG])
    if len(clamps) > 1:  # a floor and a cap, written as two operations
        yield [group[0].site for group in clamps.values()], [item for group in clamps.values() for item in group]
    yield from (([site], []) for site in detaches[:_LONG])


def _clamp(evidence: Evidence, clamps: list[Decision]) -> str:
    case, interface = evidence.smallest.case, evidence.interface
    quantities = {field.name: case.arrays[field.name] for field in interface.present(case) if field.is_float}
    if (log_ratio := interface.log_ratio(case)) is not None:
        quantities |= {"the log-ratio": log_ratio, "the ratio": np.exp(log_ratio)}
    first = clamps[0]
    assert first.constant is not None
    named = [
        name
        for name, values in quantities.items()
        if values.shape == first.gap.shape
        and np.array_equal(np.float32(values - first.constant), np.float32(first.gap))
    ]
    limits = " and ".join(f"{constant:g}" for constant in sorted({clamp.constant or 0.0 for clamp in clamps}))
    return f"a clamp of {named[0]} at {limits}" if len(named) == 1 else f"a clamp at {limits}"


def _place(site: Site) -> str:
    return f"{os.path.basename(site.file)}:{site.line}"
