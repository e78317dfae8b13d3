"""Reads the options that a trainer declares, and works out which of them a loss takes, and with what values."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from parity_harness.trainers.names import concept_of, is_a_number
from parity_harness.trainers.source.code import Code, key_of, names_in, parameters
from parity_stubs.config import Place, constant, read_config, read_option
from parity_stubs.errors import ParityError
from parity_stubs.option import Kind, Need, Option
from parity_stubs.syntax import Module, tail
from parity_stubs.tree import Tree

_KINDS: dict[str, Kind] = {"float": "float", "int": "int", "bool": "bool"}


@dataclass(frozen=True)
class Known:
    """What a trainer's declarations do not say of its options.

    `held` is a pattern for those that are no options of the loss, though it reads them. `ranges` holds bounds, by a
    pattern for the name. `needs` holds what must go with an option for the trainer to accept it.
    """

    held: str = ""
    ranges: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    needs: Mapping[str, Sequence[Need]] = field(default_factory=dict)

    def sort(
        self, declared: Mapping[str, Option], code: Code, also: Collection[str] = ()
    ) -> tuple[tuple[Option, ...], tuple[Option, ...]]:
        """Return the options that the code reads, or that `also` names, and then the others."""
        words = code.words | set(also)
        free = [option for name, option in declared.items() if not re.fullmatch(self.held, name)]
        read = {item.name: item for item in free if item.name in words or words.issuperset(item.name.split("."))}
        taken = tuple(self._completed(with_choices(option, code), read) for option in read.values())
        return taken, tuple(self._completed(option, read) for option in free if option.name not in read)

    def _completed(self, option: Option, others: Collection[str]) -> Option:
        option = replace(option, needs=tuple(need for need in self.needs.get(option.name, ()) if need.option in others))
        if option.kind not in ("float", "int"):
            return option
        word = option.name.rpartition(".")[2]
        bounds = next((bounds for pattern, bounds in self.ranges.items() if re.fullmatch(pattern, word)), None)
        ranged = replace(option, **(_usual_bounds(option) if bounds is None else bounds))
        return option if option.default is not None and ranged.problem(option.default) else ranged


def _usual_bounds(option: Option) -> dict[str, Any]:
    if option.kind == "int":
        return {"ge": 1}
    if concept_of(option.name, option.default, takes_rewards=False) == "dual_clip":
        return {"gt": 1.0}
    return {"gt": 0.0} if re.search("temperature|tau", option.name) else {}


def of_class(tree: Tree, place: Place, prefix: str = "") -> dict[str, Option]:
    """Return the fields of a config class. Those of a config inside it have dotted names."""
    config = read_config(tree, place)
    found = {prefix + item.name: replace(item, name=prefix + item.name) for item in config.options}
    for name, inner in config.nested:
        found |= of_class(tree, inner, f"{prefix}{name}.")
    return found


def of_signature(tree: Tree, module: Module, node: ast.FunctionDef) -> dict[str, Option]:
    """Return the parameters that have a default."""
    found = {}
    for name, (annotation, default) in parameters(node).items():
        if default is not None:
            option = read_option(tree, module, name, annotation, default)
            found[name] = of_value(name, None) if option.default is None and option.kind == "other" else option
            found[name] = replace(found[name], nullable=option.nullable or option.default is None)
    return found


def of_value(name: str, default: Any) -> Option:
    """Return an option of which only the default is known."""
    kind = _KINDS.get(type(default).__name__, "other")
    if default is None and re.search("(_len|_length)$", name):
        kind = "int"
    elif kind != "bool" and not isinstance(default, str | list | tuple | dict) and is_a_number(name):
        kind = "float"
    return Option(name, kind, default, nullable=default is None)


def of_yaml(tree: Tree, path: str, section: str) -> dict[str, Option]:
    import yaml  # type: ignore[import-untyped]

    try:
        table = yaml.safe_load(tree.files.read(path) or b"") or {}
        for key in section.split("."):
            table = table.get(key) or {}
        return {name: of_value(name, value) for name, value in _flattened(table)}
    except (yaml.YAMLError, AttributeError, RecursionError) as error:
        raise ParityError(f"its {path} cannot be read: {error}.") from None


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:  # YAML 1.1 reads 1e-4 as a string, and the trainers' OmegaConf as a number
            is_number = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+e[-+]?\d+", value)
            yield f"{prefix}{key}", float(value) if is_number else value


def of_flags(tree: Tree, module: Module) -> dict[str, Option]:
    """Return what a module declares with argparse's `add_argument`, under the names that the values get."""
    found: dict[str, Option] = {}
    for node in ast.walk(module.node):
        match node:
            case ast.Call(ast.Attribute(attr="add_argument"), [ast.Constant(str(flag)), *_], keywords):
                settings: dict[str, Any] = {"dest": flag.lstrip("-").replace("-", "_")}
                for word in keywords:
                    with suppress(ValueError):
                        value = tail(word.value) if word.arg == "type" else constant(tree, module, word.value)
                        settings[str(word.arg)] = value
                found.setdefault(settings["dest"], _flag(settings))
    return found


