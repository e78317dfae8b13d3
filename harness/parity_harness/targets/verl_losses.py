"""verl's policy losses, over a padded batch."""

from collections.abc import Mapping
from typing import Any

from parity_harness.interface import Field
from parity_harness.targets.base import BadReturn, Returned, describe, is_tensor
from parity_harness.targets.verl_call import VerlTarget
from parity_harness.targets.verl_source import Family

_BATCH = ("row", "token")
# What the trainer called the three numbers that followed the loss, before they became a dict.
_POSITIONAL_METRICS = ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower")


class VerlLoss(VerlTarget):
    # Most aggregation modes average, so a sequence's chunks do not add up to it.
    invariances = ("repeat", "after_others", "masked_values", "padding", "strided")
    family = Family(
        name="VerlLoss",
        registry="loss",
        decorator="register_policy_loss",
        unregistered={"compute_policy_loss": "vanilla"},
        fields=(
            Field("log_prob", "trainer", _BATCH),
            Field("old_log_prob", "sampler", _BATCH),
            Field("rollout_log_probs", "logprob", _BATCH),
            Field("advantages", "advantage", _BATCH),
            Field("response_mask", "mask", _BATCH),
            Field("rollout_is_weights", "weight", _BATCH),
        ),
        config=("verl.workers.config", "ActorConfig"),
        yaml=(
            ("verl/trainer/config/ppo_trainer.yaml", "actor_rollout_ref.actor"),
            ("verl/trainer/config/actor/actor.yaml", ""),
        ),
    )

    def unpack(self, returned: Any) -> Returned:
        if is_tensor(returned):
            return Returned(returned, form="a bare tensor")
        if not (isinstance(returned, tuple | list) and returned and is_tensor(returned[0])):
            raise BadReturn(f"returns {describe(returned)}, where the trainer needs (loss, metrics)")
        loss, *rest = returned
        if len(rest) == 1 and isinstance(rest[0], Mapping):
            return Returned(loss, rest[0], form="(loss, metrics)")
        return Returned(loss, dict(zip(_POSITIONAL_METRICS, rest, strict=False)), form=f"{len(returned)} values")
