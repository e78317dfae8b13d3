"""Watches the side's own Python code for whatever could make a call depend on more than its arguments."""

from __future__ import annotations

import dis
import inspect
import itertools
import math
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from parity_harness.search.proof.tracer.builtins import FACTORIES, METHODS, SHADOWS
from parity_harness.search.proof.tracer.numbers import MATH
from parity_harness.search.proof.tracer.run import Run
from parity_harness.search.proof.tracer.state import OUTSIDE, Snapshot, is_pure
from parity_harness.search.proof.tracer.tensors import Symbolic
from parity_harness.trainers import PROJECTS

# These tell a symbol from a real number or tensor, or reach outside the call.
_BUILTINS = ("type", "id", "hash", "open", "eval", "exec", "globals", "__import__")
_DEVICE = re.compile(r"(cpu|cuda|mps|npu|xpu)(:\d*)?")
# Python's own protocols raise these, and checkpointing one of its own.
# Any other error that is caught may have been the tracer's doing.
_ROUTINE = (AttributeError, KeyError, StopIteration, GeneratorExit, ImportError)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_MISSING = object()

Namespace = dict[str, Any]


class Watch:
    """`root` is the function, or the object that is called."""

    def __init__(self, run: Run, root: Any) -> None:
        self.run = run
        self.keywords: set[str] = set()
        # Doubts about an error that the call caught, and about what it left changed.
        self.caught: str | None = None
        self.kept: str | None = None
        self._risks: dict[CodeType, dict[int, str]] = {}
        self._globals: dict[tuple[int, str], tuple[Namespace, Snapshot]] = {}
        self._objects: list[tuple[Any, Snapshot]] = []
        self._shadowed: list[tuple[Namespace, str]] = []
        self._is_loading = False
        self._keep(root)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, lent in ((math, MATH), (torch, FACTORIES), (Symbolic, METHODS)):
                for name, function in lent.items():
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, function)
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield
            if sys.gettrace() != self._on_call:  # Python drops a watcher that raises
                self.kept = "it could not be watched to its end"
        for namespace, name in self._shadowed:
            del namespace[name]
        for (_, name), (namespace, before) in self._globals.items():
            if before != self._snapshot(namespace.get(name, _MISSING)):
                self.kept = f"it keeps something in {name} from one call to the next"
        self._compare_objects()

    def after_forward(self) -> None:
        """Take what the convention has changed since the function returned as no doing of the function's."""
        with self.run.unwatched(), torch._C.DisableTorchFunction():
            self._objects = [(value, self._snapshot(value)) for value, _ in self._objects]

    def _compare_objects(self) -> None:
        with torch._C.DisableTorchFunction():
            if any(before != self._snapshot(value) for value, before in self._objects):
                self.kept = self.kept or "it keeps something from one call to the next"

    def sees_lengths(self, frame: FrameType) -> bool:
        return not frame.f_globals.get("__name__", "").startswith(("torch.", f"{__package__}.paths"))

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if not self.run.is_own(frame):
            if "/parity_harness/trainers/" in code.co_filename and not self._is_loading:
                self._shadow(frame, [name for name in SHADOWS if _calls(code, name)])
            return None
        if code.co_name == "<module>" or self._is_loading:
            return None if self._is_loading else self._loading(frame)
        with torch._C.DisableTorchFunction():
            if code.co_name not in _CONSTRUCTORS and not self._is_nested(frame):
                self._keep_arguments(frame)
            if code not in self._risks:
                self._risks[code] = self._enter(frame)
        frame.f_trace_lines = bool(self._risks[code])
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line" and (risk := self._risks[frame.f_code].get(frame.f_lineno)):
            self.run.suspect(risk, frame)
        if event == "return" and not self._is_nested(frame):
            self._compare_objects()
        if event == "exception" and not issubclass(arg[0], _ROUTINE) and arg[0].__module__ != "torch.utils.checkpoint":
            self.caught = self.caught or self.run.placed(f"it catches a {arg[0].__name__}", frame)
        return self._on_event

    def _loading(self, frame: FrameType) -> Any:
        """A statement at the top of a module may run only now. What it defines is no change of state."""

        def on_event(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "return":
                self._is_loading = False
                for name in _stored(frame.f_code):
                    self._globals.pop((id(frame.f_globals), name), None)
                    with torch._C.DisableTorchFunction():
                        self._keep_global(frame.f_globals, name)
                self._risks.clear()
                for outer in self._own_frames(frame.f_back):
                    with torch._C.DisableTorchFunction():
                        self._risks[outer.f_code] = self._enter(outer)
                    outer.f_trace_lines = True
                    if risk := self._risks[outer.f_code].get(outer.f_lineno):
                        self.run.suspect(risk, outer)
            return on_event

        self._is_loading = True
        return on_event

    def _enter(self, frame: FrameType) -> dict[int, str]:
        """Take note of what a function can reach. Return the lines that must not run, each with the reason."""
        code, namespace = frame.f_code, frame.f_globals
        # Any name or string in the code may be that of a variable in one of its modules, or be made one in a library.
        names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
        for other in _namespaces(self.run.files):
            for name in other.keys() & names:
                self._keep_global(other, name)
        modules = [namespace[name] for name in code.co_names if isinstance(namespace.get(name), ModuleType)]
        assigned = [value for _, opname, value in _instructions(code) if opname == "STORE_ATTR"]
        for module, name in itertools.product(modules, names if "setattr" in names else assigned):
            self._keep_variable(vars(module), name)
        self._shadow(frame, [name for name in SHADOWS if _calls(code, name)])
        risks = {}
        for line, opname, value in _instructions(code):
            if risk := self._risk(opname, value, namespace):
                risks[line] = risk
        return risks

    def _risk(self, opname: str, value: Any, namespace: Namespace) -> str | None:
        if opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):  # it may not exist yet
            self._keep_variable(namespace, value)
            return None
        if _names_a_device(value if opname == "LOAD_CONST" else namespace.get(value)):
            return "it names a device"
        if opname == "LOAD_CONST":
            return None
        outside = None
        if opname == "IMPORT_NAME":
            is_own = any(
                value.partition(".")[0] in other["__name__"].split(".") for other in _namespaces(self.run.files)
            )
            is_trainers = value.partition(".")[0] in (project.package for project in PROJECTS.values())
            outside = None if is_own or is_trainers or is_pure(value) or not value else value
        elif opname == "LOAD_GLOBAL":
            is_builtin = value in _BUILTINS and value not in namespace
            outside = f"{value}()" if is_builtin else self._keep_global(namespace, value).outside
        elif OUTSIDE.fullmatch(value):
            outside = value
        else:  # it may be a name in another of its modules
            held = (self._keep_global(other, value) for other in _namespaces(self.run.files) if value in other)
            outside = next((snapshot.outside for snapshot in held if snapshot.outside), None)
        return f"it uses {outside}, which may depend on more than the arguments" if outside else None

    def _keep_global(self, namespace: Namespace, name: str) -> Snapshot:
        """A name that is missing is a builtin, or will be defined as it is first used."""
        value = namespace.get(name, _MISSING)
        is_defined = value is not _MISSING and value is not SHADOWS.get(name)
        return self._keep_variable(namespace, name) if is_defined else self._snapshot(None)

    def _keep_variable(self, namespace: Namespace, name: str) -> Snapshot:
        key = id(namespace), name
        if key not in self._globals:
            self._globals[key] = namespace, self._snapshot(namespace.get(name, _MISSING))
        return self._globals[key][1]

    def _keep_arguments(self, frame: FrameType) -> None:
        arguments = inspect.getargvalues(frame)
        rest = arguments.locals.get(arguments.keywords, {}) if arguments.keywords else {}
        self.keywords.update(rest)
        named = [arguments.locals.get(name) for name in (*arguments.args, arguments.varargs) if name]
        for value in (*named, *rest.values()):
            self._keep(value)

    def _keep(self, value: Any) -> None:
        snapshot = self._snapshot(value)
        self._objects.append((value, snapshot))
        if snapshot.outside:
            self.run.suspect(f"it holds {snapshot.outside}, which may depend on more than the arguments")

    def _snapshot(self, value: Any) -> Snapshot:
        return Snapshot(value, self.run.files)

    def _shadow(self, frame: FrameType, names: Collection[str]) -> None:
        for name in names:
            if name not in frame.f_globals:
                frame.f_globals[name] = SHADOWS[name]
                self._shadowed.append((frame.f_globals, name))

    def _is_nested(self, frame: FrameType) -> bool:
        return any(self._own_frames(frame.f_back))

    def _own_frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame:
            if self.run.is_own(frame):
                yield frame
            frame = frame.f_back


def _namespaces(files: Collection[str]) -> list[Namespace]:
    return _namespaces_among(tuple(files), len(sys.modules))


@cache
def _namespaces_among(files: tuple[str, ...], modules: int) -> list[Namespace]:
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return [namespace for namespace in namespaces if namespace.get("__file__") in files]


@cache
def _instructions(code: CodeType) -> list[tuple[int, str, Any]]:
    """Return the line, the name and the operand of each instruction that has a name or a constant."""
    found = []
    for item in dis.get_instructions(code):
        if (item.opcode in dis.hasname or item.opname == "LOAD_CONST") and item.positions and item.positions.lineno:
            found.append((item.positions.lineno, item.opname, item.argval))
    return found


@cache
def _calls(code: CodeType, name: str) -> bool:
    return any((opname, value) == ("LOAD_GLOBAL", name) for _, opname, value in _instructions(code))


def _stored(code: CodeType) -> list[str]:
    return [value for _, opname, value in _instructions(code) if opname == "STORE_NAME"]


def _names_a_device(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_names_a_device, value))
    return isinstance(value, torch.device) or (isinstance(value, str) and bool(_DEVICE.fullmatch(value)))