def _flag(settings: Mapping[str, Any]) -> Option:
    name, default, action = settings["dest"], settings.get("default"), settings.get("action")
    if action in ("store_true", "store_false"):
        return Option(name, "bool", action == "store_false" if default is None else default)
    option = Option(name, "other", default, nullable=default is None)
    if "nargs" in settings:
        return option
    if "choices" in settings:
        return replace(option, kind="choice", choices=tuple(settings["choices"]))
    return replace(option, kind=_KINDS.get(settings.get("type", type(default).__name__), "other"))


def with_choices(option: Option, code: Code) -> Option:
    """Make a string option a choice among the strings that the code compares it with."""
    if option.kind != "other" or not isinstance(option.default, str | None):
        return option
    nodes = list(code.nodes)
    aliases = _aliases(option.name.rpartition(".")[2], nodes)
    enums = {node.name: node for node in nodes if isinstance(node, ast.ClassDef) and "Enum" in str(_bases(node))}
    compared: list[ast.AST] = []
    for node in nodes:
        match node:
            case ast.Compare(left, _, comparators) if _word(left) in aliases:
                compared += comparators
            case ast.Match(subject, cases) if _word(subject) in aliases:
                compared += [case.pattern for case in cases]
            case ast.Call(func, [argument]) if tail(func) in enums and _word(argument) in aliases:
                compared.append(func)
    for name in names_in(compared) & enums.keys():
        compared += [item for item in enums[name].body if isinstance(item, ast.Assign)]
    strings = [item.value for node in compared for item in ast.walk(node) if isinstance(item, ast.Constant)]
    choices = [text for text in strings if isinstance(text, str)]
    if not choices:
        return option
    first = [] if option.default is None else [option.default]
    return replace(option, kind="choice", choices=tuple(dict.fromkeys((*first, *sorted(choices)))))


def _aliases(word: str, nodes: Sequence[ast.AST]) -> set[str]:
    """Return the names under which a value goes on, as it is assigned and passed."""
    signatures = {node.name: list(parameters(node)) for node in nodes if isinstance(node, ast.FunctionDef)}
    links = []
    for node in nodes:
        match node:
            case ast.Assign([target], value):
                links.append((_word(value), _word(target)))
            case ast.keyword(str(name), value):
                links.append((_word(value), name))
            case ast.Call(func, args) if tail(func) in signatures:
                names = [name for name in signatures[tail(func)] if name not in ("self", "cls")]
                links += zip(map(_word, args), names, strict=False)
    aliases = {word}
    while more := {to for source, to in links if source in aliases and to} - aliases:
        aliases |= more
    return aliases


def _word(node: ast.expr) -> str:
    return tail(node) or key_of(node)


def _bases(node: ast.ClassDef) -> list[str]:
    return [tail(base) for base in node.bases]


def lookup_defaults(code: Code) -> dict[str, Any]:
    """Return the default in each `config.get("key", default)`."""
    found: dict[str, Any] = {}
    for node in code.nodes:
        match node:
            case ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(key))]):
                found.setdefault(key, None)
            case ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(key)), ast.Constant(default)]):
                found[key] = default
    return found
