"""What every command with a verdict shares: the report flags, error handling and the exit code."""

import errno
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from parity_cli.reports.destinations import FORMATS, asked_for, refusals
from parity_cli.reports.model import Report
from parity_cli.reports.safe_text import redact
from parity_stubs.errors import ParityError


class VerdictCommand(click.Command):
    """A command whose callback returns a `Report`, or raises `ParityError`.

    `error_data` holds the command's fixed JSON fields as they stand when nothing could be compared.
    The callback can see which reports were asked for in `click.get_current_context().params`.
    """

    def __init__(self, *args: Any, error_data: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.error_data = error_data or {}
        self.params.append(click.Option(["--strict"], is_flag=True, help="Fail on warnings too."))
        self.params += [click.Option([f"--{name}"], metavar="FILE", help=text) for name, text in FORMATS.items()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        original = list(args)
        files = asked_for(original)
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError as error:
            rest, problems = [], [f"{error.format_message()} See '{ctx.command_path} --help'."]
            file_is_missing = isinstance(error, click.MissingParameter)
        else:
            problems, file_is_missing = [], False
        json_files = sum(arg.lower().endswith(".json") for arg in original)
        refused = refusals(files, reads_json=file_is_missing or json_files > 1)
        if problems or refused:
            report = self._error(" ".join([*refused.values(), *problems]))
            ctx.exit(self._publish(report, {name: path for name, path in files.items() if name not in refused}))
        return rest

    def invoke(self, ctx: click.Context) -> int:
        own = {name: value for name, value in ctx.params.items() if name not in {"strict", *FORMATS}}
        files = {name: ctx.params[name] for name in FORMATS if ctx.params[name]}
        run: Callable[..., Report] = self.callback  # type: ignore[assignment]
        # Whatever goes wrong, while reporting too, is published: no PASS may stay in those files.
        try:
            report = run(**own)
            return self._publish(replace(report, strict=report.strict or ctx.params["strict"]), files)
        except (KeyboardInterrupt, click.Abort):
            self._publish(self._error("Interrupted."), files)
            return 130
        except (Exception, SystemExit) as error:
            return self._publish(self._error(describe(error)), files)

    def _error(self, message: str) -> Report:
        return Report(self.name or "", error=message, data=self.error_data)

    def _publish(self, report: Report, files: Mapping[str, str]) -> int:
        from parity_cli.reports.publish import publish

        return publish(report, files).exit_code


def describe(error: BaseException) -> str:
    """Return the message for an error. `PARITY_DEBUG=1` adds the traceback of an unexpected one."""
    if isinstance(error, ParityError):
        return redact(str(error))
    if isinstance(error, click.ClickException):
        return redact(error.format_message())
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
        return redact(f"{Path(os.fsdecode(error.filename))}: {error.strerror}.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
        return f"Cannot write: {error.strerror}."
    if os.environ.get("PARITY_DEBUG"):
        traceback.print_exception(error)
    return redact(f"parity itself failed ({type(error).__name__}: {error}). PARITY_DEBUG=1 shows where.")
