"""slime: `loss_function`, on lists of responses. A user's function goes in where slime's own flags would put it."""

from __future__ import annotations

import ast
import pydoc
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Returned, find
from parity_harness.trainers.callee import signature
from parity_harness.trainers.source.code import Code, first_module, parameters
from parity_harness.trainers.source.convention import TOTALS, Reading, StepConvention
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import Known, of_flags
from parity_stubs.errors import ParityError
from parity_stubs.option import Option
from parity_stubs.syntax import Module
from parity_stubs.tree import Tree

SLIME = Project(
    "slime", "slime", "slime.backends.megatron_utils.loss", "https://github.com/THUDM/slime.git", "SLIME_REPO"
)
_KNOWN = Known(
    held=r"loss_type|\w+_path|recompute_\w+|allgather_cp|qkv_format|global_batch_size|get_mismatch_metrics"
    r"|rollout_(top_p|temperature)|save_\w+",
    ranges={"tis_clip": {"gt": 0.0}, "tis_clip_low": {"ge": 0.0, "le": 1.0}},
)
# Megatron declares this one.
_PER_TOKEN = Option("calculate_per_token_loss", "bool", False)
# By the key that each has in the batch, or in what the model gives.
_FIELDS = (
    Field("new_log_probs", "new", BATCH),
    Field("log_probs", "old", BATCH),
    Field("advantages", "advantage", BATCH),
    Field("loss_masks", "mask", BATCH, passed_as="int64"),
    Field("ref_log_probs", "ref", BATCH),
    Field("rollout_log_probs", "sampler", BATCH, optional=True),
    Field("entropy", "entropy", BATCH, optional=True),
)
_FAKED = ("get_log_probs_and_entropy", "value_loss_function", "sft_loss_function", "load_function")
# A parameter by which each kind of function is known, and the flags that have slime call it.
_HOOKS = {
    "sum_of_sample_mean": ("custom_loss_function_path", {"loss_type": "custom_loss"}),
    "pg_loss": ("custom_tis_function_path", {}),
    "calculate_per_token_loss": ("custom_pg_loss_reducer_function_path", {}),
}


@dataclass
class _Running:
    """What the fakes answer with during one call. `is_paired` if the logprob function returns a tuple."""

    ranks: int = 1
    scored: dict[str, Any] = field(default_factory=dict)
    is_paired: bool = True


_RUNNING = _Running()


