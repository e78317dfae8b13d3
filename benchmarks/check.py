"""Times the commands side by side with `import torch`, in one run. Needs Linux, and PRIME_RL_REPO set to a clone.

    python benchmarks/check.py [ROUNDS]

The commands take turns, and each ratio is the median over the rounds. Memory is the peak of the proportional set
size, summed over all of a command's processes, from one more run of each.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PARITY = [sys.executable, "-m", "parity_cli"]
FLOOR = "import torch"


def commands(folder: Path) -> dict[str, list[str]]:
    show = ["git", "-C", os.environ["PRIME_RL_REPO"], "show", "v0.8.0:src/prime_rl/trainer/rl/loss.py"]
    (folder / "loss.py").write_bytes(subprocess.check_output(show))
    live = [*PARITY, "check", "--upstream-rev", "v0.8.0"]
    return {
        FLOOR: [sys.executable, "-c", FLOOR],
        "the original script's method": [
            sys.executable,
            str(Path(__file__).with_name("original_script.py")),
            "loss.py",
        ],
        "parity --help": [*PARITY, "--help"],
        "check, recorded": [*PARITY, "check"],
        "check, live": live,
        "check --prove, live": [*live, "--prove"],
        "check, live, 10 times the seeds": [*live, "--seeds", "120"],
        "vet, prime-rl": [*PARITY, "vet", "--upstream-rev", "v0.8.0"],
        "history, 825 commits": [*PARITY, "history", "f870f3cbd..559b44772"],
    }


def seconds(command: list[str], folder: Path) -> float:
    start = time.perf_counter()
    code = subprocess.run(command, cwd=folder, check=False, capture_output=True).returncode
    assert code == ("vet" in command), command  # prime-rl's loss breaks a law
    return time.perf_counter() - start


def megabytes(command: list[str], folder: Path) -> float:
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _kilobytes(process.pid))
            time.sleep(0.02)
    return peak / 1000


def _kilobytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(_kilobytes(int(child)) for child in children)
    return 0


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        named = commands(folder)
        times = [{label: seconds(command, folder) for label, command in named.items()} for _ in range(rounds)]
        print(f"{'':34}{'seconds':>8}{'x floor':>9}{'MB':>6}")
        for label, command in named.items():
            taken = statistics.median(round_[label] for round_ in times)
            ratio = statistics.median(round_[label] / round_[FLOOR] for round_ in times)
            print(f"{label:34}{taken:8.2f}{ratio:9.2f}{megabytes(command, folder):6.0f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
