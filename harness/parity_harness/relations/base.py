"""What a relation is, and what it may ask of the side that it runs in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from parity_harness.model.case import Case
from parity_harness.model.interface import Interface

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# Tensors, and arrays of labels, by the shared names of the fields.
Inputs = Mapping[str, Any]


class Caller(Protocol):
    """A loaded function, in its own process."""

    @property
    def interface(self) -> Interface: ...

    def inputs(self, case: Case) -> dict[str, Any]:
        """Return fresh tensors."""

    def value(self, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        """Call the function on `inputs`, with the options and totals of `case`."""


class Invariance(ABC):
    """Another way to make a call, which must give the same result. It binds only where the reference keeps it too."""

    name: ClassVar[str]
    # Completes "The loss changes ...".
    when: ClassVar[str]
    # What breaking it is consistent with, as a kind of cause and a sentence.
    cause: ClassVar[tuple[str, str] | None] = None
    has_gradient: ClassVar[bool] = True
    # Whether a function may refuse to be called so.
    may_raise: ClassVar[bool] = False
    # Whether it changes the order of a sum, so that a recording cannot serve it bit for bit.
    changes_layout: ClassVar[bool] = False

    def applies(self, interface: Interface) -> bool:
        return True

    @abstractmethod
    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        """Make the call, and map its result back, so that it compares directly with the plain call's."""
