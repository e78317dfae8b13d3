"""What one process has seen, and how it hands that over and stops."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist


class Record:
    """`parity_cli.step.capture.Rank` describes the fields of the file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: set[str] = set()
        self.fields: dict[str, Any] = {}

    def finish(self) -> NoReturn:
        """Write the capture, and wait to be killed. An exit would let a launcher go on to its next command."""
        rank, ranks = place()
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_text(json.dumps({"rank": rank, "ranks": ranks, "notes": sorted(self.notes), **self.fields}))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        draft.replace(self.folder / f"rank-{rank}.json")
        try:
            while self.folder.exists():
                time.sleep(0.2)
        finally:
            os._exit(1)

    def refuse(self, reason: str) -> NoReturn:
        """Stop with no gradient. `reason` follows the words "Run 2"."""
        self.fields = {"refusal": reason}
        self.finish()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Stop on a failure of the hook's own code, which the script might catch before it trains on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.refuse(f"could not be captured ({type(error).__name__}: {error}).")


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # started by torchrun, but the ranks never met
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
