def default_loss_fn(inputs: LossInputs, loss_config: DefaultLossConfig) -> LossOutputs:
    """A trust region on the change in probability, on the side to which the advantage pushes."""
    mask = inputs.loss_mask
    drift, ratio, k3, moved = _divergence(inputs)
    fell, rose = moved < -loss_config.dppo_mask_low, moved > loss_config.dppo_mask_high
    rewarded, penalised = inputs.advantages > 0, inputs.advantages < 0
    outside = torch.where(rewarded, rose, fell)
    signal = loss_config.adv_tau * inputs.advantages
    terms = loss_config.kl_tau * (mask * drift**2) - (mask & ~outside) * signal * ratio
    metrics = {
        **_k3_metrics(k3, mask, outside),
        "is_masked": _average(outside, mask),
        "is_masked_low": _average(penalised & fell, mask),
        "is_masked_high": _average(rewarded & rose, mask),
        "masked_advantage_positive": _average(rewarded, mask & outside),
        "masked_advantage_negative": _average(penalised, mask & outside),
    }
    return LossOutputs(_total(terms, inputs), metrics)
