"""Runs the command as a user would."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PARITY = [sys.executable, "-P", "-m", "parity_cli"]


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    json: dict | None

    @property
    def output(self):
        return self.stdout + self.stderr


def parity(*args, env=None, cwd=None, report=True):
    """Run `parity ARGS`, with `--json` unless `report` is off. No run may end in a traceback or an internal error."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        done = subprocess.run(
            [*PARITY, *map(str, args), *(["--json", str(file)] if report else [])],
            capture_output=True,
            text=True,
            errors="replace",
            cwd=cwd,
            env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
            timeout=900,
        )
        run = Run(done.returncode, done.stdout, done.stderr, json.loads(file.read_text()) if file.exists() else None)
    assert "Traceback (most recent call last)" not in run.output, run.output
    assert "parity itself failed" not in run.output, run.output
    return run
