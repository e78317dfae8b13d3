"""Blocks as unstyled lines, for formats that hold only text."""

from collections.abc import Iterator, Sequence

from parity_cli.reports.model import Block, Facts, Message, Table, Text
from parity_cli.reports.safe_text import visible


def blocks_text(blocks: Sequence[Block]) -> str:
    return visible("\n".join(_lines(blocks)))


def message_text(message: Message) -> str:
    return blocks_text([Text(message.message), *message.blocks])


def _lines(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Text():
                yield block.text
            case Facts():
                yield from (f"{label}: {value}" for label, value in block.rows)
            case Table():
                if block.title:
                    yield block.title
                yield from ("  " + " | ".join(row) for row in (block.header, *block.rows))
