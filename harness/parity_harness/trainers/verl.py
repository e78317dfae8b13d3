"""verl's policy losses and advantage estimators. Each function gets, by keyword, the arguments that it takes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from parity_harness.model.case import Note
from parity_harness.model.function import Description
from parity_harness.model.interface import BATCH, ROWS, Field, Interface
from parity_harness.trainers import names
from parity_harness.trainers.base import (
    Arguments,
    BadReturn,
    Call,
    Context,
    Convention,
    Returned,
    a_type,
    class_source,
    find,
    is_tensor,
    unchanged,
)
from parity_harness.trainers.callee import Callee, callee_of
from parity_harness.trainers.parameters import option_of, slot_of
from parity_harness.trainers.usage import usage_of
from parity_harness.trainers.verl_source import OPTION_OF_ARGUMENT, TOTALS_TABLE, VERL, Family, functions, read_function
from parity_stubs.errors import ParityError
from parity_stubs.stand_ins import Config
from parity_stubs.tree import Tree

# Arguments whose values the config holds too.
_ALSO_IN_CONFIG = ("clip_", "gamma", "lam", "norm_adv_")
# What the trainer passes an estimator that is neither its own GAE nor its own GRPO.
_ESTIMATOR_KEYWORDS = ("token_level_rewards", "response_mask", "config", "index")
# What the trainer called the three numbers that followed the loss, before they became a dict.
_POSITIONAL_METRICS = ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower")


class _Verl(Convention):
    project = VERL
    always_passed = ("loss_agg_mode", "gamma", "lam", *OPTION_OF_ARGUMENT.values())
    unused_packages = ("ray", "transformers", "vllm", "sglang", "megatron", "peft", "wandb")
    family: ClassVar[Family]
    registry: ClassVar[str]

    def offers(self, tree: Tree) -> dict[str, Callable[[], Interface]]:
        entry = self.entry(tree)
        return {
            f"verl:{self.family.registry}/{name}": partial(read_function, tree, entry, self.family, name, node)
            for name, node in functions(entry, self.family).items()
        }

    def accepts(self, loaded: Any, context: Context) -> bool:
        callee = callee_of(loaded)
        if context.function.roles:
            return False
        if "config" in callee.parameters or self._registered_as(loaded) is not None:
            return True
        known = {"task", *(field.name for field in self.family.fields)}
        return callee.rest is not None and all(name in known for name in callee.parameters if names.role_of(name))

    def describe(self, loaded: Any, context: Context) -> Description:
        callee, target = callee_of(loaded), context.target
        assert target is not None
        passed = self._keywords(loaded, callee, context)
        known = {field.name: field for field in target.fields}
        upstream = {option.name: option for option in target.options}
        mask_type = target.by_role["mask"].passed_as

        fields, unchecked = [], []
        options = {name: option for name, option in upstream.items() if "config" in passed and _in_config(name, target)}
        for name in passed:
            key, default = OPTION_OF_ARGUMENT.get(name, name), callee.defaults.get(name)
            is_required = name in callee.required
            field = None if isinstance(default, int | float | str) else known.get(name) or self.family.field(name)
            if field is not None:
                optional = field.optional if name in known else not is_required
                fields.append(replace(field, optional=optional, passed_as=mask_type if field.role == "mask" else ""))
            elif key in upstream:
                has_own = name in callee.defaults
                options[key] = replace(upstream[key], default=default, required=False) if has_own else upstream[key]
            elif name in callee.parameters and name != "config" and name not in target.parameters:
                options[key] = replace(option_of(slot_of(callee, name), takes_rewards=bool(target.outputs)), name=key)
            elif name != "config":
                unchecked.append(f"the argument {name}, which is left absent")
        if any(field.role == "task" and not field.optional for field in fields) and "task" not in target.by_role:
            raise ParityError(
                f"The adapter needs the argument task, which {target.function_name} lacks. Add --per-task."
            )
        interface = replace(
            target,
            function=context.function.spec,
            fields=tuple(fields),
            options=tuple(options.values()),
            totals=target.totals if "config" in passed else (),
            parameters=tuple(passed),
            layout="",
            unchecked=tuple(unchecked),
        )
        return Description(interface, tuple(self._crashes(loaded, callee, target)))

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        callee, configs = callee_of(loaded), _Configs(interface)
        passed = {name: OPTION_OF_ARGUMENT.get(name, name) for name in interface.parameters if name != "config"}
        # An option whose default could not leave this process keeps it.
        kept = {option.name for option in interface.options if option.kind == "other" and option.default is None}

        def call(arguments: Arguments) -> Returned:
            defaults = {name: value for name, value in interface.defaults.items() if name not in kept}
            values = {**defaults, **arguments.options}
            keywords = {name: values.get(key, callee.defaults.get(name)) for name, key in passed.items()}
            keywords |= {name: array for name, array in arguments.inputs.items() if name in passed}
            if "config" not in interface.parameters:
                return self.unpack(callee(keywords))
            config = configs.filled(values, arguments)
            try:
                return self.unpack(unchanged(config, partial(callee, keywords | {"config": config})))
            except BadReturn:
                configs.forget(config)
                raise

        return call

    def outline(self, interface: Interface) -> dict[str, str]:
        module, _, name = (interface.config or "").partition(":")
        source = class_source(name, {}) if name else ""
        # The class is defined in a module of the package from which adapters import it.
        return {self.family.config[0] + ".__init__": source, module: source} if name else {}

    def unpack(self, result: Any) -> Returned:
        raise NotImplementedError

    def _keywords(self, loaded: Any, callee: Callee, context: Context) -> list[str]:
        """Return what the function is passed: its own parameters, and in `**kwargs` what the trainer would pass."""
        target = context.target
        assert target is not None
        keywords = list(callee.parameters)
        if callee.rest and (usage_of(callee, callee.rest).is_read or not context.is_in_fork):
            # An argument that is neither in the config nor always passed, such as epsilon, is the function's own.
            own = {option.name for option in target.options if not _in_config(option.name, target)}
            own -= {*self.always_passed}
            taken = {names.role_of(name) for name in keywords}
            inputs = [field.name for field in target.fields if field.role not in taken]
            others = [name for name in target.parameters if name not in own and not self.family.field(name)]
            keywords += [*inputs, *others]
        return list(dict.fromkeys(keywords))

    def _crashes(self, loaded: Any, callee: Callee, target: Interface) -> Iterator[Note]:
        return iter(())

    def _registered_as(self, loaded: Any) -> str | None:
        module = sys.modules.get(VERL.module)
        registry = vars(module).get(self.registry, {}) if module else {}
        return next((str(name) for name, function in registry.items() if function is loaded), None)


class VerlLoss(_Verl):
    name = "verl loss"
    uses_autocast = True
    config_path = "actor_rollout_ref.actor"
    chosen_by = "policy_loss.loss_mode"
    registry = "POLICY_LOSS_REGISTRY"
    family = Family(
        convention=name,
        registry="loss",
        decorator="register_policy_loss",
        unregistered={"compute_policy_loss": "vanilla"},
        fields=(
            Field("log_prob", "new", BATCH),
            Field("old_log_prob", "old", BATCH),
            Field("rollout_log_probs", "sampler", BATCH),
            Field("advantages", "advantage", BATCH),
            Field("response_mask", "mask", BATCH),
            Field("rollout_is_weights", "weight", BATCH),
        ),
        config=("verl.workers.config", "ActorConfig"),
        yaml=(
            ("verl/trainer/config/ppo_trainer.yaml", "actor_rollout_ref.actor"),
            ("verl/trainer/config/actor/actor.yaml", ""),
        ),
    )

    def unpack(self, result: Any) -> Returned:
        if is_tensor(result):
            return Returned(result, form="a bare tensor")
        if not (isinstance(result, tuple | list) and result and is_tensor(result[0])):
            raise BadReturn(f"returns {a_type(result)}, where the trainer needs (loss, metrics)")
        loss, *rest = result
        if len(rest) != 1 or not isinstance(rest[0], Mapping):
            return Returned(loss, dict(zip(_POSITIONAL_METRICS, rest, strict=False)), form=f"{len(result)} values")
        notes = [
            Note("crash", f"metric {name}", f"The metric {name!r} is not one number, so verl would crash logging it.")
            for name, value in rest[0].items()
            if (value.numel() != 1 if is_tensor(value) else isinstance(value, list | tuple | dict | str | None))
        ]
        return Returned(loss, rest[0], tuple(notes), form="(loss, metrics)")

    def _crashes(self, loaded: Any, callee: Callee, target: Interface) -> Iterator[Note]:
        """The trainer passes a registered loss every one of upstream's keywords, and no other."""
        if "config" not in target.parameters:
            return
        if not callee.rest and (lacking := [name for name in target.parameters if name not in callee.parameters]):
            message = f"verl always passes {', '.join(lacking)}, which the adapter does not take, so it would crash."
            yield Note("crash", "signature", message)
        if needed := [name for name in callee.required if name not in target.parameters]:
            yield Note("crash", "needs", f"verl never passes {', '.join(needed)} to a loss, so it would crash.")


