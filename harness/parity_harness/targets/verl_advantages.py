"""verl's advantage estimators, on a whole batch or on each task's rows alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.draw import rewards
from parity_harness.interface import Field
from parity_harness.targets.base import (
    Arguments,
    BadReturn,
    Call,
    Inputs,
    Modules,
    Returned,
    Takes,
    describe,
    is_tensor,
)
from parity_harness.targets.verl_call import VerlTarget
from parity_harness.targets.verl_source import Family

_BATCH = ("row", "token")


class VerlAdvantage(VerlTarget):
    invariances = ("repeat", "after_others", "masked_values", "padding", "strided")
    conditioning = "noise"
    outputs = ("advantages", "returns")
    family = Family(
        name="VerlAdvantage",
        registry="adv",
        decorator="register_adv_est",
        unregistered={"compute_gae_advantage_return": "gae", r"compute_(\w+)_outcome_advantage": r"\1"},
        fields=(
            Field("token_level_rewards", "reward", _BATCH),
            Field("response_mask", "mask", _BATCH),
            Field("index", "group", ("row",)),
            Field("values", "value", _BATCH),
            Field("reward_baselines", "value", ("row",)),
            Field("old_log_probs", "logprob", _BATCH),
            Field("sum_pi_squared", "weight", _BATCH),
            Field("rollout_is_weights", "weight", _BATCH),
        ),
        config=("verl.trainer.config", "AlgoConfig"),
        yaml=(("verl/trainer/config/ppo_trainer.yaml", "algorithm"),),
    )

    def seeded_cases(self, seed: int, dtypes: Sequence[str]) -> Iterator[Case]:
        return rewards.seeded_cases(self.interface, seed, dtypes)

    def fixed_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        return rewards.fixed_cases(self.interface, dtypes)

    def token_case(self, columns: Mapping[str, Array], dtype: str, regime: str) -> Case:
        return rewards.token_case(self.interface, columns, dtype, regime)

    def bind(self, function: Any, modules: Modules, arguments: Arguments | None) -> tuple[Call, Takes]:
        call, takes = super().bind(function, modules, arguments)
        if arguments is not None or "task" not in self.interface.by_role:
            return call, takes

        def each_task_alone(inputs: Inputs, options: Mapping[str, Any]) -> Any:
            shared = {name: value for name, value in inputs.items() if name != "task"}
            joined = None
            for task in dict.fromkeys(inputs["task"]):
                rows = np.flatnonzero(inputs["task"] == task)
                alone = {name: None if value is None else value[rows] for name, value in shared.items()}
                part = self.unpack(call(alone, options)).value
                joined = part.new_zeros(2, len(inputs["task"]), part.shape[2]) if joined is None else joined
                joined[:, rows] = part
            return tuple(joined if joined is not None else ())

        return each_task_alone, takes

    def unpack(self, returned: Any) -> Returned:
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and all(map(is_tensor, returned))):
            raise BadReturn(f"returns {describe(returned)}, where the trainer needs (advantages, returns)")
        advantages, returns = returned
        if advantages.shape != returns.shape:
            raise BadReturn(
                f"returns advantages of shape {list(advantages.shape)} and returns of {list(returns.shape)}"
            )
        both = (advantages + returns).new_empty(2, *advantages.shape)
        both[0], both[1] = advantages, returns
        return Returned(both)

    def ignored(self, case: Case, value: Array) -> Array | None:
        """Masked positions count only in an output where upstream zeroes them all; GAE leaves leftovers there."""
        masked = ~case.arrays["response_mask"]
        if any(field.role == "value" and "token" in field.axes for field in self.interface.fields):
            return masked  # its leftovers come from the values, and so may be zero by chance
        leftovers: Array = masked & (masked & (value != 0)).any(axis=(1, 2), keepdims=True)
        return leftovers
