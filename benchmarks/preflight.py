"""Times `parity preflight` on a project of full size, beside `import torch`.

    python benchmarks/preflight.py

The targets are at most 1.0 of that floor, and under 500 MB. The exit code is 1 if either is missed.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7
MAX_RATIO = 1.0
MAX_MEGABYTES = 500


def prepare(root: Path) -> list[str]:
    """Build the tests' project, and return the arguments that check it."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from support.preflight_project import MODES, RECAP, arguments, build_project

    return list(arguments(root / "config/run.yaml", RECAP, "c2", MODES["c2"], build_project(root)))


def measure(command: list[str]) -> tuple[float, float]:
    """Return a command's wall time in seconds, and its peak resident memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Built in another process, since a child's peak memory starts from its parent's.
        with multiprocessing.Pool(1) as pool:
            words = pool.apply(prepare, (Path(folder),))
        commands = {
            "import torch": [sys.executable, "-c", "import torch"],
            "parity preflight": [sys.executable, "-m", "parity_cli", "preflight", *words],
        }
        rounds = [{name: measure(command) for name, command in commands.items()} for _ in range(ROUNDS + 1)][1:]
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in commands}
    peak = {name: max(one[name][1] for one in rounds) for name in commands}
    ratio = {name: seconds[name] / seconds["import torch"] for name in commands}
    for name in commands:
        print(f"{name:18} {seconds[name]:5.2f} s  {ratio[name]:4.2f} of the floor  {peak[name]:4.0f} MB")
    return int(ratio["parity preflight"] > MAX_RATIO or peak["parity preflight"] >= MAX_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
