"""Reads a contract's `[logprobs]` table."""

from dataclasses import fields
from typing import Any

from parity_harness.contract import values
from parity_harness.contract.model import CauseLimits, LogprobLimits
from parity_harness.dtypes import dtype_name
from parity_stubs.errors import ParityError

# What the code computes. A contract that declares anything else would be judged by a rule that it does not state.
_COMPUTED = {
    "direction": "trainer - rollout",
    "pass_rule": "all",
    "formulas": {
        "max_abs_dlogp": "max(abs(d))",
        "approx_kl0": "mean(exp(d) - 1 - d)",
        "clipfrac0": "mean(exp(d) outside [clip_low, clip_high])",
    },
}
_STRICT = ("max_abs_dlogp", "approx_kl0", "clipfrac0")
_TRAINING = ("approx_kl0", "multiplicative_error")


def read_logprob_limits(raw: Any) -> LogprobLimits:
    table = values.table(raw, (*_COMPUTED, "clip_low", "clip_high", "strict", "training", "causes"), "logprobs")
    for key, computed in _COMPUTED.items():
        if table[key] != computed:
            raise ParityError(f"logprobs.{key} must be {computed!r}, which is what parity computes.")
    low, high = (values.number(table[key], f"logprobs.{key}") for key in ("clip_low", "clip_high"))
    if not 0 < low <= 1 <= high or low == high:
        raise ParityError(f"logprobs needs 0 < clip_low <= 1 <= clip_high, and they are {low} and {high}.")
    if not isinstance(table["strict"], dict):
        raise ParityError("logprobs.strict must be a table of dtypes.")
    strict: dict[str, dict[str, float]] = {}
    for dtype, limits in table["strict"].items():
        strict.setdefault(dtype_name(dtype), {}).update(values.numbers(limits, _STRICT, f"logprobs.strict.{dtype}"))
    for dtype, limits in strict.items():
        if len(limits) < len(_STRICT):
            raise ParityError(f"logprobs.strict.{dtype} needs all of {', '.join(_STRICT)}.")
    training = values.numbers(table["training"], _TRAINING, "logprobs.training")
    if training["multiplicative_error"] < 1:
        raise ParityError("logprobs.training.multiplicative_error must be at least 1, its value when the sides agree.")
    causes = values.numbers(table["causes"], [field.name for field in fields(CauseLimits)], "logprobs.causes")
    return LogprobLimits(low, high, strict, training, CauseLimits(**causes))
