"""verl's policy losses, over a padded batch."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parity_harness.case import Case
from parity_harness.draw.scales import generator
from parity_harness.draw.tokens import draw_tokens
from parity_harness.interface import Field, with_options
from parity_harness.targets.base import BadReturn, Returned, describe, is_tensor
from parity_harness.targets.verl_call import VerlTarget
from parity_harness.targets.verl_source import Family

_BATCH = ("row", "token")
# What the trainer called the three numbers that followed the loss, before they became a dict.
_POSITIONAL_METRICS = ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower")
# The aggregation modes part ways on rows of unlike lengths, on an empty row, and on padding that no row reaches.
_MASKS = (
    ("1111", "1000", "1011"),
    ("1110", "0000", "0100"),
    ("0000", "0000", "0000"),
)
_GLOBAL_BATCH = {"dp_size": 2, "batch_num_tokens": 100, "global_batch_size": 7}
_GLOBAL_BATCH_WARNING = (
    "The adapter does not follow config.global_batch_info as upstream does. Where the trainer fills that table, "
    "the loss would be scaled by the micro-batch and not by the whole batch."
)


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

    def fixed_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        yield from self._aggregation_cases(dtypes)
        yield from super().fixed_cases(dtypes)

    def advisories(self) -> Iterator[tuple[Case, str]]:
        if "global_batch_info" in self.interface.defaults:
            for case in self._aggregation_cases(["float32"]):
                yield with_options(case, {"global_batch_info": _GLOBAL_BATCH}), _GLOBAL_BATCH_WARNING

    def _aggregation_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        options = self.interface.options
        modes = next((option.choices for option in options if option.name == "loss_agg_mode"), ())
        required = {option.name: 1.0 for option in options if option.required}
        for dtype in dtypes:
            rng = generator("aggregation", dtype)
            for mode, rows in itertools.product(modes, _MASKS):
                mask = np.array([[digit == "1" for digit in row] for row in rows])
                arrays = draw_tokens(rng, self.interface.fields, "stale", mask.shape, dtype)
                yield Case(arrays | {"response_mask": mask}, required | {"loss_agg_mode": mode}, dtype, "aggregation")

    def unpack(self, returned: Any) -> Returned:
        if is_tensor(returned):
            return Returned(returned, form="a bare tensor")
        if not (isinstance(returned, tuple | list) and returned and is_tensor(returned[0])):
            raise BadReturn(f"returns {describe(returned)}, where the trainer needs (loss, metrics)")
        loss, *rest = returned
        if len(rest) == 1 and isinstance(rest[0], Mapping):
            return Returned(loss, rest[0], form="(loss, metrics)")
        return Returned(loss, dict(zip(_POSITIONAL_METRICS, rest, strict=False)), form=f"{len(returned)} values")
