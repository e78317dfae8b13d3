"""Where a path really leads, and whether that is allowed."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from parity_cli.preflight.rules import PathRule


class Breach(NamedTuple):
    expected: str
    found: str


def locate(text: str, root: Path) -> Path:
    """Expand `~`, and take a relative path from the root. `..` stays: only the file system knows where it leads."""
    return root / os.path.expanduser(text)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def what_is_at(path: Path) -> str:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return "nothing"
    except OSError as error:
        return f"an error ({error.strerror})"
    return "a file" if stat.S_ISREG(mode) else "a folder" if stat.S_ISDIR(mode) else "a special file"


def path_breaches(rule: PathRule, path: Path, inside: Path | None) -> Iterator[Breach]:
    """Yield what `path` breaks of `rule`."""
    there, target = what_is_at(path), real(path)
    if there.startswith("an error"):  # such as a loop of links, past which nothing is resolved
        yield Breach("a path that can be followed", f"{there} at {path}")
        return
    if inside is not None and not target.is_relative_to(real(inside)):
        yield Breach(
            f"a path inside {real(inside)}", f"{path}, which leads to {target}" if path != target else f"{path}"
        )
    wanted = {"file": "a file", "dir": "a folder", None: None}[rule.type]
    if (wanted and there != wanted) or (rule.exists and there == "nothing"):
        yield Breach(wanted or "a path that exists", f"{there} at {path}")
    if rule.exists is False and os.path.lexists(path):
        yield Breach("a path that does not exist yet", f"{'a link' if there == 'nothing' else there} at {path}")
    yield from _forbidden(rule.forbid or (), (Path(os.path.normpath(path)).name, target.name))


def _forbidden(words: Sequence[str], names: Sequence[str]) -> Iterator[Breach]:
    """Look at the name as written and at where it leads: a link named `train` may well point at `eval`."""
    for word in words:
        if found := next((name for name in names if word.casefold() in name.casefold()), None):
            yield Breach(f"a name without {word!r}", repr(found))
