"""The invariances of `check`. Only a side's process runs their calls, so torch is imported there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from parity_harness.model.case import Case, Totals
from parity_harness.model.interface import IGNORED_LABEL, Field, Interface
from parity_harness.relations.base import Caller, Inputs, Invariance

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped
    from torch import Tensor

STATE = ("state", "state that is kept between calls, or randomness")
# Trainers pad with 0. At a padded token the policy is about uniform.
_PADDING = {"new": -11.9375, "logits": 0.5, "label": IGNORED_LABEL}
_PADDED_TOKENS = 3


class Repeat(Invariance):
    name = "repeat"
    when = "when the same call is made twice"
    cause = STATE

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        return caller.value(case, inputs)


class AfterOthers(Invariance):
    name = "after_others"
    when = "when other calls come before it and before its backward pass"
    cause = STATE

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        self._other_call(caller, case)
        value = caller.value(case, inputs)
        self._other_call(caller, case)  # as the next sequence of a packed batch is
        return value

    def _other_call(self, caller: Caller, case: Case) -> None:
        """Make a call of the same shape, with other values and other options."""
        options = dict(case.options)
        for option in caller.interface.options:
            value = options.get(option.name)
            if isinstance(value, float) and not option.problem(value * 0.875):
                options[option.name] = value * 0.875
        with suppress(Exception):
            caller.value(replace(case, options=options), _other_inputs(caller, case))


class RefilledBuffers(Invariance):
    name = "refilled_buffers"
    when = "when its inputs and its config are those of the call before, filled again"
    cause = ("state", "something that is cached by a tensor's address or by the config object")

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        buffers = _other_inputs(caller, case)
        totals = case.totals and Totals(case.totals.tokens * 2 + 1, case.totals.sequences + 1, case.totals.ranks + 1)
        with suppress(Exception):
            caller.value(replace(case, totals=totals), buffers)
        for field in caller.interface.fields:
            buffer, values = buffers.get(field.name), inputs.get(field.name)
            if hasattr(buffer, "copy_"):
                buffers[field.name] = (buffer.detach() if field.is_differentiable else buffer).copy_(values)  # type: ignore[union-attr]
        return caller.value(case, buffers)


class MaskedValues(Invariance):
    name = "masked_values"
    when = "with other finite values at the masked positions"
    cause = ("mask", "a mask that leaks: values at masked positions reach the result")

    def applies(self, interface: Interface) -> bool:
        return "mask" in interface.by_role

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        masks = {field.answer: inputs.get(field.name) for field in caller.interface.fields if field.role == "mask"}

        def changed(field: Field, values: Tensor) -> Tensor:
            mask = masks.get(field.answer, masks.get(""))
            if not field.is_float or mask is None:
                return values
            active = mask.bool().reshape(*mask.shape, *[1] * (values.dim() - mask.dim()))
            return values.where(active, other_values(field, values))

        return caller.value(case, _each(caller.interface, inputs, changed))


class Padding(Invariance):
    name = "padding"
    when = "when masked padding is appended"
    changes_layout = True

    def applies(self, interface: Interface) -> bool:
        is_masked = not interface.by_role.keys().isdisjoint(("mask", "label"))
        return (is_masked or "token" in interface.output_axes) and "other" not in interface.output_axes

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        interface = caller.interface
        value = caller.value(case, _each(interface, inputs, _padded))
        if "token" not in interface.output_axes:
            return value
        return value.narrow(1 + interface.output_axes.index("token"), 0, interface.shape(case)[-1])


class Chunking(Invariance):
    name = "chunking"
    when = "when the sequence is given in two chunks"
    changes_layout = True

    def applies(self, interface: Interface) -> bool:
        """A loss on a batch averages, and an estimator looks ahead, so their chunks do not add up."""
        if interface.outputs:
            return interface.output_axes[-1:] == ("token",) and "reward" not in interface.by_role
        return "row" not in interface.axes

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        """Both forward passes come before the one backward pass, as in a packed batch."""
        import torch

        length = caller.interface.shape(case)[-1]
        half = (length + 1) // 2

        def part(start: int, size: int) -> Tensor:
            cut = _each(caller.interface, inputs, lambda field, x: x.narrow(field.axes.index("token"), start, size))
            return caller.value(case, cut)

        first, second = part(0, half), part(half, length - half)
        return torch.cat([first, second], -1) if first.dim() else first + second


class Strided(Invariance):
    name = "strided"
    when = "when the inputs are not contiguous"
    changes_layout = True

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        import torch

        def spread(field: Field, values: Tensor) -> Tensor:
            return torch.stack([torch.zeros_like(values), values], -1)[..., 1]

        return caller.value(case, _each(caller.interface, inputs, spread))


class NoGrad(Invariance):
    name = "no_grad"
    when = "when it is called without grad, as in evaluation"
    cause = ("grad_mode", "a path that is taken only when no gradient is needed")
    has_gradient = False
    may_raise = True

    def applies(self, interface: Interface) -> bool:
        return bool(interface.differentiable)

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        import torch

        with torch.no_grad():
            return caller.value(case, _each(caller.interface, inputs, lambda field, values: values.detach()))


class Autocast(Invariance):
    """It holds only for the conventions that ask for it, whose trainers call a loss so."""

    name = "autocast"
    when = "under bfloat16 autocast, which its trainer switches on"
    cause = ("dtype", "an operation that autocast runs in bfloat16, such as a product of matrices")

    def call(self, caller: Caller, case: Case, inputs: Inputs) -> Float[Tensor, "*value"]:
        import torch

        device = next(values.device for values in inputs.values() if isinstance(values, torch.Tensor))
        with torch.autocast(device.type, torch.bfloat16):
            return caller.value(case, inputs)


REPEAT = Repeat()
INVARIANCES = {
    invariance.name: invariance
    for invariance in (
        REPEAT,
        AfterOthers(),
        RefilledBuffers(),
        MaskedValues(),
        Padding(),
        Chunking(),
        Strided(),
        NoGrad(),
        Autocast(),
    )
}


def other_values(field: Field, values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return different, finite values that are as valid for the field, and no more likely to overflow."""
    offset = {"new": -0.75, "old": -0.25, "sampler": -0.375, "ref": -0.5}.get(field.role, 1.25)
    return values.detach() / 2 + offset


def _other_inputs(caller: Caller, case: Case) -> dict[str, Any]:
    inputs = caller.inputs(case)
    for field in caller.interface.fields:
        values = inputs.get(field.name)
        if values is not None and field.is_float:
            other = other_values(field, values)
            inputs[field.name] = other.requires_grad_().clone() if field.is_differentiable else other
        elif values is not None and field.role == "mask":
            inputs[field.name] = values.flip(-1)
    return inputs


def _each(interface: Interface, inputs: Inputs, change: Callable[[Field, Any], Any]) -> Inputs:
    """Return the inputs with each per-token one changed."""
    fields = [field for field in interface.fields if "token" in field.axes and inputs.get(field.name) is not None]
    return {**inputs, **{field.name: change(field, inputs[field.name]) for field in fields}}


def _padded(field: Field, values: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*padded"]:
    import torch

    axis = field.axes.index("token")
    shape = [*values.shape[:axis], _PADDED_TOKENS, *values.shape[axis + 1 :]]
    return torch.cat([values, values.new_full(shape, _PADDING.get(field.role, 0))], axis)
