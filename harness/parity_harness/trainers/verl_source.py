"""Reads verl's functions from its source: the registries, each function's arguments, and the config that it reads."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, ROWS, Field, Interface
from parity_harness.trainers.names import TOTALS, role_of
from parity_stubs.config import Place, find_class, read_config, read_option
from parity_stubs.errors import ParityError
from parity_stubs.fingerprint import reachable
from parity_stubs.option import Option
from parity_stubs.syntax import Module, find_module, tail
from parity_stubs.tree import Tree

VERL = Project(
    name="verl",
    package="verl",
    module="verl.trainer.ppo.core_algos",
    url="https://github.com/verl-project/verl.git",
    variable="VERL_REPO",
)
# Before the registry, the vanilla loss took these config keys as arguments of other names.
OPTION_OF_ARGUMENT = {"cliprange": "clip_ratio", "cliprange_low": "clip_ratio_low", "cliprange_high": "clip_ratio_high"}
# verl's configs declare no bounds. These are the ranges in which its options mean something; any other is positive.
_RANGES: dict[str, dict[str, Any]] = {
    "gamma": {"ge": 0.0, "le": 1.0},
    "lam": {"ge": 0.0, "le": 1.0},
    "clip_ratio_c": {"gt": 1.0},
    "kl_cov_ratio": {"gt": 0.0, "le": 1.0},
}
TOTALS_TABLE = "global_batch_info"
_RANDOM = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial", "bernoulli")


@dataclass(frozen=True)
class Family:
    """Where one kind of function is registered, and where its config lives: a class, or in old revisions YAML."""

    convention: str
    registry: str
    decorator: str
    unregistered: Mapping[str, str]
    fields: tuple[Field, ...]
    config: tuple[str, str]
    yaml: tuple[tuple[str, str], ...]
    outputs: tuple[str, ...] = ()

    def field(self, name: str) -> Field | None:
        """Return the input of that name. Old revisions and forks have names of their own, such as `eos_mask`."""
        known = next((field for field in self.fields if field.name == name), None)
        role = role_of(name)
        if known or role is None:
            return known
        alike = next((field for field in self.fields if field.role == role), None)
        if alike is not None:
            return Field(name, role, alike.axes)
        if role == "task":
            return Field(name, role, ROWS)
        return Field(name, role, BATCH) if role in ("ref", "entropy", "sampler") else None


@lru_cache(maxsize=16)
def registered(entry: Module, decorator: str) -> dict[str, ast.FunctionDef]:
    members = {
        ast.unparse(item.targets[0]): item.value.value
        for node in entry.node.body
        if isinstance(node, ast.ClassDef)
        for item in node.body
        if isinstance(item, ast.Assign) and isinstance(item.value, ast.Constant)
    }
    return {
        str(call.args[0].value if isinstance(call.args[0], ast.Constant) else members.get(tail(call.args[0]))): node
        for node in entry.node.body
        if isinstance(node, ast.FunctionDef)
        for call in node.decorator_list
        if isinstance(call, ast.Call) and tail(call.func) == decorator and call.args
    }


def functions(entry: Module, family: Family) -> dict[str, ast.FunctionDef]:
    """Return the registry, and the functions that older revisions call by name."""
    found = dict(registered(entry, family.decorator))
    for node in entry.node.body:
        if isinstance(node, ast.FunctionDef) and node not in found.values():
            for pattern, name in family.unregistered.items():
                if match := re.fullmatch(pattern, node.name):
                    found.setdefault(match.expand(name), node)
    return found


def draws_random_numbers(node: ast.FunctionDef) -> bool:
    return any(isinstance(item, ast.Attribute) and item.attr in _RANDOM for item in ast.walk(node))


def read_function(tree: Tree, entry: Module, family: Family, name: str, node: ast.FunctionDef) -> Interface:
    if draws_random_numbers(node):
        raise ParityError(f"{node.name} draws random numbers, so two correct versions of it need not agree.")
    module = find_module(tree, family.config[0])
    place = find_class(tree, module, family.config[1]) if module else None
    configured = dict(_class_options(tree, place) if place else _yaml_options(tree, family))
    running = [statement.node for statement in reachable(tree, entry, node.name) if statement in entry.statements]

    fields, unchecked, options = [], [], dict(_config_reads(tree, entry, running, configured))
    arguments = [*node.args.args, *node.args.kwonlyargs]
    defaults = [*[None] * (len(node.args.args) - len(node.args.defaults)), *node.args.defaults, *node.args.kw_defaults]
    for argument, default in zip(arguments, defaults, strict=True):
        key = OPTION_OF_ARGUMENT.get(argument.arg, argument.arg)
        declared = read_option(tree, entry, key, None, default)
        if key in configured:
            options[key] = configured[key]
        elif declared.default is not None:
            options[key] = declared
        elif field := family.field(key):
            is_integer = field.role == "mask" and not (family.registry == "loss" and _passes_bool_masks(tree))
            fields.append(replace(field, optional=default is not None, passed_as="int64" if is_integer else ""))
        elif default is None and key != "config":
            raise ParityError(f"{node.name} requires {key}, for which parity has no test values.")
        elif key != "config":
            unchecked.append(f"the argument {key}, which is left absent")
    if "loss_agg_mode" in options:
        options["loss_agg_mode"] = replace(options["loss_agg_mode"], kind="choice", choices=_modes(entry))
    totals = _totals(entry) if TOTALS_TABLE in configured else ()
    options = {key: _ranged(option) for key, option in options.items()}
    if "loss_scale_factor" in totals:
        options["loss_scale_factor"] = Option("loss_scale_factor", "int", nullable=True, ge=1)
    return Interface(
        target=f"verl:{family.registry}/{name}",
        convention=family.convention,
        function=f"{entry.source.module}:{node.name}",
        fields=tuple(fields),
        options=tuple(options.values()),
        outputs=family.outputs,
        output_axes=BATCH if family.outputs else (),
        totals=totals,
        parameters=tuple(argument.arg for argument in arguments),
        config=f"{place[0].source.module}:{place[1].name}" if place else None,
        unchecked=tuple(unchecked),
    )


def _totals(entry: Module) -> tuple[str, ...]:
    """Return the keys of `config.global_batch_info`, which a loss hands on to `agg_loss`."""
    statement = entry.binding("agg_loss")
    arguments = statement.node.args.args if statement and isinstance(statement.node, ast.FunctionDef) else []
    return tuple(item.arg for item in arguments if item.arg in TOTALS or item.arg == "loss_scale_factor")


def _passes_bool_masks(tree: Tree) -> bool:
    """Tell whether the trainer casts the mask before it calls a loss. Otherwise it is a slice of the attention mask."""
    return b'"response_mask"].to(bool)' in (tree.read("verl/workers/utils/losses.py") or b"")


def _ranged(option: Option) -> Option:
    if option.kind not in ("float", "int"):
        return option
    ranged = replace(option, **_RANGES.get(option.name.rpartition(".")[2], {"gt": 0.0}))
    if option.default is None:  # such an option must be set before its loss runs at all
        return replace(ranged, required=True)
    return option if ranged.problem(option.default) else ranged


def _class_options(tree: Tree, place: Place) -> Iterator[tuple[str, Option]]:
    config = read_config(tree, place)
    yield from ((option.name, option) for option in config.options)
    for prefix, inner in config.nested:
        if prefix == "policy_loss":
            nested = read_config(tree, inner)
            yield from (
                (f"{prefix}.{item.name}", replace(item, name=f"{prefix}.{item.name}")) for item in nested.options
            )


def _yaml_options(tree: Tree, family: Family) -> Iterator[tuple[str, Option]]:
    import yaml  # type: ignore[import-untyped]

    for path, section in family.yaml:
        try:
            table = yaml.safe_load(tree.read(path) or b"") or {}
            for key in filter(None, section.split(".")):
                table = table.get(key) or {}
            nested = {f"policy_loss.{key}": value for key, value in (table.get("policy_loss") or {}).items()}
        except (yaml.YAMLError, AttributeError, RecursionError) as error:
            raise ParityError(f"its {path} cannot be read: {error}.") from None
        for name, value in (table | nested).items():
            kind = {bool: "bool", int: "float", float: "float", str: "other"}.get(type(value))
            if kind:
                yield name, Option(name, kind, value)  # type: ignore[arg-type]


def _config_reads(
    tree: Tree, entry: Module, running: list[ast.stmt], configured: Mapping[str, Option]
) -> Iterator[tuple[str, Option]]:
    """Yield each `config.key`, `config.policy_loss.key` and `config.get("key", default)` in the code."""
    for node in (node for statement in running for node in ast.walk(statement)):
        key, default = "", None
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
            key = ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get":
            first = node.args[0] if node.args else None
            key = f"{ast.unparse(node.func.value)}.{first.value!s}" if isinstance(first, ast.Constant) else ""
            default = node.args[1] if len(node.args) > 1 else ast.Constant(None)
        name = key.removeprefix("config.")
        if name != key and name in configured:
            yield name, configured[name]
        elif name != key and default is not None:
            option = read_option(tree, entry, name, None, default)
            yield name, replace(option, required=False)


def _modes(entry: Module) -> tuple[str, ...]:
    """Return the strings that upstream compares `loss_agg_mode` with."""
    tests = [node for node in ast.walk(entry.node) if isinstance(node, ast.Compare)]
    found = [item for test in tests if tail(test.left) == "loss_agg_mode" for item in ast.walk(test)]
    return tuple(
        sorted({item.value for item in found if isinstance(item, ast.Constant) and isinstance(item.value, str)})
    )
