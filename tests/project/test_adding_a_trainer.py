"""The last section of docs/trainers.md, followed in a copy of the harness."""

import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, parity

LOSSES = """
import torch

def loss(new, old, advantages, mask, clip=0.2):
    ratio = (new - old).exp()
    return -(torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages) * mask).sum()
"""


@pytest.mark.slow
def test_the_documented_trainer_needs_only_its_own_file(tmp_path):
    (convention,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text())
    trainers = shutil.copytree(ROOT / "harness/parity_harness", tmp_path / "copy/parity_harness") / "trainers"
    (trainers / "lab.py").write_text(convention)
    listing = (trainers / "__init__.py").read_text().replace("_TRAINERS = (", "_TRAINERS = (Lab(),")
    (trainers / "__init__.py").write_text(f"from parity_harness.trainers.lab import Lab\n{listing}")
    for folder, text in {"old": LOSSES, "new": LOSSES.replace("0.2", "0.3")}.items():
        Path(folder, "lab").mkdir(parents=True)
        Path(folder, "lab/losses.py").write_text(text)
    Path("mine.py").write_text(LOSSES)

    def run(*args):
        return parity(*args, "--target", "lab:clipped", "--seeds", 1, env={"PYTHONPATH": tmp_path / "copy"})

    assert run("check", "--upstream-path", "old", "--adapter", "mine:loss").code == 0
    changed = run("diff", "old", "new")
    assert changed.code == 1 and "Defaults changed: clip 0.2 -> 0.3" in changed.stdout
