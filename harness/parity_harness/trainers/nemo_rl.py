"""NeMo-RL: `ClippedPGLossFn`, which is built from a config and called on a dict of tensors."""

from __future__ import annotations

import importlib
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, ROWS, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Returned
from parity_harness.trainers.callee import signature
from parity_harness.trainers.source.code import Code, Lineage, first_module, lineage_of, methods, parameters
from parity_harness.trainers.source.convention import TOTALS, Reading, StepConvention, class_of
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import Known, lookup_defaults, of_class, of_value, of_yaml
from parity_stubs.config import find_class
from parity_stubs.errors import ParityError
from parity_stubs.option import Need, Option
from parity_stubs.stand_ins import Config
from parity_stubs.syntax import Module
from parity_stubs.tree import EXAMPLE_CONFIG, Tree

NEMO_RL = Project(
    name="nemo-rl",
    package="nemo_rl",
    module="nemo_rl.algorithms.loss.loss_functions",
    url="https://github.com/NVIDIA-NeMo/RL.git",
    variable="NEMO_RL_REPO",
)
_TRUNCATED = "truncated_importance_sampling"
_KNOWN = Known(
    held=r"use_(fused_linear|linear_ce)\w+",
    ranges={
        f"{_TRUNCATED}_ratio": {"ge": 1.0},
        f"{_TRUNCATED}_ratio_min": {"ge": 0.0, "le": 1.0},
        r"kl_\w+_clamp_value": {"gt": 0.0},
    },
    needs={
        "sequence_level_importance_ratios": [Need("token_level_loss", False)],
        f"{_TRUNCATED}_ratio": [Need(f"{_TRUNCATED}_type", "tis"), Need("use_importance_sampling_correction", True)],
        f"{_TRUNCATED}_type": [
            Need("use_importance_sampling_correction", True),
            Need(f"{_TRUNCATED}_ratio", 2.0),
            Need(f"{_TRUNCATED}_ratio_min", 0.5, when=("icepop", "seq-mask-tis")),
            Need("sequence_level_importance_ratios", False, when=("seq-mask-tis",)),
        ],
        "use_cispo": [
            Need("token_level_loss", True),
            Need("ratio_clip_c", None),
            Need("disable_ppo_ratio", False),
            Need("force_on_policy_ratio", False),
            Need("sequence_level_importance_ratios", False),
        ],
    },
)
_FIELDS = (
    Field("next_token_logprobs", "new", BATCH),
    Field("prev_logprobs", "old", BATCH),
    Field("advantages", "advantage", BATCH),
    Field("token_mask", "mask", BATCH, passed_as="int64"),
    Field("reference_policy_logprobs", "ref", BATCH),
    Field("generation_logprobs", "sampler", BATCH, optional=True),
    Field("sample_mask", "flag", ROWS, optional=True, passed_as="float"),
)
# The loss asks only whether a sample's reward is positive.
_REWARDS = Field("rewards", "flag", ROWS, optional=True, passed_as="float")
_FAKED = ("from_parallel_logits_to_logprobs", "get_logprobs_from_vocab_parallel_logits", "BatchedDataDict")


class NemoClippedPg(StepConvention):
    name = "nemo-rl:clipped_pg"
    project = NEMO_RL
    config_path = "loss_fn"

    def entry(self, tree: Tree) -> Module:
        return first_module(tree, NEMO_RL.module, "nemo_rl.algorithms.loss_functions")

    def read(self, tree: Tree, target: str) -> Reading:
        return self._read(tree, lineage_of(tree, self.entry(tree), "ClippedPGLossFn"))

    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> Reading:
        return self._read(tree, tree.lineage(class_of(loaded)))

    def accepts(self, loaded: Any, context: Context) -> bool:
        owner = class_of(loaded)
        calls = [vars(item).get("__call__") for item in owner.__mro__] if owner is not None else []
        return any("data" in signature(call) for call in calls if call)

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        import torch

        from parity_harness.trainers.staging.logits import AlreadyNormalised, as_logits
        from parity_harness.trainers.staging.step import after_prompt, loss_and_metrics, token_ids, totals_of

        owner, reading = class_of(loaded), self.reading(loaded, interface, context)
        first, *others = reading.interface.parameters
        takes_logits = first.endswith("logits")
        if takes_logits:  # those releases ask whether the logits are a DTensor, and never import it
            importlib.import_module("torch.distributed.tensor")
        defaults, made = reading.defaults | dict(interface.defaults), {}

        def call(arguments: Arguments) -> Returned:
            key = repr(sorted(arguments.options.items()))
            if key not in made:
                made[key] = owner(Config(**{**defaults, **arguments.options}))
            inputs = {"generation_logprobs": arguments.inputs["prev_logprobs"], **arguments.inputs}
            new, mask = inputs.pop("next_token_logprobs"), inputs["token_mask"]
            samples = inputs.setdefault("sample_mask", torch.ones(len(mask), device=mask.device))
            totals = totals_of(arguments, mask * samples[:, None], sequences=int(samples.sum()))
            data = {name: after_prompt(values) if values.dim() > 1 else values for name, values in inputs.items()}
            data["input_ids"] = token_ids(mask, mask.shape[1] + 1)
            counts = {"global_valid_seqs": totals.sequences, "global_valid_toks": totals.tokens}
            keywords = {name: samples.new_tensor(count) for name, count in counts.items() if name in others}
            with AlreadyNormalised() if takes_logits else nullcontext():
                loss, metrics = loss_and_metrics(made[key](as_logits(new) if takes_logits else new, data, **keywords))
            return Returned(loss * totals.ranks if keywords else loss / totals.micro_batches, metrics)

        return call

    def _read(self, tree: Tree, lineage: Lineage) -> Reading:
        code = Code(tree, (*_FAKED, *(node.name for _, node in lineage)))
        for name in ("__init__", "__call__"):
            code.add_methods(lineage, name)
        signatures = [list(parameters(node))[1:] for _, node in methods(lineage, "__call__")]
        taken = next((names for names in signatures if "data" in names), None)
        if taken is None:
            raise ParityError(f"its {lineage[0][1].name} has no __call__ that takes data.")
        if "total_valid_tokens_or_seqs" in taken:
            raise ParityError("its loss takes one count for tokens and for sequences, which parity does not supply.")
        declared = self._declared(tree, code)
        options, ignored = _KNOWN.sort(declared, code)
        outer = "multiplies the loss by the ranks" if "global_valid_toks" in taken else "averages the micro-batches"
        interface = Interface(
            target=self.name,
            convention=self.name,
            function=f"{lineage[0][0].source.module}:{lineage[0][1].name}",
            fields=(*_FIELDS, _REWARDS) if "rewards" in code.keys else _FIELDS,
            options=options,
            ignored=ignored,
            totals=TOTALS,
            parameters=tuple(taken),
            assumptions=(f"the worker {outer}",),
        )
        return Reading(interface, code, declared)

    def _declared(self, tree: Tree, code: Code) -> dict[str, Option]:
        """Up to v0.6.0 the class has types alone, and the values are in the example config or in `cfg.get`."""
        place = find_class(tree, self.entry(tree), "ClippedPGLossConfig")
        declared = of_class(tree, place) if place else {}
        values = lookup_defaults(code) | {o.name: o.default for o in of_yaml(tree, EXAMPLE_CONFIG, "loss_fn").values()}
        for name, option in declared.items():
            if option.required and name in values:
                known = of_value(name, values[name])
                is_untyped = option.kind == "other"
                declared[name] = known if is_untyped else replace(option, default=known.default, required=False)
                declared[name] = replace(declared[name], nullable=known.nullable or option.nullable)
        return declared
