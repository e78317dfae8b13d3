"""The quality tier: every fault in tests/adapters is found, shrunk and explained, and no correct adapter is blamed."""

import pytest

from support import upstreams
from support.engine import corpus, spec

OPEN, MORE, OTHER, VERL = map(corpus, ("open_set", "more_losses", "other_targets", "verl_targets"))
NEEDS_LENGTH = {"tail_chunk_lost": 1025, "narrow_running_total": 5000}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return {"upstream_path": str(upstreams.prime_rl(tmp_path_factory.mktemp("quality") / "upstream").path)}


@pytest.fixture(params=["stand-in", "real"])
def live(request, stand_in, monkeypatch):
    if request.param == "stand-in":
        return stand_in
    monkeypatch.setenv("PRIME_RL_REPO", str(request.getfixturevalue("prime_rl_clone")))
    return {"upstream_rev": "v0.8.0"}


def assert_passes(result):
    assert [finding.message for finding in result.findings] == []
    assert result.matched == result.run >= 1000


@pytest.mark.parametrize("name", OPEN["FAULTY"])
def test_a_fault_is_shrunk_explained_and_replayed(engine, live, name):
    adapter = spec("open_set", name)
    result = engine.check(adapter, **live)

    (finding,) = result.findings
    assert (finding.cause and finding.cause.kind) == OPEN["FAULTY"][name]
    assert result.interface.tokens(finding.example.case) <= NEEDS_LENGTH.get(name, 2)
    assert engine.replay(finding.counterexample, adapter).findings
    assert not engine.replay(finding.counterexample, "composer_loss:loss_fn").findings


@pytest.mark.parametrize("name", OPEN["CORRECT"])
def test_a_correct_adapter_passes_with_room_to_spare(engine, live, name):
    result = engine.check(spec("open_set", name), **live)

    assert_passes(result)
    assert max(count.share for count in result.regimes.values()) < 0.5


@pytest.mark.parametrize("name", OPEN["FAULTY"])
def test_the_recording_finds_a_fault_and_names_no_wrong_cause(engine, name):
    adapter = spec("open_set", name)
    (finding,) = engine.check(adapter).findings

    assert finding.cause is None or finding.cause.kind == OPEN["FAULTY"][name]
    assert engine.replay(finding.counterexample, adapter).findings
    assert not engine.replay(finding.counterexample, "composer_loss:loss_fn").findings


@pytest.mark.parametrize(
    "adapter",
    [spec(file, name) for file, names in (("open_set", OPEN), ("more_losses", MORE)) for name in names["CORRECT"]],
    ids=lambda adapter: adapter.rpartition(":")[2],
)
def test_the_recording_passes_a_correct_adapter(engine, adapter):
    assert_passes(engine.check(adapter))


@pytest.mark.parametrize("name", MORE["FAULTY"])
def test_the_recording_finds_a_further_fault(engine, name):
    assert engine.check(spec("more_losses", name), verdict_only=True).findings


@pytest.mark.parametrize("name", [*MORE["FAULTY"], *MORE["NARROW"]])
def test_a_live_check_finds_a_further_fault(engine, stand_in, name):
    assert engine.check(spec("more_losses", name), verdict_only=True, **stand_in).findings


@pytest.mark.parametrize("name", MORE["CORRECT"])
def test_a_live_check_passes_a_further_rewrite(engine, stand_in, name):
    assert_passes(engine.check(spec("more_losses", name), **stand_in))


@pytest.mark.parametrize("name", OTHER["FAULTY"])
def test_a_fault_in_another_target_is_found(engine, stand_in, name):
    assert engine.check(
        spec("other_targets", name), target=OTHER["FAULTY"][name][0], verdict_only=True, **stand_in
    ).findings


@pytest.mark.parametrize("name", OTHER["CORRECT"])
def test_a_rewrite_of_another_target_passes(engine, stand_in, name):
    assert_passes(engine.check(spec("other_targets", name), target=OTHER["CORRECT"][name], **stand_in))


@pytest.mark.parametrize("name", [*VERL["FAULTY"], *VERL["PER_TASK_FAULTY"]])
def test_a_fault_against_verl_is_found(engine, verl_wheels, name):
    target, _ = (VERL["FAULTY"] | VERL["PER_TASK_FAULTY"])[name]
    where = {"target": target, "upstream_path": str(verl_wheels["0.9.1"]), "per_task": name in VERL["PER_TASK_FAULTY"]}

    assert engine.check(spec("verl_targets", name), verdict_only=True, **where).findings


@pytest.mark.parametrize("name", [*VERL["CORRECT"], *VERL["PER_TASK_CORRECT"]])
def test_a_rewrite_of_verl_passes(engine, verl_wheels, name):
    target = (VERL["CORRECT"] | VERL["PER_TASK_CORRECT"])[name]
    where = {"target": target, "upstream_path": str(verl_wheels["0.9.1"]), "per_task": name in VERL["PER_TASK_CORRECT"]}

    assert_passes(engine.check(spec("verl_targets", name), **where))
