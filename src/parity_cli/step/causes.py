"""Names the cause of a difference between two gradients, from its shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from parity_cli.step.capture import Capture
from parity_cli.step.comparable import differ_in_left_padding
from parity_cli.step.difference import Difference
from parity_harness.contract.model import StepLimits

# How near a factor must be to a count of micro-batches or ranks, when something else differs as well.
_ROUGHLY = 0.1


@dataclass(frozen=True)
class Cause:
    kind: str  # factor, weighting, tensors, clipping, padding, direction, not_finite or ranks
    text: str

    @property
    def may_be_data(self) -> bool:
        """Return whether other rewards or labels would look the same."""
        return self.kind in ("weighting", "direction")


RANKS_DISAGREE = Cause(
    "ranks", "the gradient is not reduced over the ranks: no DDP, a call that bypasses it, or no_sync on the last pass"
)


def explain(first: Capture, other: Capture, difference: Difference, limits: StepLimits) -> Cause:
    if not other.is_finite:
        return Cause("not_finite", "a division by zero, as on a micro-batch or a rank with no token to train on")
    noise = limits.half / 2 if first.in_16_bits else limits.float32
    judged = [tensor for tensor in difference.tensors if not tensor.is_negligible]
    if not first.in_16_bits and any(tensor.error <= noise / 10 for tensor in judged):
        return Cause("tensors", "a term that only these tensors get, such as a penalty added once for each micro-batch")
    if "changed after clipping" in first.notes | other.notes:
        return Cause("clipping", "clipping before the gradient is complete: on each micro-batch, or on each rank")

    if difference.remainder <= noise:
        named = "; or ".join(_miscounts(first, other, difference.factor, noise))
        guess = named or "another denominator or coefficient in the loss"
        return Cause("factor", f"{guess} (the whole gradient is {difference.factor:.4g} times as large)")
    if differ_in_left_padding(first, other):
        return Cause("padding", "left padding that the model attends to, since it gets no attention_mask")
    if first.layout == other.layout:
        return Cause("direction", "another loss, or other weights for the samples (the direction differs too)")
    weighting = (
        "samples weighted by their micro-batch or rank: a mean of means, or a statistic that should span the batch"
    )
    if named := "; or ".join(_miscounts(first, other, difference.factor, _ROUGHLY)):
        return Cause("weighting", f"{named} (a factor of about {difference.factor:.2g}), and also {weighting}")
    return Cause("weighting", weighting)


def _miscounts(first: Capture, other: Capture, factor: float, tolerance: float) -> Iterator[str]:
    """Yield each way of miscounting that would give `factor`."""
    steps = other.micro_batches / first.micro_batches
    ranks = len(other.ranks) / len(first.ranks)
    candidates = [
        (steps, "a loss that is not divided by the number of accumulation steps"),
        (1 / steps, "a loss that is divided by the number of accumulation steps twice"),
        (ranks, "gradients that are summed over the ranks, not averaged"),
        (1 / ranks, "a gradient that is divided by the number of ranks twice"),
    ]
    if steps != 1 and ranks != 1:
        candidates += [
            (steps * ranks, "a sum over both the accumulation steps and the ranks"),
            (1 / (steps * ranks), "a second division by both the accumulation steps and the ranks, or a summed loss"),
        ]
    for expected, text in candidates:
        if expected != 1 and math.isclose(factor, expected, rel_tol=tolerance):
            yield text
