"""What a law is, and what it may ask of the function that is held to it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar, Protocol

from parity_harness.contract.model import LawLimits
from parity_harness.model.case import Array, Case, Observation
from parity_harness.model.function import CodeNames
from parity_harness.model.interface import Interface
from parity_harness.model.vetted import Breach
from parity_harness.problems.base import Problem
from parity_harness.problems.ordinary import active_tokens
from parity_harness.relations.base import Caller, Inputs, Invariance

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


class Unfit(Exception):
    """A law can say nothing of a case. `why` completes "Not checked: LAW, ...", and is "" if it does not apply."""

    def __init__(self, why: str = "") -> None:
        self.why = why


class Subject(Protocol):
    """The function that is vetted."""

    @property
    def interface(self) -> Interface: ...

    @property
    def problem(self) -> Problem: ...

    @property
    def limits(self) -> LawLimits: ...

    @property
    def cuts_equal_rows(self) -> bool:
        """Tell whether its trainer gives every micro-batch the same number of rows."""

    @property
    def names(self) -> CodeNames:
        """Return the names in its code."""

    def changed_options(self, case: Case) -> dict[str, object]:
        """Return the options of a case that are neither at their defaults nor as the user set them."""

    def observe(self, *cases: Case, call: Invariance | None = None) -> list[Observation]: ...

    def results(self, *cases: Case, call: Invariance | None = None) -> list[Observation]:
        """As `observe`, and raise `Unfit` unless all are finite."""

    def differing(
        self, case: Case, expected: Observation, observed: Observation, *, exactly: bool = False, is_steady: bool = True
    ) -> frozenset[str]:
        """Return which of "value" and "gradient" differ: beyond rounding, and unless `exactly`, enough to matter."""

    def fresh(self) -> AbstractContextManager[Subject]:
        """Return the function in a process in which nothing has been called yet."""


class Law(ABC):
    """One trial of a law that any sound function of a kind keeps. Several trials may share a `name`."""

    name: ClassVar[str]
    # Whether it compares two calls, and so means nothing for a function that does not repeat itself.
    compares: ClassVar[bool] = True
    # Whether one batch will do, because it makes cases of its own or seldom depends on the options.
    is_tried_once = False
    # Whether a smaller case shows it better.
    shrinks: ClassVar[bool] = True
    # The trial's own name, which a counterexample stores.
    trial: str

    @property
    def topic(self) -> str:
        """Trials of one topic share a finding."""
        return self.name

    def applies(self, interface: Interface) -> bool:
        return True

    def cases(self, interface: Interface, ordinary: Case) -> Iterator[Case]:
        """Yield the cases to try, made from an ordinary batch."""
        yield ordinary

    @abstractmethod
    def test(self, subject: Subject, case: Case) -> Breach | None:
        """Return how the case breaks the law, or None if it holds. The case may be any that shrinking tries."""


class AtActiveTokens(Invariance):
    """The plain call, less what a per-token result holds at masked tokens, which its caller never uses."""

    name = "at_active_tokens"
    when = ""

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        import torch

        interface, value = caller.interface, caller.value(case, inputs)
        active = active_tokens(interface, case)
        if interface.output_axes != interface.axes or value.shape[1:] != active.shape:
            return value
        return value.where(torch.from_numpy(active).to(value.device), 0)


class Summed(AtActiveTokens):
    """A loss as it is, or the sum of the first output, which is what a caller would minimise."""

    name = "summed"

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        value = super().call(caller, case, inputs)
        return value[0].sum() if value.dim() else value


ACTIVE = AtActiveTokens()
SUMMED = Summed()


def value_of(observation: Observation) -> Array:
    """Return the value of a call that is known not to have raised."""
    assert observation.value is not None
    return observation.value


def is_named(interface: Interface, pattern: str) -> bool:
    """Tell whether the function's name holds `pattern`. Only that tells a KL term from a log-ratio, say."""
    return re.search(pattern, interface.function_name, re.IGNORECASE) is not None


def noun(interface: Interface, parts: Sequence[str] | frozenset[str] = ("value",)) -> str:
    """Return what a sentence calls the part that is wrong."""
    if "value" not in parts:
        return "gradient"
    return "result" if interface.outputs else "loss"
