"""A function that no trainer calls: its signature says how to."""

from __future__ import annotations

from typing import Any

from parity_harness.model.function import Description, Project
from parity_harness.model.interface import Interface
from parity_harness.trainers.base import Call, Context, Convention


class Plain(Convention):
    name = "plain"
    project = Project("", "", "", "", "")

    def accepts(self, loaded: Any, context: Context) -> bool:
        return True

    def describe(self, loaded: Any, context: Context) -> Description:
        from parity_harness.trainers.plain.inference import describe

        return describe(loaded, context)

    def bind(self, loaded: Any, interface: Interface, context: Context) -> Call:
        from parity_harness.trainers.plain.calling import PlainFunction

        return PlainFunction(loaded, context.function.given).bound(interface)
