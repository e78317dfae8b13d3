@dataclass
class LossInputs:
    trainer_logprobs: Float[Tensor, " seq"]
    inference_logprobs: Float[Tensor, " seq"]
    ref_logprobs: Float[Tensor, " seq"] | None
    advantages: Float[Tensor, " seq"]
    loss_mask: Bool[Tensor, " seq"]
    loss_weights: Float[Tensor, " seq"] | None = field(default=None)


def _weighted(terms, inputs):
    return terms if inputs.loss_weights is None else terms * inputs.loss_weights


def _total(terms, inputs):
    return _weighted(terms, inputs).sum()
