def default_loss_fn(inputs: LossInputs, loss_config: DefaultLossConfig) -> LossOutputs:
    """A trust region on the change in probability, whatever the advantage's sign."""
    mask = inputs.loss_mask
    drift, ratio, k3, moved = _divergence(inputs)
    fell, rose = moved < -loss_config.ipo_mask_low, moved > loss_config.ipo_mask_high
    outside = fell | rose
    metrics = {
        "mismatch_kl": _average(k3, mask),
        **_k3_metrics(k3, mask, outside),
        "is_masked": _average(outside, mask),
        "is_masked_low": _average(fell, mask),
        "is_masked_high": _average(rose, mask),
    }
    signal = loss_config.adv_tau * inputs.advantages
    if inputs.teacher_logprobs is not None:
        gap = (inputs.teacher_logprobs - inputs.trainer_logprobs).detach()
        signal = signal + loss_config.teacher_tau * gap
        metrics["teacher_kl"] = _average(gap, mask)
    terms = loss_config.kl_tau * (mask * drift**2) - (mask & ~outside) * signal * ratio
    return LossOutputs(_total(terms, inputs), metrics)
