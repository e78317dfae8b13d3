"""`trl:rloo`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parity_harness.model.interface import BATCH, ROWS, Field
from parity_harness.trainers.base import Arguments
from parity_harness.trainers.source.code import Code
from parity_harness.trainers.source.options import Known
from parity_harness.trainers.trl.trainer import HELD, TrlTrainer

if TYPE_CHECKING:
    from parity_harness.trainers.trl.instance import Batch


class TrlRloo(TrlTrainer):
    name = "trl:rloo"
    algorithm = "RLOO"
    known = Known(held=f"{HELD}|num_iterations|steps_per_generation")

    def fields(self, code: Code) -> tuple[Field, ...]:
        return (
            Field("per_token_logps", "new", BATCH),
            Field("old_per_token_logps", "old", BATCH),
            Field("advantages", "advantage", ROWS),
            Field("completion_mask", "mask", BATCH, passed_as="int64"),
        )

    def batch(self, arguments: Arguments) -> Batch:
        """The trainer sums the old logprobs of each sequence as it scores the batch."""
        from parity_harness.trainers.staging.step import token_ids, totals_of
        from parity_harness.trainers.trl.instance import Batch, Inputs

        inputs = Inputs(arguments.inputs)
        new, mask = inputs.pop("per_token_logps"), inputs["completion_mask"]
        prompt = token_ids(mask, 1)
        inputs.update(prompt_ids=prompt, prompt_mask=prompt, completion_ids=token_ids(mask, mask.shape[1]))
        inputs["old_logps"] = (inputs.pop("old_per_token_logps") * mask).sum(1)
        return Batch(inputs, totals_of(arguments, mask), new)
