def setup_rl_loss_fn(loss_config):
    return _bind(loss_config)


def compute_loss(
    trainer_logprobs,
    inference_logprobs,
    ref_logprobs,
    advantages,
    loss_mask,
    rl_weights,
    ce_weights,
    ref_kl_weights,
    rl_loss_fn,
    rl_scale,
    ce_scale,
    ref_kl_scale,
):
    """Add three components, each over the tokens to which its weights give a share."""
    absent = [None] * len(trainer_logprobs)
    rows = list(zip(trainer_logprobs, inference_logprobs, ref_logprobs or absent, advantages))
    components = [
        (rl_loss_fn, rl_weights or absent, loss_mask, rl_scale),
        (ce_loss_fn, ce_weights or [], [True] * len(rows), ce_scale),
        (ref_kl_loss_fn, ref_kl_weights or [], [True] * len(rows), ref_kl_scale),
    ]
    total, outputs = 0.0 * trainer_logprobs[0].sum(), []  # so that even a detached loss can be back-propagated
    for function, streams, masks, scale in components:
        own = []
        for row, weights, mask in zip(rows, streams, masks):
            if weights is None:
                own.append(function(LossInputs(*row, mask)))
            elif (chosen := (weights != 0) & mask).any():
                own.append(function(LossInputs(*row, chosen, weights)))
        outputs += own
        total = total + sum(output.loss for output in own) / scale
    return total, _collect(outputs)
