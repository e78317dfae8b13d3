"""Lists what differs between two revisions, apart from their values and gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from parity_harness.interface import Interface
from parity_harness.result import Diffed, Finding
from parity_stubs.option import Option


@dataclass(frozen=True)
class Change:
    """`kind` is input, option, default, bounds, metric or hazard."""

    kind: str
    message: str


def interface_changes(before: Interface, after: Interface) -> Iterator[Change]:
    old, new = ({field.name: field for field in side.fields} for side in (before, after))
    added = [name for name in new if name not in old]
    for name in (name for name in old if name not in new):
        if twin := next((other for other in added if new[other].role == old[name].role), None):
            added.remove(twin)
        yield Change("input", f"input {name} is renamed to {twin}" if twin else f"input {name} is removed")
    for name in added:
        yield Change("input", f"input {name} is added ({'optional' if new[name].optional else 'required'})")
    for name in (name for name in old if name in new and old[name].optional != new[name].optional):
        yield Change("input", f"input {name} is now {'optional' if new[name].optional else 'required'}")
    for text in (text for text in after.unchecked if text not in before.unchecked):
        yield Change("input", f"new, and not compared: {text}")
    yield from _option_changes(*({option.name: option for option in side.options} for side in (before, after)))


def observed_changes(result: Diffed) -> Iterator[Change]:
    for what, names in (("added", result.metrics_added), ("removed", result.metrics_removed)):
        yield from (Change("metric", f"metric {name} is {what}") for name in names)
    yield from (Change("metric", f"metric {name} has changed") for name in result.metrics_changed)
    yield from (Change("hazard", f"hazard {text}") for text in result.hazards_changed)


def in_terms_of(finding: Finding, before: str, after: str) -> Finding:
    """Reword a finding, whose two sides are here both upstream."""

    def reworded(text: str) -> str:
        text = text.replace("The adapter", after).replace("upstream's compute_loss", "compute_loss")
        return text.replace("upstream", before)

    cause = finding.cause and replace(finding.cause, text=reworded(finding.cause.text))
    return replace(finding, message=reworded(finding.message), cause=cause)


def _option_changes(old: dict[str, Option], new: dict[str, Option]) -> Iterator[Change]:
    yield from (Change("option", f"option {name} is removed") for name in old if name not in new)
    for name, option in new.items():
        if name not in old:
            yield Change("option", f"option {name} is added (default {option.default!r})")
            continue
        if old[name].default != option.default:
            yield Change("default", f"default of {name}: {old[name].default!r} -> {option.default!r}")
        was, now = (item.bounds or ", ".join(map(str, item.choices)) or "any" for item in (old[name], option))
        if was != now:
            yield Change("bounds", f"allowed values of {name}: {was} -> {now}")
