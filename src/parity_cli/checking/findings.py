"""Presents findings, and saves their counterexamples."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path

from parity_cli.checking.examples import example_blocks, example_data
from parity_cli.reports.model import Block, Facts, Message
from parity_cli.reports.safe_text import redact
from parity_cli.stored.counterexamples import FOLDER, write_counterexample
from parity_harness.request import AdapterRequest
from parity_harness.result import Compared, Finding
from parity_stubs.errors import ParityError

SIDES = ("upstream", "yours")


def finding_message(
    finding: Finding, result: Compared, adapter: AdapterRequest | None, sides: tuple[str, str] = SIDES
) -> Message:
    """With an `adapter`, the counterexample is saved, and names it."""
    example, cause = finding.example, finding.cause
    blocks: list[Block] = example_blocks(example, result.interface, sides) if example else []
    where = (cause and cause.where) or (example and example.observed.where) or None
    facts = [("Raised at", f"{relative(where[0])}:{where[1]}")] if where and example and example.observed.error else []
    facts += [("Consistent with", cause.text)] if cause else []
    facts += [("The gradient differs at", finding.region)] if finding.region else []
    path = None
    if adapter and finding.counterexample:
        try:
            path = _save(finding, adapter)
            facts.append(("Replay", f"parity replay {shlex.quote(str(path))}"))
        except ParityError as error:
            facts.append(("Replay", f"not saved. {error}"))
        if result.origin.source == "recording":
            facts.append(("Note", "this is the smallest recorded case; a live upstream would shrink it further"))
    data = {
        "judgment": finding.judgment,
        "cause": cause.text if cause else None,
        "cause_kind": cause.kind if cause else None,
        "tokens": result.interface.tokens(example.case) if example else None,
        "counterexample": str(path.resolve()) if path else None,
        **(example_data(example) if example else {}),
    }
    file, line = (
        where
        if where and where[0] in result.provenance.candidate_files
        else (result.candidate_file, result.candidate_line)
    )
    return Message(finding.message, [*blocks, *([Facts(facts)] if facts else [])], data, file, line)


def relative(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _save(finding: Finding, adapter: AdapterRequest) -> Path:
    assert finding.counterexample is not None
    saved = replace(
        finding.counterexample,
        origin=replace(finding.counterexample.origin, location=redact(finding.counterexample.origin.location)),
        adapter=adapter.spec,
        adapter_root=os.path.relpath(adapter.roots[0], FOLDER),  # so that it holds in another clone of the project
        extra=dict(adapter.arguments.extra),
        as_trainer=adapter.arguments.as_trainer,
    )
    return write_counterexample(saved, finding.judgment.partition("_")[0])
