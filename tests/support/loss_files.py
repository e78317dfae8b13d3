"""Runs a prime-rl loss.py without the project's loader, for evidence that must not rest on that loader."""

import pkgutil
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from support.upstreams import Upstream, git

_CONFIGS = ("CustomLossConfig", "DefaultLossConfig", "IPOLossConfig", "LossConfig", "LossConfigType", "SFTLossConfig")


def run_loss_file(repository, revision):
    """Return the module. Its config classes hold whatever they are given, and have no defaults."""
    names = {name: type(name, (SimpleNamespace,), {}) for name in _CONFIGS}
    module = ModuleType("loss_file")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("prime_rl.configs.trainer", "prime_rl.trainer.rl.config", "prime_rl.utils.utils"):
            patch.setitem(sys.modules, name, SimpleNamespace(**names, import_object=pkgutil.resolve_name))
        patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(torch, "compile", lambda **_: lambda function: function)
        exec(git(repository, "show", f"{revision}:{Upstream.loss}"), vars(module))
    return module


def random_sequence(seed, length, dtype):
    """Return the fields of v0.8.0's `LossInputs`, with tokens on both sides of every threshold."""
    uniform = torch.rand(6, length, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return {
        "trainer_logprobs": uniform[0].log().to(dtype).requires_grad_(),
        "inference_logprobs": (uniform[1] + 1e-2).log().clamp(max=0).to(dtype),
        "advantages": ((uniform[2] - 0.5) * 3 * (uniform[3] > 0.1)).to(dtype),
        "loss_mask": uniform[4] > 0.2,
        "loss_weights": (2 * uniform[5]).to(dtype),
        "ref_logprobs": None,
    }
