"""Which lines of a side's own functions have run."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any


class LineCoverage:
    """Counts while it is entered. A function stops being watched once all of its lines have run."""

    def __init__(self, files: Collection[str]) -> None:
        self._files = files
        self._missing: dict[CodeType, set[int]] = {}

    def __enter__(self) -> None:
        sys.settrace(self._on_call)

    def __exit__(self, *exception: object) -> None:
        sys.settrace(None)

    def run(self) -> dict[str, frozenset[int]]:
        found: dict[str, frozenset[int]] = {}
        for code, missing in self._own():
            found[code.co_filename] = found.get(code.co_filename, frozenset()) | (_lines(code) - missing)
        return found

    def missed(self) -> dict[str, tuple[int, ...]]:
        """Return the statements that never ran in functions that did, less those that only lead to a `raise`."""
        found = {}
        for file, run in self.run().items():
            missing = {line for code, lines in self._own() if code.co_filename == file for line in lines} - run
            if missing and (lines := sorted(missing & _statements(file, run))):
                found[file] = tuple(lines)
        return found

    def _own(self) -> list[tuple[CodeType, set[int]]]:
        return [(code, missing) for code, missing in self._missing.items() if self._is_own(code)]

    def _is_own(self, code: CodeType) -> bool:
        return code.co_filename in self._files and code.co_name != "<module>"

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        missing = self._missing.get(frame.f_code)
        if missing is None:
            missing = self._missing[frame.f_code] = _lines(frame.f_code) if self._is_own(frame.f_code) else set()
        if not missing:
            return None
        missing.discard(frame.f_lineno)

        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            missing.discard(frame.f_lineno)
            return on_line

        return on_line


def _lines(code: CodeType) -> set[int]:
    return {line for _, _, line in code.co_lines() if line is not None}


def _statements(file: str, run: Collection[int]) -> set[int]:
    """Return the first line of each statement of which no line ran, and which is on no path that ends in an error."""
    found = set()
    blocks = [ast.parse("".join(linecache.getlines(file))).body]
    while blocks:
        block = blocks.pop()
        if not block or (isinstance(block[-1], ast.Raise) and block[0].lineno not in run):
            continue
        for node in block:
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            if not isinstance(node, ast.Raise | ast.Assert) and not any(line in run for line in lines):
                found.add(node.lineno)
            blocks += [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            blocks += [case.body for case in getattr(node, "cases", ())]
    return found
