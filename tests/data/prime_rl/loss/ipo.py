def ipo_loss_fn(inputs: LossInputs, loss_config: IPOLossConfig) -> LossOutputs:
    mask = inputs.loss_mask
    drift, ratio, k3, moved = _divergence(inputs)
    far = moved.abs() > loss_config.ipo_threshold
    gain = (mask & ~far) * (inputs.advantages * loss_config.adv_tau) * ratio
    loss = _total(loss_config.kl_tau * (mask * drift**2) - gain, inputs)
    return LossOutputs(loss, {**_k3_metrics(k3, mask, far), "is_masked": _average(far, mask)})
