"""The allowance and the judge, on numbers that can be checked by hand."""

import numpy as np
import pytest

from parity_harness.contract import Cell
from parity_harness.judge.allowance import bounds, judge
from parity_harness.model.case import Case, Expectation, Observation
from support import upstreams
from support.checks import pair

EPS = 2.0**-23
CONDITIONED = Cell("applicable", "conditioned", factor=4.0)


def observed(value, gradient):
    return Observation(np.array(value), {} if gradient is None else {"x": np.array(gradient)})


def verdict(value, gradient, cell=CONDITIONED, terms=0):
    """Judge against a loss of 1 with the scale 10, and a gradient of [2] with the scale [5]."""
    reference = observed(1.0, [2.0])
    expectation = Expectation(reference, np.array(10.0), {"x": np.array([5.0])}, terms)
    return judge(observed(value, gradient), bounds((cell, cell), "float32", expectation, (reference, reference)))


@pytest.mark.parametrize(
    ("value", "gradient", "kind"),
    [
        (1 + 39 * EPS, [2 + 19 * EPS], None),
        (1 + 41 * EPS, [2.0], "value"),
        (1.0, [2 + 21 * EPS], "gradient"),
        (2.0, [3.0], "both"),
        (np.nan, [2.0], "not_finite"),
        (1.0, [np.inf], "not_finite"),
        (1.0, None, "off_graph"),
        ([1.0, 1.0], [2.0], "shape"),
    ],
)
def test_a_conditioned_cell_allows_the_factor_times_eps_times_the_scale(value, gradient, kind):
    assert verdict(value, gradient).kind == kind


def test_a_reference_with_no_gradient_has_a_gradient_of_zero():
    reference = observed(1.0, None)
    limits = bounds((CONDITIONED,) * 2, "float32", Expectation(reference, np.array(10.0)), (reference, reference))

    assert [judge(observed(1.0, gradient), limits).kind for gradient in (None, [0.0], [1e-9])] == [
        None,
        None,
        "gradient",
    ]


def test_a_long_sum_widens_the_value_alone():
    assert verdict(1 + 139 * EPS, [2.0], terms=20).kind is None
    assert verdict(1 + 141 * EPS, [2 + 21 * EPS], terms=20).kind == "both"


def test_the_share_is_of_the_fullest_allowance():
    assert verdict(1 + 10 * EPS, [2 + 10 * EPS]).share == pytest.approx(0.5)


def test_tolerance_and_bitwise_cells():
    tolerance = Cell("applicable", "tolerance", atol=0.1, rtol=0.5)
    assert verdict(1.59, [3.09], tolerance).kind is None
    assert verdict(1.61, [3.11], tolerance).kind == "both"
    assert verdict(1.0, [2.0], Cell("applicable", "bitwise")).kind is None
    assert verdict(np.nextafter(1, 2), [2.0], Cell("applicable", "bitwise")).kind == "value"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = upstreams.prime_rl(tmp_path_factory.mktemp("judge") / "upstream").path
    with pair(upstream_path=str(path)) as sides:
        yield sides.comparison.reference


def tokens(trainer, sampler, advantage, dtype="float32", **options):
    arrays = {"trainer_logprobs": trainer, "inference_logprobs": sampler, "advantages": advantage}
    arrays = {name: np.array(values, np.float32) for name, values in arrays.items()}
    return Case({**arrays, "loss_mask": np.ones(len(trainer), bool)}, options, dtype, "test")


def test_the_scales_follow_from_autograd(reference):
    # L = -A exp(t - i) = -2, so |L| + |t dL/dt| + |i dL/di| + |A dL/dA| = 2 + 6 + 6 + 2, and the same holds for g.
    expectation = reference.expect(tokens([-3.0], [-3.0], [2.0], kl_tau=0.0))

    assert expectation.observation.value == -2.0
    assert expectation.value_scale == pytest.approx(16.0)
    assert expectation.gradient_scales["trainer_logprobs"] == pytest.approx([16.0])


def test_a_token_is_near_an_edge_only_within_rounding_of_it(reference):
    case = tokens(np.log([0.7, 0.7001, 0.6]), np.log([0.5] * 3), [1.0] * 3)

    assert reference.near_thresholds(case, 4.0, "float32").tolist() == [True, False, False]


def test_an_exact_tie_is_no_matter_of_rounding(reference):
    case = tokens([-1.0, np.nextafter(np.float32(-1), 0)], [-1.0, -1.0], [1.0, 1.0], dppo_mask_high=0.0)

    assert reference.near_thresholds(case, 4.0, "float32").tolist() == [False, True]
