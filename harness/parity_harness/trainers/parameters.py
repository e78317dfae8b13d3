"""A function's parameters as a flat list, with those that hold a record opened up, and the options among them."""

from __future__ import annotations

import ast
import dataclasses
import enum
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from parity_harness.trainers import names
from parity_harness.trainers.callee import Callee, signature
from parity_harness.trainers.usage import NO_DEFAULT, Usage, resolve, usage_of
from parity_stubs.option import Kind, Option
from parity_stubs.stand_ins import Config, StandIn

_RECORD_NAMES = re.compile(r"self|inputs|batch|data|sample|experience|args|opts|options|params|\w*(config|cfg)")
_SEQUENCES = re.compile(r"\b(Sequence|list|List|Iterable)\[")
_KINDS: dict[str, Kind] = {"float": "float", "int": "int", "bool": "bool"}
# Whole numbers that name something. No other value would make sense.
_NOT_QUANTITIES = re.compile(r"dims?|axis|\w*_(id|index|idx|dim)|rank|seed|\w*step|ddof|correction|(vocab|hidden)_size")
_COEFFICIENTS = re.compile(r"(^|_)(coeff?|coefficient|weight|beta|alpha|kl_tau)(_|$)")
_MAX_NESTING = 3


@dataclass(frozen=True)
class Slot:
    """One value that a function takes: a parameter, or a member of one, as in `batch.mask`.

    A record has `members`, and `make` builds it from them. One that is `repeated` is a list, with an item for each row.
    """

    name: str
    annotation: str
    default: Any
    usage: Usage
    members: tuple[Slot, ...] = ()
    make: Callable[..., Any] | None = None
    repeated: bool = False

    @property
    def word(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_required(self) -> bool:
        return self.default is NO_DEFAULT

    @property
    def is_scalar(self) -> bool:
        """Tell whether its default or its annotation shows that it is no array."""
        if isinstance(self.default, int | float | str):
            return True
        words = set(re.findall(r"\w+", self.annotation)) - {"None", "NoneType", "Optional", "Union", "typing", "class"}
        return "Literal" in words or (bool(words) and words <= {"float", "int", "bool", "str"})

    def leaves(self) -> Iterator[Slot]:
        if self.make is None:
            yield self
        for member in self.members:
            yield from member.leaves()


def slot_of(callee: Callee, name: str) -> Slot:
    """Return one parameter as it stands, unopened."""
    parameter = callee.parameters[name]
    return Slot(name, _text(parameter.annotation), parameter.default, usage_of(callee, name))


def slots_of(callee: Callee) -> list[Slot]:
    def lookup(name: str) -> Any:
        return next(filter(None, (resolve(function, name) for function in callee.functions)), None)

    slots = []
    for name, item in callee.parameters.items():
        slot = slot_of(callee, name)
        if name == "self" and callee.owner:
            slots.append(_as_instance(slot, callee.owner))
        else:
            slots.append(_opened(slot, record_class(item.annotation, lookup), 0))
    return slots


def build(slot: Slot, values: Mapping[str, Any]) -> Any:
    """Return a slot's argument, from the values of its leaves by name. It is `NO_DEFAULT` if none is to be passed."""
    if slot.make is None:
        return values.get(slot.name, NO_DEFAULT)
    if slot.repeated:
        own = {leaf.name: values[leaf.name] for leaf in slot.leaves() if leaf.name in values}
        rows = min(len(value) for value in own.values())
        one = replace(slot, repeated=False)
        return [build(one, {name: value[row] for name, value in own.items()}) for row in range(rows)]
    members = {member.word: build(member, values) for member in slot.members}
    return slot.make(**{word: value for word, value in members.items() if value is not NO_DEFAULT})


def record_class(annotation: Any, lookup: Callable[[str], Any]) -> type | None:
    """Return the dataclass, named tuple or config class that an annotation mentions, if there is one."""
    if isinstance(annotation, str):
        mentioned = [lookup(word) for word in re.findall(r"\b[A-Z]\w*", annotation) if "Tensor" not in word]
    else:
        mentioned = [annotation, *getattr(annotation, "__args__", ())]
    return next(filter(_is_record_class, mentioned), None)


def record_defaults(record: Any) -> dict[str, Any]:
    """Return the fields of a record's class, or of one instance of it, with their defaults."""
    kind = record if isinstance(record, type) else type(record)
    if issubclass(kind, Config):
        defaults = dict(kind._defaults)
    else:
        named = (item for item in signature(kind).values() if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD))
        defaults = {item.name: item.default for item in named}
    return defaults if isinstance(record, type) else {name: getattr(record, name) for name in defaults}


def record_maker(record: Any) -> Callable[..., Any]:
    """Return what builds a record of a class, or a changed copy of an instance."""
    if isinstance(record, type):
        return record
    return lambda **changes: type(record)(**record_defaults(record) | changes)


def is_record(value: Any) -> bool:
    return _is_record_class(type(value))


