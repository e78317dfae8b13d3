"""What the conventions share whose loss is a part of a trainer's step, and is read from the code around it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from parity_harness.model.function import Description
from parity_harness.model.interface import Interface
from parity_harness.trainers.base import Context, Convention
from parity_harness.trainers.callee import Method
from parity_harness.trainers.source.code import Code
from parity_harness.trainers.source.imported import Imported
from parity_harness.trainers.source.options import of_value
from parity_stubs.option import Option
from parity_stubs.tree import Tree

# Every such loss is told the whole step, if only through the factor that its framework puts on it.
TOTALS = ("tokens", "sequences", "ranks", "micro_batches")
# What trainers import for models, serving, data and logging.
HEAVY_PACKAGES = (
    *("accelerate", "bitsandbytes", "deepspeed", "flash_attn", "megatron", "peft", "transformer_engine"),
    *("aiohttp", "datasets", "huggingface_hub", "pandas", "ray", "sglang", "transformers", "vllm"),
    *("mlflow", "swanlab", "tensorboard", "trackio", "wandb"),
)


@dataclass(frozen=True)
class Reading:
    """One loss in one revision. `declared` holds every option of the trainer's, whether the loss reads it or not."""

    interface: Interface
    code: Code
    declared: Mapping[str, Option]

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.declared.items()} | dict(self.interface.defaults)


class StepConvention(Convention):
    """Its calls give what is back-propagated for the micro-batch, before the ranks are averaged."""

    unused_packages: ClassVar[tuple[str, ...]] = HEAVY_PACKAGES

    @abstractmethod
    def read(self, tree: Tree, target: str) -> Reading:
        """Read the trainer's own loss."""

    @abstractmethod
    def read_loaded(self, tree: Imported, loaded: Any, target: str) -> Reading:
        """Read the trainer's loss with `loaded` in its place."""

    def targets(self, tree: Tree) -> Collection[str]:
        return [self.name]

    def offers(self, tree: Tree) -> dict[str, Callable[[], Interface]]:
        return {target: partial(self._interface, tree, target) for target in self.targets(tree)}

    def describe(self, loaded: Any, context: Context) -> Description:
        """The trainer hands a user's loss its whole config and batch, so it takes all that upstream's does."""
        target = context.target
        assert target is not None
        reading = self.reading(loaded, target, context)
        own = reading.interface
        declared = {option.name: option for option in (*own.ignored, *own.options)}
        options = {option.name: declared.get(option.name, option) for option in target.options}
        options |= {option.name: option for option in own.options}
        for name in context.function.given.keys() & reading.code.words - options.keys() - reading.declared.keys():
            options[name] = replace(of_value(name, None), kind="other")
        fields = {field.name: field for field in (*own.fields, *target.fields)}
        spec = context.function.spec
        return Description(replace(own, function=spec, fields=(*fields.values(),), options=(*options.values(),)))

    def reading(self, loaded: Any, interface: Interface, context: Context) -> Reading:
        return self.read_loaded(Imported(context.function, self.project.package), loaded, interface.target)

    def options_read(self, loaded: Any, interface: Interface, context: Context) -> set[str]:
        return set(self.reading(loaded, interface, context).code.words)

    def fingerprint(self, tree: Tree, interface: Interface) -> str:
        return repr((self.read(tree, interface.target).code.digest(), interface.assumptions))

    def _interface(self, tree: Tree, target: str) -> Interface:
        return self.read(tree, target).interface


def class_of(loaded: Any) -> Any:
    """Return the class that was named, by itself or by one of its methods. Return None for a function."""
    owner = loaded.owner if isinstance(loaded, Method) else loaded
    return owner if isinstance(owner, type) else None
