"""Reads one of TRL's trainer classes, or a user's subclass of it."""

from __future__ import annotations

import ast
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from parity_harness.model.case import Note
from parity_harness.model.function import Description, Project
from parity_harness.model.interface import BATCH, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Returned
from parity_harness.trainers.callee import Method, signature
from parity_harness.trainers.names import named_role
from parity_harness.trainers.source.code import (
    Code,
    Lineage,
    first_module,
    key_of,
    lineage_of,
    methods,
    names_in,
    parameters,
    words_in,
)
from parity_harness.trainers.source.convention import TOTALS, Reading, StepConvention, class_of
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import Known, of_class, of_signature, of_value
from parity_harness.trainers.source.setup import Step, setup_steps
from parity_stubs.config import constant, find_class
from parity_stubs.errors import ParityError
from parity_stubs.option import Option
from parity_stubs.syntax import Module, find_module
from parity_stubs.tree import Tree

if TYPE_CHECKING:
    from parity_harness.trainers.trl.instance import Batch

TRL = Project("trl", "trl", "trl.trainer.dpo_trainer", "https://github.com/huggingface/trl.git", "TRL_REPO")
LOGPROB_METHODS = ("_get_per_token_logps", "_get_per_token_logps_and_entropies")
# Attributes that come from the model, or select another implementation of the loss.
SWITCHED_OFF = (
    *("aux_loss_enabled", "use_liger_loss", "use_liger_kernel", "is_encoder_decoder", "is_vision_model", "_is_vlm"),
    *("padding_free", "use_logits_to_keep", "use_adaptive_entropy", "use_weighting", "_peft_has_been_casted_to_bf16"),
)
_SUPPLIED = (
    *SWITCHED_OFF,
    *("args", "model", "ref_model", "accelerator", "_metrics", "_tp_size", "padding_value"),
    *("pad_token_id", "router_aux_loss_coef", "aux_loss_coef"),
)
_FAKED = (*LOGPROB_METHODS, "compute_liger_loss", "_compute_loss_liger", "profiling_decorator", "null_ref_context")
# Methods that shape the batch before the loss sees it.
_BEFORE_THE_LOSS = ("_generate_and_score_completions", "_prepare_inputs", "training_step")
# Options that only tune what another one switches on.
_TUNING = re.compile(r"(vllm|sapo|vespo|discopop|f_alpha)_\w+|use_bias_correction_kl|max_completion_length")
HELD = "|".join((*_SUPPLIED, "temperature", "gradient_\\w+", "per_device_\\w+", "generation_batch_size"))


@dataclass(frozen=True)
class TrainerReading(Reading):
    """The steps set the config up, and then the trainer. `divides` if transformers divides the loss by G."""

    lineage: Lineage
    config_steps: list[Step]
    trainer_steps: list[Step]
    divides: bool
    read_by_loss: set[str]


