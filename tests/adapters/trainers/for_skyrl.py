"""What users register with SkyRL."""

from skyrl.backends.skyrl_train.utils.ppo_utils import ppo_policy_loss, register_policy_loss


@register_policy_loss("summed")
def summed(log_probs, old_log_probs, advantages, config, loss_mask=None, rollout_logprobs=None):
    return ppo_policy_loss(log_probs, old_log_probs, advantages, config, loss_mask, rollout_logprobs)


@register_policy_loss("averaged")
def averaged(log_probs, old_log_probs, advantages, config, loss_mask=None, rollout_logprobs=None):
    """The trainer has divided the advantages already."""
    loss, metrics = ppo_policy_loss(log_probs, old_log_probs, advantages, config, loss_mask, rollout_logprobs)
    return loss / loss_mask.sum().clamp(min=1), metrics
