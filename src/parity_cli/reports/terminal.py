"""The report as a person reads it in a terminal."""

import errno
import os
from collections.abc import Sequence
from textwrap import indent
from typing import TextIO

from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text as Styled

from parity_cli.reports.model import Block, Facts, Report, Table, Text
from parity_cli.reports.safe_text import hanging, log_safe

_COLOURS = {"pass": "bold green", "fail": "bold red", "error": "bold red"}
# Wide enough that rich never folds a line: paths and commands must survive a copy, and gates grep the output.
_WIDTH = 100_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit 1, which reads as a mismatch."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def show(report: Report, stream: TextIO) -> None:
    """Print the whole report; its last line is `RESULT: ...`."""
    console = _Console(file=stream, width=_WIDTH, highlight=False, markup=False, emoji=False)
    if report.title:
        _line(console, hanging(report.title), "bold")
        console.print()
    for finding in report.findings:
        _line(console, indent(finding.message, "  "), "red")
        _blocks(console, finding.blocks, gap=False)
        console.print()
    for warning in report.warnings:
        _line(console, hanging(f"Warning: {warning.message}"), "yellow")
        _blocks(console, warning.blocks, gap=False)
    if report.strict and report.warnings:
        _line(console, "--strict makes the warnings fail.", "red")
    if report.warnings:
        console.print()
    _blocks(console, report.blocks, gap=True)
    if report.summary:
        _line(console, report.summary)
    _line(console, f"RESULT: {report.verdict.upper()}", _COLOURS[report.verdict])


def _line(console: Console, text: str, style: str = "") -> None:
    console.print(Styled(log_safe(text), style), soft_wrap=True)


def _blocks(console: Console, blocks: Sequence[Block], *, gap: bool) -> None:
    """Print the blocks, each followed by a blank line if `gap`. Otherwise only a table is set off from the rest."""
    for number, block in enumerate(blocks, 1):
        match block:
            case Text():
                _line(console, indent(block.text, "  "))
            case Facts():
                _line(console, indent("\n".join(f"{label}: {value}" for label, value in block.rows), "  "))
            case Table():
                if block.title:
                    _line(console, indent(block.title, "  "))
                laid_out = console.render_lines(_grid(block), pad=False)
                rows = "\n".join("".join(part.text for part in row).rstrip() for row in laid_out)
                if not gap:
                    console.print()
                _line(console, indent(rows, "    "))
            case _:
                continue
        if gap or (isinstance(block, Table) and number < len(blocks)):
            console.print()


def _grid(table: Table) -> Grid:
    grid = Grid(box=None, padding=(0, 3, 0, 0), pad_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(Styled(log_safe(name)), justify="left" if column < table.labels else "right", no_wrap=True)
    for row in table.rows:
        grid.add_row(*(Styled(log_safe(cell)) for cell in row))
    return grid
