"""Runs git on one git directory, whatever repository the command itself was started in."""

import functools
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from parity_stubs.errors import ParityError

# With no protocol allowed, a partial clone cannot fetch what it lacks, which would write to it.
READ_ONLY = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1"}


def start(
    git_dir: Path, *args: str, env: Mapping[str, str], stderr: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    if shutil.which("git") is None:
        raise ParityError("git was not found. Install git, or use --upstream-path or --recording.")
    inherited = {name: value for name, value in os.environ.items() if name not in _set_by_hooks()}
    return subprocess.Popen(
        ["git", *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**inherited, "GIT_DIR": str(git_dir), **env},
    )


def run(
    git_dir: Path, *args: str, env: Mapping[str, str] = READ_ONLY, seconds: float | None = None, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run git to its end. Interrupted or out of time, it is asked to stop, so that it stops its helpers too."""
    with start(git_dir, *args, env=env, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(stdin.encode(), timeout=seconds)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(args, process.returncode, os.fsdecode(output), os.fsdecode(errors))


@functools.cache
def _set_by_hooks() -> set[str]:
    """Return GIT_INDEX_FILE and the like, which tie git to one repository. The user's `-c` settings stay."""
    names = subprocess.run(["git", "rev-parse", "--local-env-vars"], capture_output=True, text=True).stdout.split()
    return {name for name in names if not name.startswith("GIT_CONFIG_")}