class TrlTrainer(StepConvention):
    project = TRL
    cuts_equal_rows = True
    # With "GRPO", the class and its config are `GRPOTrainer` and `GRPOConfig`, in `grpo_trainer.py`.
    algorithm: ClassVar[str]
    known: ClassVar[Known]

    @abstractmethod
    def fields(self, code: Code) -> tuple[Field, ...]: ...

    @abstractmethod
    def batch(self, arguments: Arguments) -> Batch:
        """Return what the trainer's `compute_loss` and its models get on a case."""

    def more_code(self, code: Code, lineage: Lineage) -> None:
        """Add what runs apart from `compute_loss`."""

    def prepare(self, reading: TrainerReading, trainer: Any, batch: Batch) -> None:
        """Add to the batch what the trainer works out before its loss."""

    def declared(self, options: dict[str, Option], code: Code) -> dict[str, Option]:
        """Return the config's options, with what its declarations leave unsaid."""
        return options

    def targets(self, tree: Tree) -> list[str]:
        self.entry(tree)
        return [self.name] if find_module(tree, self._module_name) else []

    def read(self, tree: Tree, target: str) -> TrainerReading:
        return self._read(tree, lineage_of(tree, first_module(tree, self._module_name), f"{self.algorithm}Trainer"))

    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> TrainerReading:
        if (owner := class_of(loaded)) is not None:
            return self._read(tree, tree.lineage(owner))
        return self._read(tree, self.read(tree, target).lineage, tree.definition(loaded))

    def accepts(self, loaded: Any, context: Context) -> bool:
        owner = class_of(loaded)
        if owner is None:
            return list(signature(loaded))[1:3] == ["model", "inputs"]
        if isinstance(loaded, Method) and loaded.name not in ("compute_loss", "_compute_loss"):
            return False
        return any("compute_loss" in vars(ancestor) for ancestor in owner.__mro__)

    def describe(self, loaded: Any, context: Context) -> Description:
        target = context.target
        assert target is not None
        interface = super().describe(loaded, context).interface
        reading = self.reading(loaded, target, context)
        assert isinstance(reading, TrainerReading)
        roles = context.function.roles
        added = [Field(key, named_role(role), BATCH) for key, role in roles.items() if key not in interface.names]
        own = [place for place in reading.lineage if not place[0].source.module.startswith("trl.trainer.")]
        unrun = [name for name in _BEFORE_THE_LOSS if methods(own, name)]
        unrun += [name for name in LOGPROB_METHODS if without_super(own, name)]
        skipped = [f"the adapter's {name}, which is not run" for name in unrun]
        if "global_step" in reading.code.words:
            skipped.append("any step but the first (global_step is 0)")
        interface = replace(interface, fields=(*interface.fields, *added), unchecked=(*interface.unchecked, *skipped))
        upstream = self.read(Imported(context.function, TRL.package), self.name)
        return Description(interface, tuple(_ignored_options(reading, upstream, context)))

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        from parity_harness.trainers.trl.instance import Instances

        reading = self.reading(loaded, interface, context)
        assert isinstance(reading, TrainerReading)
        instances = Instances(reading, class_of(loaded), loaded)

        def call(arguments: Arguments) -> Returned:
            batch = self.batch(arguments)
            batch.inputs.update(
                {key: arguments.inputs[key] for key in context.function.roles.keys() & arguments.inputs}
            )
            trainer = instances.trainer(arguments.options, batch)
            self.prepare(reading, trainer, batch)
            return instances.loss(trainer, batch)

        return call

    def replacements(self) -> dict[str, Any]:
        return {
            "trl.extras.profiling.profiling_decorator": lambda function: function,
            "trl.extras.profiling.profiling_context": lambda *args, **kwargs: nullcontext(),
            "trl.models.utils.disable_gradient_checkpointing": lambda *args, **kwargs: nullcontext(),
            "accelerate.utils.is_peft_model": lambda model: False,
            "transformers.utils.is_triton_available": lambda: False,
            "transformers.utils.is_torch_xpu_available": lambda: False,
        }

    @property
    def _module_name(self) -> str:
        return f"trl.trainer.{self.algorithm.lower()}_trainer"

    def _read(
        self, tree: Tree, lineage: Lineage, override: tuple[Module, ast.FunctionDef] | None = None
    ) -> TrainerReading:
        if not methods(lineage, "compute_loss"):
            raise ParityError(f"its {self.algorithm}Trainer has no compute_loss, so its loss cannot be run alone.")
        code = Code(tree, (*_FAKED, *(node.name for _, node in lineage)))
        code.add_methods(lineage, "compute_loss")
        for name in LOGPROB_METHODS:
            for module, node in methods(lineage, name):
                if name in words_in([node]):  # it builds on its parent's, so it runs
                    code.add(module, node)
        if override:
            code.add(*override)
        self.more_code(code, lineage)
        trainer_steps = setup_steps(lineage, "__init__", code.words, _SUPPLIED)
        config = self._config(tree, lineage)
        read_by_loss = code.words | words_in(step.node for step in trainer_steps)
        wanted = read_by_loss | {"steps_per_generation"}
        config_steps = setup_steps(config, "__post_init__", wanted, ("generation_batch_size", "world_size"))
        for step in (*config_steps, *trainer_steps):
            code.add(step.module, step.node)

        own = dict(_own_options(tree, lineage, trainer_steps))
        declared = self.declared(of_class(tree, config[0]) | own, code)
        options, ignored = self.known.sort(declared, code, also=(*own, "steps_per_generation"))
        divides = _is_divided(lineage)
        outer = "divides the loss by the micro-batches" if divides else "back-propagates the loss as it is"
        left_off = [name for name in ("use_adaptive_entropy", "use_weighting") if name in declared]
        interface = Interface(
            target=self.name,
            convention=self.name,
            function=f"{lineage[0][0].source.module}:{lineage[0][1].name}",
            fields=self.fields(code),
            options=options,
            ignored=ignored,
            totals=TOTALS,
            unchecked=tuple(f"{name} (left off)" for name in left_off),
            assumptions=(f"transformers {outer}",),
        )
        return TrainerReading(interface, code, declared, lineage, config_steps, trainer_steps, divides, read_by_loss)

    def _config(self, tree: Tree, lineage: Lineage) -> Lineage:
        """Return the config class that the constructor names, or that lies beside a subclass, or else TRL's own."""
        base = f"{self.algorithm}Config"
        for place in lineage:
            module = place[0]
            annotations = [parameters(node).get("args", (None,))[0] for _, node in methods([place], "__init__")]
            beside = [node.name for node in module.node.body if isinstance(node, ast.ClassDef)]
            for name in (*sorted(names_in(filter(None, annotations))), *beside):
                found = lineage_of(tree, module, name) if find_class(tree, module, name) else []
                if any(node.name == base for _, node in found):
                    return found
        return lineage_of(tree, first_module(tree, f"trl.trainer.{self.algorithm.lower()}_config"), base)


