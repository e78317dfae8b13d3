"""Times a passing check of each trainer side by side with `import torch`, in one run.

    python benchmarks/trainers.py "$(scripts/download_wheels)" [ROUNDS]

slime and NeMo-RL are timed if SLIME_REPO and NEMO_RL_REPO name clones. Each ratio is the median over the rounds.
The two sides of a check run at once, so on an idle machine it takes less time than CPU time.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ADAPTERS = Path(__file__).resolve().parents[1] / "tests/adapters/trainers"
FLOOR = "import torch"
WHEELS = {
    "trl:grpo": ("trl-1.20.0", "for_trl.py:Logged"),
    "openrlhf:policy": ("openrlhf-0.11.2", "for_openrlhf.py:Unchanged"),
    "skyrl:regular": ("skyrl-0.5.0", "for_skyrl.py:summed"),
    "liger:grpo": ("liger_kernel-0.8.7", "for_liger.py:Unchanged"),
}
CLONES = {
    "slime:policy": ("SLIME_REPO", "v0.3.1", "for_slime.py:wrapped"),
    "nemo-rl:clipped_pg": ("NEMO_RL_REPO", "v0.7.0", "for_nemo_rl.py:Unchanged"),
}


def commands(wheels: Path) -> Iterator[tuple[str, list[str | Path]]]:
    check = [sys.executable, "-m", "parity_cli", "check", "--target"]
    yield FLOOR, [sys.executable, "-c", FLOOR]
    for target, (release, adapter) in WHEELS.items():
        wheel = next(wheels.glob(f"{release}-*.whl"))
        yield target, [*check, target, "--upstream-path", wheel, "--adapter", ADAPTERS / adapter]
    for target, (variable, rev, adapter) in CLONES.items():
        if variable in os.environ:
            yield target, [*check, target, "--upstream-rev", rev, "--adapter", ADAPTERS / adapter]


def seconds(command: list[str | Path], folder: str) -> tuple[float, float]:
    """Return the time that passed, and the CPU time of all the command's processes."""
    start, used = time.perf_counter(), _cpu_seconds()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start, _cpu_seconds() - used


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(wheels: Path, rounds: int) -> None:
    named = dict(commands(wheels))
    with tempfile.TemporaryDirectory() as folder:
        times = [{label: seconds(command, folder) for label, command in named.items()} for _ in range(rounds)]
    print(f"{'':22}{'seconds':>8}{'x floor':>9}{'CPU x floor':>13}")
    for label in named:
        taken = statistics.median(round_[label][0] for round_ in times)
        wall, cpu = (statistics.median(each[label][at] / each[FLOOR][at] for each in times) for at in (0, 1))
        print(f"{label:22}{taken:8.2f}{wall:9.2f}{cpu:13.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 5)