class VerlAdvantage(_Verl):
    name = "verl estimator"
    registry = "ADV_ESTIMATOR_REGISTRY"
    family = Family(
        convention=name,
        registry="adv",
        decorator="register_adv_est",
        unregistered={"compute_gae_advantage_return": "gae", r"compute_(\w+)_outcome_advantage": r"\1"},
        fields=(
            Field("token_level_rewards", "reward", BATCH),
            Field("response_mask", "mask", BATCH),
            Field("index", "group", ROWS),
            Field("values", "value", BATCH),
            Field("reward_baselines", "value", ROWS),
            Field("old_log_probs", "ref", BATCH),
            Field("sum_pi_squared", "weight", BATCH),
            Field("rollout_is_weights", "weight", BATCH),
        ),
        config=("verl.trainer.config", "AlgoConfig"),
        yaml=(("verl/trainer/config/ppo_trainer.yaml", "algorithm"),),
        outputs=("advantages", "returns"),
    )

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        call = super().bind(loaded, interface, context)
        return partial(_each_task_alone, call) if interface.layout == "per task" else call

    def unpack(self, result: Any) -> Returned:
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(map(is_tensor, result))):
            raise BadReturn(f"returns {a_type(result)}, where the trainer needs (advantages, returns)")
        advantages, returns = result
        if advantages.shape != returns.shape:
            shapes = list(advantages.shape), list(returns.shape)
            raise BadReturn(f"returns advantages of shape {shapes[0]} and returns of {shapes[1]}")
        both = (advantages + returns).new_empty(2, *advantages.shape)
        both[0], both[1] = advantages, returns
        return Returned(both)

    def _keywords(self, loaded: Any, callee: Callee, context: Context) -> list[str]:
        keywords = super()._keywords(loaded, callee, context)
        if context.is_in_fork or not self._is_custom(loaded):
            return keywords
        arrays = [name for name in keywords if self.family.field(name)]
        return [name for name in keywords if name in (*_ESTIMATOR_KEYWORDS, *arrays, *callee.required)]

    def _crashes(self, loaded: Any, callee: Callee, target: Interface) -> Iterator[Note]:
        if not self._is_custom(loaded):
            return
        if not callee.rest and (lacking := [name for name in _ESTIMATOR_KEYWORDS if name not in callee.parameters]):
            message = f"verl passes a registered estimator {', '.join(lacking)}, so it would crash on this one."
            yield Note("crash", "signature", message)
        if needed := [name for name in callee.required if name not in (*_ESTIMATOR_KEYWORDS, "reward_baselines")]:
            message = f"verl never passes {', '.join(needed)} to a registered estimator, so it would crash."
            yield Note("crash", "needs", message)

    def _is_custom(self, loaded: Any) -> bool:
        return self._registered_as(loaded) not in (None, "gae", "grpo")


