"""SkyRL's registered advantage estimators, which its trainer calls by keyword, with values from its config."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from parity_harness.model.function import Description
from parity_harness.model.interface import BATCH, ROWS, Field, Interface
from parity_harness.trainers.base import Arguments, Call, Context, Convention, Returned
from parity_harness.trainers.callee import callee_of
from parity_harness.trainers.skyrl import SKYRL, SkyRlLoss, algorithm_config
from parity_harness.trainers.source.code import parameters
from parity_harness.trainers.source.options import of_signature
from parity_harness.trainers.verl import VerlAdvantage
from parity_harness.trainers.verl_source import registered
from parity_stubs.syntax import Module
from parity_stubs.tree import Tree

_FIELDS = (
    Field("token_level_rewards", "reward", BATCH),
    Field("response_mask", "mask", BATCH, passed_as="int64"),
    Field("index", "group", ROWS),
    Field("values", "value", BATCH),
)
# What the trainer passes from its config, whatever the function's own default.
_CONFIGURED = ("gamma", "lambd", "grpo_norm_by_std")


class SkyRlEstimator(Convention):
    name = "skyrl estimator"
    project = SKYRL
    always_passed = _CONFIGURED

    def entry(self, tree: Tree) -> Module:
        return SkyRlLoss().entry(tree)

    def offers(self, tree: Tree) -> dict[str, Callable[[], Interface]]:
        found = registered(self.entry(tree), "register_advantage_estimator")
        return {f"skyrl:adv/{name}": partial(self._read, tree, name, node) for name, node in found.items()}

    def accepts(self, loaded: Any, context: Context) -> bool:
        return callee_of(loaded).rest is not None and not context.function.roles

    def describe(self, loaded: Any, context: Context) -> Description:
        target, callee = context.target, callee_of(loaded)
        assert target is not None
        fields = tuple(field for field in _FIELDS if field in target.fields or field.name in callee.required)
        options = tuple(item for item in target.options if item.name in (*_CONFIGURED, *callee.parameters))
        return Description(replace(target, function=context.function.spec, fields=fields, options=options))

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        configured = {name: value for name, value in interface.defaults.items() if name in _CONFIGURED}

        def call(arguments: Arguments) -> Returned:
            return VerlAdvantage().unpack(loaded(**arguments.inputs, **{**configured, **arguments.options}))

        return call

    def _read(self, tree: Tree, name: str, node: ast.FunctionDef) -> Interface:
        entry, taken, config = self.entry(tree), parameters(node), algorithm_config(tree)
        own = {key: replace(item, gt=0.0) for key, item in of_signature(tree, entry, node).items() if item.default}
        configured = {key: replace(config[key], ge=0.0, le=1.0) for key in _CONFIGURED if key in taken.keys() & config}
        return Interface(
            target=f"skyrl:adv/{name}",
            convention=self.name,
            function=f"{entry.source.module}:{node.name}",
            fields=tuple(field for field in _FIELDS if field.name in taken),
            options=tuple((own | configured).values()),
            outputs=("advantages", "returns"),
            output_axes=BATCH,
        )
