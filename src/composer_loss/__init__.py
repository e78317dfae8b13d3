"""prime-rl's default loss, with optional self-distillation (SDPO) and preference (DPO) channels."""

from composer_loss.dpo import PreferencePair, Response
from composer_loss.loss import loss_fn
from composer_loss.records import LossOutput

__all__ = ["LossOutput", "PreferencePair", "Response", "loss_fn"]
