"""Records the reward of each completion under TRL. Nothing in torch tells a reward from any other number."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

from .patching import Wrapper, when_imported, wrap
from .record import Record, place

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}


def watch_rewards(record: Record) -> None:
    def calculate(
        original: Wrapper, trainer: Any, inputs: Any, prompts: Any, completions: Any, *args: Any, **kwargs: Any
    ) -> Any:
        of_all_ranks = original(trainer, inputs, prompts, completions, *args, **kwargs)
        with record.guarded():
            own = of_all_ranks[place()[0] * len(prompts) :].nan_to_num().tolist()
            by_completion = record.fields.setdefault("rewards", {})
            for prompt, completion, rewards in zip(prompts, completions, own):
                key = hashlib.sha256(repr((prompt, completion)).encode()).hexdigest()[:16]
                by_completion.setdefault(key, []).extend(rewards)
        return of_all_ranks

    def patch(trainer: str, module: Any) -> None:
        wrap(getattr(module, trainer, None), "_calculate_rewards", calculate)

    for module, trainer in _TRAINERS.items():
        when_imported(module, functools.partial(patch, trainer))
