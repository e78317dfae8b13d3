"""The rules file: its schema, and the checks that refuse a mistyped one."""

import os
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from parity_cli.preflight.document import BOOLEAN, LIST, MAX_DEPTH, MAX_INTEGER_BITS, NUMBER, STRING, kind
from parity_cli.preflight.language.parsing import Expression, Template, names_read, parse_condition, parse_template
from parity_stubs.errors import ParityError, suggest
from parity_stubs.text import read_toml

VERSION = 1
MAX_RULES = 1_000

_Names = Annotated[tuple[Annotated[str, msgspec.Meta(min_length=1)], ...], msgspec.Meta(min_length=1)]
_Conditions = Annotated[tuple[Expression, ...], msgspec.Meta(min_length=1)]


class _Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    modes: _Names | None = None
    when: Expression | None = None
    each: Expression | None = None
    why: str = ""


class ValueRule(_Rule, frozen=True):
    check: _Conditions


class PathRule(_Rule, frozen=True):
    path: Template
    inside: Template | None = None
    exists: bool | None = None
    type: Literal["file", "dir"] | None = None
    forbid: _Names | None = None

    def __post_init__(self) -> None:
        if self.exists is None and not (self.inside or self.type or self.forbid):
            raise ValueError("it checks nothing. Give inside, exists, type or forbid")
        if self.exists is False and self.type:
            raise ValueError("a path cannot both have a type and not exist")


class ManifestRule(_Rule, frozen=True):
    path: Template
    check: _Conditions


class TableRule(_Rule, frozen=True):
    path: Template
    sha256: Template | None = None
    rows: Template | None = None
    unique: _Names | None = None
    true_count: dict[str, Template] = {}


Rule = ValueRule | PathRule | ManifestRule | TableRule
_SCHEMAS: dict[str, type[Rule]] = {"rule": ValueRule, "path": PathRule, "manifest": ManifestRule, "table": TableRule}
_TOP_FIELDS = ("version", "modes", "vars", "defaults", *_SCHEMAS)
_LIST_FIELDS = ("check", "modes", "forbid", "unique")


@dataclass(frozen=True)
class RulesFile:
    """A rules file. `rules` is keyed by a label such as `[[path]] 2`, and `defaults` by dotted key."""

    path: Path
    modes: Sequence[str]
    variables: Mapping[str, Any]
    defaults: Mapping[str, Any]
    rules: Mapping[str, Rule]


def load_rules(paths: Sequence[Path], given: Mapping[str, str]) -> list[RulesFile]:
    """Read the rules files. Each variable that is `given` by `--var` is set in every file that has it."""
    distinct_paths = {os.path.realpath(path): path for path in paths}.values()
    files = [_read_file(path) for path in distinct_paths]
    known = {name for file in files for name in file.variables}
    for name in given:
        if name not in known:
            raise ParityError(f"--var {name}: the rules have no such variable. {suggest(name, known)}")
    return [_with_variables(file, given) for file in files]


def expressions_of(rule: Rule) -> Iterator[Expression]:
    """Yield every expression of a rule, those in its templates included."""
    for field in msgspec.structs.astuple(rule):
        if isinstance(field, dict):
            field = tuple(field.values())
        for value in field if isinstance(field, tuple) else [field]:
            if isinstance(value, Expression):
                yield value
            elif isinstance(value, Template):
                yield from value.expressions


def _read_file(path: Path) -> RulesFile:
    """Read one file. Every rule is checked, whatever its mode."""
    top = read_toml(path)
    if type(version := top.get("version")) is not int:
        raise ParityError(f"{path} must begin with `version = {VERSION}`, as every rules file does.")
    if version != VERSION:
        raise ParityError(f"{path} is not of version {VERSION}, the one that this parity reads. Upgrade parity.")
    try:
        _refuse_unknown(top, _TOP_FIELDS)
        modes = _field(top, "modes", tuple[str, ...], ())
        variables = {name: _checked_value(name, value) for name, value in _table(top, "vars").items()}
        variables.setdefault("root", ".")
        defaults = dict(_flatten(_table(top, "defaults"), ()))
        tables = {name: _field(top, name, list[dict[str, Any]], []) for name in _SCHEMAS}
    except ParityError as error:
        raise ParityError(f"{path}: {error}") from None
    rules = {}
    size = 0
    for name, listed in tables.items():
        for number, table in enumerate(listed, 1):
            size += len(table["check"]) if isinstance(table.get("check"), list) else 1
            if size > MAX_RULES:
                raise ParityError(f"{path} has more than the limit of {MAX_RULES:,} rules.")
            try:
                rules[f"[[{name}]] {number}"] = _parse_rule(_SCHEMAS[name], table, modes, variables)
            except ParityError as error:
                raise ParityError(f"{path}, [[{name}]] {number}: {error}") from None
    return RulesFile(path, modes, variables, defaults, rules)


