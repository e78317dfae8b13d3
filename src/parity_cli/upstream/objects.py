"""Reads commits, trees and blobs from one git directory, and never writes to it."""

import hashlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import git
from git.objects.fun import tree_entries_from_data

from parity_stubs.errors import ParityError
from parity_stubs.tree import MAX_FILE_BYTES

_FOLDER, _LINK, _SUBMODULE = 0o040000, 0o120000, 0o160000
_MAX_LINKS = 8


class Unreadable(ParityError):
    """An object is absent, as in a partial clone, or damaged."""


@dataclass(frozen=True)
class Commit:
    sha: str
    date: str
    subject: str


class Objects:
    def __init__(self, git_dir: Path) -> None:
        self.git_dir = git_dir
        self.git = git.Git(git_dir.parent)
        # With no protocol allowed, a partial clone cannot fetch what it lacks, which would write to it.
        self.git.update_environment(
            GIT_DIR=str(git_dir), GIT_ALLOW_PROTOCOL="none", GIT_NO_LAZY_FETCH="1", GIT_NO_REPLACE_OBJECTS="1"
        )
        self._trees: dict[str, dict[str, tuple[int, str]]] = {}
        self._blobs: dict[str, bytes] = {}

    def close(self) -> None:
        self.git.clear_cache()

    def ask(self, *args: str) -> str | None:
        """Return what a git command prints, or None if it fails."""
        status, output, _ = self.git.execute(
            [str(git.Git.GIT_PYTHON_GIT_EXECUTABLE), *args], with_extended_output=True, with_exceptions=False
        )
        return str(output) if status == 0 else None

    def commit(self, rev: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", f"{rev}^{{commit}}")

    def log(self, *args: str) -> list[Commit]:
        """Return first-parent commits, oldest first."""
        text = self.ask("rev-list", "--first-parent", "--reverse", "--format=%x00%cs%x00%s%x00", *args, "--")
        if text is None:
            raise Unreadable(f"git cannot walk the history of {self.git_dir}.")
        parts = text.split("\0")
        return [Commit(parts[at].split()[1], parts[at + 1], parts[at + 2]) for at in range(0, len(parts) - 1, 3)]

    def files(self, commit: str) -> "CommitFiles":
        return CommitFiles(self, self._read(commit).split(maxsplit=2)[1].decode())

    def tree(self, sha: str) -> dict[str, tuple[int, str]]:
        if sha not in self._trees:
            entries = tree_entries_from_data(self._read(sha))
            self._trees[sha] = {name: (mode, binsha.hex()) for binsha, mode, name in entries}
        return self._trees[sha]

    def blob(self, sha: str) -> bytes:
        if sha not in self._blobs:
            self._blobs[sha] = self._read(sha)
        return self._blobs[sha]

    def _read(self, sha: str) -> bytes:
        try:
            # A stream that is left unread, or outlives its process, would print a traceback as it is collected.
            if self.git.get_object_header(sha)[2] > MAX_FILE_BYTES:
                raise ParityError(f"Upstream's object {sha} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
            _, kind, size, data = self.git.get_object_data(sha)
            if hashlib.sha1(b"%s %d\0%s" % (os.fsencode(kind), size, data), usedforsecurity=False).hexdigest() == sha:
                return data
        except (ValueError, OSError):
            pass
        self.close()
        raise Unreadable(f"{self.git_dir} lacks the object {sha}, or holds it damaged. Use a complete clone.")


@dataclass(frozen=True)
class CommitFiles:
    """The committed files of one commit. A link is followed within it; a submodule is an empty folder."""

    objects: Objects
    root: str

    def read(self, path: str) -> bytes | None:
        mode, sha = self._entry(path)
        return None if mode in (_FOLDER, _SUBMODULE, 0) else self.objects.blob(sha)

    def entries(self, folder: str) -> Mapping[str, bool]:
        mode, sha = self._entry(folder)
        if mode != _FOLDER:
            return {}
        return {name: mode == _FOLDER for name, (mode, _) in self.objects.tree(sha).items()}

    def _entry(self, path: str, links: int = 0) -> tuple[int, str]:
        mode, sha = _FOLDER, self.root
        for name in filter(None, path.split("/")):
            mode, sha = self.objects.tree(sha).get(name, (0, "")) if mode == _FOLDER else (0, "")
        if mode != _LINK:
            return mode, sha
        target = posixpath.join(posixpath.dirname(path), self.objects.blob(sha).decode(errors="replace"))
        return self._entry(posixpath.normpath(target), links + 1) if links < _MAX_LINKS else (0, "")
