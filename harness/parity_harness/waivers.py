"""Which tokens of a case lie in a range that the user has waived."""

from __future__ import annotations

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.interface import Interface
from parity_harness.request import Waiver


def quantities(interface: Interface) -> list[str]:
    """Return what a waiver may name."""
    names = [field.name for field in interface.fields if field.is_float and field.axes == interface.axes]
    names += ["log_ratio"] if "sampler" in interface.by_role else []
    return names + [option.name for option in interface.options if option.kind in ("float", "int")]


def waived(waiver: Waiver, interface: Interface, case: Case) -> Array:
    options = {**interface.defaults, **case.options}
    values = interface.log_ratio(case) if waiver.quantity == "log_ratio" else case.arrays.get(waiver.quantity)
    values = options.get(waiver.quantity) if values is None else values
    inside = values is not None and (values >= waiver.low) & (values <= waiver.high)
    return np.broadcast_to(inside, interface.shape(case))
