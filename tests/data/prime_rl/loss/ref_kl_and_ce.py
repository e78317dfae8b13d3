def ref_kl_loss_fn(inputs: LossInputs) -> LossOutputs:
    if inputs.ref_logprobs is None:
        raise ValueError("This loss needs ref_logprobs.")
    mask = inputs.loss_mask
    drift, ratio, k3, moved = _divergence(inputs)
    sank = moved < -0.2
    gap = inputs.ref_logprobs - inputs.trainer_logprobs
    loss = _total(1e-3 * (mask * drift**2) - (mask & ~sank) * gap.detach() * ratio, inputs)
    metrics = {"ref_kl/is_masked": _average(sank, mask), "ref_kl": _average(gap, mask)}
    return LossOutputs(loss, {**_k3_metrics(k3, mask, sank, "ref_kl/"), **metrics})


def ce_loss_fn(inputs: LossInputs) -> LossOutputs:
    surprise = -inputs.trainer_logprobs
    loss = _weighted(surprise, inputs)[inputs.loss_mask].sum()
    return LossOutputs(loss, {"nll": _average(surprise, inputs.loss_mask)})
