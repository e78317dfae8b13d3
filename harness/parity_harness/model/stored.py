"""The reference's answers, in the two forms that users keep: a recording, and a counterexample."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from parity_harness.model.case import Case, Expectation, Observation
from parity_harness.model.function import Origin
from parity_harness.model.interface import Interface
from parity_harness.model.rules import Rules


@dataclass(frozen=True)
class Answer:
    """`native` is the reference in the case's own dtype, where that matters. `keeps` are the invariances it kept."""

    case: Case
    expectation: Expectation
    native: Observation | None = None
    keeps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recording:
    """`uses_float32` is true if the reference does so on float64 inputs. `left_out` counts cases with no answer."""

    origin: Origin
    interface: Interface
    seeds: int
    dtypes: tuple[str, ...]
    hashes: dict[str, str]
    versions: dict[str, str]
    uses_float32: bool
    left_out: int = 0
    answers: tuple[Answer, ...] = ()


@dataclass(frozen=True)
class Counterexample:
    """A case that a fresh adapter fails, after `repeats` rounds of the calls in `before`.

    It fails the invariance `relation`, or with none, accuracy. `reference` is what the reference takes. The rest says
    how to load and bind the adapter again: `given` holds the options that were set for it.
    """

    origin: Origin
    reference: Interface
    rules: Rules
    answer: Answer
    relation: str | None = None
    before: tuple[Case, ...] = ()
    repeats: int = 1
    uses_float32: bool = False
    adapter: str = ""
    adapter_root: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    trainer_kwargs: tuple[str, ...] | None = None
    # What supplied the adapter's imports, and the trainer's function that it was called as.
    upstream: Origin | None = None
    target: Interface | None = None
    # For `vet`, the law that the case breaks, by the trial `relation`. It has no answer, and `reference` is its own.
    law: str | None = None
