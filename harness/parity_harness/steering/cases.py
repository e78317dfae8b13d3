"""Builds the steered cases: around each threshold that was found, and at the constants that the adapter holds."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.decision import Site, Trace
from parity_harness.draw.losses import PLAIN
from parity_harness.draw.scales import generator, unlike_defaults
from parity_harness.interface import LOGPROBS, with_options
from parity_harness.reference.live import LiveReference
from parity_harness.result import Branch
from parity_harness.rules import Rules
from parity_harness.steering.roots import Columns, Line, Root, Token, find_roots, join
from parity_harness.targets.base import Target

_OFFSETS = np.array([2.0**-17, 2.0**-12, 2.0**-6, 2.0**-1])
_AROUND_ZERO = np.array([1e-18, 1e-12, 1e-7, 1e-3])
_SAMPLER_PROBABILITIES = (0.5, 0.03, 0.95)
# exp(84) is the last ratio that float32 can still add a few of.
_MAX_LOG_RATIO = 84.0
_MAX_CONSTANTS, _MAX_SECOND_BASES, _MAX_LENGTH, _MAX_TILED = 14, 8, 131_072, 512


@dataclass
class Steering:
    """`candidate` traces the adapter, if there is one. `prepare` fits a case to the options that it takes."""

    target: Target
    rules: Rules
    reference: LiveReference
    candidate: Callable[[Case], Trace] | None = None
    prepare: Callable[[Case], Case] = lambda case: case
    candidate_traces: list[Trace] = field(default_factory=list)
    _ways: dict[tuple[str, Site], set[bool]] = field(default_factory=lambda: defaultdict(set))

    def cases(self, ordinary: Sequence[Case]) -> Iterator[Case]:
        """`ordinary` are a few cases of the sweep, which show the code paths and constants of both sides."""
        theirs = {constant for case in ordinary for constant in self._watch(case)}
        constants = {constant for trace in self.candidate_traces for constant in trace.constants} - theirs
        own = sorted({abs(constant) for constant in constants} - {0.0, 1.0, 2.0}, key=lambda c: -abs(math.log(c)))
        own = own[:_MAX_CONSTANTS]
        other = unlike_defaults(generator("steered"), self.target.interface.options)
        for options in [{}, other] if other else [{}]:
            yield from self._around_roots(options, own)
        yield from self._at_constants(own)

    def branches(self) -> tuple[Branch, ...]:
        lines: dict[tuple[str, str, int, str], bool] = {}
        for (side, site), ways in self._ways.items():
            key = (side, site.file, site.line, site.op)
            lines[key] = lines.get(key, True) and len(ways) == 2
        return tuple(Branch(*key, both) for key, both in sorted(lines.items()))

    def _around_roots(self, options: Mapping[str, Any], constants: Sequence[float]) -> Iterator[Case]:
        def roots(trace: Callable[[Case], Trace], lines: Sequence[Line]) -> dict[object, Root]:
            found = find_roots(lambda columns: trace(self._case(columns, options, "float64")), lines, constants)
            return {root.place: root for root in found}

        lines = self._lines(self._bases())
        found = roots(self.reference.side.trace, lines)
        if self.candidate:
            novel = [root for place, root in roots(self.candidate, lines).items() if place not in found]
            found |= {root.place: root for root in novel}
            # A window may need two conditions at once. So search again, from just beyond the adapter's own thresholds.
            known = {place[1] for place in found if found[place] not in novel}  # type: ignore[index]
            if beyond := _beyond([root for root in novel if root.place[1] not in known]):
                found |= roots(self.candidate, self._lines(beyond))
        yield from self._settled([root.line.at(_around(root)) for root in found.values()], options)

    def _at_constants(self, constants: Sequence[float]) -> Iterator[Case]:
        """Reach what no line does: a condition on the whole sequence, on a length, or in plain Python."""
        interface, base = self.target.interface, self._bases()[0]
        groups, advantage = [], interface.by_role.get("advantage")
        for constant, line in itertools.product(constants, self._lines([base])):
            sizes = [constant, abs(math.log(constant))] if line.field.role in LOGPROBS else [constant]
            origins = [0.0, base[line.field.name]] if line.field.role in LOGPROBS and not line.follower else [0.0]
            for size, origin, sign in itertools.product(sizes, origins, (-1, 1)):
                for factors in ((1.0, 1.001, 1.05, 2.0), (0.999, 0.5)):
                    groups.append(group := line.at(origin + sign * size * np.array(factors)))
                    if advantage and line.field != advantage:  # one sign or the other is inside the trust region
                        group[advantage.name][1::2] *= -1
        # A whole number among the constants may be a count of tokens that has to be passed as well.
        counts = [int(c) + 1 for c in constants if c % 1 == 0 and 4 < c <= _MAX_TILED and interface.policy]
        for case in self._settled(groups, {}, ("float32",)):
            yield case
            if counts and interface.tokens(case) > 2:
                yield interface.take(case, interface.axes[0], np.arange(max(counts)) % interface.shape(case)[0])

        plain = self._case(self._lines([base])[0].at(np.array([-0.5, -0.75, -1.0, -3.0])), {}, "float64")
        for constant in constants:
            for option in (option for option in interface.options if option.kind == "float"):
                values = [value for value in (constant / 2, constant, constant * 2) if 1e-12 < value < 1e6]
                yield from (
                    self.prepare(with_options(plain, {option.name: v})) for v in values if not option.problem(v)
                )
            if constant % 1 == 0 and 4 < constant <= _MAX_LENGTH and self.target.conditioning != "noise":
                for length in (int(constant) + step for step in (-1, 0, 1)):
                    yield interface.take(plain, "token", np.arange(length) % interface.shape(plain)[-1])

    def _settled(
        self, groups: Iterable[Columns], options: Mapping[str, Any], dtypes: Sequence[str] = ("float64", "float32")
    ) -> Iterator[Case]:
        """Make a small case of each group, less its tokens that are invalid or within rounding of upstream's edges."""
        groups = [kept for group in groups if (kept := _only(group, self._valid(group)))]
        if not groups:
            return
        whole = self._case(join(groups), options, "float32")
        self._watch(whole)
        near = self.reference.edges(whole, self.rules.edge_eps, "float32").ravel()
        near &= not near.all()  # a decision on the whole batch says nothing of these small cases
        ends = np.cumsum([len(next(iter(group.values()))) for group in groups])
        for group, is_near in zip(groups, np.split(near, ends[:-1]), strict=True):
            if kept := _only(group, ~is_near):
                case = self._case(kept, options, "float32")
                yield from (replace(case, dtype=dtype) for dtype in dtypes if dtype in self.rules.dtypes)

    def _valid(self, group: Columns) -> Array:
        interface = self.target.interface
        valid = np.all(
            [group[f.name] <= 0 if f.role in LOGPROBS else abs(group[f.name]) < 1e13 for f in self._floats], 0
        )
        if "sampler" in interface.by_role:
            valid &= (
                group[interface.by_role["trainer"].name] - group[interface.by_role["sampler"].name] < _MAX_LOG_RATIO
            )
        return valid

    def _watch(self, case: Case) -> frozenset[float]:
        """Note which way each side's decisions go on a case. Return upstream's constants."""
        traces = {"upstream": self.reference.side.trace(case)}
        if self.candidate:
            traces["adapter"] = self.candidate(case)
            self.candidate_traces.append(replace(traces["adapter"], decisions=()))
        for side, trace in traces.items():
            for decision in (decision for decision in trace.decisions if decision.kind != "ranking"):
                went = decision.taken > 0
                self._ways[side, decision.site] |= {True} if went.any() else set()
                self._ways[side, decision.site] |= set() if went.all() else {False}
        return traces["upstream"].constants

    def _case(self, columns: Columns, options: Mapping[str, Any], dtype: str) -> Case:
        return self.prepare(with_options(self.target.token_case(columns, dtype, "steered"), options))

    @property
    def _floats(self) -> list[Any]:
        return [field for field in self.target.interface.fields if field.is_float]

    def _bases(self) -> list[Token]:
        roles = self.target.interface.by_role
        plain = {field.name: PLAIN.get(field.role, 0.5) for field in self._floats}
        if "sampler" not in roles:
            return [plain]
        bases: list[Token] = []
        for probability, advantage in itertools.product(_SAMPLER_PROBABILITIES, (1.0, -1.0, 0.0)):
            logprob = float(np.float32(math.log(probability)))
            base = plain | {roles["sampler"].name: logprob, roles["trainer"].name: logprob - 2.0**-5}
            bases.append(base | ({roles["advantage"].name: advantage} if "advantage" in roles else {}))
        return bases

    def _lines(self, bases: Sequence[Token]) -> list[Line]:
        roles = self.target.interface.by_role
        lines = []
        for number, base in enumerate(bases):
            pair = [roles[role] for role in ("trainer", "sampler") if role in roles]
            # The other streams are walked from fewer points, since a threshold on one rarely depends on the logprobs.
            others = [field for field in self._floats if field not in pair] if number < 2 or len(bases) < 9 else []
            lines += [Line(base, field) for field in (*pair, *others)]
            lines += [Line(base, pair[1], pair[0].name)] if len(pair) == 2 else []
        return lines


def _around(root: Root) -> Array:
    if root.place[1] == "0":
        return np.concatenate([-_AROUND_ZERO, [0.0], _AROUND_ZERO])
    steps = abs(root.low) * _OFFSETS
    return np.concatenate([root.low - steps, [root.low, root.high], root.high + steps])


def _beyond(roots: Sequence[Root]) -> list[Token]:
    """Return a token a little to each side of each decision's first root."""
    first = {root.key: root for root in reversed(roots)}
    sides = [root.line.at(_around(root)[[2, -2]]) for root in first.values()]
    tokens = [{name: float(np.float32(column[at])) for name, column in side.items()} for side in sides for at in (0, 1)]
    return list(tokens[:_MAX_SECOND_BASES])


def _only(group: Columns, keep: Array) -> Columns:
    return {name: column[keep] for name, column in group.items()} if keep.any() else {}
