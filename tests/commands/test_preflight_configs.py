"""Configs are read as their trainers read them."""

import sys
from pathlib import Path

import pytest

from support import parity
from support.hydra_reference import assert_as_hydra_composes
from support.preflight_project import hold, keys, only_finding, rule, warnings_of, write

SAME = {
    "run.yaml": "optim:\n  lr: 1e-5\n  betas: [0.9, 0.95]\n",
    "run.YML": "shared: &shared {lr: 1.0e-5}\noptim:\n  <<: *shared\n  betas: [0.9, 0.95]\n",
    "run.toml": "[optim]\nlr = 1e-5\nbetas = [0.9, 0.95]\n",
    "run.json": '{"optim": {"lr": 1e-5,\n"betas": [0.9, 0.95]}}',
}
GROUPS = {
    "model/small.yaml": "defaults: [base, /optim: sgd]\nwidth: 8\nlabel: w${.width}\n",
    "model/large.yaml": "defaults: [base]\nwidth: 64\n",
    "model/base.yaml": "width: 1\ndepth: 2\n",
    "optim/sgd.yaml": "lr: 0.1\n",
    "experiment/long.yaml": "# @package _global_\ndefaults:\n  - override /model@actor.model: large\nsteps: 900\n",
    "more/engine/fsdp.yaml": "shard: true\n",
    "run.yaml": """\
defaults:
  - model@actor.model: small
  - engine/fsdp@actor.engine
  - optional local: mine
  - _self_
  - override hydra/job_logging: stdout
hydra:
  searchpath: ["file://${oc.env:MORE}"]
steps: 3
alias: ${actor.model}
actor: {model: {depth: 4}}
sets: [{name: a}]
""",
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_result(name):
    checks = rule("optim.lr == 0.00001", "optim.betas == [0.9, 0.95]")
    assert hold(SAME[name], checks, name=name).code == 0
    assert hold("\ufeff" + SAME[name].replace("\n", "\r\n"), checks, name=name).code == 0
    run = hold(SAME[name], checks, "--set", "optim.betas[1]=0.99", "--set", "+optim={decay:0}", name=name)
    assert only_finding(run)["message"] == "optim.betas: expected [0.9, 0.95], found [0.9, 0.99]."
    assert run.json["values"][1] == {
        "key": "optim.betas",
        "configured": [0.9, 0.95],
        "effective": [0.9, 0.99],
        "overridden": True,
    }


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lr", "takes KEY=VALUE"),
        ("optim.lr=1,2", "a sweep"),
        ("+optim.lr=1", "there already"),
        ("~optim.gone", "no such key to delete"),
        ("~optim.lr=0", "another value"),
        ("optim.betas.2=1", "has no item 2"),
        ("optim.lr.inner=1", "has no keys"),
        ("optim@here=sgd", "no such config group"),
    ],
)
def test_a_bad_override_is_an_error(name, override, message):
    assert message in hold(SAME[name], rule("optim.lr > 0"), "--set", override, name=name).json["error"]


@pytest.mark.parametrize("name", SAME)
def test_a_mistyped_override_is_a_warning(name):
    run = hold(SAME[name], rule("optim.lr < 1"), "--set", "optim.rl=5", name=name)
    assert [warning["key"] for warning in run.json["warnings"]] == ["optim.rl"]


def test_a_table_named_defaults_is_an_ordinary_key():
    assert hold("defaults: &d {n: 1}\nrun: *d", rule("run.n == defaults.n")).code == 0


def test_a_key_still_to_be_filled_is_neither_present_nor_absent():
    assert [hold("a: ???", rule(check)).code for check in ("has(a)", "not has(a)")] == [1, 1]


