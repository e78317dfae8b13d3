"""parity from Python, for a test that asserts it in one line."""

from __future__ import annotations

import inspect
import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity_cli.checking.run import as_vets, run_checks
from parity_cli.notices import with_notices
from parity_cli.reports import json, terminal
from parity_cli.reports.model import Report
from parity_cli.settings import from_flags, load_settings
from parity_stubs.errors import ParityError


@dataclass(frozen=True)
class Result:
    """`data` is what `--json` writes, and `text` is what the command prints."""

    verdict: str
    data: dict[str, Any] = field(repr=False)
    text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "pass"


def check(adapter: str | Callable[..., Any] | None = None, **settings: Any) -> Result:
    """Run `parity check`. Keywords are the settings of `[tool.parity]`, such as `upstream_rev`, and beat those.

    `adapter` and `reference` are specs, or functions at the top level of a module.
    Raises `ParityError` if nothing can be said.
    """
    return _run("check", adapter, settings)


def vet(adapter: str | Callable[..., Any] | None = None, **settings: Any) -> Result:
    """Run `parity vet`, as `check` runs `parity check`. The result is true if it passes."""
    return _run("vet", adapter, settings)


def port(source: str, destination: str, **settings: Any) -> Result:
    """Run `parity port` from one TARGET@SOURCE to another. `set` holds the first one's options.

    `data["settings"]` of the result holds the second one's.
    """
    from parity_cli.porting.run import run_port

    given = {name: _plain(value) for name, value in settings.items()}
    is_verbose = given.pop("verbose", False)
    return _result(with_notices(lambda: run_port(source, destination, from_flags(given))), is_verbose)


def _run(command: str, adapter: str | Callable[..., Any] | None, settings: dict[str, Any]) -> Result:
    if "parity_harness.sides.server" in sys.modules:  # each worker would start another, without end
        raise ParityError(
            "The adapter's file runs a check as it is imported. Put that call in a test, or under "
            '`if __name__ == "__main__":`.'
        )
    given = {name: _plain(value) for name, value in settings.items()}
    given |= {name: [given[name]] for name in ("batch", "dtype") if isinstance(given.get(name), str)}
    repo, only = given.pop("upstream_repo", None), given.pop("only", None)
    specs = {"adapter": _spec(adapter), "reference": _spec(given.get("reference"))}
    is_verbose = given.pop("verbose", False)

    def run() -> Report:
        checks = load_settings(given | specs, only)
        return run_checks(as_vets(checks, specs) if command == "vet" else checks, repo, command=command)

    return _result(with_notices(run), is_verbose)


def _result(report: Report, is_verbose: bool) -> Result:
    if report.error is not None:
        raise ParityError(report.error)
    text = io.StringIO()
    terminal.show(report.in_full() if is_verbose else report, text)
    return Result(report.verdict, json.as_dict(report), text.getvalue())


def assert_parity(adapter: str | Callable[..., Any] | None = None, **settings: Any) -> Result:
    """As `check`, and raise `AssertionError` with the whole report unless it passes."""
    __tracebackhide__ = True
    result = check(adapter, **settings)
    if not result:
        raise AssertionError(f"\n{result.text}")
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _spec(adapter: str | Callable[..., Any] | None) -> str | None:
    """The adapter is loaded afresh in the worker, so a function stands for the name that it has in its file."""
    if adapter is None or isinstance(adapter, str):
        return adapter
    module = inspect.getmodule(adapter)
    file = getattr(module, "__file__", None)
    names = [name for name, value in vars(module).items() if value is adapter] if file else []
    if not names:
        raise ParityError(f"{adapter!r} is not at the top level of a module's file. Pass a spec: 'file.py:name'.")
    return f"{file}:{names[0]}"
