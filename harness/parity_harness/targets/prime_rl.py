"""prime-rl's per-sequence losses: `fn(inputs, loss_config)` upstream, `fn(inputs, **kwargs)` for a custom one."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from parity_harness.case import Case, Note
from parity_harness.draw.losses import draw_case
from parity_harness.draw.scales import generator
from parity_harness.interface import Interface
from parity_harness.targets.base import (
    Arguments,
    BadReturn,
    Call,
    Inputs,
    Modules,
    Returned,
    Signature,
    Takes,
    Target,
    describe,
    is_tensor,
    left_at_defaults,
    unchanged,
    unknown_option,
)
from parity_harness.targets.prime_rl_source import PRIME_RL, loss_tables, read_loss
from parity_stubs.errors import ParityError
from parity_stubs.stand_ins import config_class
from parity_stubs.tree import Tree

__all__ = ["PRIME_RL", "PrimeLoss", "loss_tables"]

_LOSSES = ("default", "ipo", "ref_kl", "ce")
# The composer loss's own channels, which upstream does not have.
_CHANNELS = ("alpha_sdpo", "beta_dpo")
_CONFIG_NAMES = ("loss_config", "config", "cfg")
_FORMS = "the form (inputs, **options) or (inputs, loss_config)"
_PACKINGS = ((3, 5), (4, 4, 4), (1, 7, 2, 9))
_BARE = Note(
    "crash",
    "return",
    "The adapter returns a bare tensor. prime-rl's compute_loss reads .loss and .metrics, so training would crash "
    "at its first step. Return LossOutputs(loss=..., metrics={}).",
)


class PrimeLoss(Target):
    project = PRIME_RL

    @classmethod
    def offers(cls, tree: Tree) -> dict[str, Callable[[], Interface]]:
        entry = cls.entry(tree)
        functions = [name for statement in entry.statements for name in statement.binds if name.endswith("_loss_fn")]
        found = [name.removesuffix("_loss_fn") for name in functions if not name.startswith(("setup_", "_"))]
        return {f"prime-rl:{name}": partial(read_loss, tree, entry, name) for name in (*_LOSSES, *found)}

    def fixed_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        yield from super().fixed_cases(dtypes)
        for dtype in dtypes:
            rng = generator("packed", dtype)
            for lengths in _PACKINGS:
                case = draw_case(rng, self.interface, "stale", sum(lengths), dtype)
                yield dataclasses.replace(case, regime="packed", packed=lengths)

    def bind(self, function: Any, modules: Modules, arguments: Arguments | None) -> tuple[Call, Takes]:
        interface = self.interface
        inputs_class = modules(PRIME_RL.module).LossInputs
        known = inspect.signature(inputs_class).parameters
        absent = {name: None for name, item in known.items() if item.default is item.empty}
        module, _, name = (interface.config or "").partition(":")
        config = getattr(modules(module), name) if name else config_class("LossConfig", {})

        def pack(inputs: Inputs) -> Any:
            return inputs_class(**absent | {name: value for name, value in inputs.items() if value is not None})

        def with_config(inputs: Inputs, options: Mapping[str, Any]) -> Any:
            return _watched(function, pack(inputs), config(**options))

        if arguments is None:
            return (with_config if name else lambda inputs, _: function(pack(inputs))), Takes()
        signature = Signature.of(function)
        if inspect.isfunction(function) and not inspect.signature(function).parameters:
            raise ParityError(f"The adapter takes no arguments. Give it {_FORMS}.")
        parameters = list(signature.named.values())[1:]
        if parameters and (parameters[0].name in _CONFIG_NAMES or "Config" in str(parameters[0].annotation)):
            return self._bind_config(function, parameters[0], pack, config, signature, arguments)

        named = Signature({item.name: item for item in parameters}, signature.takes_all)
        taken = {option.name for option in interface.options if named.takes_all or option.name in named.named}
        own, takes = self._own_arguments(named, taken, arguments)
        # The trainer passes its config's kwargs and no more, so there a default kept inside **kwargs must show.
        needed = (taken if arguments.as_trainer is None else named.named.keys()) - named.defaults.keys()
        given = {name: value for name, value in interface.defaults.items() if name in needed}
        if hidden := [name for name in given if name not in named.named]:
            text = f"any default of the adapter's for {', '.join(hidden)} (it takes them as **kwargs, so is given them)"
            takes = dataclasses.replace(takes, unchecked=(*takes.unchecked, text))

        def with_keywords(inputs: Inputs, options: Mapping[str, Any]) -> Any:
            chosen = {name: value for name, value in options.items() if name in taken}
            return _watched(function, pack(inputs), **given | chosen | own)

        return with_keywords, takes

    def unpack(self, returned: Any) -> Returned:
        returned, notes = (returned.result, returned.notes) if isinstance(returned, _Rebound) else (returned, ())
        if is_tensor(returned):
            return Returned(returned, notes=(*notes, _BARE))
        if not is_tensor(getattr(returned, "loss", None)):
            what = f"{describe(returned.loss)} as its loss" if hasattr(returned, "loss") else describe(returned)
            raise BadReturn(f"returns {what}, where the trainer needs LossOutputs with a tensor as its loss")
        metrics = getattr(returned, "metrics", None)
        if not isinstance(metrics, Mapping):
            message = f"The adapter's .metrics is {describe(metrics)}, not a dict, so compute_loss would crash."
            return Returned(returned.loss, notes=(*notes, Note("crash", "metrics", message)))
        for name, value in metrics.items():
            if not is_tensor(value):
                message = f"The metric {name!r} is {describe(value)}, not a tensor, so compute_loss would crash on it."
                notes += (Note("crash", f"metric {name}", message),)
        return Returned(returned.loss, metrics, notes)

    def through_trainer(self, call: Callable[[Inputs], Any], sequences: Sequence[Inputs], modules: Modules) -> Returned:
        compute_loss = getattr(modules(PRIME_RL.module), "compute_loss", None)
        if compute_loss is None:  # a replay, with no upstream at hand
            return Returned(sum(self.unpack(call(inputs)).value for inputs in sequences))

        def run(keep_metrics: bool) -> Returned:
            def loss_fn(inputs: Any) -> Any:
                result = self.unpack(call({name: getattr(inputs, name) for name in sequences[0]}))
                metrics = {name: value for name, value in result.metrics.items() if keep_metrics and is_tensor(value)}
                return SimpleNamespace(loss=result.value, metrics=metrics)

            return Returned(compute_loss(**_trainer_arguments(compute_loss, loss_fn, sequences))[0])

        try:
            return run(keep_metrics=True)
        except (RuntimeError, ValueError, TypeError) as error:
            message = f"prime-rl's compute_loss cannot join the adapter's metrics across sequences ({error}), "
            note = Note("crash", "joining metrics", message + "so training would crash on a packed batch.")
            return dataclasses.replace(run(keep_metrics=False), notes=(note,))

    def stand_ins(self) -> dict[str, dict[str, Any]]:
        fields = [(name, Any, dataclasses.field(default=None)) for name in self.interface.parameters]
        names = {
            "LossInputs": dataclasses.make_dataclass("LossInputs", fields),
            "LossOutputs": dataclasses.make_dataclass("LossOutputs", ["loss", "metrics"]),
        }
        module, _, name = (self.interface.config or "").partition(":")
        config = {name: config_class(name, self.interface.defaults)} if name else {}
        return {module or PRIME_RL.module: config, PRIME_RL.module: names | config}

    def _bind_config(
        self,
        function: Any,
        parameter: inspect.Parameter,
        pack: Callable[[Inputs], Any],
        config: Any,
        signature: Signature,
        arguments: Arguments,
    ) -> tuple[Call, Takes]:
        rest = Signature(dict(list(signature.named.items())[2:]), signature.takes_all)
        names = {option.name for option in self.interface.options}
        own, takes = self._own_arguments(rest, names, arguments)
        if arguments.as_trainer is not None:
            message = f"prime-rl calls a custom loss as fn(inputs, **kwargs), and passes it no {parameter.name} object."
            takes = dataclasses.replace(takes, notes=(Note("crash", "signature", message),))

        def call(inputs: Inputs, options: Mapping[str, Any]) -> Any:
            made = config(**options)
            if parameter.kind is parameter.KEYWORD_ONLY:
                return unchanged(made, lambda: _watched(function, pack(inputs), **{parameter.name: made}, **own))
            return unchanged(made, lambda: _watched(function, pack(inputs), made, **own))

        return call, takes

    def _own_arguments(self, adapter: Signature, taken: set[str], given: Arguments) -> tuple[dict[str, Any], Takes]:
        """Return the keywords that are the adapter's alone, and what its signature leaves unchecked."""
        upstream = [option.name for option in self.interface.options]
        own, notes = dict(given.extra), []
        for name in (name for name in given.extra if name not in (given.as_trainer or ())):  # these came from --set
            if name not in adapter.named:
                known = {*upstream, *adapter.named} - {*_CHANNELS}
                raise unknown_option(name, known)
            if name in _CHANNELS and given.extra[name] != 0:
                raise ParityError(f"{name} is always held at 0, since upstream has no such term. Drop that --set.")
        for name in given.as_trainer or ():
            if name not in adapter.named and not adapter.takes_all:
                own.pop(name, None)
                message = f"The config passes {name}, which the adapter does not take, so training would crash."
                notes.append(Note("crash", name, message))
        held = [name for name in _CHANNELS if (name in adapter.named or name in own) and name not in upstream]
        for name in held:
            if value := own.get(name, adapter.defaults.get(name)):
                message = (
                    f"{name} is {value!r} {'in the config' if name in own else 'by default'}, and was held at 0 here."
                )
                notes.append(Note("other", name, f"{message} What it adds in training is not checked."))
        own |= dict.fromkeys(held, 0.0)

        for name in (name for name in adapter.named if name not in adapter.defaults):
            if name not in own and name not in upstream and given.as_trainer is None:
                raise ParityError(
                    f"The adapter needs {name}, which is no option of upstream's. Add --set {name}=VALUE, "
                    f"or give it {_FORMS}."
                )
            if given.as_trainer is not None and name not in given.as_trainer:
                message = f"The adapter needs {name}, which the config's kwargs lack, so training would crash."
                notes.append(Note("crash", name, message))
        unchecked = [f"{', '.join(held)} (held at 0; upstream has no such terms)"] if held else []
        unchecked += left_at_defaults([name for name in adapter.defaults if name not in (*upstream, *own)])
        defaults = {name: value for name, value in adapter.defaults.items() if name in upstream}
        return own, Takes(frozenset(upstream) - taken, defaults, tuple(unchecked), tuple(notes))


