"""Ports the usual recipes between TRL, verl and OpenRLHF in every direction, and times each against a check.

    python benchmarks/port.py TRL_SOURCE VERL_SOURCE OPENRLHF_SOURCE

TRL's source is a wheel or a folder, and the others may also be revisions. verl must be 0.9.1 or later: before that,
its GSPO ignores `loss_agg_mode`. The check is that of a subclass of TRL's trainer which changes nothing. Times are CPU
seconds over all of a command's processes, and need Linux.
"""

import ctypes
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_NO_DUAL_CLIP = {"clip_ratio_c": "inf"}
_BY_SEQUENCE = {"loss_agg_mode": "seq-mean-token-mean"}
RECIPES = {
    "token mean": {"trl:grpo": {}, "verl:vanilla": _NO_DUAL_CLIP, "openrlhf:policy": {}},
    "sequence mean": {
        "trl:grpo": {"loss_type": "grpo"},
        "verl:vanilla": _NO_DUAL_CLIP | _BY_SEQUENCE,
        "openrlhf:policy": {"token_level_loss": False},
    },
    "GSPO": {
        "trl:grpo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        "verl:gspo": _BY_SEQUENCE,
        "openrlhf:policy": {"policy_loss_type": "gspo"},
    },
    "CISPO": {
        "trl:grpo": {"loss_type": "cispo", "epsilon_high": 5},
        "verl:cispo": {"clip_ratio_low": 1, "clip_ratio_high": 4},
    },
    "dual clip": {"trl:grpo": {"delta": 3}, "verl:vanilla": {}, "openrlhf:policy": {"dual_clip": 3}},
}


def timed(*args: str) -> tuple[float, dict]:
    """Return a command's CPU seconds and its JSON."""
    before = _children_seconds()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        subprocess.run([sys.executable, "-m", "parity_cli", *args, "--json", file], capture_output=True)
        result = json.loads(file.read_text())
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return _children_seconds() - before, result


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(trl: str, verl: str, openrlhf: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that a side which outlives its worker is counted
    sources = {"trl": trl, "verl": verl, "openrlhf": openrlhf}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mine.py").write_text("from trl import GRPOTrainer\nclass Mine(GRPOTrainer): ...\n")
        check, result = timed("check", f"--adapter={folder}/mine.py:Mine", "--target=trl:grpo", "--upstream-path", trl)
    assert result["verdict"] == "pass", result["findings"]
    print(f"One check: {check:.1f} s\n{'':52}{'x check':>8}  recovered")
    for name, recipe in RECIPES.items():
        for first, second in itertools.permutations(recipe, 2):
            ends = (f"{target}@{sources[target.partition(':')[0]]}" for target in (first, second))
            seconds, result = timed("port", *ends, *(f"--set={key}={value}" for key, value in recipe[first].items()))
            is_found = recipe[second].items() <= result["settings"].items()
            is_right = result["verdict"] == "pass" and is_found and recipe[second].keys() >= set(result["changed"])
            print(f"{name:16}{first:18}{second:18}{seconds / check:8.1f}  {is_right or result['settings']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
