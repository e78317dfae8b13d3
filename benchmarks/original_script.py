"""The baseline: a check as the original script made it. 24 cases of 32 float32 tokens, values only.

python benchmarks/original_script.py path/to/loss.py
"""

import importlib.util
import sys
from types import ModuleType, SimpleNamespace

import torch

from composer_loss import loss_fn

OPTIONS = {"dppo_mask_high": 0.2, "dppo_mask_low": 0.2, "adv_tau": 1.0, "kl_tau": 1e-3}


class Anything(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return SimpleNamespace


def main(path: str) -> int:
    for name in ("prime_rl", "prime_rl.configs", "prime_rl.configs.trainer", "prime_rl.utils", "prime_rl.utils.utils"):
        sys.modules[name] = Anything(name)
    spec = importlib.util.spec_from_file_location("upstream", path)
    assert spec and spec.loader
    upstream = sys.modules["upstream"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(upstream)

    for seed in range(24):
        torch.manual_seed(seed // 2)
        trainer = -0.1 - 2 * torch.rand(32)
        sampler = trainer + 0.05 * torch.randn(32) if seed % 2 else -0.1 - 2 * torch.rand(32)
        inputs = upstream.LossInputs(trainer, sampler, None, torch.randn(32), torch.rand(32) > 0.1)
        theirs = upstream.default_loss_fn(inputs, SimpleNamespace(**OPTIONS)).loss
        if not torch.isclose(loss_fn(inputs, **OPTIONS).loss, theirs, atol=1e-5, rtol=1e-5):
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
