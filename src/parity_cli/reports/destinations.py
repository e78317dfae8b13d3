"""Which reports a command line asks for, and whether they can go there without loss."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

FORMATS = {
    "json": "Write the result as JSON; '-' is stdout.",
    "junit": "Write the result as JUnit XML.",
    "markdown": "Write the result as Markdown.",
    "html": "Write the result as one self-contained page.",
}
_INPUT_SUFFIXES = {".py", ".toml", ".yaml", ".yml", ".whl", ".npz", ".pt", ".safetensors", ".parquet", ".jsonl", ".csv"}


def asked_for(args: Sequence[str]) -> dict[str, str]:
    """Find the report flags on a command line, even one that click refuses."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    return {
        flag[2:]: value
        for flag, value in itertools.pairwise(words)
        if flag.startswith("--") and flag[2:] in FORMATS and value
    }


def refusals(files: Mapping[str, str], *, reads_json: bool) -> dict[str, str]:
    """Return, by format, why a report must not go where `files` sends it.

    `--json` is easily taken for a switch, and then swallows the next word: another flag, or the user's data.
    """
    refused: dict[str, str] = {}
    taken: dict[str, str] = {}
    for name, path in files.items():
        first = taken.setdefault(os.path.realpath(path), name)
        if path.startswith("--"):
            refused[name] = f"--{name} takes a file name, not {path!r}. Give one, or '-' for stdout."
        elif first != name:
            refused[name] = f"--{first} and --{name} both name {path!r}. Give each report a file of its own."
        elif _is_input(Path(path), reads_json):
            refused[name] = f"--{name} would overwrite {path}, which is not a report. Give it another file name."
    return refused


def _is_input(path: Path, reads_json: bool) -> bool:
    suffix = path.suffix.lower()
    if suffix not in _INPUT_SUFFIXES and not (reads_json and suffix == ".json"):
        return False
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return bool(start) and b'"verdict"' not in start
