"""The conventions by which functions are called. A new trainer is one file, named in `CONVENTIONS`."""

import re
from collections.abc import Callable
from dataclasses import replace

from parity_harness.model.function import Project
from parity_harness.model.interface import ROWS, Field, Interface
from parity_harness.trainers.base import Convention
from parity_harness.trainers.described import Described
from parity_harness.trainers.liger import LigerGrpo
from parity_harness.trainers.nemo_rl import NemoClippedPg
from parity_harness.trainers.openrlhf import OpenRlhfPolicy
from parity_harness.trainers.plain import Plain
from parity_harness.trainers.prime_rl import PrimeLoss
from parity_harness.trainers.skyrl import SkyRlLoss
from parity_harness.trainers.skyrl_estimators import SkyRlEstimator
from parity_harness.trainers.slime import SlimePolicy
from parity_harness.trainers.trl.dpo import TrlDpo
from parity_harness.trainers.trl.grpo import TrlGrpo
from parity_harness.trainers.trl.rloo import TrlRloo
from parity_harness.trainers.verl import VerlAdvantage, VerlLoss
from parity_stubs.errors import ParityError, suggest
from parity_stubs.tree import Snapshot, Tree

PLAIN = Plain()
DESCRIBED = Described()
_TRAINERS = (
    *(PrimeLoss(), VerlLoss(), VerlAdvantage(), TrlGrpo(), TrlRloo(), TrlDpo()),
    *(OpenRlhfPolicy(), SkyRlLoss(), SkyRlEstimator(), NemoClippedPg(), SlimePolicy(), LigerGrpo()),
)
CONVENTIONS: dict[str, Convention] = {convention.name: convention for convention in (PLAIN, DESCRIBED, *_TRAINERS)}
PROJECTS = {item.project.name: item.project for item in _TRAINERS}


def is_in_a_file(target: str) -> bool:
    """Tell whether a target is `path/in/the/tree.py:function`."""
    return target.partition(":")[0].endswith(".py")


def project_of(target: str) -> Project:
    """A function in a file belongs to the project whose package its path goes through, or to none that is known."""
    name = target.partition(":")[0]
    if is_in_a_file(target):
        return next((item for item in PROJECTS.values() if item.package in name.split("/")[:-1]), PLAIN.project)
    if name.lower() not in PROJECTS:
        raise ParityError(
            f"A target is PROJECT:NAME or path/in/upstream.py:function, not {target!r}. {suggest(name, PROJECTS)}"
        )
    return PROJECTS[name.lower()]


def convention_of(interface: Interface) -> Convention:
    if interface.convention not in CONVENTIONS:
        raise ParityError(f"This parity does not know how {interface.target} is called. Upgrade it.")
    return CONVENTIONS[interface.convention]


def short_name(target: str) -> str:
    """Drop the registry from a name such as `verl:adv/gae`."""
    return re.sub(r":\w+/", ":", target)


def holds(project: Project, tree: Tree) -> bool:
    """Tell whether a tree is of a project, in any layout that the project has had."""
    try:
        next(convention for convention in _TRAINERS if convention.project == project).entry(tree)
    except ParityError:
        return tree.find(project.module) is not None  # it is there, and cannot be parsed
    return True


def offered(project: Project, tree: Tree) -> dict[str, Callable[[], Interface]]:
    conventions = (convention for convention in CONVENTIONS.values() if convention.project == project)
    return {name: read for convention in conventions for name, read in convention.offers(tree).items()}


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
    if interface.convention != VerlAdvantage.name:
        raise ParityError("--per-task is for advantage estimators, such as verl:reinforce_plus_plus.")
    return replace(interface, fields=(*interface.fields, Field("task", "task", ROWS)), layout="per task")


def outline(interface: Interface) -> Tree:
    """Return what an adapter may import of a trainer of which there is only a recording."""
    convention = convention_of(interface)
    files = {f"{module.replace('.', '/')}.py": text.encode() for module, text in convention.outline(interface).items()}
    return Tree(Snapshot(files), convention.project.package)