@dataclasses.dataclass(frozen=True)
class _Rebound:
    result: Any
    notes: tuple[Note, ...]


def _watched(function: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call, and notice a field of `inputs` that is given another tensor. The trainer's own tensors are safe then."""
    before = dict(getattr(inputs, "__dict__", {}))
    result = function(inputs, *args, **kwargs)
    if rebound := [name for name, value in before.items() if getattr(inputs, name, None) is not value]:
        message = f"The adapter assigns to inputs.{rebound[0]}. A caller that uses `inputs` again would see the change."
        return _Rebound(result, (Note("other", "assignment", message),))
    return result


def _trainer_arguments(compute_loss: Any, loss_fn: Any, sequences: Sequence[Inputs]) -> dict[str, Any]:
    """Fill the parameters of `compute_loss`, whose names differ between revisions."""
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(compute_loss).parameters.items():
        field = "loss_weights" if name == "rl_weights" else name
        if field in sequences[0]:
            arguments[name] = None if sequences[0][field] is None else [inputs[field] for inputs in sequences]
        elif name.endswith(("loss_fn", "loss_fns")):
            arguments[name] = loss_fn if name.endswith("fn") else {"rl": loss_fn}
        elif parameter.default is parameter.empty:
            arguments[name] = 1 if name.endswith("scale") else None
    return arguments
