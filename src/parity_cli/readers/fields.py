"""Decides which of a file's fields serves each role."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from parity_stubs.errors import ParityError, suggest
from parity_stubs.wording import listed

# In order: prime-rl, NeMo-RL, verl, TRL, slime (whose sampler field is verl's).
TRAINER = ("trainer_logprobs", "prev_logprobs", "old_log_probs", "old_per_token_logps", "log_probs")
SAMPLER = ("inference_logprobs", "generation_logprobs", "rollout_log_probs", "sampling_per_token_logps")
MASK = ("loss_mask", "token_loss_mask", "response_mask", "completion_mask", "loss_masks")
# What tells one sequence from the next, in a table with a token a row.
SEQUENCE = ("sequence_id", "seq_id", "sample_id", "sample_index", "request_id", "row_id", "sequence", "sample", "row")

# The roles that describe a whole sequence.
_ROW_ROLES = ("sequence", "task", "step", "environment", "index")
# NeMo-RL and TRL multiply their mask by a second one.
_SECOND_MASKS = {"token_loss_mask": "sample_loss_mask", "completion_mask": "tool_mask"}
_MAX_LISTED = 40


@dataclass(frozen=True)
class Selection:
    """One file's field for each role, and the second mask of each mask role that has one."""

    fields: Mapping[str, str]
    second_masks: Mapping[str, str]
    dispensable: frozenset[str]

    @cached_property
    def needed(self) -> list[str]:
        """The fields to load."""
        return list(dict.fromkeys([*self.fields.values(), *self.second_masks.values()]))

    @cached_property
    def essential(self) -> list[str]:
        """The fields that must fit the rows."""
        return [name for name in self.needed if name not in self.dispensable]

    @cached_property
    def row_labels(self) -> frozenset[str]:
        """The fields that hold one value for a whole sequence."""
        return frozenset(name for role, name in self.fields.items() if role in _ROW_ROLES)


@dataclass(frozen=True)
class Roles:
    """What a command wants of a file: candidate field names by role, and the user's own `names`, which win.

    An `optional` role may be absent. A role in `labels` only adorns a report: its first candidate wins, and it is
    dropped if it does not fit the rows. A role whose name ends in "mask" is checked, and comes back as booleans.
    `otherwise` says how to do without a role.
    """

    wanted: Mapping[str, Sequence[str]]
    optional: Collection[str] = ()
    labels: Collection[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    otherwise: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for role in self.names:
            if role not in self.wanted:
                raise ParityError(f"--field names the unknown role {role!r}. {suggest(role, self.wanted)}")

    @property
    def required_names(self) -> list[str]:
        """Every name, in lower case, that could serve a required role."""
        required = [role for role in self.wanted if role not in self.optional and role not in self.labels]
        spellings = ([self.names[role]] if role in self.names else self.wanted[role] for role in required)
        return [_plain(name) for names in spellings for name in names]

    def select(self, found: Sequence[str], where: str) -> Selection:
        fields = {role: name for role in self.wanted if (name := self._field(role, found, where)) is not None}
        labels = {role for role in self.labels if role not in self.names}
        served: dict[str, str] = {}
        for role, name in fields.items():
            if role not in self.labels and served.setdefault(name, role) != role:
                raise ParityError(f"{where}: {name} cannot be both {served[name]} and {role}. Check --field.")
        second_masks = {
            role: second
            for role, name in fields.items()
            if role.endswith("mask") and _plain(name) in _SECOND_MASKS
            for second in _matches([_SECOND_MASKS[_plain(name)]], found)
        }
        kept = {name for role, name in fields.items() if role not in labels}
        return Selection(fields, second_masks, frozenset(fields.values()) - kept)

    def _field(self, role: str, found: Sequence[str], where: str) -> str | None:
        if role in self.names:
            name = self.names[role]
            matches = [name] if name in found else _matches([name], found)
        else:
            taken = {_plain(name) for name in self.names.values()}
            matches = _matches([name for name in self.wanted[role] if name not in taken], found)
            if role in self.labels or (role in self.optional and not matches):
                return next(iter(matches), None)
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"the {role} field is ambiguous: it could be {' or '.join(matches)}"
        else:
            expected = self.names.get(role) or " or ".join(self.wanted[role])
            problem = f"found no {role} field (expected {expected})"
        names = listed([name[:80] for name in found], most=_MAX_LISTED) or "none"
        advice = f"Name it with --field {role}=NAME"
        if role in self.otherwise and not matches:
            advice += f", or {self.otherwise[role]}"
        raise ParityError(f"{where}: {problem}. {advice}. Fields found: {names}.")


def is_nemo_mask(name: str) -> bool:
    return _plain(name) == "token_loss_mask"


def _plain(name: str) -> str:
    return name.strip().lower()


def _matches(candidates: Sequence[str], found: Sequence[str]) -> list[str]:
    return [name for candidate in map(_plain, candidates) for name in found if _plain(name) == candidate]
