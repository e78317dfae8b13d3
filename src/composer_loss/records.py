"""What the loss takes and gives. Both are structural, so prime-rl need not be installed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor


class Inputs(Protocol):
    """One sequence: the fields that every generation of prime-rl's `LossInputs` has."""

    trainer_logprobs: Float[Tensor, " seq"]
    inference_logprobs: Float[Tensor, " seq"]
    advantages: Float[Tensor, " seq"]
    loss_mask: Bool[Tensor, " seq"]


@dataclass(frozen=True)
class LossOutput:
    """A sum over tokens, which the trainer divides by its token count, and detached scalars to log."""

    loss: Float[Tensor, ""]
    metrics: dict[str, Float[Tensor, ""]]


def weighted(terms: Float[Tensor, " seq"], inputs: Inputs) -> Float[Tensor, " seq"]:
    """Apply `loss_weights`, which exist from prime-rl v0.7.0 on and may be None."""
    weights: Tensor | None = getattr(inputs, "loss_weights", None)
    return terms if weights is None else terms * weights