def without_super(lineage: Lineage, method: str) -> Lineage:
    """Return the classes whose own version of a method does without its parent's."""
    return [place for place in lineage for _, node in methods([place], method) if method not in words_in([node])]


def _own_options(tree: Tree, lineage: Lineage, steps: list[Step]) -> Iterator[tuple[str, Option]]:
    """Yield the arguments that a subclass's constructor adds, by name or through `kwargs.pop`."""
    for step in steps:
        if step.module.source.module.startswith("trl.trainer."):
            continue
        taken = of_signature(tree, step.module, step.function)
        yield from ((name, taken[name]) for name in names_in([step.node]) & taken.keys() - {"args", "model"})
        rest = step.function.args.kwarg
        for node in ast.walk(step.node):
            match node:
                case ast.Call(ast.Attribute(ast.Name(owner)), [_, default]) if rest and owner == rest.arg:
                    with suppress(ValueError):
                        yield key_of(node), of_value(key_of(node), constant(tree, step.module, default))


def _is_divided(lineage: Lineage) -> bool:
    """`Trainer.training_step` divides by the accumulation steps, unless the class says that it has, in either way."""
    for _, node in lineage:
        for item in node.body:
            match item:
                case ast.Assign([ast.Name("loss_is_scaled_for_ga")], ast.Constant(bool(is_scaled))):
                    return not is_scaled
    for _, constructor in methods(lineage, "__init__"):
        for part in ast.walk(constructor):
            match part:
                case ast.keyword("compute_loss_func", ast.Constant(str())):
                    return False
                case ast.Assign([ast.Attribute(attr="compute_loss_func")], ast.Constant(str())):
                    return False
    return True


def _ignored_options(reading: TrainerReading, upstream: TrainerReading, context: Context) -> Iterator[Note]:
    """An override that does without `super()` often serves one recipe, and its author should be told how to say so."""
    taken = reading.read_by_loss | context.function.given.keys()
    wanted = [option for option in upstream.interface.options if option.name in upstream.read_by_loss - taken]
    unread = [option for option in wanted if not _TUNING.fullmatch(option.name)]
    if unread:
        flags = " ".join(f"--set {option.name}={_spelled(option.default)}" for option in unread)
        message = f"The adapter never reads some of upstream's options. If you leave them alone, say so: {flags}"
        yield Note("other", "ignored options", message)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
