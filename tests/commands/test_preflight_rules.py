"""The rules' language: what holds, what is a finding, and what is a mistyped rule."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT
from support.preflight_project import hold, keys, only_finding, preflight, rule, warnings_of, write

CONFIG = """\
n: 4
x: 0.5
nan: .nan
flag: true
text: "false"
none: null
env: {name: gym}
items: {keys: 1, _target_: a.B, lambda: 0.9, "a,b": all}
sizes: [1, 2, 2]
sets: [{name: a, on_disk: true}, {name: b, on_disk: false, weight: "${nowhere}"}]
"""


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("n == 4.0 and n != 5 and 3 < n <= 4", True),
        ("3 < n < 4", False),
        ("(n + 2) * 3 - 1 == 17 and n / 8 == x and n // 3 == 1 and n % 3 == 1 and -n < 0", True),
        ("flag", True),
        ("flag == True and none == None", True),
        ("not flag", False),
        ("none == null and n != null", True),
        ("none == false", False),
        ("nan <= 0 or nan > 0", False),
        ("max([x, nan]) < 1", False),
        ("env.name + '!' == 'gym!'", True),
        (
            "items.keys == 1 and items._target_ == 'a.B' and items['lambda'] < 1 and config['items']['a,b'] == 'all'",
            True,
        ),
        ("sizes == [1, 2, 2] and sizes[-1] == 2 and sum(sizes) == 5 and min(sizes) == 1 and abs(-n) == 4", True),
        ("sizes == [1, 2]", False),
        ("distinct(sizes)", False),
        ("n in ['auto', 4] and 'y' in env.name and 'name' in env and 3 not in sizes", True),
        ("n == 'auto' or n > 0", True),
        ("len(sets) == 2 and has(sets[1].weight) and not has(sets[0].weight) and not has(gone.deeper)", True),
        ("[one.name for one in sets if one.on_disk] == ['a']", True),
        ("all(one.on_disk for one in sets)", False),
        ("any(one.on_disk for one in sets)", True),
        ("(x if flag else gone) == 0.5", True),
        ("is_int(n) and is_number(x) and is_bool(flag) and is_string(text) and is_list(sets) and is_table(env)", True),
        ("is_int(flag) or is_number(flag) or is_int(x) or is_bool(text)", False),
        ("glob(lower(env('SOME')), '1,*b') and number(split(env('SOME'), ',')[0]) == 1", True),
        ("env('NOT_SET', 'no') == 'no'", True),
        ("n == 4\n and x == 1", False),
    ],
)
def test_conditions(monkeypatch, condition, holds):
    monkeypatch.setenv("SOME", "1, B")
    run = hold(CONFIG, rule(condition))
    assert run.code == (0 if holds else 1), run.output


@pytest.mark.parametrize(
    ("condition", "key", "found"),
    [
        ("text == false", "text", "'false' (a string compared with a boolean)"),
        ("text != true", "text", "'false' (a string compared with a boolean)"),
        ("not (text == true)", "text", "a string compared with a boolean"),
        ("text not in [true]", "text", "a string sought in a list that holds none"),
        ("text", "text", "a string where a boolean is needed"),
        ("not none", "none", "null where a boolean is needed"),
        ("flag and n", "n", "a number where a boolean is needed"),
        ("flag == 1", "flag", "a boolean compared with a number"),
        ("flag > 0", "flag", "a boolean where a number is needed"),
        ("sizes != [true, 2, 2]", "sizes", "a number compared with a boolean"),
        ("n * text == 1", "text", "a string where a number is needed"),
        ("len([one for one in sets if one.name]) == 2", "sets.0.name", "a string where a boolean is needed"),
        ("n % (x - 0.5) == 0", "n", "a division by zero"),
        ("all(letter != 'z' for letter in lower(text))", "text", "a string where a list is needed"),
        ("len([size for size in sizes if size - 1]) == 2", "sizes", "a number where a boolean is needed"),
        ("env.nam == 'gym' or flag", "env.nam", "no such key (did you mean env.name?)"),
        ("not has(flag.enabled)", "flag", "a boolean at flag, which has no keys"),
        ("sizes[3] == 1", "sizes.3", "no such key"),
        ("sets[1].weight != 0", "sets.1.weight", "'${nowhere}', which cannot be resolved"),
        ("env('NOT_SET') != 'a'", None, "no NOT_SET in the environment"),
    ],
)
def test_what_cannot_be_decided_is_a_finding(condition, key, found):
    finding = only_finding(hold(CONFIG, rule(condition)))
    assert finding["key"] == key
    assert found in finding["found"]


def test_a_guard_that_cannot_be_decided_does_not_skip_its_rule():
    assert keys(hold(CONFIG, rule("n == 4") + "when = 'gone == 1'\n" + rule("flag"))) == ["gone"]


def test_a_missing_key_is_named_once():
    assert keys(hold(CONFIG, rule("gone > 0", "gone < 9", "n % gone == 0"))) == ["gone"]


def test_a_default_stands_for_an_absent_key_alone():
    defaults = "[defaults]\nvideo.on_disk = false\n'n' = 1\n"
    assert hold(CONFIG, defaults + rule("not video.on_disk", "n == 4")).code == 0
    assert hold("n: 4\nvideo: ${nowhere}", defaults + rule("not video.on_disk")).code == 1
    assert hold("n: 4\nvideo: true", defaults + rule("not video.on_disk")).code == 1


def test_each_item():
    run = hold(CONFIG, rule("item == index") + "each = 'sizes'\n")
    assert [finding["message"] for finding in run.json["findings"]] == [
        "sizes.0: expected 0, found 1.",
        "sizes.1: expected 1, found 2.",
    ]
    assert keys(hold(CONFIG, rule("item > 0") + "each = 'n'\n")) == ["n"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("", "No rule of rules.toml applied"),
        ("modes = ['a']\n" + rule("flag") + "modes = 'a'", "Give --mode, one of: a."),
        (rule("flag") + "when = 'n == 5'", "No rule of rules.toml applied"),
        ("[[rules]]\ncheck = 'flag'", "Unknown field 'rules'. Did you mean 'rule'?"),
        ("[rule]\ncheck = 'flag'", "Write each as [[rule]]"),
        ("[vars]\ncheck = 'flag'\n" + rule("flag"), "`check` stands under [vars]"),
        (rule("flag") + "mode = 'a'", "[[rule]] 1: Unknown field 'mode'. Did you mean 'modes'?"),
        ("modes = ['full']\n" + rule("flag") + rule("flag") + "modes = 'ful'", "[[rule]] 2: 'ful' is not among"),
        ("modes = ['a']\n" + rule("flag") + rule("n = 4") + "modes = 'a'", "'n = 4' is not an expression"),
        (rule("flag") + "modes = []", "length >= 1"),
        (rule(), "length >= 1"),
        ("[[rule]]\ncheck = true", "Expected `array`, got `bool`"),
        (rule("n + 1"), "a condition is needed"),
        (rule("'n' != 'a'"), "checks nothing"),
        (rule("'eval' not in lower('env.name')"), "checks nothing"),
        (rule("all(size > 0 for size in [1, 2])"), "checks nothing"),
        (rule("n == 4; x == 9"), "is not an expression"),
        (rule("none is null"), "write == or != in place of 'is'"),
        (rule("lenn(sizes) == 3"), "Did you mean 'len'?"),
        (rule("len(sizes, 1) == 3"), "len() takes 1"),
        (rule("not has('gone')"), "without quotes"),
        (rule("text.startswith('f')"), "there are no methods"),
        (rule("n ** 2 == 16"), "Pow is not part of the rules' language"),
        (rule("n == vars.rot"), "[vars] has no 'rot'. Did you mean 'root'?"),
        (rule("vars.root > 1"), "cannot be evaluated"),
        ("[vars]\nall = [1]\n" + rule("item > 0") + "each = 'vars.all'", "`each` takes the key of a list"),
        (rule("item > 0"), "the rule has no `each`"),
        ("[[path]]\npath = '{text}'", "it checks nothing"),
        ("[[path]]\npath = '{text}'\nexists = 'true'", "Expected `bool | null`, got `str`"),
        ("[[path]]\npath = '${text}'\nexists = true", "stray brace"),
        ("[[table]]\npath = 'a'\nsha256 = 'abc'", "not 64 hex digits"),
        ("[[table]]\npath = 'a'\nrows = '12'", "must give a count"),
    ],
)
def test_a_mistyped_rules_file_is_an_error(rules, message):
    run = hold(CONFIG, rules)
    assert run.code == 2
    assert message in run.json["error"]


@pytest.mark.parametrize(("first", "message"), [("", "must begin with"), ("version = 2", "Upgrade parity")])
def test_the_version(first, message):
    Path("rules.toml").write_text(f"{first}\n{rule('flag')}")
    assert message in preflight("run.yaml", "--rules", "rules.toml").json["error"]


def test_modes():
    rules = "modes = ['full', 'smoke']\n" + rule("flag") + rule("n == 1") + "modes = 'smoke'"
    assert [hold(CONFIG, rules, "--mode", mode).code for mode in ("full", "smoke", "smok")] == [0, 1, 2]
    assert "No --mode was given" in hold(CONFIG, rules).json["warnings"][0]["message"]
    assert hold(CONFIG, rules, "--strict").code == 1


def with_files(*files, args=()):
    names = [f"{number}.toml" for number in range(len(files))]
    write({"run.yaml": CONFIG} | {name: f"version = 1\n{text}" for name, text in zip(names, files, strict=True)})
    return preflight("run.yaml", *(f"--rules={name}" for name in names), *args)


def test_every_rules_file_applies():
    run = with_files(rule("n == 5"), rule("flag"), rule("x > 1"))
    assert [finding["rule"] for finding in run.json["findings"]] == ["0.toml, [[rule]] 1", "2.toml, [[rule]] 1"]
    assert (run.json["checks"]["applied"], run.json["rules_files"]) == (3, ["0.toml", "1.toml", "2.toml"])
    assert with_files(rule("flag"), args=["--rules=./0.toml"]).json["checks"]["applied"] == 1


def test_each_rules_file_has_its_own_variables_and_defaults():
    files = [f"[vars]\nmost = {most}\n" + rule("n <= vars.most") for most in (1, 9)]
    assert [finding["expected"] for finding in with_files(*files).json["findings"]] == ["<= 1"]
    assert len(with_files(*files, rule("flag"), args=["--var=most=2"]).json["findings"]) == 2
    assert keys(with_files("[defaults]\ngone = 1\n" + rule("gone == 1"), rule("gone == 1"))) == ["gone"]


def test_a_rules_file_that_is_passed_over_is_named():
    smoke, full = (f"modes = ['{mode}']\n{rule('flag')}modes = '{mode}'" for mode in ("smoke", "full"))
    assert "1.toml has no mode 'smoke'" in warnings_of(with_files(smoke, full, args=["--mode=smoke"]))[0]
    assert warnings_of(with_files(smoke, rule("flag"), args=["--mode=smoke"])) == []
    assert "No rule of 1.toml applied" in warnings_of(with_files(rule("flag"), ""))[0]


def test_a_variable_keeps_the_type_of_its_default():
    rules = "[vars]\ntag = 'a'\nn = 1\non = false\nnames = ['a']\n"
    rules += rule("vars.tag == '007'", "vars.n == 1000", "vars.on", "'B' in vars.names")
    assert hold(CONFIG, rules, "--var=tag=007", "--var=n=1_000", "--var=on=True", "--var=names=['B']").code == 0
    for text, message in [("n=1,000", "must be a number"), ("on=1", "a boolean"), ("tga=1", "no such variable")]:
        assert message in hold(CONFIG, rules, "--var", text).json["error"]
    assert "The root must be a folder" in hold(CONFIG, rules, "--var", "root=gone").json["error"]


def test_credentials_stay_out_of_reports(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush-1")
    config = "wandb: {api_key: hush-2}\neos_token: END"
    checks = rule("env('HF_TOKEN') == ''", "wandb.api_key == ''", "wandb == null", "eos_token == ''")
    run = hold(config, checks, "--set", "wandb.api_key=hush-3")
    assert len(run.json["findings"]) == 4
    assert "hush" not in run.output + json.dumps(run.json)
    assert "'END'" in run.output


@pytest.mark.parametrize(
    ("demand", "passing"),
    [
        ("exists = true", {"file", "folder"}),
        ("exists = false", {"gone"}),
        ("type = 'file'", {"file"}),
        ("type = 'dir'", {"folder"}),
        ("inside = '.'", {"file", "folder", "gone", "dangling"}),
        ("inside = 'folder'", {"folder"}),
    ],
)
def test_path_demands(demand, passing):
    Path("file").touch()
    Path("folder").mkdir()
    Path("dangling").symlink_to("gone")
    Path("loop").symlink_to("loop")
    names = ["file", "folder", "gone", "dangling", "loop", "nul\0", "x" * 5000]
    run = hold(json.dumps({"paths": names}), f"[[path]]\neach = 'paths'\npath = '{{item}}'\n{demand}", name="run.json")
    assert keys(run) == [f"paths.{index}" for index, name in enumerate(names) if name not in passing]


def test_a_manifest_can_be_held_against_the_config():
    rules = "[[manifest]]\neach = 'sets'\npath = '{item.name}.json'\n"
    rules += """check = ["name == item.name", "manifest['row count'] == config.n"]"""
    Path("a.json").write_text('{"name": "a", "row count": 4}')
    Path("b.json").write_text('{"name": "b", "row count": 5}')
    finding = only_finding(hold(CONFIG, rules))
    assert (finding["key"], finding["field"]) == ("sets.1.name", "row count")
    assert finding["found"] == "row count = 5, config.n = 4"


def test_a_pipe_is_not_waited_for():
    os.mkfifo("pipe")
    run = hold(CONFIG, "[[manifest]]\npath = 'pipe'\ncheck = 'ok'\n[[table]]\npath = 'pipe'")
    assert [finding["found"] for finding in run.json["findings"]] == ["a special file"] * 2


def test_the_stored_rules_file_of_version_1():
    Path("data").mkdir()
    Path("data/v1.json").write_text('{"rows": 2}')
    pq.write_table(pa.table({"id": [1, 2], "kept": [True, False]}), "data/v1.parquet")
    Path("run.toml").write_text("steps = 3\nsets = ['data']")
    run = preflight("run.toml", "--rules", ROOT / "tests/data/formats/rules-1.toml", "--mode", "smoke")
    assert run.json["checks"]["applied"] == 7
    assert only_finding(run)["expected"] == "sha256 " + "0" * 64
