"""Makes a 16-bit script compute in float32, and finds out what it computed in after all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .patching import Wrapper, when_imported, wrap
from .record import Record

_NARROW = (torch.bfloat16, torch.float16)


class Precision:
    def __init__(self, record: Record, *, force: bool) -> None:
        self.record = record
        self.force = force

    def install(self) -> None:
        for name in ("to", "type"):
            wrap(torch.Tensor, name, self._call_in_float32)
        for name in ("half", "bfloat16"):
            wrap(torch.Tensor, name, self._cast)
        wrap(torch, "set_default_dtype", self._call_in_float32)
        wrap(torch.autocast, "__enter__", self._enter_autocast)
        # Before DDP or FSDP has sized its buffers by them.
        torch.nn.modules.module.register_module_parameter_registration_hook(self._register)
        torch.nn.modules.module.register_module_buffer_registration_hook(self._register)
        for module in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
            when_imported(module, self._patch_policies)

    def prepare(self, module: torch.nn.Module) -> None:
        """Widen the weights that a loader stored without registering them."""
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            self._register(module, "", tensor)

    def widened(self, value: Any) -> Any:
        """Return a module's argument, in float32 if it was a tensor of 16 bits."""
        if isinstance(value, torch.Tensor) and value.dtype in _NARROW and self._overrides():
            return value.float()
        return value

    def turn_off_tf32(self) -> None:
        """The command turns it off for CUDA's libraries. On a CPU, the same setting lets oneDNN round to bfloat16."""
        torch.set_float32_matmul_precision("highest")

    def inspect_graph(self, losses: Iterable[torch.Tensor]) -> None:
        """Note it if any value that the losses were computed from has 16 bits, or fewer."""
        pending: list[Any] = [loss.grad_fn for loss in losses]
        seen = {None}
        while pending and "16 bits" not in self.record.notes:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if any(value.dtype.is_floating_point and value.dtype.itemsize < 4 for value in node._input_metadata):
                self.record.notes.add("16 bits")
            pending += [following for following, _ in node.next_functions]

    def _overrides(self) -> bool:
        """Note that the script asks for 16 bits, and return whether it gets float32 instead."""
        self.record.notes.add("forced float32" if self.force else "16 bits")
        return self.force

    def _dtype(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in _NARROW and self._overrides():
            return torch.float32
        return value

    def _call_in_float32(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return original(*map(self._dtype, args), **{name: self._dtype(value) for name, value in kwargs.items()})

    def _cast(self, original: Wrapper, tensor: torch.Tensor, /, **kwargs: Any) -> Any:
        return tensor.float(**kwargs) if self._overrides() else original(tensor, **kwargs)

    def _enter_autocast(self, original: Wrapper, autocast: Any) -> Any:
        if autocast._enabled and autocast.fast_dtype in _NARROW and self._overrides():
            autocast._enabled = False
        return original(autocast)

    def _register(self, module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.dtype in _NARROW and self._overrides():
            tensor.data = tensor.data.float()

    def _patch_policies(self, fsdp: Any) -> None:
        for name in ("MixedPrecision", "MixedPrecisionPolicy"):
            if hasattr(fsdp, name):
                wrap(getattr(fsdp, name), "__init__", self._call_in_float32)
