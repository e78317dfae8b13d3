"""The limits on what may go unjudged: where a note becomes a warning, and a warning exit 2."""

from collections import Counter
from dataclasses import replace

import pytest

from parity_cli import load_contract
from parity_harness.judge.coverage import gaps_of
from parity_harness.judge.tally import Tally
from parity_harness.model.interface import BATCH, Field, Interface
from parity_harness.model.request import Names, Waiver
from parity_harness.model.result import Count
from parity_harness.problems import problem_of

LIMITS = load_contract().gaps
FIELDS = tuple(Field(role, role, BATCH) for role in ("new", "old", "advantage", "mask"))
PROBLEM = problem_of(Interface("mine", "plain", "mine:loss", FIELDS))
USUAL = PROBLEM.usual_regimes[0]
WAIVER = Waiver("log_ratio", "capped", low=3.0)


def swept(compared, **set_aside):
    """Return a tally with `compared` cases by regime. Each keyword is a kind of gap, with its cases by regime."""
    tally = Tally(PROBLEM, reference_is_zero=False)
    tally.regimes.update({regime: Count(count, count) for regime, count in compared.items()})
    for kind, counts in set_aside.items():
        for regime, count in counts.items():
            tally.set_aside[regime][kind] = count
    return tally


def weighed(tally, limits=LIMITS):
    """Return the gaps that are shown without -v."""
    return [(gap.kind, gap.severity) for gap in gaps_of(tally, limits, Names()) if gap.severity != "detail"]


def test_a_whole_sweep_has_no_gap():
    assert list(gaps_of(swept({USUAL: 100}), LIMITS, Names())) == []


@pytest.mark.parametrize("kind", ["reference_raises", "reference_not_finite", "threshold", "rounding"])
@pytest.mark.parametrize(("lost", "severity"), [(25, None), (26, "warning"), (75, "warning"), (76, "error")])
def test_the_share_of_all_cases_that_is_set_aside(kind, lost, severity):
    tally = swept({USUAL: 100 - lost}, **{kind: {"edges": lost}})

    assert weighed(tally) == ([(kind, severity)] if severity else [])
    assert (kind, lost) in [(gap.kind, gap.cases) for gap in gaps_of(tally, LIMITS, Names())]


@pytest.mark.parametrize(("lost", "gaps"), [(87, []), (88, [("both_raise", "error")])])
def test_cases_that_both_sides_refuse_weigh_less(lost, gaps):
    assert weighed(swept({USUAL: 100 - lost}, both_raise={"edges": lost})) == gaps


@pytest.mark.parametrize("kind", ["probe", "waived", "unsupported_call"])
def test_a_harmless_gap_counts_only_if_no_case_is_left(kind):
    assert weighed(swept({USUAL: 1}, **{kind: {USUAL: 99}})) == []
    assert [severity for _, severity in weighed(swept({}, **{kind: {USUAL: 99}}))] == ["error"]


@pytest.mark.parametrize(
    ("regime", "kind", "lost", "severity"),
    [
        (USUAL, "threshold", 50, None),
        (USUAL, "threshold", 51, "error"),
        (USUAL, "both_raise", 75, None),
        (USUAL, "both_raise", 76, "warning"),
        ("long", "reference_raises", 50, None),
        ("long", "reference_raises", 51, "error"),
        ("long", "reference_not_finite", 75, None),
        ("long", "reference_not_finite", 76, "warning"),
        ("far", "reference_not_finite", 76, "note"),
        ("batch", "rounding", 1, "warning"),
        ("batch", "rounding", 51, "error"),
        ("edges", "reference_raises", 100, None),
    ],
)
def test_the_share_of_one_kind_of_batch_that_is_set_aside(regime, kind, lost, severity):
    tally = swept({"others": 1000, regime: 100 - lost}, **{kind: {regime: lost}})

    assert weighed(tally) == ([(kind, severity)] if severity else [])


@pytest.mark.parametrize(
    ("usual", "others", "severity"),
    [(0.6, 0.6, None), (0.61, 0.0, "warning"), (0.75, 0.75, "warning"), (1.0, 0.0, "warning"), (0.76, 0.76, "error")],
)
def test_the_share_of_tokens_that_is_waived(usual, others, severity):
    tally = replace(swept({USUAL: 100}), waivers=(WAIVER,), waived=Counter([WAIVER]))
    tally.shares_waived.update({USUAL: [usual], "far": [others]})

    assert weighed(tally) == ([("waived", severity)] if severity else [])


def test_a_waiver_that_covers_no_difference_is_a_warning():
    assert weighed(replace(swept({USUAL: 100}), waivers=(WAIVER,))) == [("waived", "warning")]


def test_a_reference_that_is_always_zero_is_an_error():
    assert weighed(replace(swept({USUAL: 100}), reference_is_zero=True)) == [("value", "error")]


def test_the_limits_are_the_contracts():
    tally = swept({USUAL: 90}, threshold={"edges": 10})

    assert weighed(tally, replace(LIMITS, cases_warning=0.05)) == [("threshold", "warning")]
    assert weighed(tally, replace(LIMITS, cases_error=0.05)) == [("threshold", "error")]


def test_all_that_was_held_to_less_is_listed():
    tally = replace(swept({USUAL: 100}), judged_as_float32=3, edits_excused=4, reference_metrics={"kl"})
    tally.tokens_set_aside[USUAL] = 7
    tally.invariances_set_aside["padding"]["invariance"] = 5
    tally.invariances_set_aside["no_grad"]["unsupported_call"] = 6
    tally.output_dtypes["bfloat16"].add("bfloat16")

    assert {gap.kind: (gap.severity, gap.cases or gap.tokens) for gap in gaps_of(tally, LIMITS, Names())} == {
        "threshold": ("detail", 7),
        "float32": ("detail", 3),
        "edits": ("note", 4),
        "invariance": ("detail", 5),
        "unsupported_call": ("note", 6),
        "metric": ("detail", 0),
        "precision": ("detail", 0),
    }
