import ray
import torch
from pydantic import BaseModel

CLUSTER = ray.cluster_resources()


class ClippedPGLossConfig(BaseModel):
    ratio_clip_min: float = 0.2
    ratio_clip_max: float = 0.2
    reference_policy_kl_penalty: float = 0.01
    token_level_loss: bool = True
    sequence_level_importance_ratios: bool = False


class ClippedPGLossFn:
    def __init__(self, cfg: ClippedPGLossConfig):
        assert not (cfg.sequence_level_importance_ratios and cfg.token_level_loss)
        self.cfg = cfg

    def __call__(self, next_token_logprobs, data, global_valid_seqs, global_valid_toks):
        cfg, new = self.cfg, next_token_logprobs
        mask = data["token_mask"][:, 1:] * data["sample_mask"][:, None]
        lengths = mask.sum(1, keepdim=True).clamp(min=1)
        moved = new - data["prev_logprobs"][:, 1:]
        if cfg.sequence_level_importance_ratios:
            moved = (moved * mask).sum(1, keepdim=True) / lengths
        gain = data["advantages"][:, 1:]
        terms = -torch.min(gain * moved.exp(), gain * moved.exp().clamp(1 - cfg.ratio_clip_min, 1 + cfg.ratio_clip_max))
        gap = (data["reference_policy_logprobs"][:, 1:] - new).clamp(-20, 20)
        terms = terms + cfg.reference_policy_kl_penalty * (gap.expm1() - gap)
        if cfg.token_level_loss:
            return (terms * mask).sum() / global_valid_toks.clamp(min=1), {}
        return (terms * mask / lengths).sum() / global_valid_seqs.clamp(min=1), {}
