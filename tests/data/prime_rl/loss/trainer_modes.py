def setup_loss_fns(loss_config):
    return {"rl": _bind(loss_config)}


def compute_loss(
    trainer_logprobs,
    inference_logprobs,
    teacher_logprobs,
    advantages,
    loss_mask,
    loss_fns,
    loss_scale,
    training_mode="rl",
):
    chosen = loss_fns[training_mode]
    return _run_each(chosen, trainer_logprobs, inference_logprobs, teacher_logprobs, advantages, loss_mask, loss_scale)
