"""What users put in the place of Liger's ppo_loss_fn."""

from liger_kernel.chunked_loss.grpo_loss import LigerFusedLinearGRPOFunction


class Unchanged(LigerFusedLinearGRPOFunction):
    pass