class _Configs:
    """The trainer has one config for the whole run, and writes the step's totals into it before each call."""

    def __init__(self, interface: Interface) -> None:
        self._keys = interface.totals
        self._has_table = bool(interface.totals) or TOTALS_TABLE in interface.defaults
        self._class = find(interface.config) or Config
        self._made: dict[str, Any] = {}

    def filled(self, values: Mapping[str, Any], arguments: Arguments) -> Any:
        key = repr(sorted(values.items()))
        if key not in self._made:
            self._made[key] = self._make(values, arguments.options)
        config = self._made[key]
        if TOTALS_TABLE not in arguments.options:
            for name in self._keys:
                getattr(config, TOTALS_TABLE)[name] = _total(name, values, arguments)
        return config

    def forget(self, config: Any) -> None:
        self._made = {key: other for key, other in self._made.items() if other is not config}

    def _make(self, values: Mapping[str, Any], given: Collection[str]) -> Any:
        config = self._class()
        if self._has_table:
            setattr(config, TOTALS_TABLE, {})
        for key, value in values.items():
            owner, _, name = key.rpartition(".")
            if owner and not hasattr(config, owner):
                setattr(config, owner, Config())
            holder = getattr(config, owner) if owner else config
            if value is not None or key in given or not hasattr(holder, name):
                setattr(holder, name, dict(value) if type(value) is dict else value)
        return config


def _total(name: str, values: Mapping[str, Any], arguments: Arguments) -> Any:
    if name not in names.TOTALS:
        return values.get(name)
    if arguments.totals is None:
        return 1 if name == "dp_size" else None
    return getattr(arguments.totals, names.TOTALS[name])


def _in_config(option: str, target: Interface) -> bool:
    arguments = {OPTION_OF_ARGUMENT.get(name, name) for name in target.parameters}
    return option not in arguments or option.startswith(_ALSO_IN_CONFIG)


def _each_task_alone(call: Call, arguments: Arguments) -> Returned:
    tasks = arguments.inputs["task"]
    joined = None
    for task in dict.fromkeys(tasks):
        rows = np.flatnonzero(tasks == task)
        alone = {name: values[rows] for name, values in arguments.inputs.items() if name != "task"}
        part = call(replace(arguments, inputs=alone)).value
        if joined is None:
            joined = part.new_zeros(2, len(tasks), part.shape[2])
        joined[:, rows] = part
    return Returned(joined)
