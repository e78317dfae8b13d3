"""The parts of a training step that are not the loss: its totals, its config, and the call to `backward`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from parity_harness.model.case import Totals
from parity_harness.trainers.base import Arguments, BadReturn, a_type
from parity_harness.trainers.callee import signature
from parity_stubs.errors import ParityError
from parity_stubs.stand_ins import Config

if TYPE_CHECKING:
    from jaxtyping import Float, Int, Shaped


class Staged(SimpleNamespace):
    """An object of the trainer's, with only what a loss was expected to need."""


def totals_of(arguments: Arguments, mask: Shaped[torch.Tensor, "row token"], sequences: int | None = None) -> Totals:
    """With no totals, the batch is the whole step."""
    return arguments.totals or Totals(int(mask.count_nonzero()), len(mask) if sequences is None else sequences)


def nested_config(values: Mapping[str, Any], kind: type = Config) -> Any:
    """Return a config in which `a.b` is read as `config.a.b`."""
    config = kind()
    for name, value in values.items():
        *path, word = name.split(".")
        owner = config
        for part in path:
            owner = vars(owner).setdefault(part, kind())
        setattr(owner, word, value)
    return config


def called(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Call a function with those of some arguments that this revision of it takes."""
    return function(**{name: offered[name] for name in signature(function) if name in offered})


def token_ids(like: Shaped[torch.Tensor, "row token"], length: int) -> Int[torch.Tensor, "row length"]:
    return torch.ones(len(like), length, dtype=torch.int64, device=like.device)


def after_prompt(values: Shaped[torch.Tensor, "row token"]) -> Shaped[torch.Tensor, "row token+1"]:
    """Put a column for a one-token prompt in front."""
    return torch.cat([values.new_zeros(len(values), 1), values], 1)


def scalar_loss(loss: Any) -> Float[torch.Tensor, ""]:
    if not isinstance(loss, torch.Tensor):
        raise BadReturn(f"returns {a_type(loss)}, where the trainer needs a tensor")
    return loss


def loss_and_metrics(result: Any) -> tuple[Float[torch.Tensor, ""], Mapping[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise BadReturn(f"returns {a_type(result)}, where the trainer needs (loss, metrics)")
    return scalar_loss(result[0]), result[1]


class _Reached(BaseException):
    """Ends a step at its backward pass."""


def stop_at_backward(loss: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(loss)


def back_propagated(step: Callable[[], Any]) -> Float[torch.Tensor, ""]:
    """Run a step that was given `stop_at_backward`, and return the loss that it hands to that."""
    try:
        step()
    except _Reached as reached:
        return scalar_loss(reached.args[0])
    except AttributeError as error:
        if isinstance(error.obj, Staged):
            raise ParityError(f"The trainer's step reads {error.name}, which parity does not supply.") from None
        raise
    raise ParityError("The trainer's step ended without a call of strategy.backward, so it has no loss to compare.")
