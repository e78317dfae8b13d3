"""The per-user cache of remote repositories: one bare repository for each URL, written under a lock."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import git
import platformdirs
from filelock import FileLock, Timeout

from parity_cli.reports.safe_text import redact
from parity_stubs.errors import ParityError

FETCH_SECONDS = 900
_ALL_HISTORY = 2**31 - 1  # git's own spelling of an unlimited depth; unlike --unshallow it suits any repository
_NO_SUCH_REVISION = re.compile(
    r"couldn't find remote ref|not our ref|unadvertised object|invalid refspec|no such remote"
)
_NO_ROOM = re.compile(r"No space left|quota exceeded|Read-only file system|File too large|unable to (create|write)")
_DAMAGE = re.compile(
    r"corrupt|bad (object|config|ref|shallow)|invalid (object|shallow)|broken|inflate|packfile|index file"
)


class NoSuchRevision(ParityError):
    """The remote answered, and has no such name."""


class DamagedCache(ParityError):
    """The cache must be made again."""


class Cache:
    def __init__(self, url: str) -> None:
        self.url = url
        root = Path(os.environ.get("PARITY_CACHE_DIR") or platformdirs.user_cache_dir("parity")).expanduser()
        public = re.sub(r"(?<=://)\*\*\*@", "", redact(url))
        name = re.sub(r"[^\w.-]", "_", public.rstrip("/").rpartition("/")[2].removesuffix(".git"))[:40]
        self.git_dir = root.resolve() / f"{name}-{hashlib.sha256(os.fsencode(public)).hexdigest()[:16]}.git"

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.git_dir.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.git_dir.with_suffix(".lock"), timeout=2 * FETCH_SECONDS):
                yield
        except Timeout:
            raise ParityError(f"Another run has held the cache {self.git_dir} for too long. End it.") from None
        except OSError as error:
            raise self._unwritable(error.strerror) from None

    def fetch(self, *refspecs: str, whole_history: bool) -> None:
        """Fetch under the lock. Only one commit deep, unless history is wanted or was fetched before."""
        self._prepare()
        deep = whole_history or (any(self.git_dir.glob("objects/pack/*.idx")) and not self.is_shallow)
        # Given a short name such as `main`, --prune would delete the very ref that is being fetched.
        prune = ["--prune"] if all("*" in refspec for refspec in refspecs) else []
        # unpackLimit keeps each fetch in one pack, so a killed one leaves no commit without its files.
        self._git(
            *("-c", "fetch.unpackLimit=1", "-c", "gc.auto=0", "-c", "maintenance.auto=false", "fetch", "--quiet"),
            *("--force", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", *prune),
            *(f"--depth={_ALL_HISTORY if deep else 1}", "--", self.url, *refspecs),
        )

    @property
    def is_shallow(self) -> bool:
        return (self.git_dir / "shallow").exists()

    def discard(self) -> None:
        """Remove the repository, under the lock."""
        if self.git_dir.is_dir():
            shutil.rmtree(self.git_dir)
        self.git_dir.unlink(missing_ok=True)

    def _prepare(self) -> None:
        # We hold the lock, so any of git's own was left by a run that was killed.
        for pattern in ("*.lock", "refs/**/*.lock", "objects/pack/tmp_*", "objects/pack/*.keep"):
            for leftover in self.git_dir.glob(pattern):
                leftover.unlink(missing_ok=True)
        if not all((self.git_dir / part).exists() for part in ("HEAD", "objects", "refs")):
            self.discard()
            self._git("init", "--quiet", "--bare", "--template=")

    def _git(self, *args: str) -> None:
        # GitPython's own time limit needs `ps`, and it leaves git running when the command is interrupted.
        running: Any = git.Git(self.git_dir.parent).execute(
            [str(git.Git.GIT_PYTHON_GIT_EXECUTABLE), *args],
            env={"GIT_DIR": str(self.git_dir), "GIT_TERMINAL_PROMPT": "0"},
            as_process=True,
        )
        with running.proc as process:
            try:
                said = process.communicate(timeout=FETCH_SECONDS)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                said = f"no end after {FETCH_SECONDS} s"
            finally:
                process.terminate()
        if process.returncode != 0:
            raise self._failure(said)

    def _failure(self, said: str) -> ParityError:
        reason = next((line for line in said.splitlines() if line.startswith(("fatal", "error"))), said.strip())
        reason = redact(reason).removeprefix("fatal: ").rstrip(".")
        # When git's writer is killed, as a limit on file size does, it reports nothing before this line.
        if _NO_ROOM.search(said) or reason.endswith("invalid index-pack output"):
            return self._unwritable(reason)
        if _NO_SUCH_REVISION.search(said):
            return NoSuchRevision(reason)
        if _DAMAGE.search(said) or f"not a git repository: '{self.git_dir}'" in said:
            return DamagedCache(f"git failed in the cache {self.git_dir}: {reason}.")
        return ParityError(
            f"Cannot fetch from {redact(self.url)}: {reason}.\n"
            "Check the address and the network, or give a local clone with --upstream-repo."
        )

    def _unwritable(self, reason: str | None) -> ParityError:
        return ParityError(f"Cannot write the cache {self.git_dir.parent}: {reason}. Set PARITY_CACHE_DIR elsewhere.")
