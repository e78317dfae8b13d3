"""The prover alone, without the sweep's help, on the adapters in tests/adapters."""

import pytest

from parity_harness.jobs.proof import open_prover
from support import upstreams
from support.checks import assert_code, check, corpus, pair, spec

pytestmark = pytest.mark.slow

OPEN, MORE, OTHER, SLIPS = map(corpus, ("open_set", "more_losses", "other_targets", "slips"))
# Each of these takes many seconds.
TOO_SLOW = {"floor_by_dtype", "count_in_a_byte", "checkpointed"}
# The faults that a trace could miss. Every other is a plain difference of formulas, and the open set has each kind.
HARD_TO_TRACE = ("state", "length", "edit", "graph", "backward", "raises")
FAULTS = [
    *(("open_set", name) for name in OPEN["FAULTY"]),
    *(("slips", name) for name in SLIPS["FAULTY"] if name not in TOO_SLOW),
    *(("more_losses", name) for name, kind in MORE["FAULTY"].items() if kind in HARD_TO_TRACE),
]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return str(upstreams.prime_rl(tmp_path_factory.mktemp("proofs") / "upstream").path)


def decided(file, name, upstream, **settings):
    with pair(adapter=spec(file, name), upstream_path=upstream, **settings) as sides, open_prover(sides) as prover:
        return prover.decide()[0].status


@pytest.mark.parametrize(("file", "name"), FAULTS)
def test_no_fault_is_proved(stand_in, file, name):
    assert decided(file, name, stand_in) != "proved"


@pytest.mark.parametrize("name", [name for name in MORE["NARROW"] if "dropped" in name or "capped" in name])
def test_narrow_faults_are_refuted(stand_in, name):
    assert decided("more_losses", name, stand_in) == "refuted"


def test_most_correct_adapters_are_proved_and_none_is_refuted(stand_in):
    found = [decided("open_set", name, stand_in) for name in OPEN["CORRECT"]]
    found += [decided("more_losses", name, stand_in) for name in MORE["CORRECT"] if name not in TOO_SLOW]
    losses = {name: target for name, target in OTHER["CORRECT"].items() if target != "prime-rl:logprobs"}
    found += [decided("other_targets", name, stand_in, target=target) for name, target in losses.items()]
    assert "refuted" not in found
    assert found.count("proved") >= 28


def test_a_fault_of_underflow_is_left_to_the_sweep_which_forbids_the_proof(stand_in):
    assert decided("more_losses", "ratio_of_probabilities", stand_in) == "proved"
    run = check("--adapter", spec("more_losses", "ratio_of_probabilities"), "--upstream-path", stand_in, "--prove")
    assert assert_code(run, 1).json["proof"]["status"] == "refuted"


def test_the_bundled_adapter_is_proved_against_the_real_release(prime_rl_clone):
    run = assert_code(check("--upstream-repo", prime_rl_clone, "--upstream-rev", "v0.8.0", "--prove"), 0)
    assert run.json["proof"]["status"] == "proved"


def test_a_padded_batch_is_proved_under_each_of_verls_averages(verl_wheels):
    assert decided("verl_targets", "cispo_detached_first", str(verl_wheels["0.9.1"]), target="verl:cispo") == "proved"