def option_of(slot: Slot, *, takes_rewards: bool = False) -> Option:
    """Return a slot as an option, with the range in which its name says that it means something."""
    default = None if slot.is_required else slot.default
    if not _is_plain(default):
        return Option(slot.name, "other")
    nullable = slot.default is None or slot.usage.may_be_none
    option = Option(slot.name, "other", default, required=slot.is_required, nullable=nullable)
    choices = _literals(slot.annotation) or tuple(slot.usage.choices)
    if choices and not isinstance(default, int | float):
        known = (default,) if isinstance(default, str) else ()
        return replace(option, kind="choice", choices=tuple(dict.fromkeys((*known, *choices))))
    kind = _kind(slot, default)
    if kind == "int":
        is_quantity = not _NOT_QUANTITIES.fullmatch(slot.word) and (default is None or default >= 1)
        return replace(option, kind="int", ge=1) if is_quantity else option
    if kind != "float":
        return replace(option, kind=kind)
    concept = names.concept_of(slot.name, default, takes_rewards=takes_rewards)
    if concept in ("gamma", "lambda"):
        ranged = replace(option, kind="float", ge=0.0, le=1.0)
    elif concept == "dual_clip":
        ranged = replace(option, kind="float", gt=1.0)
    elif "temperature" in slot.word:  # beyond these, logits overflow or stop mattering
        ranged = replace(option, kind="float", ge=0.05, le=4.0)
    elif default == 0 or _COEFFICIENTS.search(slot.word):
        ranged = replace(option, kind="float", ge=0.0)
    else:
        ranged = replace(option, kind="float", gt=0.0)
    return replace(option, kind="float") if default is not None and ranged.problem(default) else ranged


def _kind(slot: Slot, default: Any) -> Kind:
    words = set(re.findall(r"\w+", slot.annotation))
    if isinstance(default, str | tuple | list | dict) or "str" in words:
        return "other"
    if isinstance(default, bool):
        return "bool"
    annotated = next((kind for word, kind in _KINDS.items() if word in words), None)
    if annotated and not isinstance(default, float):
        return annotated
    if isinstance(default, float) or names.is_a_number(slot.name):
        return "float"
    if isinstance(default, int):
        return "int"
    return "bool" if slot.usage.is_truth_tested and slot.is_required else "other"


def _opened(slot: Slot, kind: type | None, depth: int) -> Slot:
    if slot.is_scalar or names.role_of(slot.name) or depth > _MAX_NESTING or slot.word == "global_batch_info":
        return slot
    record = slot.default if is_record(slot.default) else kind
    if record is not None and not (isinstance(record, type) and issubclass(record, Config)):
        return _with_declared_members(slot, record, depth)
    read = {word: usage for word, usage in slot.usage.members.items() if not usage.is_called}
    is_named_so = _RECORD_NAMES.fullmatch(slot.word.lower()) or record is not None or (depth > 0 and slot.is_required)
    if not read or not (is_named_so or any(map(names.role_of, read))):
        return slot
    defaults = record_defaults(record) if record else {}
    members = [Slot(f"{slot.name}.{word}", "", defaults.get(word, use.default), use) for word, use in read.items()]
    make = record or (dict if slot.usage.is_indexed else Config)
    return replace(slot, members=tuple(_opened(member, None, depth + 1) for member in members), make=make)


def _with_declared_members(slot: Slot, record: Any, depth: int) -> Slot:
    kind = record if isinstance(record, type) else type(record)
    annotations = {name: item.annotation for name, item in signature(kind).items()}
    namespace = sys.modules.get(kind.__module__)
    members = []
    for word, default in record_defaults(record).items():
        member = Slot(f"{slot.name}.{word}", _text(annotations[word]), default, slot.usage.members.get(word, Usage()))
        inner = record_class(annotations[word], lambda name: getattr(namespace, name, None))
        members.append(_opened(member, inner, depth + 1))
    repeated = bool(_SEQUENCES.search(slot.annotation))
    return replace(slot, members=tuple(members), make=record_maker(record), repeated=repeated)


def _as_instance(slot: Slot, owner: type) -> Slot:
    """The class is not built, since that needs a model. An instance gets the attributes that the method reads."""

    def make(**attributes: Any) -> Any:
        instance: Any = object.__new__(owner)
        vars(instance).update(attributes)
        return instance

    declared = {name for kind in owner.__mro__ for name in vars(kind)}
    usage = Usage({word: use for word, use in slot.usage.members.items() if word not in declared})
    return replace(_opened(replace(slot, usage=usage), None, 0), make=make)


def _is_record_class(kind: Any) -> bool:
    if not isinstance(kind, type) or isinstance(kind, StandIn):
        return False
    is_declared = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "model_fields")
    return is_declared or issubclass(kind, Config)


def _is_plain(value: Any) -> bool:
    """Only plain values may leave the side's process: the command cannot import the user's classes."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return not isinstance(value, enum.Enum) and type(value) in (type(None), bool, int, float, str)


def _literals(annotation: str) -> tuple[Any, ...]:
    found = re.search(r"Literal\[(.*?)\]", annotation)
    try:
        return tuple(ast.literal_eval(f"[{found[1]}]")) if found else ()
    except (ValueError, SyntaxError):
        return ()


def _text(annotation: Any) -> str:
    if annotation is NO_DEFAULT:
        return ""
    return annotation.__name__ if type(annotation) is type else str(annotation)
