"""What every command with a verdict shares: the report flags, error handling and the exit code."""

import itertools
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from parity_cli.reports.model import Report
from parity_cli.reports.safe_text import redact
from parity_stubs.errors import ParityError

_FORMATS = {
    "json": "Write the result as JSON; '-' is stdout.",
    "junit": "Write the result as JUnit XML.",
    "markdown": "Write the result as Markdown.",
    "html": "Write the result as one self-contained page.",
}


class VerdictCommand(click.Command):
    """A command whose callback returns a `Report`, or raises `ParityError`.

    `error_data` holds the command's fixed JSON fields as they stand when nothing could be compared.
    The callback can see which reports were asked for in `click.get_current_context().params`.
    """

    def __init__(self, *args: Any, error_data: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.error_data = error_data or {}
        self.params.append(click.Option(["--strict"], is_flag=True, help="Fail on warnings too."))
        self.params += [click.Option([f"--{name}"], metavar="FILE", help=text) for name, text in _FORMATS.items()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        original = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            message = f"{error.format_message()} See '{ctx.command_path} --help'."
            ctx.exit(self._publish(self._error(message), _asked_for(original)))

    def invoke(self, ctx: click.Context) -> int:
        own = {name: value for name, value in ctx.params.items() if name not in {"strict", *_FORMATS}}
        files = {name: ctx.params[name] for name in _FORMATS if ctx.params[name]}
        run: Callable[..., Report] = self.callback  # type: ignore[assignment]
        try:
            report = run(**own)
        except KeyboardInterrupt:
            self._publish(self._error("Interrupted."), files)  # no earlier run's PASS may stay in those files
            return 130
        except Exception as error:
            report = self._error(describe(error))
        return self._publish(replace(report, strict=report.strict or ctx.params["strict"]), files)

    def _error(self, message: str) -> Report:
        return Report(self.name or "", error=message, data=self.error_data)

    def _publish(self, report: Report, files: Mapping[str, str]) -> int:
        from parity_cli.reports.publish import publish

        return publish(report, files).exit_code


def describe(error: Exception) -> str:
    """Return the message for an error. `PARITY_DEBUG=1` adds the traceback of an unexpected one."""
    if isinstance(error, ParityError):
        return redact(str(error))
    if isinstance(error, click.ClickException):
        return redact(error.format_message())
    if isinstance(error, OSError) and error.filename:
        return redact(f"{Path(os.fsdecode(error.filename))}: {error.strerror}.")
    if os.environ.get("PARITY_DEBUG"):
        traceback.print_exception(error)
    return redact(f"parity itself failed ({type(error).__name__}: {error}). PARITY_DEBUG=1 shows where.")


def _asked_for(args: list[str]) -> dict[str, str]:
    """Find the report flags on a command line that click has refused."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    return {
        flag[2:]: value
        for flag, value in itertools.pairwise(words)
        if flag.startswith("--") and flag[2:] in _FORMATS and not value.startswith("--")
    }
