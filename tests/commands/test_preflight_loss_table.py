"""Given an upstream, a prime-rl config's loss table is held against that revision's own options."""

import pytest

from support import upstreams
from support.preflight_project import hold, keys, rule


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    return upstreams.prime_rl(tmp_path_factory.mktemp("loss") / "upstream", "v0.5.0", "v0.8.0")


def against(repo, rev, config, *args, rules=""):
    return hold(config, rules, "--upstream-repo", repo, "--upstream-rev", rev, *args, name="rl.toml")


@pytest.mark.parametrize("table", ["trainer.loss", "loss"])
@pytest.mark.parametrize(
    ("lines", "bad"),
    [
        ("kl_tau = 0\ndppo_mask_low = 0.3", []),
        ("type = 'ipo'\nipo_threshold = 0.2", []),
        ("type = 'custom'\nimport_path = 'a.b'\nkwargs = {anything = -1}", []),
        (
            "kl_tua = 0.1\nadv_tau = -1\nkl_tau = '0.1'\ndppo_mask_low = true",
            ["kl_tua", "adv_tau", "kl_tau", "dppo_mask_low"],
        ),
        ("kl_tau = nan\nadv_tau = [1]", ["kl_tau", "adv_tau"]),
        ("ipo_threshold = 0.2", ["ipo_threshold"]),
        ("type = 'ppo'", ["type"]),
        ("type = 'custom'", ["import_path"]),
    ],
)
def test_keys_and_values(upstream, table, lines, bad):
    run = against(upstream.path, "v0.8.0", f"[{table}]\n{lines}")
    assert (run.code, keys(run)) == (1 if bad else 0, [f"{table}.{name}" for name in bad])


def test_the_options_are_the_revisions_own(upstream):
    config = "[trainer.loss]\nipo_mask_low = 0.2"
    assert against(upstream.path, "v0.5.0", config).code == 0
    run = against(upstream.path, "v0.8.0", config)
    assert keys(run) == ["trainer.loss.ipo_mask_low"]
    assert "Did you mean 'dppo_mask_low'?" in run.stdout
    assert len(run.json["upstream"]["commit"]) == 40


def test_an_override_is_checked_too(upstream):
    run = hold("", "", "--upstream-path", upstream.path, "--set", "trainer.loss.kl_tau=-1", name="rl.toml")
    assert (keys(run), run.json["warnings"]) == (["trainer.loss.kl_tau"], [])


def test_a_config_with_no_loss_table_says_so(upstream):
    assert "Not checked: the loss table" in against(upstream.path, "v0.8.0", "n = 1", rules=rule("n == 1")).stdout
    assert against(upstream.path, "v0.8.0", "n = 1").code == 2


def test_an_upstream_that_cannot_be_read_is_an_error(upstream):
    assert against(upstream.path, "v9", "n = 1", rules=rule("n == 1")).code == 2


def test_the_real_releases(prime_rl_clone):
    config = "[trainer.loss]\nteacher_tau = 0.5\nkl_tau = -1"
    assert keys(against(prime_rl_clone, "v0.4.0", config)) == ["trainer.loss.kl_tau"]
    assert keys(against(prime_rl_clone, "v0.8.0", config)) == ["trainer.loss.teacher_tau", "trainer.loss.kl_tau"]
