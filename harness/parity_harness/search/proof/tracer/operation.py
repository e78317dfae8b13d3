"""One call of an ATen operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from parity_harness.model.case import Array
from parity_harness.search.proof.terms import Term
from parity_harness.search.proof.tracer.run import Run
from parity_harness.search.proof.tracer.tensors import Symbolic, elements_of, ids_for, ids_of, symbolic


class Refused(Exception):
    """Carries an error that the real operator raises too."""


@dataclass(frozen=True)
class Operation:
    run: Run
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def name(self) -> str:
        """Return the operator's name, which its in-place form shares."""
        return str(self.func.overloadpacket.__name__).removesuffix("_")

    @property
    def is_in_place(self) -> bool:
        return str(self.func.overloadpacket.__name__).endswith("_")

    @cached_property
    def sample(self) -> Any:
        """Return what the real operator gives for tensors of ones, which shows its result's shape and dtype."""
        args = mapped(self.args, lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype))
        try:
            return self.func(*args, **self.kwargs)
        except (RuntimeError, IndexError) as error:
            raise Refused from error

    def argument(self, name: str) -> Any:
        """Return an argument by the name that ATen gives it, or None if the operator has no such parameter."""
        for place, parameter in enumerate(self.func._schema.arguments):
            if parameter.name == name:
                return self.args[place] if place < len(self.args) else self.kwargs.get(name, parameter.default_value)
        return None

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return elements_of(self.run, value)
        return self.run.meaning(value) if isinstance(value, int | float) else value

    def result(self, elements: Array | Term, like: torch.Tensor | None = None) -> torch.Tensor:
        like = self.sample if like is None else like
        if not self.is_in_place:
            return symbolic(self.run, elements, like.shape, like.dtype)
        target: torch.Tensor = self.args[0]
        ids_of(self.run, target).copy_(ids_for(self.run, elements, target.shape, target.dtype))
        return target

    def carried_out(self, handler: Callable[[Operation], Any]) -> Any:
        """A fault of the tracer's own must not pass for an error of the function's."""
        if self.is_in_place:
            target = self.args[0]
            if not isinstance(target, Symbolic):
                self.run.escape("it changes a tensor that outlives the call")
            if any(target.ids.untyped_storage() is memory for memory in self.run.maybe_shared):
                self.run.suspect("it changes a tensor that is a copy at some lengths, and a view at others")
        try:
            return handler(self)
        except Refused as refusal:
            raise refusal.__cause__ or refusal from None
        except Exception:
            self.run.escape(f"it uses the operator {self.name} in a way that cannot be traced")


def mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Return arguments or results with each tensor changed."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
