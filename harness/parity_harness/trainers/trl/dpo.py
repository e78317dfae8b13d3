"""`trl:dpo`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from parity_harness.model.interface import BATCH, Field
from parity_harness.trainers.base import Arguments
from parity_harness.trainers.source.code import Code
from parity_harness.trainers.source.options import Known
from parity_harness.trainers.trl.trainer import HELD, TrlTrainer
from parity_stubs.option import Need, Option

if TYPE_CHECKING:
    from parity_harness.trainers.trl.instance import Batch

_ANSWERS: tuple[Literal["chosen", "rejected"], ...] = ("chosen", "rejected")
# The trainer refuses any divergence but the default with these.
_NO_DIVERGENCE = ("nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down")


class TrlDpo(TrlTrainer):
    name = "trl:dpo"
    algorithm = "DPO"
    known = Known(
        held=rf"{HELD}|max_\w*length|truncation_mode|precompute_\w+|\w*pad_token\w*|\w+_adapter_name|loss_weights",
        ranges={
            "beta": {"gt": 0.0},
            "label_smoothing": {"ge": 0.0, "lt": 0.5},
            "ld_alpha|f_alpha_divergence_coef": {"ge": 0.0, "le": 1.0},
        },
        needs={
            "loss_type": [
                Need("f_divergence_type", "reverse_kl", when=_NO_DIVERGENCE),
                Need("label_smoothing", 0.125, when=("exo_pair", "udpo")),
            ]
        },
    )

    def fields(self, code: Code) -> tuple[Field, ...]:
        return (
            *(Field(f"{answer}_logps", "new", BATCH, answer=answer) for answer in _ANSWERS),
            *(Field(f"ref_{answer}_logps", "ref", BATCH, answer=answer) for answer in _ANSWERS),
            *(Field(f"{answer}_mask", "mask", BATCH, answer=answer, passed_as="int64") for answer in _ANSWERS),
        )

    def declared(self, options: dict[str, Option], code: Code) -> dict[str, Option]:
        """The trainer takes a list of losses, or one alone. Older releases name the divergence with an enum."""
        loss, divergence = options["loss_type"], options.get("f_divergence_type")
        if isinstance(loss.default, list):
            options["loss_type"] = replace(loss, default=loss.default[0])
        if divergence and divergence.unread:
            options["f_divergence_type"] = Option(divergence.name, "other", "reverse_kl")
        return options

    def batch(self, arguments: Arguments) -> Batch:
        """A completion has no holes, so each row's active tokens move to its front. The chosen rows come first."""
        import torch

        from parity_harness.trainers.staging.step import after_prompt, token_ids, totals_of
        from parity_harness.trainers.trl.instance import Batch, Inputs

        new, ref, mask = (
            torch.cat([arguments.inputs[name.format(answer)] for answer in _ANSWERS])
            for name in ("{}_logps", "ref_{}_logps", "{}_mask")
        )
        order = mask.argsort(dim=1, descending=True, stable=True)
        new, ref, mask = (values.gather(1, order) for values in (new, ref, mask))
        chosen, rejected = mask.chunk(2)
        prompt, ids = token_ids(chosen, 1), token_ids(chosen, mask.shape[1])
        attended = torch.cat([token_ids(mask, 1), mask], 1)
        inputs = Inputs(
            input_ids=torch.ones_like(attended), attention_mask=attended, completion_mask=after_prompt(mask)
        )
        # Up to 0.28, the trainer joins these itself.
        inputs.update(prompt_input_ids=prompt, chosen_input_ids=ids, rejected_input_ids=ids)
        inputs.update(prompt_attention_mask=prompt, chosen_attention_mask=chosen, rejected_attention_mask=rejected)
        return Batch(inputs, totals_of(arguments, chosen), new, ref)
