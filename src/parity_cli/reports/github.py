"""The report on GitHub Actions: annotations, and a step summary."""

import os
from collections.abc import Iterator
from pathlib import Path

from parity_cli.reports import markdown
from parity_cli.reports.model import Message, Report
from parity_cli.reports.plain import message_text
from parity_cli.reports.safe_text import visible

# GitHub shows ten annotations for each level, and drops a step's whole summary past 1 MiB.
MAX_ANNOTATIONS = 10
MAX_SUMMARY_BYTES = 1 << 20
_CUT = b"\n\nThe rest is cut, to fit GitHub's limit. The job's log has it all.\n"


def annotations(report: Report) -> Iterator[str]:
    """Yield the workflow commands."""
    errors = [Message(report.error)] if report.error is not None else []
    for level, messages in (("error", [*errors, *report.findings]), ("warning", report.warnings)):
        for message in messages[:MAX_ANNOTATIONS]:
            file = _in_workspace(message.file)
            properties = {"file": file, "line": file and message.line, "title": f"parity {report.command}"}
            listed = ",".join(f"{key}={_property(visible(str(value)))}" for key, value in properties.items() if value)
            yield f"::{level} {listed}::{_data(message_text(message))}"


def append_summary(report: Report, path: Path) -> None:
    """Add the report to the step summary, within the room that is left there."""
    text = markdown.render(report).encode("utf-8") + b"\n"
    with path.open("ab") as file:
        room = MAX_SUMMARY_BYTES - file.tell()
        if len(text) <= room:
            file.write(text)
        elif room >= len(_CUT):
            file.write(text[: room - len(_CUT)].rpartition(b"\n")[0] + _CUT)


def _in_workspace(file: str | None) -> str | None:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    if file is None or not (path := Path(file).resolve()).is_relative_to(workspace):
        return None
    return path.relative_to(workspace).as_posix()


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
