"""Liger: `ppo_loss_fn`, the part of its fused GRPO loss that follows the logprobs."""

from __future__ import annotations

import ast
from typing import Any

from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, ROWS, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Returned
from parity_harness.trainers.callee import signature
from parity_harness.trainers.source.code import Code, lineage_of, methods, names_in, parameters
from parity_harness.trainers.source.convention import TOTALS, Reading, StepConvention
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import Known, of_signature
from parity_stubs.errors import ParityError
from parity_stubs.option import Need
from parity_stubs.syntax import Module
from parity_stubs.tree import Tree

LIGER = Project(
    name="liger",
    package="liger_kernel",
    module="liger_kernel.chunked_loss.grpo_loss",
    url="https://github.com/linkedin/Liger-Kernel.git",
    variable="LIGER_REPO",
)
_CLASS = "LigerFusedLinearGRPOFunction"
_KNOWN = Known(
    held=r"\w*(logps|log_probs)|vllm_is_ratio|num_items_in_batch",
    ranges={"delta": {"gt": 0.0}},
    needs={
        "loss_type": [
            Need("max_completion_length", 512, when=("dr_grpo",)),
            Need("importance_sampling_level", "token", when=("cispo", "sapo", "vespo")),
        ]
    },
)
_FIELDS = (
    Field("per_token_logps", "new", BATCH),
    Field("attention_mask", "mask", BATCH, passed_as="int64"),
    Field("advantages", "advantage", ROWS),
)
_IF_TAKEN = (
    Field("old_per_token_logps", "old", BATCH, optional=True),
    Field("ref_per_token_logps", "ref", BATCH),
    Field("vllm_is_ratio", "weight", BATCH, optional=True),
)


class LigerGrpo(StepConvention):
    name = "liger:grpo"
    project = LIGER
    cuts_equal_rows = True

    def read(self, tree: Tree, target: str) -> Reading:
        found = methods(lineage_of(tree, self.entry(tree), _CLASS), "ppo_loss_fn")
        if not found:
            raise ParityError(f"its {_CLASS} has no ppo_loss_fn.")
        return self._read(tree, *found[0])

    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> Reading:
        found = tree.definition(_function_of(loaded))
        return self._read(tree, *found) if found else self.read(tree, target)

    def accepts(self, loaded: Any, context: Context) -> bool:
        return "full_attention_mask" in signature(_function_of(loaded))

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        from parity_harness.trainers.staging.step import scalar_loss, totals_of

        function, reading = _function_of(loaded), self.reading(loaded, interface, context)
        taken, defaults = signature(function), reading.interface.defaults
        has_rest = any(item.kind is item.VAR_KEYWORD for item in taken.values())
        global_types = _types_that_take_the_count(reading.code) if "num_items_in_batch" in taken else set()

        def call(arguments: Arguments) -> Returned:
            keywords = {**defaults, **arguments.options, **arguments.inputs}
            new, mask = keywords["per_token_logps"], keywords["attention_mask"]
            totals = totals_of(arguments, mask)
            # Liger asks torch.distributed for the ranks, which here would say one.
            keywords |= {"full_attention_mask": mask, "num_items_in_batch": totals.tokens / totals.ranks}
            if "selected_token_ids" in taken:  # up to 0.7.0 it picks each token's logprob out of the vocabulary's
                del keywords["per_token_logps"]
                keywords |= {"log_probs": new[..., None], "selected_token_ids": mask.new_zeros(mask.shape)}
            result = function(**{name: value for name, value in keywords.items() if has_rest or name in taken})
            loss = scalar_loss(result[0] if isinstance(result, tuple) else result)
            return Returned(loss if keywords.get("loss_type") in global_types else loss / totals.micro_batches)

        return call

    def _read(self, tree: Tree, module: Module, node: ast.FunctionDef) -> Reading:
        code = Code(tree, (_CLASS, "LigerFusedLinearPPOBase"))
        code.add(module, node)
        lineage = lineage_of(tree, self.entry(tree), _CLASS)
        for word in sorted(code.words):
            code.add_methods(lineage, word)
        declared, taken = of_signature(tree, module, node), parameters(node)
        options, _ = _KNOWN.sort(declared, code, also=declared)
        interface = Interface(
            target=self.name,
            convention=self.name,
            function=f"{LIGER.module}:{_CLASS}.ppo_loss_fn",
            fields=(*_FIELDS, *(field for field in _IF_TAKEN if field.name in taken)),
            options=options,
            totals=TOTALS,
            assumptions=("the caller divides by the micro-batches, unless the loss divides by num_items_in_batch",),
        )
        return Reading(interface, code, declared)


def _function_of(loaded: Any) -> Any:
    return getattr(loaded, "ppo_loss_fn", loaded) if isinstance(loaded, type) else loaded


def _types_that_take_the_count(code: Code) -> set[str]:
    """Return the loss types whose branch reads `num_items_in_batch`."""
    found = set()
    for node in code.nodes:
        if isinstance(node, ast.If) and "num_items_in_batch" in names_in(node.body):
            constants = (item.value for item in ast.walk(node.test) if isinstance(item, ast.Constant))
            found |= {text for text in constants if isinstance(text, str)}
    return found
