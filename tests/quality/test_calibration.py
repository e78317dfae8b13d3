"""Upstream passes against itself, for every target and dtype, with nothing excused."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from parity_cli.checking.requests import open_live
from parity_cli.contract import load_contract
from parity_cli.settings import Settings
from parity_harness.model.dtypes import FORMATS
from parity_harness.judge import bounds, judge
from parity_harness.reference.live import LiveReference
from parity_harness.rules import Rules
from support import upstreams

PRIME_RL = ["default", "ipo", "ref_kl", "ce", "logprobs"]
VERL = [
    *("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "loss/gpg", "kl_cov", "dro", "cispo"),
    *("gae", "grpo", "grpo_vectorized", "gdpo", "grpo_passk", "reinforce_plus_plus", "reinforce_plus_plus_baseline"),
    *("rloo", "rloo_vectorized", "opo", "remax", "adv/gpg", "optimal_token_baseline", "tir_optimal_token_baseline"),
]


def outside_the_allowance(settings, seeds=1):
    """Return the cases on which upstream, in their own dtype and away from its thresholds, leaves the allowance."""
    reference = LiveReference(open_live(settings, None), torch.device("cpu"))
    target, outside, compared = reference.side.target, [], 0
    rules = Rules.of(load_contract(), target.op_class, ["float16"], None)
    for case in (case for seed in range(seeds) for case in target.seeded_cases(seed, list(FORMATS))):
        native, expectation = reference.native(case), reference.expect(case)
        precise = expectation.observation
        if native.trouble or precise.trouble:
            continue
        compared += 1

        def holds(known, case=case, native=native, precise=precise):
            limits = bounds(rules.pair(case.dtype), case.dtype, known, (precise, precise))
            return judge(replace(native, edited=()), limits, target.ignored(case, precise.value)).kind is None

        if not holds(expectation) and not holds(reference.refine(case, expectation)):
            outside += [] if reference.edges(case, rules.edge_eps, case.dtype).any() else [(case.regime, case.dtype)]
    assert compared > 20 * seeds
    return outside


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", PRIME_RL)
def test_the_stand_in_for_prime_rl(name, tmp_path):
    path = upstreams.prime_rl(tmp_path / "upstream").path
    assert outside_the_allowance(Settings(target=f"prime-rl:{name}", upstream_path=str(path))) == []


@pytest.mark.parametrize(
    ("rev", "name"), [("v0.4.0", "default"), ("v0.5.0", "default"), *(("v0.8.0", name) for name in PRIME_RL)]
)
def test_prime_rl(rev, name, prime_rl_clone, monkeypatch):
    monkeypatch.setenv("PRIME_RL_REPO", str(prime_rl_clone))
    assert outside_the_allowance(Settings(target=f"prime-rl:{name}", upstream_rev=rev), seeds=4) == []


@pytest.mark.parametrize("name", VERL)
def test_verl(name, verl_wheels):
    assert (
        outside_the_allowance(Settings(target=f"verl:{name}", upstream_path=str(verl_wheels["0.9.1"])), seeds=3) == []
    )


def test_verl_geo_mean_leaves_it_rarely(verl_wheels):
    """It takes the log of a zero weight plus 1e-10, and rounds at that log's size. The check sets such a case aside."""
    assert len(outside_the_allowance(Settings(target="verl:geo_mean", upstream_path=str(verl_wheels["0.9.1"])), 3)) <= 1