def test_toml_has_no_interpolation():
    assert hold("a = '${b'\nday = 2024-01-01", rule("a == '${b'", "has(day)"), name="run.toml").code == 0


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model@actor.model=large"],
        ["+experiment=long", "actor.model.depth=7"],
        ["+optim@other=sgd", "~steps", "++sets.0.name=no", "+extra={a:[1,null]}"],
        ["++alias.width=5", "steps=1", "steps='2'", "hydra.run.dir=."],
    ],
)
def test_composition_equals_hydras(monkeypatch, tmp_path, overrides):
    write(GROUPS)
    monkeypatch.setenv("MORE", str(tmp_path / "more"))
    assert_as_hydra_composes(Path("run.yaml"), overrides)


def test_an_override_below_an_interpolation_is_refused_as_in_hydra():
    assert "b is an interpolation" in hold("a: {n: 1}\nb: ${a}", rule("a.n == 1"), "--set", "b.n=2").json["error"]


def test_an_override_reaches_through_interpolations():
    run = hold("a: 1\nb: ${a}", rule("b == 1"), "--set", "a=2")
    assert keys(run) == ["b"]
    assert {"key": "b", "configured": 1, "effective": 2, "overridden": True} in run.json["values"]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("${oc.env:NOT_SET}", "NOT_SET"),
        ("${multiply:2,3}", "multiply"),
        ("${gone}", "gone"),
        ("${b}", "Recursive"),
        ("???", "--set"),
    ],
)
def test_only_what_rules_use_is_resolved(value, named):
    config = f"a: 1\nb: {value}\n"
    assert hold(config, rule("a == 1")).code == 0
    finding = only_finding(hold(config, rule("a == 1", "b != 1")))
    assert finding["key"] == "b"
    assert named in finding["found"]
    assert hold(config, rule("b == 6"), "--set", "b=6").code == 0


def test_a_search_path_is_resolved_only_if_it_is_needed():
    write(GROUPS)
    head = "hydra: {searchpath: ['file://${oc.env:NOT_SET}']}\nn: 1\n"
    assert hold(head + "defaults: [optim: sgd]", rule("optim.lr == 0.1"), "--set", "n=2").code == 0
    for rest, args in [("defaults: [engine: fsdp]", []), ("defaults: [optional x: y]", []), ("", ["--set=+x=y"])]:
        assert "NOT_SET" in hold(head + rest, rule("n == 1"), *args).json["error"]


def test_a_package_on_the_search_path_is_not_imported(monkeypatch, tmp_path):
    write({"lib/some_trainer/__init__.py": "raise SystemExit", "lib/some_trainer/conf/base.yaml": "n: 1"})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    assert hold("hydra: {searchpath: ['pkg://some_trainer.conf']}\ndefaults: [base]", rule("n == 1")).code == 0
    assert "some_trainer" not in sys.modules


def test_a_group_that_the_launcher_must_choose():
    write(GROUPS)
    assert "You must specify 'optim'" in hold("defaults:\n  - optim: ???", rule("optim.lr < 1")).json["error"]
    assert hold("defaults:\n  - optim: ???", rule("optim.lr < 1"), "--set", "optim=sgd").code == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.yaml", "a: 1\na: 2", "found duplicate key a"),
        ("run.yaml", "a:\n\tb: 1", "not valid YAML at line 2"),
        ("run.yaml", "- 1", "a table of keys"),
        ("run.yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("run.yaml", "defaults: [gone]", "Could not load 'gone'"),
        ("run.yaml", "defaults: [run]", "without end"),
        ("run.yaml", "defaults: run.yaml", "without end"),
        ("run.yaml", "defaults: gone.yaml", "inherits from gone.yaml, which is not a file"),
        ("run.yaml", "defaults: 3", "must be a list"),
        ("run.yaml", "defaults: [{a: b, c: d}]", "as `- NAME` or `- GROUP: OPTION`"),
        ("run.json", '{"a": 1, "a": 2}', "given twice"),
        ("run.json", "[1]", "a table of keys"),
        ("run.toml", "a: 1", "not valid TOML"),
        ("run.ini", "a = 1", "must end in"),
    ],
)
def test_a_bad_config_is_an_error(name, text, message):
    assert message in hold(text, rule("a == 1"), name=name).json["error"]


