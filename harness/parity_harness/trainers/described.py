"""A trainer that the user describes in `[tool.parity.trainers]`: an expression for each argument, and for the loss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from parity_harness.model.function import Description, Project, Recipe
from parity_harness.model.interface import BATCH, Field, Interface, Role
from parity_harness.trainers.base import Arguments, Call, Context, Convention, Returned
from parity_harness.trainers.callee import callee_of
from parity_harness.trainers.parameters import option_of, slot_of
from parity_harness.trainers.source.convention import TOTALS
from parity_stubs.errors import ParityError, suggest

_ARRAYS: dict[str, Role] = {
    "new": "new",
    "old": "old",
    "sampler": "sampler",
    "ref": "ref",
    "advantages": "advantage",
    "weights": "weight",
    "entropy": "entropy",
    "mask": "mask",
}


class Described(Convention):
    name = "described"
    project = Project("", "", "", "", "")

    def accepts(self, loaded: Any, context: Context) -> bool:
        """Any function that has the trainer's parameters is called as the trainer's own is."""
        recipe = context.function.recipe
        if recipe is None:
            return False
        return context.function.spec == recipe.call or recipe.args.keys() <= callee_of(loaded).parameters.keys()

    def describe(self, loaded: Any, context: Context) -> Description:
        recipe, callee, spec = _recipe(context), callee_of(loaded), context.function.spec
        unknown = [name for name in recipe.args if name not in callee.parameters and not callee.rest]
        if unknown:
            hint = suggest(unknown[0], callee.parameters)
            raise ParityError(f"{spec} takes no {unknown[0]}, which is among the args of {recipe.name}. {hint}")
        used = {name for code in _expressions(recipe) for name in code.co_names}
        if "new" not in used:
            raise ParityError(f'None of the args of {recipe.name} is "new", the logprobs that are trained.')
        interface = Interface(
            target=recipe.name,
            convention=self.name,
            function=spec,
            fields=tuple(Field(name, role, BATCH) for name, role in _ARRAYS.items() if name in (*used, "mask")),
            options=tuple(option_of(slot_of(callee, name)) for name in callee.parameters if name not in recipe.args),
            totals=TOTALS,
            assumptions=(f"{recipe.name} back-propagates {recipe.loss}",),
        )
        return Description(interface)

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        import torch

        from parity_harness.trainers.staging.step import scalar_loss, totals_of

        recipe, callee = _recipe(context), callee_of(loaded)
        args, loss = _compiled(recipe.args, recipe), _compiled(recipe.loss, recipe)

        def evaluated(code: Any, names: dict[str, Any]) -> Any:
            if isinstance(code, dict):
                return {key: evaluated(item, names) for key, item in code.items()}
            try:
                return eval(code, names)
            except NameError as error:
                hint = suggest(error.name or "", (*_ARRAYS, *TOTALS, "result", "torch"))
                raise ParityError(f"The trainer {recipe.name} uses the unknown name {error.name!r}. {hint}") from None

        def call(arguments: Arguments) -> Returned:
            names = {"torch": torch, **arguments.inputs, **vars(totals_of(arguments, arguments.inputs["mask"]))}
            names["tokens"] = max(names["tokens"], 1)
            result = callee({**evaluated(args, names), **arguments.options})
            return Returned(scalar_loss(evaluated(loss, names | {"result": result})))

        return call


def _recipe(context: Context) -> Recipe:
    if context.function.recipe is None:
        raise ParityError("That function was called as [tool.parity.trainers] says. Run parity in that project.")
    return context.function.recipe


def _compiled(value: Any, recipe: Recipe) -> Any:
    """A table becomes a dict, and a number or a boolean stands for itself."""
    if isinstance(value, Mapping):
        return {key: _compiled(item, recipe) for key, item in value.items()}
    try:
        return compile(value if isinstance(value, str) else repr(value), f"<{recipe.name}>", "eval")
    except (SyntaxError, ValueError):
        raise ParityError(f"In the trainer {recipe.name}, {value!r} is not a Python expression.") from None


def _expressions(recipe: Recipe) -> Iterator[CodeType]:
    waiting = [_compiled(recipe.args, recipe), _compiled(recipe.loss, recipe)]
    for item in waiting:
        if isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, CodeType):
            yield item
            waiting += item.co_consts  # a comprehension is code of its own
