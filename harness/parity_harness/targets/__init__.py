"""The upstream functions that can be checked. A new family is one file, named in `FAMILIES`."""

import re
from collections.abc import Callable
from dataclasses import replace

from parity_harness.interface import Field, Interface
from parity_harness.origin import Project
from parity_harness.targets.base import Target
from parity_harness.targets.prime_rl import PrimeLoss
from parity_harness.targets.prime_rl_logprobs import PrimeLogprobs
from parity_harness.targets.verl_advantages import VerlAdvantage
from parity_harness.targets.verl_losses import VerlLoss
from parity_stubs.errors import ParityError, suggest
from parity_stubs.tree import Tree

FAMILIES: dict[str, type[Target]] = {
    family.__name__: family for family in (PrimeLoss, PrimeLogprobs, VerlLoss, VerlAdvantage)
}
PROJECTS = {family.project.name: family.project for family in FAMILIES.values()}


def project_of(target: str) -> Project:
    name = target.partition(":")[0].lower()
    if name not in PROJECTS:
        raise ParityError(f"A target is PROJECT:NAME, not {target!r}. The projects are {' and '.join(PROJECTS)}.")
    return PROJECTS[name]


def target_for(interface: Interface) -> Target:
    return FAMILIES[interface.family](interface)


def short_name(target: str) -> str:
    """Drop the registry from a name such as `verl:adv/gae`."""
    return re.sub(r":\w+/", ":", target)


def offered(project: Project, tree: Tree) -> dict[str, Callable[[], Interface]]:
    families = (family for family in FAMILIES.values() if family.project == project)
    return {name: read for family in families for name, read in family.offers(tree).items()}


def read_interface(target: str, tree: Tree, *, per_task: bool = False) -> Interface:
    """Read a target's inputs and options from one revision's source. No upstream code runs."""
    offers = offered(project_of(target), tree)
    matches = [name for name in offers if target.lower() in (name, short_name(name))]
    if len(matches) > 1:
        raise ParityError(f"that name is in two registries. Say {' or '.join(matches)}.")
    if not matches:
        raise ParityError(
            f"it has no such target. {suggest(target, map(short_name, offers))} `parity targets` lists them."
        )
    interface = offers[matches[0]]()
    if not per_task:
        return interface
    if "reward" not in interface.by_role:
        raise ParityError("--per-task is for advantage estimators, such as verl:reinforce_plus_plus.")
    return replace(interface, fields=(*interface.fields, Field("task", "task", ("row",))))
