def setup_loss_fn(loss_config):
    return _bind(loss_config)


def compute_loss(trainer_logprobs, inference_logprobs, teacher_logprobs, advantages, loss_mask, loss_fn, loss_scale):
    return _run_each(loss_fn, trainer_logprobs, inference_logprobs, teacher_logprobs, advantages, loss_mask, loss_scale)
