"""The resolvers that Hydra and NeMo-RL add to OmegaConf's own."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable
from datetime import datetime
from typing import Any

from parity_cli.preflight.config.omegaconf_import import OmegaConf
from parity_cli.preflight.document import NUMBER, kind


@functools.cache
def register_resolvers() -> None:
    """Register them, once."""
    started = datetime.now()
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: started.strftime(pattern),
        "python_version": _python_version,
        "add": _on_numbers(operator.add),
        "mul": _on_numbers(operator.mul),
        "div": _on_numbers(_divide),
        "max": _on_numbers(max),
    }
    with warnings.catch_warnings(action="ignore"):  # 2.4 prefers a name that means something else in 2.3
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)


def _python_version(level: str = "minor") -> str:
    parts = ("major", "minor", "micro").index(level) + 1
    return ".".join(map(str, sys.version_info[:parts]))


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def resolver(left: Any, right: Any) -> Any:
        if kind(left) != NUMBER or kind(right) != NUMBER:
            raise ValueError(f"it takes two numbers, and got {kind(left)} and {kind(right)}")
        return function(left, right)

    return resolver


def _divide(left: float, right: float) -> float:
    if isinstance(left, int) and isinstance(right, int) and left % right:
        raise ValueError(f"{left} / {right} leaves a remainder, which some trainers' `div` drops")
    return left / right
