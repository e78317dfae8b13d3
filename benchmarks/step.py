"""Times `parity step` beside the runs themselves, each of which takes one step and exits.

    python benchmarks/step.py

The target is at most 1.25 times their CPU time. The exit code is 1 if it is missed. The batch is small, since the
sketches cost the same whatever its size.
"""

import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 3
MAX_RATIO = 1.25
WIDTHS = (32, 1024)  # 0.1 and 100 million weights
SCRIPT = """
import sys, torch
width, micro_batch = map(int, sys.argv[1:])
torch.manual_seed(0)
layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(8)]
model = torch.nn.Sequential(torch.nn.Embedding(100, width), *layers, torch.nn.Linear(width, 100))
optimizer = torch.optim.SGD(model.parameters())
batch = torch.randint(100, (8, 32))
for tokens in batch.split(micro_batch):
    (torch.nn.functional.cross_entropy(model(tokens).mT, tokens, reduction="sum") / batch.numel()).backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
"""


def measure(*commands: list[str]) -> tuple[float, float]:
    """Return the CPU time and the wall time of the commands together, in seconds."""
    cpu, wall = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu, time.perf_counter() - wall


def main() -> int:
    missed = False
    for width in WIDTHS:
        runs = [[sys.executable, "-c", SCRIPT, str(width), micro_batch] for micro_batch in ("8", "2")]
        parity = [sys.executable, "-m", "parity_cli", "step", *(f"--run={shlex.join(run)}" for run in runs)]
        rounds = [(measure(*runs), measure(parity)) for _ in range(ROUNDS)]
        cpu = statistics.median(checked[0] / plain[0] for plain, checked in rounds)
        wall = statistics.median(checked[1] / plain[1] for plain, checked in rounds)
        print(f"width {width:4}: {cpu:.2f} of the runs' CPU time, {wall:.2f} of their wall time")
        missed |= cpu > MAX_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