class SlimePolicy(StepConvention):
    name = "slime:policy"
    project = SLIME
    faked_packages = ("megatron",)

    def read(self, tree: Tree, target: str) -> Reading:
        return self._read(tree, None)

    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> Reading:
        return self._read(tree, tree.definition(loaded))

    def accepts(self, loaded: Any, context: Context) -> bool:
        return _hook(loaded) is not None or {"args", "batch", "logits"} <= signature(loaded).keys()

    def replacements(self) -> dict[str, Any]:
        mpu = SimpleNamespace(
            get_context_parallel_world_size=lambda: 1,
            get_context_parallel_rank=lambda: 0,
            get_context_parallel_group=lambda: None,
            get_tensor_model_parallel_group=lambda: None,
            get_data_parallel_world_size=lambda **kwargs: _RUNNING.ranks,
        )
        return {
            "megatron.core.mpu": mpu,
            f"{SLIME.module}.get_log_probs_and_entropy": _log_probs_and_entropy,
            "slime.utils.misc.load_function": lambda path: pydoc.locate(path) if isinstance(path, str) else path,
        }

    def as_settings(self, interface: Interface, settings: Mapping[str, Any]) -> list[str]:
        """Return flags. One that is a switch takes no value."""
        flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
        return [flag if value is True else f"{flag} {value}" for flag, value in flags.items()]

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        import torch

        from parity_harness.trainers.staging.step import called, scalar_loss, totals_of

        tree = Imported(context.function, SLIME.package)
        defaults = self.read_loaded(tree, loaded, self.name).defaults
        function = loaded if "num_microbatches" in signature(loaded) else find(f"{SLIME.module}:loss_function")
        if function is not loaded:
            flag, others = _hook(loaded) or _HOOKS["sum_of_sample_mean"]
            if flag not in defaults:
                raise ParityError(f"This revision of slime has no --{flag.replace('_', '-')} to call the adapter by.")
            defaults |= {flag: loaded, **others}
        _RUNNING.is_paired = _returns_a_pair(self.entry(tree))

        def call(arguments: Arguments) -> Returned:
            new, mask = arguments.inputs["new_log_probs"], arguments.inputs["loss_masks"]
            totals = totals_of(arguments, mask)
            args = SimpleNamespace(**{**defaults, **arguments.options, "global_batch_size": totals.sequences})
            if args.eps_clip_high is None:
                args.eps_clip_high = args.eps_clip
            entropy = arguments.inputs.get("entropy", torch.zeros_like(new))
            _RUNNING.ranks, _RUNNING.scored = totals.ranks, {"log_probs": list(new), "entropy": list(entropy)}
            offered = {"args": args, "batch": _batch(arguments), "logits": new.new_zeros(1, 0, 1)}
            offered |= {"num_microbatches": totals.micro_batches, "step_global_batch_size": totals.sequences}
            loss, count, logged = called(function, offered)
            factor = 1 / totals.micro_batches
            if args.calculate_per_token_loss:
                factor = totals.ranks / max(totals.tokens if arguments.totals else int(count), 1)
            return Returned(scalar_loss(loss) * factor, dict(zip(logged["keys"], logged["values"][1:], strict=True)))

        return call

    def _read(self, tree: Tree, own: tuple[Module, ast.FunctionDef] | None) -> Reading:
        entry = self.entry(tree)
        if not entry.binding("loss_function"):
            raise ParityError(f"its {entry.source.path} has no loss_function.")
        code = Code(tree, _FAKED)
        code.add_name(entry, "loss_function")
        if own:
            code.add(*own)
        declared = {_PER_TOKEN.name: _PER_TOKEN} | of_flags(tree, first_module(tree, "slime.utils.arguments"))
        # A flag that a function has a parameter for is meant for it, even where nothing passes it on.
        meant = [name for node in code.pieces if isinstance(node, ast.FunctionDef) for name in parameters(node)]
        options, ignored = _KNOWN.sort(declared, code, also=meant)
        interface = Interface(
            target=self.name,
            convention=self.name,
            function=f"{SLIME.module}:loss_function",
            fields=_FIELDS,
            options=options,
            ignored=ignored,
            totals=TOTALS,
            assumptions=("Megatron divides the loss by the micro-batches, or per token by the step's tokens",),
        )
        return Reading(interface, code, declared)


def _hook(loaded: Any) -> tuple[str, dict[str, Any]] | None:
    taken = signature(loaded)
    is_slimes = "args" in taken or "total_lengths" in taken
    return next((hook for parameter, hook in _HOOKS.items() if is_slimes and parameter in taken), None)


def _batch(arguments: Arguments) -> dict[str, Any]:
    """Each row is a rollout of its own, after a one-token prompt."""
    inputs = {"rollout_log_probs": arguments.inputs["log_probs"], **arguments.inputs}
    mask = inputs["loss_masks"]
    rows, length = mask.shape
    batch: dict[str, Any] = {name: list(inputs[name]) for name in inputs.keys() - {"new_log_probs", "entropy"}}
    batch |= dict.fromkeys(("rollout_mask_sums", "group_mask_sums"), mask.sum(1).float())
    batch |= {"response_lengths": [length] * rows, "total_lengths": [length + 1] * rows}
    return batch | {"unconcat_tokens": list(mask.new_ones(rows, length + 1))}


def _log_probs_and_entropy(logits: Any, **kwargs: Any) -> Any:
    return (logits.new_empty(0), _RUNNING.scored) if _RUNNING.is_paired else _RUNNING.scored


def _returns_a_pair(entry: Module) -> bool:
    statement = entry.binding("get_log_probs_and_entropy")
    nodes = ast.walk(statement.node) if statement else ()
    return any(isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) for node in nodes)
