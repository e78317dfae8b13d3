"""parity from Python, for a test that asserts it in one line."""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity_cli.checking.run import run_checks
from parity_cli.reports import json, terminal
from parity_cli.settings import load_settings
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

    `adapter` is a spec, or a function at the top level of a module. Raises `ParityError` if nothing can be said.
    """
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    repo, only = given.pop("upstream_repo", None), given.pop("only", None)
    report = run_checks(load_settings({**given, "adapter": _spec(adapter)}, only), repo)
    if report.error is not None:
        raise ParityError(report.error)
    text = io.StringIO()
    terminal.show(report, text)
    return Result(report.verdict, json.as_dict(report), text.getvalue())


def assert_parity(adapter: str | Callable[..., Any] | None = None, **settings: Any) -> Result:
    """As `check`, and raise `AssertionError` with the whole report unless it passes."""
    __tracebackhide__ = True
    result = check(adapter, **settings)
    if not result:
        raise AssertionError(f"\n{result.text}")
    return result


def _spec(adapter: str | Callable[..., Any] | None) -> str | None:
    """The adapter is loaded afresh in the worker, so a function stands for the name that it has in its file."""
    if adapter is None or isinstance(adapter, str):
        return adapter
    module = inspect.getmodule(adapter)
    names = [name for name, value in vars(module).items() if value is adapter] if module else []
    if not names or not getattr(module, "__file__", None):
        raise ParityError(f"{adapter!r} is not at the top level of a module. Give it a name there, or pass a spec.")
    return f"{module.__file__}:{names[0]}"  # type: ignore[union-attr]