def test_the_search_path_can_be_given_by_the_launcher():
    write(GROUPS)
    config = "hydra: {searchpath: ['pkg://not_installed.conf']}\ndefaults: [engine: fsdp]"
    assert "--set 'hydra.searchpath=[file://FOLDER]'" in hold(config, rule("engine.shard")).json["error"]
    assert hold(config, rule("engine.shard"), "--set", "hydra.searchpath=[file://more]").code == 0


NEMO_RL = {
    "grandparent.yaml": "n: 2\ndata: {name: math, split: train}\ntokens: ${mul:${n},${add:1,2}}\nmodel: base",
    "base.yaml": "defaults: grandparent.yaml\noptim: {lr: 1, betas: [1, 2]}",
    "other.yaml": "optim: {lr: 2}",
}


@pytest.mark.parametrize(
    ("config", "check"),
    [
        ("defaults: ../base.yaml\nn: 5", "tokens == 15 and optim.lr == 1 and not has(defaults)"),
        ("defaults: [../base.yaml, ../other.yaml]", "optim.lr == 2 and optim.betas == [1, 2]"),
        ("defaults: [../other.yaml, ../base.yaml]", "optim.lr == 1"),
        ("defaults: ../base.yaml\noptim: {betas: [3]}", "optim.betas == [3]"),
        ("defaults: ../base.yaml\ndata: {name: code}", "data.split == 'train'"),
        (
            "defaults: ../base.yaml\ndata: {_override_: true, name: code}",
            "not has(data.split) and not has(data._override_)",
        ),
        ("defaults: ../base.yaml\nmodel: ???", "model == 'base'"),
        ("defaults: ../base.yaml\nx: ${max:${div:8,${n}},3}", "x == 4"),
    ],
)
def test_nemo_rls_inheritance(config, check):
    write({**NEMO_RL, "recipes/run.yaml": ""})
    assert hold(config, rule(check), "--strict", name="recipes/run.yaml").code == 0


def test_an_inherited_value_can_be_overridden():
    write(NEMO_RL)
    assert only_finding(hold("defaults: [base.yaml]", rule("tokens == 6"), "--set", "n=3"))["found"] == "9"


def test_a_division_that_trainers_round_differently_is_not_guessed():
    assert "remainder" in only_finding(hold("x: ${div:3,2}", rule("x > 0")))["found"]


def test_a_parent_that_hydra_and_nemo_rl_place_differently():
    write({"model/base.yaml": "n: 1"})
    (warning,) = warnings_of(hold("defaults: [model/base.yaml]", rule("model.n == 1")))
    assert "For NeMo-RL write './model/base.yaml'; for Hydra, drop the extension" in warning
    assert hold("defaults: [./model/base.yaml]", rule("n == 1"), "--strict").code == 0
    assert hold("defaults: [model/base]", rule("model.n == 1"), "--strict").code == 0


def test_a_parent_that_is_written_for_hydra():
    write({**GROUPS, "base.yaml": "defaults: [optim: sgd]"})
    assert "write `defaults` as a list" in hold("defaults: base.yaml", rule("optim.lr < 1")).json["error"]
    assert hold("defaults: [base.yaml]", rule("optim.lr < 1")).code == 0


@pytest.mark.parametrize("name", ["run.toml", "run.json", "run.yaml"])
def test_only_yaml_needs_omegaconf(name, tmp_path):
    """OmegaConf 2.3 and Hydra 1.3 raise like this beside antlr 4.13."""
    write(
        {f"broken/{package}.py": "raise Exception('Could not deserialize ATN')" for package in ("omegaconf", "hydra")}
    )
    hold(SAME[name], rule("optim.lr == 2"), name=name)
    run = parity(
        "preflight", name, "--rules", "rules.toml", "--set", "optim.lr=2", env={"PYTHONPATH": tmp_path / "broken"}
    )
    if name == "run.yaml":
        assert "pip install 'omegaconf>=2.4'" in run.json["error"]
    else:
        assert run.code == 0
