"""What verl's losses and advantage estimators share: each side gets, by name, the arguments that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from parity_harness.interface import Interface
from parity_harness.targets.base import (
    Arguments,
    Call,
    Inputs,
    Modules,
    Signature,
    Takes,
    Target,
    left_at_defaults,
    unchanged,
    unknown_option,
)
from parity_harness.targets.verl_source import OPTION_OF_ARGUMENT, VERL, Family, functions, read_function
from parity_stubs.errors import ParityError
from parity_stubs.stand_ins import Config, config_class
from parity_stubs.tree import Tree

# verl's trainer always passes these, so an adapter's own default for one is never used.
_ALWAYS_PASSED = ("loss_agg_mode", "gamma", "lam", *OPTION_OF_ARGUMENT)
_ALSO_IN_CONFIG = ("clip_", "gamma", "lam", "norm_adv_")


class VerlTarget(Target):
    project = VERL
    family: ClassVar[Family]

    @classmethod
    def offers(cls, tree: Tree) -> dict[str, Callable[[], Interface]]:
        entry = cls.entry(tree)
        return {
            f"verl:{cls.family.registry}/{name}": partial(read_function, tree, entry, cls.family, name, node)
            for name, node in functions(entry, cls.family).items()
        }

    def bind(self, function: Any, modules: Modules, arguments: Arguments | None) -> tuple[Call, Takes]:
        interface, signature = self.interface, Signature.of(function)
        module, _, name = (interface.config or "").partition(":")
        config_type = getattr(modules(module), name) if name else self._config_type("Config")
        fields = {field.name: field for field in interface.fields}
        option_names = [option.name for option in interface.options]
        as_arguments = {OPTION_OF_ARGUMENT.get(name, name) for name in interface.parameters}
        in_config = {name for name in option_names if name not in as_arguments or name.startswith(_ALSO_IN_CONFIG)}
        # `**kwargs` gets what the trainer passes, which leaves out the function's own options, such as epsilon.
        private = set(option_names) - in_config - set(_ALWAYS_PASSED)
        wanted = {*signature.named, *({*interface.parameters, *fields} - private if signature.takes_all else ())}
        passed = {name: key for name in wanted if (key := OPTION_OF_ARGUMENT.get(name, name)) in option_names}
        omissible = {name for name in signature.defaults if name not in _ALWAYS_PASSED} if arguments else set()
        extra = arguments.extra if arguments else {}

        def call(inputs: Inputs, options: Mapping[str, Any]) -> Any:
            values = {**interface.defaults, **options}
            keywords = {name: value for name, value in inputs.items() if name in wanted}
            keywords |= {name: values[key] for name, key in passed.items() if key in options or name not in omissible}
            if "config" not in wanted:
                return function(**keywords, **extra)
            config = _config(config_type, values)
            return unchanged(config, lambda: function(**keywords, config=config, **extra))

        if arguments is None:
            return call, Takes()
        own = [name for name in signature.named if name not in (*fields, *passed, "config", *interface.parameters)]
        for name in extra.keys() - own:
            raise unknown_option(name, [*option_names, *own])
        for name in set(own) - extra.keys() - signature.defaults.keys():
            hint = "Add --per-task." if name == "task" else f"Upstream's are: {', '.join(interface.parameters)}."
            raise ParityError(f"The adapter needs the argument {name}, which {interface.function} lacks. {hint}")
        ignores = set(option_names) - set(passed.values()) - (in_config if "config" in wanted else set())
        ignores |= {name for name, field in fields.items() if field.optional and name not in wanted}
        defaults = {key: signature.defaults[name] for name, key in passed.items() if name in omissible}
        unchecked = left_at_defaults([name for name in own if name not in extra])
        return call, Takes(frozenset(ignores), defaults, unchecked)

    def stand_ins(self) -> dict[str, dict[str, Any]]:
        module, _, name = (self.interface.config or "").partition(":")
        config = {name: self._config_type(name)} if name else {}
        return {module: config, self.family.config[0]: config} if name else {}

    def _config_type(self, name: str) -> type[Config]:
        return config_class(name, {}, {"policy_loss": config_class("PolicyLossConfig", {})})


def _config(config_type: type[Config], values: Mapping[str, Any]) -> Config:
    config = config_type()
    for key, value in values.items():
        owner, _, name = key.rpartition(".")
        if value is not None:
            setattr(getattr(config, owner) if owner else config, name, dict(value) if type(value) is dict else value)
    return config
