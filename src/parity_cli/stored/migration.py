"""Turns each older version's records into the next one's."""

from __future__ import annotations

from typing import Any

from msgspec.structs import asdict

from parity_cli.stored import version_1 as v1
from parity_cli.stored import version_2 as v2

_PRIME_RL = "prime_rl.trainer.rl.loss"
_VERL = "verl.trainer.ppo.core_algos"
# By version 1's family: the convention, the function's module, and its outputs.
_FAMILIES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "PrimeLoss": ("prime-rl", _PRIME_RL, ()),
    "PrimeLogprobs": ("plain", _PRIME_RL, ("logprobs",)),
    "VerlLoss": ("verl loss", _VERL, ()),
    "VerlAdvantage": ("verl estimator", _VERL, ("advantages", "returns")),
}
_NO_TOTALS = "a batch that is part of a larger step (an older parity made this recording; make it again)"
_ROLES = {"trainer": "new", "sampler": "old", "logprob": "ref"}


def recording_from_1(old: v1.Recording) -> v2.Recording:
    return v2.Recording(
        **_but(old, "origin", "narrows", "interface"),
        origin=v2.Origin(**asdict(old.origin)),
        interface=_interface(old.interface),
        uses_float32=old.narrows,
    )


def counterexample_from_1(old: v1.Counterexample) -> v2.Counterexample:
    interface, origin = _interface(old.interface), v2.Origin(**asdict(old.origin))
    return v2.Counterexample(
        **_but(old, "origin", "interface", "answer", "check", "before", "narrows", "extra", "as_trainer"),
        origin=origin,
        reference=interface,
        answer=answer_from_1(old.answer, old.interface),
        relation=old.check or None,
        before=tuple(v2.Case(**asdict(case)) for case in old.before),
        uses_float32=old.narrows,
        given=old.extra,
        trainer_kwargs=old.as_trainer,
        upstream=origin,
        target=interface,
    )


def answer_from_1(old: v1.Answer, interface: v1.Interface) -> v2.Answer:
    """Version 1 had one gradient, which had no name."""
    trained = [field.name for field in interface.fields if field.role in ("trainer", "logits")][:1]

    def named(gradient: Any) -> dict[str, Any]:
        return {} if gradient is None else dict.fromkeys(trained, gradient)

    def observation(seen: v1.Observation) -> v2.Observation:
        return v2.Observation(**_but(seen, "gradient"), gradients=named(seen.gradient))

    known = old.expectation
    expectation = v2.Expectation(
        observation(known.observation), known.value_scale, named(known.gradient_scale), known.terms, known.floor
    )
    native = observation(old.native) if old.native else None
    return v2.Answer(v2.Case(**asdict(old.case)), expectation, native, old.keeps)


def _interface(old: v1.Interface) -> v2.Interface:
    convention, module, outputs = _FAMILIES.get(old.family, (old.family, "", ()))
    fields = [
        v2.Field(
            name=field.name,
            role="sampler" if field.name == "rollout_log_probs" else _ROLES.get(field.role, field.role),
            axes=field.axes,
            optional=field.optional,
            passed_as="int64" if field.integer else "",
        )
        for field in old.fields
    ]
    has_totals = any(option.name == "global_batch_info" for option in old.options)
    return v2.Interface(
        **_but(old, "family", "function", "fields", "options", "unchecked"),
        unchecked=(*old.unchecked, _NO_TOTALS) if has_totals else old.unchecked,
        convention=convention,
        function=f"{module}:{old.function}",
        fields=tuple(fields),
        options=tuple(v2.Option(**asdict(option)) for option in old.options),
        outputs=outputs,
        output_axes=("row", "token") if outputs else (),
        layout="per task" if any(field.role == "task" for field in fields) else "",
    )


def _but(record: Any, *dropped: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(record).items() if name not in dropped}
