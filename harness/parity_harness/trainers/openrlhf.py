"""OpenRLHF: `PolicyLoss`, inside the actor's `training_step`, which adds the KL and entropy terms."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from parity_harness.model.case import Totals
from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Returned
from parity_harness.trainers.callee import signature
from parity_harness.trainers.source.code import Code, Lineage, first_module, lineage_of, methods, words_in
from parity_harness.trainers.source.convention import TOTALS, Reading, StepConvention, class_of
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import Known, of_flags, of_signature
from parity_stubs.errors import ParityError
from parity_stubs.option import Need, Option
from parity_stubs.syntax import Module, find_module, tail
from parity_stubs.tree import Tree

OPENRLHF = Project(
    "openrlhf", "openrlhf", "openrlhf.models.loss", "https://github.com/OpenRLHF/OpenRLHF.git", "OPENRLHF_REPO"
)
_KNOWN = Known(
    held=r".*(dynamic_batch\w*|aux_loss_coef|packing_samples|ema_beta|ptx_coef|ring_attn_size)",
    ranges={r"init_(kl_)?coef": {"ge": 0.0}},
    needs={
        "is_correction_mode": [Need("is_correction_level", "token"), Need("is_correction_gating", "ratio")],
        "is_correction_gating": [Need("is_correction_threshold", (0.0, 0.05))],
    },
)
_FIELDS = (
    Field("log_probs", "new", BATCH),
    Field("old_log_probs", "old", BATCH),
    Field("advantages", "advantage", BATCH),
    Field("action_mask", "mask", BATCH),
)
# By the attribute that the step reads each from.
_IF_READ = {
    "base_action_log_probs": Field("base_action_log_probs", "ref", BATCH),
    "rollout_log_probs": Field("rollout_log_probs", "sampler", BATCH, optional=True),
    "entropy": Field("entropy", "entropy", BATCH, optional=True),
}
_KL_COEFFICIENT = ("algo.kl.init_coef", "init_kl_coef")
_FAKED = ("PolicyLoss", "Experience", "merge_mm_train_inputs", "pad_sequences", "logger")


class OpenRlhfPolicy(StepConvention):
    name = "openrlhf:policy"
    project = OPENRLHF

    def read(self, tree: Tree, target: str) -> Reading:
        return self._read(tree, lineage_of(tree, self.entry(tree), "PolicyLoss"))

    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> Reading:
        return self._read(tree, tree.lineage(class_of(loaded)))

    def accepts(self, loaded: Any, context: Context) -> bool:
        owner = class_of(loaded)
        if owner is None or context.function.roles:
            return False
        is_subclass = any(ancestor.__module__ == OPENRLHF.module for ancestor in owner.__mro__)
        return is_subclass or {"action_mask", "rollout_log_probs"} <= signature(getattr(owner, "forward", None)).keys()

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        import torch

        from parity_harness.trainers.staging import step

        tree, owner = Imported(context.function, OPENRLHF.package), class_of(loaded)
        defaults = self.read_loaded(tree, loaded, self.name).defaults
        module, trainer_class, method = _step(tree)
        run = getattr(getattr(importlib.import_module(module.source.module), trainer_class), method.name)
        own = _constructor(tree, tree.lineage(owner))
        trainers: dict[str, Any] = {}

        def call(arguments: Arguments) -> Returned:
            values, inputs = {**defaults, **arguments.options}, arguments.inputs
            key = repr(sorted(arguments.options.items()))
            if key not in trainers:
                trainers[key] = _trainer(owner(**{name: values[name] for name in own}), values)
            trainer, mask = trainers[key], inputs["action_mask"]
            totals = step.totals_of(arguments, mask, sequences=int(mask.any(-1).sum()))
            entropy = inputs.get("entropy", torch.zeros_like(inputs["old_log_probs"]))
            actor = _Actor(inputs["log_probs"], step.Staged(entropy=entropy))
            experience = step.Staged(
                sequences=step.token_ids(mask, mask.shape[1] + 1),
                attention_mask=step.token_ids(mask, mask.shape[1] + 1),
                action_mask=mask,
                action_log_probs=inputs["old_log_probs"],
                advantages=inputs["advantages"],
                base_action_log_probs=inputs.get("base_action_log_probs"),
                rollout_log_probs=inputs.get("rollout_log_probs", inputs["old_log_probs"]),
                info={},
            )
            offered = {"self": step.Staged(**vars(trainer), actor=actor), "experience": experience, "step": 0}
            offered |= {"kl_ctl": trainer.kl_ctl.value, "loss_batch_info": _batch_info(totals)}
            loss = step.back_propagated(lambda: step.called(run, offered))
            return Returned(loss / totals.micro_batches, experience.info)

        return call

    def _read(self, tree: Tree, lineage: Lineage) -> Reading:
        module, _, method = _step(tree)
        flags = of_flags(tree, first_module(tree, "openrlhf.cli.train_ppo_ray", "openrlhf.cli.train_ppo"))
        code = Code(tree, _FAKED)
        code.add(module, _until_backward(method))
        read_by_step = code.words | set(_KL_COEFFICIENT)
        for name in ("__init__", "forward"):
            code.add_methods(lineage, name)
        own = _constructor(tree, lineage)
        for name, flag in _passed_on(module, flags):
            if name in own and (own[name].default is None or flag.choices):
                own[name] = replace(flag, name=name)
        used = {
            name: flag for name, flag in flags.items() if read_by_step >= set(name.split(".")) or name in read_by_step
        }
        options, _ = _KNOWN.sort(own | used, code, also=(*own, *_KL_COEFFICIENT))
        interface = Interface(
            target=self.name,
            convention=self.name,
            function=f"{lineage[0][0].source.module}:{lineage[0][1].name}",
            fields=(*_FIELDS, *(field for word, field in _IF_READ.items() if word in read_by_step)),
            options=options,
            totals=TOTALS,
            assumptions=("DeepSpeed divides the loss by the micro-batches",),
        )
        return Reading(interface, code, flags | own)


class _Actor:
    def __init__(self, log_probs: Any, output: Any) -> None:
        self._result = log_probs, output

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self._result

    def train(self) -> None:
        pass


def _constructor(tree: Tree, lineage: Lineage) -> dict[str, Option]:
    """Return the options that a class is built with, among them those that it hands on in `**kwargs`."""
    found: dict[str, Option] = {}
    for module, node in methods(lineage, "__init__"):
        found = of_signature(tree, module, node) | found
        if not node.args.kwarg:
            break
    return found


def _passed_on(module: Module, flags: Mapping[str, Option]) -> Iterator[tuple[str, Option]]:
    """Yield the flag that the trainer gives each argument of the constructor, which may have only a placeholder."""
    calls = (node for node in ast.walk(module.node) if isinstance(node, ast.Call) and tail(node.func) == "PolicyLoss")
    for word in (word for call in calls for word in call.keywords):
        value = word.value.body if isinstance(word.value, ast.IfExp) else word.value
        if flag := flags.get(ast.unparse(value).partition("args.")[2]):
            yield str(word.arg), flag


def _step(tree: Tree) -> tuple[Module, str, ast.FunctionDef]:
    """Return the method that calls the loss, with its module and the name of its class."""
    modules = (find_module(tree, f"openrlhf.trainer.{name}") for name in ("ray.ppo_actor", "ppo_trainer"))
    places = [(module, node) for module in modules if module for node in module.node.body]
    for module, owner in ((module, node) for module, node in places if isinstance(node, ast.ClassDef)):
        for name in ("training_step", "training_step_actor"):
            for _, node in methods([(module, owner)], name):
                if "actor_loss_fn" in words_in([node]):
                    return module, owner.name, node
    raise ParityError("it has no training_step that calls actor_loss_fn.")


def _until_backward(method: ast.FunctionDef) -> ast.Module:
    last = next((n for n, node in enumerate(method.body) if "backward" in words_in([node])), len(method.body))
    return ast.Module(method.body[: last + 1], [])


def _trainer(loss: Any, values: Mapping[str, Any]) -> Any:
    from parity_harness.trainers.staging.step import Staged, nested_config, stop_at_backward

    args = nested_config(values)
    coefficient = next(values[name] for name in _KL_COEFFICIENT if name in values)
    return Staged(
        args=args,
        actor_loss_fn=loss,
        strategy=Staged(args=args, backward=stop_at_backward, ring_attn_group=None),
        kl_ctl=Staged(value=coefficient),
        initial_model=object(),
        aux_loss=False,
        actor_optim=None,
        replay_buffer=None,
    )


def _batch_info(totals: Totals) -> dict[str, Any]:
    """The trainer divides the counts by the micro-batches, to cancel what DeepSpeed does."""
    return {
        "dp_size": totals.ranks,
        "batch_num_tokens": totals.tokens / totals.micro_batches,
        "global_batch_size": totals.sequences / totals.micro_batches,
    }
