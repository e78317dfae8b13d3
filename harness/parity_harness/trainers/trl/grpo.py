"""`trl:grpo`."""

from __future__ import annotations

import ast
from functools import cache
from typing import TYPE_CHECKING, Any

from parity_harness.model.interface import BATCH, ROWS, Field
from parity_harness.trainers.base import Arguments
from parity_harness.trainers.source.code import Code, Lineage, methods, words_in
from parity_harness.trainers.source.options import Known
from parity_harness.trainers.source.setup import assigned
from parity_harness.trainers.trl.trainer import HELD, TrainerReading, TrlTrainer
from parity_stubs.config import Place
from parity_stubs.option import Need
from parity_stubs.syntax import Module

if TYPE_CHECKING:
    from parity_harness.trainers.trl.instance import Batch

_RATIO = "importance_sampling_ratio"
_ALWAYS = (
    Field("per_token_logps", "new", BATCH),
    Field("advantages", "advantage", ROWS),
    Field("completion_mask", "mask", BATCH, passed_as="int64"),
    Field("ref_per_token_logps", "ref", BATCH),
)
_IF_READ = (
    Field("old_per_token_logps", "old", BATCH, optional=True),
    Field("sampling_per_token_logps", "sampler", BATCH, optional=True),
    Field("tool_mask", "flag", BATCH, optional=True, passed_as="int64"),
    Field("entropies", "entropy", BATCH, optional=True),
)


class TrlGrpo(TrlTrainer):
    name = "trl:grpo"
    algorithm = "GRPO"
    known = Known(
        held=rf"{HELD}|num_iterations|entropy_(coef_\w+|target)",
        ranges={
            "top_entropy_quantile": {"gt": 0.0, "le": 1.0},
            "delta": {"gt": 0.0},
            "vllm_importance_sampling_(cap|clip_max)": {"ge": 1.0},
            "vllm_importance_sampling_clip_min": {"ge": 0.0, "le": 1.0},
        },
        needs={"loss_type": [Need("vllm_importance_sampling_mode", "token_truncate", when=("vespo",))]},
    )

    def fields(self, code: Code) -> tuple[Field, ...]:
        mentioned = code.keys | {node.id for node in code.nodes if isinstance(node, ast.Name)}
        return (*_ALWAYS, *(field for field in _IF_READ if field.name in mentioned))

    def more_code(self, code: Code, lineage: Lineage) -> None:
        if _RATIO in code.keys and (correction := _correction(tuple(lineage))):
            code.add(*correction)

    def batch(self, arguments: Arguments) -> Batch:
        import torch

        from parity_harness.trainers.staging.step import token_ids, totals_of
        from parity_harness.trainers.trl.instance import Batch, Inputs

        inputs = Inputs(arguments.inputs)
        new, entropies = inputs.pop("per_token_logps"), inputs.pop("entropies", None)
        mask = inputs["completion_mask"]
        totals = totals_of(arguments, mask * inputs.get("tool_mask", 1))
        prompt = token_ids(mask, 1)
        inputs.update(prompt_ids=prompt, prompt_mask=prompt, completion_ids=token_ids(mask, mask.shape[1]))
        inputs["num_items_in_batch"] = torch.tensor(totals.tokens, device=mask.device)
        return Batch(inputs, totals, new, inputs.get("ref_per_token_logps"), entropies)

    def prepare(self, reading: TrainerReading, trainer: Any, batch: Batch) -> None:
        """Under vLLM, most releases turn the sampler's logprobs into a ratio as they score the batch."""
        from parity_harness.trainers.staging.setup import globals_of, run

        inputs = batch.inputs
        if not trainer.args.get("use_vllm"):
            return
        old = inputs.get("old_per_token_logps", batch.logprobs.detach())
        inputs.setdefault("sampling_per_token_logps", old)
        if correction := _correction(tuple(reading.lineage)):
            module, block = correction
            scope = {**globals_of(module), "tool_mask": None, **inputs, "old_per_token_logps": old, "self": trainer}
            run(module, block, scope)
            inputs[_RATIO] = scope.get(f"vllm_{_RATIO}", scope.get(_RATIO))


@cache
def _correction(lineage: tuple[Place, ...]) -> tuple[Module, ast.If] | None:
    """Return the block that works out the ratio between the trainer's old logprobs and the sampler's."""
    for module, function in methods(lineage, "_generate_and_score_completions"):
        for node in ast.walk(function):
            is_its_test = isinstance(node, ast.If) and "vllm_importance_sampling_correction" in words_in([node.test])
            if isinstance(node, ast.If) and is_its_test and assigned(node)[1] & {_RATIO, f"vllm_{_RATIO}"}:
                return module, node
    return None