def _parse_rule(schema: type[Rule], table: Mapping[str, Any], modes: Sequence[str], variables: Collection[str]) -> Rule:
    def parse(wanted: type, value: Any) -> Any:
        if wanted is Template and type(value) is int:
            return Template((_checked_value("a count", value),))
        if not isinstance(value, str):
            raise TypeError(f"Expected a string, got {kind(value)}")
        return parse_template(value, variables) if wanted is Template else parse_condition(value, variables)

    _refuse_unknown(table, schema.__struct_fields__)
    listed = {
        name: [value] if name in _LIST_FIELDS and isinstance(value, str) else value for name, value in table.items()
    }
    try:
        rule = msgspec.convert(listed, schema, dec_hook=parse)
    except msgspec.ValidationError as error:
        raise ParityError(f"{str(error).replace('$.', '')}.") from None
    for mode in rule.modes or ():
        if mode not in modes:
            raise ParityError(f"{mode!r} is not among the `modes` at the top of the file. {suggest(mode, modes)}")
    for expression in expressions_of(rule):
        if rule.each is None and "item" in names_read(expression.tree):
            raise ParityError(
                f"{expression.text!r} uses `item`, and the rule has no `each`. A key of that name is config.item."
            )
    return rule


def _refuse_unknown(table: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in table:
        if name not in known:
            raise ParityError(f"Unknown field {name!r}. {suggest(name, known)}")


def _field(top: Mapping[str, Any], name: str, schema: Any, default: Any) -> Any:
    try:
        return msgspec.convert(top.get(name, default), schema)
    except msgspec.ValidationError as error:
        advice = f" Write each as [[{name}]], with two brackets." if name in _SCHEMAS else ""
        raise ParityError(f"Bad `{name}`: {error}.{advice}") from None


def _table(top: Mapping[str, Any], name: str) -> dict[str, Any]:
    table: dict[str, Any] = _field(top, name, dict[str, Any], {})
    # A rule written with no header of its own lands in the table above it, where it would never run.
    if stray := table.keys() & {"check", "modes"}:
        raise ParityError(f"`{min(stray)}` stands under [{name}]. Put `modes` above it, and a check under [[rule]].")
    return table


def _flatten(table: Mapping[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(above) > MAX_DEPTH:
        raise ParityError(f"[defaults] is nested deeper than the limit of {MAX_DEPTH} levels.")
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, (*above, name))
        else:
            yield ".".join((*above, name)), _checked_value(name, value)


def _checked_value(name: str, value: Any) -> Any:
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str | int | float):
            raise ParityError(f"{name} must be a string, a number, a boolean or a list of those, not {kind(item)}.")
        if isinstance(item, int) and item.bit_length() > MAX_INTEGER_BITS:
            raise ParityError(f"{name} has more than the limit of {MAX_INTEGER_BITS} bits.")
    return value


def _with_variables(file: RulesFile, given: Mapping[str, str]) -> RulesFile:
    variables = dict(file.variables)
    for name, text in given.items():
        if name in variables:
            variables[name] = _parse_variable(name, text, kind(variables[name]))
    return replace(file, variables=variables)


def _parse_variable(name: str, text: str, wanted: str) -> Any:
    """Read a `--var` as the type of its default, so that a tag or a hash made of digits stays a string."""
    if wanted == STRING:
        return text
    source = text if wanted == LIST else text.lower()
    try:
        (value,) = tomllib.loads(f"value = {source}").values()
    except (ValueError, RecursionError):
        value = text
    if kind(value) != wanted:
        example = {BOOLEAN: "true", NUMBER: "1024"}.get(wanted, '["a", "b"]')
        raise ParityError(f"--var {name} must be {wanted}, such as {example}, and got {text[:200]!r}.")
    return _checked_value(name, value)
