"""Self-distillation (SDPO, arXiv:2601.20802), in its sampled-token form."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from composer_loss.records import weighted

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from composer_loss.records import Inputs

# Both bounds are those of the authors' implementation.
_MAX_LOG_RATIO = 20.0
_MAX_RATIO = 2.0


def sdpo_loss(inputs: Inputs) -> Float[Tensor, ""]:
    """Sum `sg(t - q) * t * sg(min(exp(t - i), 2))` over the mask; sg stops the gradient.

    t, i and q are the trainer's, the sampler's and the teacher's logprobs. The value is a surrogate: it is the
    gradient that, where the ratio is not capped, is an unbiased estimate of that of KL(student || teacher).
    """
    student = inputs.trainer_logprobs
    with torch.no_grad():
        log_ratio = (student - inputs.inference_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        score = (student - _teacher(inputs)) * log_ratio.exp().clamp(max=_MAX_RATIO)
        score = torch.where(inputs.loss_mask, weighted(score, inputs), 0)
    return (score * student)[inputs.loss_mask].sum()


def _teacher(inputs: Inputs) -> Float[Tensor, " seq"]:
    teacher: Tensor | None = getattr(inputs, "ref_logprobs", getattr(inputs, "teacher_logprobs", None))
    if teacher is None:
        raise ValueError(
            "alpha_sdpo is not 0, but the inputs have no ref_logprobs (teacher_logprobs before prime-rl v0.7.0). "
            "Supply the teacher's logprobs, or set alpha_sdpo = 0."
        )
    if inputs.loss_mask.any() and not teacher.any():
        raise ValueError(
            "alpha_sdpo is not 0, but the teacher's logprobs are all 0, which is how prime-rl packs a sequence "
            "that has no teacher. Supply a teacher for every sequence, or set alpha_sdpo = 0."
        )
    return teacher
