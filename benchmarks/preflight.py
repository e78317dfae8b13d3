"""Times `parity preflight` beside `import torch`, and measures the memory of `unique` on 10 million rows.

    python benchmarks/preflight.py

The targets are at most 1.0 of that floor on the RECAP project, and under 500 MB always. The exit code is 1 on a miss.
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
UNIQUE_ROWS = 10_000_000
# The key's columns, and the exit code: in the last, every key occurs twice.
UNIQUE_KEYS = [(["id"], 0), (["episode", "frame"], 0), (["text"], 0), (["twice"], 1)]
PREFLIGHT = [sys.executable, "-m", "parity_cli", "preflight"]


def prepare(root: Path) -> list[str]:
    """Build the tests' project, and return the arguments that check it."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from support.preflight_project import MODES, RECAP, arguments, build_project

    return list(arguments(root / "config/run.yaml", RECAP, "c2", MODES["c2"], build_project(root)))


def write_large_table(path: Path) -> None:
    """Write shuffled keys as one row group, which is the hardest to read in parts. The text is as long as a UUID."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    ids = np.random.default_rng(0).permutation(UNIQUE_ROWS)
    text = pc.utf8_lpad(pa.array(ids).cast(pa.string()), 36, "0")
    columns = {"id": ids, "episode": ids // 397, "frame": ids % 397, "text": text, "twice": ids // 2}
    pq.write_table(pa.table(columns), path, row_group_size=UNIQUE_ROWS)


def measure(command: list[str], exit_code: int = 0) -> tuple[float, float]:
    """Return a command's wall time in seconds, and its peak resident memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        sys.exit(f"{command} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def recap_meets_targets(arguments: list[str]) -> bool:
    commands = {"import torch": [sys.executable, "-c", "import torch"], "RECAP": [*PREFLIGHT, *arguments]}
    rounds = [{name: measure(command) for name, command in commands.items()} for _ in range(ROUNDS + 1)][1:]
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in commands}
    peak = {name: max(one[name][1] for one in rounds) for name in commands}
    ratio = {name: seconds[name] / seconds["import torch"] for name in commands}
    for name in commands:
        print(f"{name:24} {seconds[name]:5.2f} s  {peak[name]:4.0f} MB  {ratio[name]:4.2f} of the floor")
    return ratio["RECAP"] <= MAX_RATIO and peak["RECAP"] < MAX_MEGABYTES


def unique_meets_target(table: Path) -> bool:
    config = table.with_name("empty.json")
    config.write_text("{}")
    rules = table.with_name("unique.toml")
    peaks = []
    for columns, exit_code in UNIQUE_KEYS:
        rules.write_text(f"version = 1\n[[table]]\npath = '{table}'\nunique = {columns}")
        seconds, peak = measure([*PREFLIGHT, str(config), "--rules", str(rules)], exit_code)
        print(f"unique {', '.join(columns):17} {seconds:5.2f} s  {peak:4.0f} MB")
        peaks.append(peak)
    return max(peaks) < MAX_MEGABYTES


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "large.parquet")
        # Built in another process, since a child's peak memory starts from its parent's.
        with multiprocessing.Pool(1) as pool:
            arguments = pool.apply(prepare, (Path(folder),))
            pool.apply(write_large_table, (table,))
        met = [recap_meets_targets(arguments), unique_meets_target(table)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
