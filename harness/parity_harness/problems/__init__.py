"""The kinds of function that can be checked. Each says how its cases are drawn, and how rounding affects it."""

from parity_harness.model.interface import Interface
from parity_harness.problems.advantages import Advantages
from parity_harness.problems.base import Problem
from parity_harness.problems.logits import FromLogits, Logprobs
from parity_harness.problems.losses import TokenLoss, TokenQuantity
from parity_harness.problems.values import ValueErrors, ValueLoss
from parity_stubs.errors import ParityError

# The first that fits is taken.
PROBLEMS: tuple[type[Problem], ...] = (
    Advantages,
    Logprobs,
    FromLogits,
    ValueLoss,
    ValueErrors,
    TokenQuantity,
    TokenLoss,
)


def problem_of(interface: Interface) -> Problem:
    for problem in PROBLEMS:
        if problem.fits(interface):
            return problem(interface)
    raise ParityError(
        f"{interface.function_name} takes no logprobs, logits, hidden states, values or rewards that parity can name. "
        "Say which parameter is which, as in --input NAME=new."
    )
