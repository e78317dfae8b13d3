"""What the engine needs to know of an upstream function. Nothing here or in a target imports torch."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from parity_harness.case import Array, Case, Expectation, Note, Observation
from parity_harness.contract.model import INVARIANCES
from parity_harness.draw import losses
from parity_harness.interface import Interface
from parity_harness.origin import Project
from parity_stubs.errors import ParityError, suggest
from parity_stubs.syntax import Module, find_module
from parity_stubs.tree import Tree

if TYPE_CHECKING:
    from types import ModuleType

Inputs = Mapping[str, Any]
Call = Callable[[Inputs, Mapping[str, Any]], Any]
Modules = Callable[[str], "ModuleType"]


class BadReturn(Exception):
    """A side returned something that cannot be compared."""


@dataclass(frozen=True)
class Returned:
    """A result taken apart. `form` describes its wrapping, which the trainer unpacks."""

    value: Any
    metrics: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    form: str = ""


@dataclass(frozen=True)
class Takes:
    """What an adapter's signature says: the options and inputs it takes no notice of, and its own defaults."""

    ignores: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Arguments:
    """What the user wants passed to the adapter alone. `as_trainer` holds every kwarg of a trainer's config."""

    extra: Mapping[str, Any] = field(default_factory=dict)
    as_trainer: tuple[str, ...] | None = None


class Target(ABC):
    """One family of upstream functions that are called alike. The defaults suit a policy loss."""

    project: ClassVar[Project]
    op_class: ClassVar[str] = "reduction"
    invariances: ClassVar[tuple[str, ...]] = INVARIANCES
    conditioning: ClassVar[Literal["autograd", "noise", "own"]] = "autograd"
    # Names of the parts of the value, along its first axis. A loss, which is one number, has none.
    outputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, interface: Interface) -> None:
        self.interface = interface

    @classmethod
    @abstractmethod
    def offers(cls, tree: Tree) -> dict[str, Callable[[], Interface]]:
        """Return a reader for each target's name. One that cannot be checked at this revision raises, and says why."""

    @abstractmethod
    def bind(self, function: Any, modules: Modules, arguments: Arguments | None) -> tuple[Call, Takes]:
        """Return how to call `function`, which is upstream's own if `arguments` is None."""

    @abstractmethod
    def unpack(self, returned: Any) -> Returned:
        """Take a result apart, or raise `BadReturn`."""

    def seeded_cases(self, seed: int, dtypes: Sequence[str]) -> Iterator[Case]:
        return losses.seeded_cases(self.interface, seed, dtypes)

    def fixed_cases(self, dtypes: Sequence[str]) -> Iterator[Case]:
        """Yield the exact edges, the long cases and the hazard probes, which need no seed."""
        return losses.fixed_cases(self.interface, dtypes)

    def token_case(self, columns: Mapping[str, Array], dtype: str, regime: str) -> Case:
        """Return a case whose tokens have these values, by field name."""
        return losses.token_case(self.interface, columns, dtype, regime)

    def through_trainer(self, call: Callable[[Inputs], Any], sequences: Sequence[Inputs], modules: Modules) -> Returned:
        """Run a packed case through the trainer's own code."""
        raise NotImplementedError

    def advisories(self) -> Iterator[tuple[Case, str]]:
        """Yield cases for what only some runs do, each with the warning that a mismatch on it draws."""
        return iter(())

    def stand_ins(self) -> dict[str, dict[str, Any]]:
        """Return, by module, the names that an adapter may import when there is no live upstream."""
        return {}

    def ignored(self, case: Case, value: Array) -> Array | None:
        """Return where upstream's value means nothing, and is not compared."""
        return None

    def own_conditioning(self, case: Case, observation: Observation, cotangent: Array) -> Expectation:
        raise NotImplementedError

    @classmethod
    def entry(cls, tree: Tree) -> Module:
        module = find_module(tree, cls.project.module)
        if module is None:
            raise ParityError(
                f"it has no module {cls.project.module}. Is it really {cls.project.name}? --target names the project."
            )
        return module


@dataclass(frozen=True)
class Signature:
    """An adapter's parameters that can be given by name, in order, and whether it takes `**kwargs` too."""

    named: Mapping[str, inspect.Parameter]
    takes_all: bool

    @classmethod
    def of(cls, function: Any) -> Signature:
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError):
            return cls({}, takes_all=True)
        named = {item.name: item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
        return cls(named, any(item.kind is item.VAR_KEYWORD for item in parameters))

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: item.default for name, item in self.named.items() if item.default is not item.empty}


def unknown_option(name: str, known: Iterable[str]) -> ParityError:
    return ParityError(f"Neither upstream nor the adapter has an option {name!r}. {suggest(name, known)}")


def left_at_defaults(names: Sequence[str]) -> tuple[str, ...]:
    """Return what the report says of the adapter's own parameters that no case sets."""
    return (f"{', '.join(names)} (the adapter's own; left at its defaults)",) if names else ()


def unchanged(config: Any, call: Callable[[], Any]) -> Any:
    """Make a call, and refuse one that edits its config object."""
    before = {name: dict(value) if type(value) is dict else value for name, value in vars(config).items()}
    result = call()
    for name in (name for name, value in before.items() if vars(config).get(name) != value):
        raise BadReturn(f"changes config.{name}, which the trainer shares between calls")
    return result


def describe(returned: Any) -> str:
    return "None" if returned is None else f"a {type(returned).__name__}"


def is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad") and hasattr(value, "dim")
