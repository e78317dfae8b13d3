def default_loss_fn(inputs: LossInputs, loss_config: LossConfig) -> LossOutputs:
    """REINFORCE, with the trust region set on token, sequence and geometric-mean ratios."""
    mask, options = inputs.loss_mask, loss_config
    drift, ratio, k3, _ = _divergence(inputs)
    geometric = _average(drift, mask).exp()
    flags = {
        "sequence_masked_low": ratio.masked_fill(~mask, torch.inf).min() < options.sequence_mask_low,
        "sequence_masked_high": ratio.masked_fill(~mask, -torch.inf).max() > options.sequence_mask_high,
        "geo_masked_low": geometric < options.geo_mask_low,
        "geo_masked_high": geometric > options.geo_mask_high,
    }
    fell, rose = ratio < options.token_mask_low, ratio > options.token_mask_high
    outside = fell | rose | torch.stack(list(flags.values())).any()
    metrics = {
        "mismatch_kl": _average(k3, mask),
        **_k3_metrics(k3, mask, outside),
        "is_masked": outside[mask].float(),
        "is_masked_low": fell[mask].float(),
        "is_masked_high": rose[mask].float(),
        **{name: flag.float() for name, flag in flags.items()},
        "geo_seq_ratio": geometric,
    }
    signal = loss_config.adv_tau * inputs.advantages
    if inputs.teacher_logprobs is not None:
        gap = (inputs.teacher_logprobs - inputs.trainer_logprobs).detach()
        signal = signal + options.teacher_tau * gap
        metrics["teacher_kl"] = _average(gap, mask)
    per_sequence = options.ratio_type == "sequence"
    if per_sequence:
        ratio = drift[mask].sum().clamp(max=10.0).exp().clamp(max=options.sequence_clip_high)
    score = (ratio * (signal - options.kl_tau * drift)).detach()
    loss = -(score * inputs.trainer_logprobs)[mask & ~outside].sum()
    return LossOutputs(loss / mask.sum().clamp(min=1) if per_sequence else loss, metrics)
