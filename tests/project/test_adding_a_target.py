"""docs/adding-a-target.md, followed in a copy of the harness."""

import re
import shutil
from pathlib import Path

from support import ROOT, parity


def test_the_documented_family_needs_only_its_own_file(tmp_path):
    upstream, family = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/adding-a-target.md").read_text())
    targets = shutil.copytree(ROOT / "harness/parity_harness", tmp_path / "copy/parity_harness") / "targets"
    (targets / "lab.py").write_text(family)
    listing = (targets / "__init__.py").read_text().replace("for family in (Prime", "for family in (LabLoss, Prime")
    (targets / "__init__.py").write_text(f"from parity_harness.targets.lab import LabLoss\n{listing}")
    for folder, text in {"old": upstream, "new": upstream.replace("0.2", "0.3")}.items():
        Path(folder, "lab").mkdir(parents=True)
        Path(folder, "lab/losses.py").write_text(text)
    Path("mine.py").write_text(upstream)

    def run(*args):
        return parity(*args, "--target", "lab:clipped", "--seeds", 1, env={"PYTHONPATH": tmp_path / "copy"})

    assert run("check", "--upstream-path", "old", "--adapter", "mine:clipped_loss").code == 0
    changed = run("diff", "old", "new")
    assert changed.code == 1 and "Defaults changed: clip 0.2 -> 0.3" in changed.stdout
