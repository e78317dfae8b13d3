"""The candidate's own process: loads it, then answers the worker's questions about it."""

from __future__ import annotations

import io
import os
import resource
import sys
import traceback
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch

from parity_harness.case import Case, Observation
from parity_harness.channel import Channel
from parity_harness.decision import Site, Trace
from parity_harness.interface import Interface
from parity_harness.request import AdapterRequest, Live, Runtime
from parity_harness.sides.adapter import load_adapter, own_place
from parity_harness.sides.device import open_device, uses_tf32
from parity_harness.sides.side import Side
from parity_harness.sides.upstream import load_upstream
from parity_harness.targets import target_for
from parity_harness.targets.base import Takes
from parity_stubs.errors import ParityError
from parity_stubs.loader import PRIVATE_PREFIX
from parity_stubs.tree import Tree


@dataclass(frozen=True)
class Load:
    """What to load: the user's adapter, or a second upstream. `tree` is what the adapter may import."""

    what: AdapterRequest | Live
    interface: Interface
    tree: Tree | None
    runtime: Runtime


@dataclass(frozen=True)
class Loaded:
    file: str
    line: int | None
    hashes: dict[str, str]
    takes: Takes = field(default_factory=Takes)
    compiles: bool = False


class Server:
    def load(self, load: Load) -> Loaded:
        device = open_device(load.runtime.device)
        if isinstance(load.what, Live):
            self.side, package = load_upstream(load.what, device)
            return Loaded(load.what.origin.revision, None, package.hashes, Takes(defaults=load.what.interface.defaults))
        if device.type == "cpu":
            _limit_memory(load.runtime.memory_limit)
        compiled = _run_eagerly()
        sys.breakpointhook, sys.stdin = _nobody_there, _NoKeyboard()
        target = target_for(load.interface)
        function, modules, file, hashes = load_adapter(load.what, target, load.tree)
        compiles = any(not str(getattr(item, "__module__", "")).startswith(PRIVATE_PREFIX) for item in compiled)
        call, takes = target.bind(function, modules, load.what.arguments)
        self.side = Side(target, call, modules, device, hashes)
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code and code.co_filename in hashes else (file, None)
        return Loaded(file, line, dict(hashes), takes, compiles)

    def observe(self, calls: Sequence[tuple[Case, str]], disabled: Collection[Site] = ()) -> list[Observation]:
        observations = [self.side.observe(case, transform, disabled) for case, transform in calls]
        if uses_tf32(self.side.device):
            raise ParityError("The adapter switched TF32 on. Every contract needs it off: remove that line to check.")
        return observations

    def trace(self, case: Case) -> Trace:
        return self.side.trace(case)

    def lines_run(self, cases: Sequence[Case]) -> set[tuple[str, int]]:
        """Return the lines of the adapter's own files that these cases reach."""
        lines = set()

        def note(frame: FrameType, event: str, arg: Any) -> Any:
            if frame.f_code.co_filename not in self.side.files:
                return None
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return note

        sys.settrace(note)
        try:
            self.observe([(case, "") for case in cases])
        finally:
            sys.settrace(None)
        return lines


def serve(channel: Channel) -> None:
    server, pid = Server(), os.getpid()
    os.register_at_fork(after_in_child=channel.close)  # or the adapter's children would hide its death from the worker
    with suppress(EOFError):
        while True:
            method, args = channel.receive()
            try:
                answer = getattr(server, method)(*args)
            except ParityError as error:
                answer = error
            except BaseException as error:
                what = f"sys.exit({error.code!r})" if isinstance(error, SystemExit) else repr(error)
                answer = ParityError(f"The adapter ended the run with {what}, so nothing was compared.")
            if os.getpid() != pid:  # the adapter forked, and its child has come back here
                return
            with suppress(Exception):
                sys.stdout.flush()
            channel.send(answer)


def _run_eagerly() -> list[Any]:
    """Replace the compilers, whose code cannot be traced. Return the list in which what they are given collects."""
    given: list[Any] = []

    def note(function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if function is None:
            return note
        given.append(function)
        return function

    torch.compile = torch.jit.script = note  # type: ignore[assignment]
    return given


def _limit_memory(gibibytes: float) -> None:
    """Bound what the adapter can allocate beyond what torch already holds. Only Linux can tell that, and enforce it."""
    with suppress(OSError, ValueError):
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        limit = held + int(gibibytes * 2**30)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _nobody_there(*args: Any, **kwargs: Any) -> NoReturn:
    place = own_place(traceback.extract_stack())
    raise ParityError(f"The adapter waits for a person, in breakpoint(), pdb or input(){place}. Remove that call.")


class _NoKeyboard(io.StringIO):
    read = readline = _nobody_there
