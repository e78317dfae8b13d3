"""The report as GitHub-flavoured Markdown."""

import html
import re
from collections.abc import Iterator, Sequence

from parity_cli.reports.model import Block, Facts, Report, Table, Text
from parity_cli.reports.safe_text import visible

# An underscore inside a word, as in kl_tau, is no markup. "@" mentions, and ":" starts links and emoji.
_MARKUP = re.compile(r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|^[-+=]|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?!\S)")


def render(report: Report) -> str:
    parts = [f"## parity {report.command}: {report.verdict.upper()}", _escape(report.title)]
    if report.error is not None:
        parts.append(f"**Error:** {_escape(report.error)}")
    for number, finding in enumerate(report.findings, 1):
        parts += [f"### Finding {number}", _escape(finding.message), *_blocks(finding.blocks)]
    if report.findings and (report.blocks or report.details):
        parts.append("### Details")
    parts += _blocks([*report.blocks, *report.details])
    for warning in report.warnings:
        parts += [f"**Warning:** {_escape(warning.message)}", *_blocks(warning.blocks)]
    if report.strict and report.warnings:
        parts.append("`--strict` makes the warnings fail.")
    parts.append(_escape(report.summary))
    return "\n\n".join(filter(None, parts)) + "\n"


def _escape(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], html.escape(visible(text).strip(), quote=False))
    return _LIST_NUMBER.sub(r"\1\\\2", escaped).replace("\n", "<br>")


def _blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Text():
                yield _escape(block.text)
            case Facts():
                yield "\n".join(f"- **{_escape(label)}:** {_escape(value)}" for label, value in block.rows)
            case Table():
                yield _escape(block.title)
                rule = ["---" if column < block.labels else "---:" for column in range(len(block.header))]
                rows = [map(_escape, block.header), rule, *(map(_escape, row) for row in block.rows)]
                yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
