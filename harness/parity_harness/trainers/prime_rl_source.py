"""Reads prime-rl's losses from its source: their input fields, and their options."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import lru_cache

from parity_harness.model.function import Project
from parity_harness.model.interface import BATCH, Field, Interface, Role
from parity_stubs.config import ConfigClass, Place, find_bases, find_class, read_config, type_parts
from parity_stubs.errors import Absent, ParityError
from parity_stubs.option import Option
from parity_stubs.syntax import Module, find_module, resolve, tail
from parity_stubs.tree import Tree

PRIME_RL = Project(
    name="prime-rl",
    package="prime_rl",
    module="prime_rl.trainer.rl.loss",
    url="https://github.com/PrimeIntellect-ai/prime-rl.git",
    variable="PRIME_RL_REPO",
)
_ROLES: dict[str, Role] = {
    "trainer_logprobs": "new",
    "inference_logprobs": "old",
    "advantages": "advantage",
    "loss_mask": "mask",
}


def find_function(tree: Tree, module: Module, name: str) -> tuple[Module, ast.FunctionDef]:
    found = resolve(tree, module, name)
    if found is None or not isinstance(found[1].node, ast.FunctionDef):
        raise Absent(f"its {module.source.path} has no function {name}. Choose a revision that has one.")
    return found[0], found[1].node


def read_loss(tree: Tree, entry: Module, name: str) -> Interface:
    function = f"{name}_loss_fn"
    module, node = find_function(tree, entry, function)
    inputs = find_class(tree, entry, "LossInputs")
    if inputs is None or not 1 <= len(node.args.args) <= 2:
        raise ParityError(f"its {function} does not take (inputs: LossInputs) or (inputs, loss_config).")
    declared = _declared(tree, inputs)
    fields, unchecked = _fields(tuple(declared.values()), teacher_needed=name == "ref_kl")
    where = f"{PRIME_RL.module}:{function}"
    interface = Interface(f"prime-rl:{name}", "prime-rl", where, fields, parameters=(*declared,), unchecked=unchecked)
    if len(node.args.args) == 1:
        return interface

    annotation = node.args.args[1].annotation
    configs = _configs(tree, module, annotation) if annotation else []
    if len(configs) != 1:
        raise ParityError(f"the second parameter of its {function} is not annotated with one config class of its own.")
    config = configs[0]
    if config.validators:
        unchecked += (f"the validators of {config.name} ({', '.join(config.validators)}), which are not run",)
    unchecked += tuple(f"the options under {nested}, which stay at their defaults" for nested, _ in config.nested)
    options = tuple(option for option in config.options if option.name != "type")
    return replace(interface, options=options, config=f"{config.module}:{config.name}", unchecked=unchecked)


def read_logprobs(tree: Tree, entry: Module) -> Interface:
    """`selective_log_softmax(logits, index)` gives the sampled tokens' logprobs."""
    find_function(tree, entry, "selective_log_softmax")
    fields = (Field("logits", "logits", (*BATCH, "vocab")), Field("index", "token_id", BATCH))
    where = f"{PRIME_RL.module}:selective_log_softmax"
    return Interface("prime-rl:logprobs", "plain", where, fields, outputs=("logprobs",), output_axes=BATCH)


def loss_tables(tree: Tree) -> dict[str, tuple[Option, ...]]:
    """Return, for each `type` that a config's loss table may have, the other keys that it may hold."""
    entry = find_module(tree, PRIME_RL.module)
    if entry is None:
        raise ParityError(f"This upstream has no module {PRIME_RL.module}. Is it really prime-rl?")
    names = sorted({name for statement in entry.statements for name in statement.binds if "LossConfig" in name})
    tables = {}
    for config in (config for name in names for config in _configs(tree, entry, ast.Name(name))):
        kind = next((option.default for option in config.options if option.name == "type"), "default")
        nested = tuple(Option(name, "other") for name, _ in config.nested)
        tables[kind] = (*(option for option in config.options if option.name != "type"), *nested)
    return tables


def _configs(tree: Tree, module: Module, annotation: ast.expr) -> list[ConfigClass]:
    if found := resolve(tree, module, tail(annotation)):
        module = found[0] if not isinstance(found[1].node, ast.ClassDef) else module
    places = (find_class(tree, module, tail(part)) for part in type_parts(tree, module, annotation))
    return [read_config(tree, place) for place in places if place]


def _declared(tree: Tree, place: Place) -> dict[str, ast.AnnAssign]:
    """Return a dataclass's fields, with those that it inherits."""
    fields: dict[str, ast.AnnAssign] = {}
    for base in reversed(find_bases(tree, place)):
        fields |= _declared(tree, base)
    return fields | {tail(item.target): item for item in place[1].body if isinstance(item, ast.AnnAssign)}


def _role_by_type(name: str, annotation: str) -> Role | None:
    kind = annotation.replace("torch.", "").replace(" ", "")
    if "Bool[Tensor,'seq']" in kind:
        return "flag"
    is_plain_tensor = "Tensor" in kind and "[Tensor" not in kind.replace("Optional[", "")
    if "Float[Tensor,'seq']" in kind or (is_plain_tensor and name.endswith(("_logprobs", "_weights"))):
        return "ref" if "logprob" in name else "weight"
    return None


@lru_cache(maxsize=64)
def _fields(declared: tuple[ast.AnnAssign, ...], *, teacher_needed: bool) -> tuple[tuple[Field, ...], tuple[str, ...]]:
    """Give each field a role. One that is new to us is drawn by its type, if that is a plain per-token one."""
    fields, unchecked = [], []
    for item in declared:
        name, annotation = ast.unparse(item.target), ast.unparse(item.annotation)
        optional = "None" in annotation or "Optional" in annotation
        if role := _ROLES.get(name) or _role_by_type(name, annotation):
            fields.append(Field(name, role, optional=optional and not (teacher_needed and role == "ref")))
        elif optional or item.value is not None:
            unchecked.append(f"the input {name}, which is left absent: parity has no test values for a {annotation}")
        else:
            raise ParityError(f"its LossInputs requires {name}, and parity has no test values for a {annotation}.")
    for name, role in _ROLES.items():
        if role != "advantage" and not any(field.name == name for field in fields):
            raise ParityError(f"its LossInputs has no field {name}.")
    always = ("new", "old", "mask", "advantage")
    return tuple(Field(f.name, f.role) if f.role in always else f for f in fields), tuple(unchecked)
