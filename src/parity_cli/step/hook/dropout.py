"""Turns dropout off. It draws other masks under another split, which looks just like a fault."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.nn import functional

from .patching import Wrapper, wrap
from .record import Record

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# Rates that a module hands to a kernel of its own: RNNs, flash attention, stochastic depth.
_RATE = re.compile(r"(.*_)?(dropout(_p|_prob|_rate)?|drop_prob|drop_path_rate)")


class Dropout:
    def __init__(self, record: Record, *, turn_off: bool) -> None:
        self.record = record
        self.turn_off = turn_off

    def install(self) -> None:
        for name in _FUNCTIONS:
            wrap(functional, name, self._dropout)
        wrap(torch, "dropout", self._dropout)
        wrap(functional, "scaled_dot_product_attention", self._attention)

    def prepare(self, module: torch.nn.Module) -> None:
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and 0 < value < 1 and _RATE.fullmatch(name):
                setattr(module, name, self._rate(value))

    def _rate(self, asked: float) -> float:
        if not asked:
            return asked
        self.record.notes.add("turned off dropout" if self.turn_off else "dropout")
        return 0.0 if self.turn_off else asked

    def _dropout(self, original: Wrapper, /, input: torch.Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        training = args[0] if args else kwargs.get("training", True)
        return original(input, self._rate(p) if training else p, *args, **kwargs)

    def _attention(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            args = (*args[:4], self._rate(args[4]), *args[5:])
        elif "dropout_p" in kwargs:
            kwargs["dropout_p"] = self._rate(kwargs["dropout_p"])
        return original(*args, **kwargs)
