"""Every kind of call that a proof must cover: each dtype, each optional input, each choice, with totals and without."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from parity_harness.model.case import Case
from parity_harness.model.dtypes import FORMATS
from parity_harness.problems.drawing import generator, pick
from parity_harness.search.proof.formulas import Variant
from parity_harness.trainers.mapping import Pairing
from parity_stubs.option import Option


class _Given(Enum):
    AS_A_SYMBOL = 1
    NOT_AT_ALL = 2


class Variants:
    """Leaving an option out is giving it its default, if both signatures show the same one. That needs no trace.

    No signature shows the defaults of the `hidden` options, which go by the names that the sides give them.
    """

    def __init__(self, pairing: Pairing, hidden: Collection[str] = ()) -> None:
        self._pairing = pairing
        interface = pairing.shared
        self._options = {option.name: option for option in interface.options}
        optional = [item.name for item in interface.fields if item.optional]
        absent = [frozenset(names) for n in range(len(optional) + 1) for names in itertools.combinations(optional, n)]
        self._calls: list[Sequence[Any]] = [
            list(FORMATS),
            absent,
            [False, True][: 1 + bool(interface.totals)],
        ]
        unseen = {side.options.get(name) for side in (pairing.reference, pairing.candidate) for name in hidden}
        self._ways = {name: self._ways_of(option, name in unseen) for name, option in self._options.items()}
        self._ways |= {name: list(values) for name, values in pairing.fixed.items()}

    @property
    def count(self) -> int:
        return math.prod(map(len, (*self._calls, *self._ways.values())))

    @property
    def fullest(self) -> Variant:
        """Return one in which every input and every option is given."""
        return self._variant([ways[0] for ways in self._calls], [ways[0] for ways in self._ways.values()])

    def __iter__(self) -> Iterator[Variant]:
        needed = [name for name in self._ways if name in self._pairing.fixed or self._options[name].required]
        defaults = [ways if name in needed else [_Given.NOT_AT_ALL] for name, ways in self._ways.items()]
        options = [*itertools.product(*self._ways.values())]
        options += [ways for ways in itertools.product(*defaults) if ways not in options]
        for call, ways in itertools.product(itertools.product(*self._calls), options):
            yield self._variant(call, ways)

    def sample(self, count: int) -> list[Variant]:
        rng = generator("variants")
        dtypes, *others = self._calls
        return [
            self._variant(
                [dtypes[0], *(pick(rng, ways) for ways in others)], [pick(rng, w) for w in self._ways.values()]
            )
            for _ in range(count)
        ]

    def of(self, case: Case) -> Variant:
        """Return the variant that a case belongs to."""
        absent = frozenset(item.name for item in self._pairing.shared.fields if item.name not in case.arrays)
        ways = []
        for name, allowed in self._ways.items():
            is_number = _Given.AS_A_SYMBOL in allowed and case.options.get(name) is not None
            ways.append(_Given.AS_A_SYMBOL if is_number else case.options.get(name, _Given.NOT_AT_ALL))
        return self._variant([case.dtype, absent, case.totals is not None], ways)

    def _variant(self, call: Sequence[Any], ways: Sequence[Any]) -> Variant:
        dtype, absent, has_totals = call
        given = dict(zip(self._ways, ways, strict=True))
        symbols = tuple(name for name, way in given.items() if way is _Given.AS_A_SYMBOL)
        settings = {name: way for name, way in given.items() if not isinstance(way, _Given)}
        return Variant(dtype, absent, symbols, settings, has_totals)

    def _ways_of(self, option: Option, is_hidden: bool) -> list[Any]:
        if option.kind == "other":
            return [_Given.NOT_AT_ALL]
        ways: list[Any] = list({"bool": (False, True), "choice": option.choices}.get(option.kind, [_Given.AS_A_SYMBOL]))
        ways += [None] if option.nullable and None not in ways else []
        is_covered = not is_hidden and _is_among(option.default, ways, option)
        is_covered = is_covered and all(default == option.default for default in self._defaults(option.name))
        return ways if option.required or is_covered else [*ways, _Given.NOT_AT_ALL]

    def _defaults(self, name: str) -> Iterator[Any]:
        for binding in (self._pairing.reference, self._pairing.candidate):
            defaults: Mapping[str, Any] = {**binding.own.defaults, **binding.fallbacks}
            yield from (
                defaults.get(own, _Given.NOT_AT_ALL) for own, shared in binding.options.items() if shared == name
            )


def _is_among(default: Any, ways: list[Any], option: Option) -> bool:
    if default is None or _Given.AS_A_SYMBOL not in ways:
        return default in ways
    return option.problem(default) is None and math.isfinite(default)
