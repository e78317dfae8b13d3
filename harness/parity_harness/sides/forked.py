"""The command's handle on a function, which runs in a process of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from parity_harness.model.case import Array, Case, Expectation, Observation
from parity_harness.model.function import Binding, CodeNames, Description, Function, Loaded, Machine
from parity_harness.model.interface import Interface
from parity_harness.model.request import Runtime
from parity_harness.model.trace import Alteration, Site, Trace, Ways
from parity_harness.relations.base import Invariance
from parity_harness.sides.base import Call, Worker
from parity_harness.sides.memory import digest
from parity_harness.sides.processes import Launcher, Process
from parity_stubs.tree import Snapshot


class ForkedSide:
    """Starts loading as it is made. `describe` and then `bind` make it ready for cases.

    `who` is what errors call it. One answer may take `patience` seconds, and then TimeoutError is raised.
    """

    is_live = True

    def __init__(
        self, worker: Worker, function: Function, runtime: Runtime, who: str, patience: float | None = None
    ) -> None:
        self.worker = worker
        self.function = function
        self.runtime = runtime
        self.who = who
        self._surroundings: tuple[Interface | None, Interface | None] = (None, None)
        self._binding: Binding | None = None
        self._launcher = Launcher(worker, function, runtime, who, patience)
        self._owns_launcher = True
        self._process: Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        if self._owns_launcher:
            self._launcher.close()

    def describe(self, target: Interface | None = None, reference: Interface | None = None) -> Description:
        """`target` is the trainer's function that this one would stand in for, and `reference` the other side."""
        self._surroundings = target, reference
        description: Description = self.ask("describe", target, reference)
        if description.was_called:  # its first call must be the sweep's
            self.restart()
        return description

    def bind(self, binding: Binding) -> None:
        self._binding = binding
        self.start("bind", binding, *self._surroundings)

    def restart(self) -> None:
        """Forget every call so far."""
        self._stop()
        if self._binding:
            self.bind(self._binding)

    def fresh(self) -> ForkedSide:
        """Return another process, bound as this one is, in which nothing has been called yet."""
        other = copy.copy(self)
        other._owns_launcher = False
        other._process = None
        if self._binding:
            other.bind(self._binding)
        return other

    def loaded(self) -> Loaded:
        return self.ask("loaded")  # type: ignore[no-any-return]

    def code_names(self) -> CodeNames:
        return self.ask("code_names")  # type: ignore[no-any-return]

    def machine(self) -> Machine:
        return self.ask("machine")  # type: ignore[no-any-return]

    def start_observing(self, calls: Sequence[Call]) -> Callable[[], list[Observation]]:
        return self.start("observe", calls)

    def observe(
        self, case: Case, invariance: Invariance | None = None, alteration: Alteration | None = None
    ) -> Observation:
        return self.ask("observe", [(case, invariance)], alteration)[0]  # type: ignore[no-any-return]

    def start_expecting(self, cases: Sequence[Case]) -> Callable[[], list[Expectation]]:
        memory = self.worker.memory
        if memory is None or not self.function.is_upstream:
            return self.start("expect", cases)
        return memory.recall((self._identity, self._binding, cases), lambda: self.start("expect", cases))

    @cached_property
    def _identity(self) -> bytes:
        """Return a digest of upstream's source, and of how it is run."""
        files = self.function.upstream.files if self.function.upstream else None
        assert isinstance(files, Snapshot)
        return digest((files.contents, replace(self.function, upstream=None), self.runtime))

    def expect(self, case: Case, alteration: Alteration | None = None) -> Expectation:
        return self.ask("expect", [case], alteration)[0]  # type: ignore[no-any-return]

    def refine(self, case: Case, known: Expectation) -> Expectation:
        return self.ask("refine", case, known)  # type: ignore[no-any-return]

    def widen(self, case: Case, known: Expectation) -> Expectation:
        return self.ask("widen", case, known)  # type: ignore[no-any-return]

    def trace(self, case: Case, *, read_code: bool = False) -> Trace:
        return self.ask("trace", case, read_code)  # type: ignore[no-any-return]

    def ways(self, cases: Sequence[Case]) -> list[dict[Site, Ways]]:
        """Return which ways each decision went on each case."""
        return self.ask("ways", cases)  # type: ignore[no-any-return]

    def near_thresholds(self, case: Case, eps: float, dtype: str) -> Array:
        return self.ask("near_thresholds", case, eps, dtype)

    def uses_float32(self, case: Case) -> bool:
        return bool(self.ask("uses_float32", case))

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of `sides.server.Server` in the side's process."""
        return self.start(method, *args)()

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        self._process = self._process or self._launcher.take()
        return self._process.start(method, *args)

    def _stop(self) -> None:
        if self._process:
            self._process.stop()
            self._process = None
