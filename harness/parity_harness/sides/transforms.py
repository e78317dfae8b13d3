"""Other ways to make the same call. Each maps the result back, so it compares directly with the plain call's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from parity_harness.interface import Field, Interface

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

Inputs = Mapping[str, Any]
Run = Callable[[Inputs], torch.Tensor]

# prime-rl pads with a sampler logprob of 0 and the logprob of a uniform policy.
_PADDING = {"trainer": -11.9375, "logits": 0.5}
_PADDED_TOKENS = 3


def transformed(name: str, run: Run, inputs: Inputs, interface: Interface) -> Float[torch.Tensor, "*value"]:
    tokens = _length(inputs, interface)

    def each(change: Callable[[Field, Any], Any]) -> Inputs:
        fields = [field for field in interface.fields if "token" in field.axes and inputs.get(field.name) is not None]
        return {**inputs, **{field.name: change(field, inputs[field.name]) for field in fields}}

    if name == "masked_values":
        active = inputs[interface.by_role["mask"].name].bool()
        return run(each(lambda field, x: torch.where(active, x, other_values(field, x)) if field.is_float else x))
    if name == "padding":
        value = run(each(_padded))
        return value[..., :tokens] if value.dim() else value
    if name == "strided":
        return run(each(lambda _, x: torch.stack([torch.zeros_like(x), x], -1)[..., 1]))
    if name == "chunking":  # both forward passes come before the one backward pass, as in a packed batch
        half = (tokens + 1) // 2
        first = run(each(lambda field, x: x.narrow(field.axes.index("token"), 0, half)))
        second = run(each(lambda field, x: x.narrow(field.axes.index("token"), half, tokens - half)))
        return torch.cat([first, second], -1) if first.dim() else first + second
    return run(inputs)


def other_values(field: Field, values: Float[torch.Tensor, "*shape"]) -> Float[torch.Tensor, "*shape"]:
    """Return different, finite values that are as valid for the field, and no more likely to overflow."""
    offset = {"trainer": -0.75, "sampler": -0.25, "logprob": -0.5}.get(field.role, 1.25)
    return values.detach() / 2 + offset


def _padded(field: Field, values: Shaped[torch.Tensor, "*shape"]) -> Shaped[torch.Tensor, "*padded"]:
    axis = field.axes.index("token")
    shape = [*values.shape[:axis], _PADDED_TOKENS, *values.shape[axis + 1 :]]
    return torch.cat([values, values.new_full(shape, _PADDING.get(field.role, 0))], axis)


def _length(inputs: Inputs, interface: Interface) -> int:
    field = next(field for field in interface.fields if "token" in field.axes and not field.optional)
    return int(inputs[field.name].shape[field.axes.index("token")])
