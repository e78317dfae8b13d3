"""Turns the paths that a user gives into data files."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from parity_cli.readers.model import LINE_SUFFIXES
from parity_stubs.errors import ParityError

# Each suffix's module in this package. It is imported on first use, since some need pyarrow or torch.
FORMATS = {
    **dict.fromkeys(LINE_SUFFIXES, "json_lines"),
    ".json": "documents",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".parquet": "parquet",
    ".pt": "torch_file",
    ".pth": "torch_file",
}
_EXPORT_FILE = re.compile(r"step_\d+/rank_\d+\.jsonl")


@dataclass(frozen=True)
class Found:
    """The files to read, each once, and the folders of prime-rl steps that were skipped as unfinished."""

    files: tuple[Path, ...]
    unfinished: tuple[Path, ...]

    @property
    def notice(self) -> str:
        """What to tell the user about skipped steps; empty if there are none."""
        if not self.unfinished:
            return ""
        listed = ", ".join(map(str, self.unfinished[:5])) + (", ..." if len(self.unfinished) > 5 else "")
        steps = "step" if len(self.unfinished) == 1 else "steps"
        return f"Skipped {len(self.unfinished):,} unfinished {steps}, with no STABLE file: {listed}."


def find_files(paths: Iterable[Path]) -> Found:
    """Search folders for data files. A file that is named outright is always read."""
    files: dict[Path, Path] = {}
    unfinished: dict[Path, None] = {}
    for path in paths:
        if not path.exists():
            raise ParityError(f"Cannot read {path}: no such file or folder.")
        if not path.is_dir():
            files.setdefault(path.resolve(), path)
            continue
        inside = sorted(_walk(path), key=_natural)
        export = [file for file in inside if _EXPORT_FILE.fullmatch(f"{file.absolute().parent.name}/{file.name}")]
        if not inside:
            suffixes = ", ".join(suffix for suffix in FORMATS if suffix != ".json")
            raise ParityError(f"The folder {path} holds no data file ({suffixes}).")
        for file in export or inside:  # a run's output folder also holds rollouts and checkpoints
            if export and not (file.parent / "STABLE").exists():
                unfinished[file.parent] = None
            else:
                files.setdefault(file.resolve(), file)
    found = Found(tuple(files.values()), tuple(unfinished))
    if not found.files:
        raise ParityError(f"Nothing to read. {found.notice} Wait for a step to finish, or name its files outright.")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the data files, less hidden ones and .json, which in a folder is mostly settings."""

    def refuse(error: OSError) -> None:
        raise ParityError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            if file.suffix.lower() in FORMATS and file.suffix.lower() != ".json":
                yield file


def _natural(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
