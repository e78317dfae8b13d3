"""Times `parity logprobs` against plain baselines, as ratios within one run, and measures its peak memory.

    python benchmarks/logprobs.py [--tokens 50000000] [--repeats 3]

Each side is a whole process that starts, reads the file and computes. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

MAX_MEGABYTES = 500
WIDTH = 1024
NAMES = ("trainer_logprobs", "inference_logprobs", "loss_mask")

AGGREGATES = """
d = t[mask].astype(np.float64) - q[mask]
ratio = np.exp(d)
print(np.abs(d).max(), (np.expm1(d) - d).mean(), ((ratio < 0.8) | (ratio > 1.2)).mean())
"""
SAFETENSORS = f"""
import sys, numpy as np, safetensors.numpy
t, q, mask = map(safetensors.numpy.load_file(sys.argv[1]).get, {NAMES})
{AGGREGATES}"""
PARQUET = f"""
import sys, numpy as np, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1])
t, q, mask = (table[name].combine_chunks().flatten().to_numpy(zero_copy_only=False) for name in {NAMES})
{AGGREGATES}"""
JSON_LINES = """
import json, pathlib, sys
path = pathlib.Path(sys.argv[1])
for file in path.glob("*/*.jsonl") if path.is_dir() else [path]:
    for line in file.open():
        json.loads(line)
"""
# File, baseline, and the most that parity may take as a multiple of it.
CASES = (
    ("padded.safetensors", SAFETENSORS, 3.0),
    ("flat.safetensors", SAFETENSORS, 3.0),
    ("padded.parquet", PARQUET, 3.0),
    ("rows.jsonl", JSON_LINES, 1.5),
    ("short_rows.jsonl", JSON_LINES, 1.5),
    ("token_exports", JSON_LINES, 1.5),
)


def write_files(folder: Path, tokens: int) -> None:
    """Write healthy data in which nine tokens in ten are active. The JSON files get a fifth of the tokens."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    shape = (tokens // WIDTH, WIDTH)
    q = -2 * random.standard_exponential(shape, np.float32)
    t = q + 0.04 * np.expm1(q) * random.standard_normal(shape, np.float32)
    mask = np.arange(WIDTH) >= random.integers(0, WIDTH // 5, (shape[0], 1))
    arrays = dict(zip(NAMES, (t, q, mask), strict=True))
    save_file(arrays, folder / "padded.safetensors")
    save_file({name: array.ravel() for name, array in arrays.items()}, folder / "flat.safetensors")
    offsets = np.arange(shape[0] + 1) * WIDTH
    lists = {name: pa.ListArray.from_arrays(offsets, array.ravel()) for name, array in arrays.items()}
    pq.write_table(pa.table(lists), folder / "padded.parquet")

    with (folder / "rows.jsonl").open("w") as rows, (folder / "short_rows.jsonl").open("w") as short_rows:
        for row in range(shape[0] // 5):
            record = {name: array[row].tolist() for name, array in arrays.items()}
            rows.write(json.dumps(record) + "\n")
            for start in range(0, WIDTH, 128):
                short_rows.write(json.dumps({name: cell[start : start + 128] for name, cell in record.items()}) + "\n")
            step = folder / "token_exports" / f"step_{row // 32}"
            step.mkdir(parents=True, exist_ok=True)
            (step / "STABLE").touch()
            labels = {"step": row // 32, "env_name": f"env-{row % 3}", "token_ids": list(range(WIDTH))}
            streams = {"entropy": record[NAMES[0]], "rl_weights": [None] * WIDTH, "ref_kl_weights": [None] * WIDTH}
            with (step / f"rank_{row % 4}.jsonl").open("a") as export:
                export.write(json.dumps(labels | record | streams) + "\n")


def measure(command: Sequence[str | Path]) -> tuple[float, float]:
    """Return a command's seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"Exit {process.returncode} from {command}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=50_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", type=Path, metavar="DIR", help="only write the files")
    args = parser.parse_args()
    if args.write:
        write_files(args.write, args.tokens)
        return 0
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, because a child starts with its parent's peak memory.
        measure([__file__, "--tokens", str(args.tokens), "--write", folder])
        print(f"{'file':20} {'baseline':>9} {'parity':>9} {'ratio':>6} {'target':>7} {'memory':>9}")
        for name, baseline, target in CASES:
            commands = (
                ["-c", baseline, Path(folder, name)],
                ["-P", "-m", "parity_cli", "logprobs", Path(folder, name)],
            )
            plain, ours = zip(*([measure(command) for command in commands] for _ in range(args.repeats)), strict=True)
            floor, seconds, memory = min(plain)[0], min(ours)[0], max(megabytes for _, megabytes in ours)
            missed |= seconds > target * floor or memory > MAX_MEGABYTES
            print(f"{name:20} {floor:8.2f}s {seconds:8.2f}s {seconds / floor:6.2f} {target:7.1f} {memory:6.0f} MB")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
