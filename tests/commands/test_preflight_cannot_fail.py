"""A rule that cannot fail says so, and one that can is left alone."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.preflight_project import hold, only_finding, rule, warnings_of, write

CONFIG = {
    "n": 4,
    "flag": True,
    "mode": "fs",
    "allowed": "fsdp,ddp",
    "out": "runs/v1/fs",
    "logs": "logs",
    "resume": "None",
    "empty": [],
    "sets": [{"path": "/data/eval"}],
    "data": {"path": "/data/eval", "shuffle": False, "beta1": 1, "tp_size": 1, "top_k": 1},
}


def run(rules, *args, **changes):
    variables = "[vars]\ntag = 'v1'\nblank = ''\nnames = 'fsdp ddp'\n"
    return hold(json.dumps(CONFIG | changes), variables + rules, *args, name="run.json")


def path(text, demand):
    return f"[[path]]\npath = '{text}'\n{demand}\n"


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (rule("mode in ('fsdp')"), "write a list"),
        (rule("mode not in 'ddp, zero'"), "write a list"),
        (rule("mode in vars.names"), "write a list"),
        (rule("mode in allowed"), "write a list"),
        (rule("flag") + "when = \"mode in ('fsdp')\"", "write a list"),
        (rule("vars.blank in out"), "an empty string"),
        (rule("mode not in ['fs' 'ddp']"), "Add the comma"),
        (rule("mode != 'FS'"), "letter case"),
        (rule("mode not in ['ddp', 'fs ']"), "letter case or spaces"),
        (rule("resume != null"), "the string 'None'"),
        (rule("out != 'data.path'"), "write data.path bare"),
        (rule("mode != '{vars.tag}'"), "write vars.tag bare"),
        (rule("'vars.tag' not in out"), "write vars.tag bare"),
        (rule("not glob(data.path, '.*eval.*')"), "regular expression"),
        (rule("not has(data.shufle)"), "there is a key data.shuffle"),
        (rule("not has(Data.shuffle)"), "there is a key data."),
        (rule("not has(config['data.shuffle'])"), "there is a key data.shuffle"),
        ("[defaults]\ndata.shuflfe = true\n" + rule("data.shuflfe"), "there is a key data.shuffle"),
        (rule("n > 0") + rule("n < 0") + "when = 'has(flags)'", "there is a key flag"),
        (rule("n > 0") + "each = 'sets'", "never reads `item`"),
        (path("data.path", "forbid = 'eval'"), '"{data.path}"'),
        (path("out", "exists = false"), '"{out}"'),
        (path("config_file", "inside = '.'"), '"{config_file}"'),
        (path("data.pth", "forbid = 'eval'"), "checks nothing"),
        (path("vars.root/x", "inside = 'vars.root'"), '"{vars.root}"'),
        (path("{data.path}", "inside = '/'"), "every path is inside /"),
        (path("{data.path}", "inside = '{data.path}'"), "are the same"),
        *[(path("{data.path}", f"forbid = '{word}'"), "List words") for word in ("*eval*", "eval|test", "data/eval")],
        (path("{data.path}", "forbid = '{vars.tag}'"), "List words"),
    ],
)
def test_a_rule_that_misleads_is_a_warning(rules, words):
    done = run(rules)
    (warning,) = warnings_of(done)
    assert done.code == 0
    assert words in warning


@pytest.mark.parametrize(
    "condition",
    [
        "n == n",
        "mode != 'a' or mode != 'b'",
        "not (mode == 'a' and mode == 'b')",
        "n > 0 or n < 10",
        "not 10 < n < -5",
        "n > 9 or true",
        "flag or not flag",
        "len(sets) >= 0",
        "abs(n) > -1",
        "mode not in []",
        "lower(mode) != 'DDP'",
        "'EVAL' not in lower(data.path)",
        "glob(mode, '*')",
    ],
)
def test_a_tautology_is_a_warning(condition):
    assert "cannot fail" in warnings_of(run(rule(condition)))[0]
    assert run(rule(condition), "--strict").code == 1


@pytest.mark.parametrize(
    "rules",
    [
        rule(
            "mode in ['fs']", "mode in ('fs',)", "mode not in split(allowed, ',')", "'eval' not in out", "'s' in mode"
        ),
        rule("vars.tag in out", "mode in out", "'path' in data", "mode != 'data'", "out != 'a.b'"),
        rule("n > 0 or n < 0", "n < 1 or n > 1.5", "n == 'auto' or n > 0", "n == null or n > 0", "n % 1 == 0"),
        rule("flag in [true, false]", "len(sets) > 0", "abs(n) - 1 >= 0", "not 0 < n < data.beta1 < 1"),
        rule("not has(data.beta2)", "not has(data.dp_size)", "not has(data.top_p)", "not has(m)", "not has(gone.x)"),
        rule("flag and not has(flags)", "glob(out, 'runs/*')", "glob(data.path, '*.*') or flag"),
        rule("index < 3") + "each = 'sets'",
        path("logs", "exists = false") + path("./out", "exists = false") + path("data", "exists = false"),
        path("{out}", "inside = '{vars.root}'\nforbid = ['eval', '.bak']") + path("run.json", "inside = '.'"),
    ],
)
def test_a_sound_rule_draws_no_warning(rules):
    done = run(rules, "--strict")
    assert done.code == 0, done.output


@pytest.mark.parametrize("demand", ["inside = '{vars.root}'", "exists = false", "exists = true"])
@pytest.mark.parametrize(
    "value",
    [
        *("s3://bucket/x", "hdfs:///x", "file:///etc", "me@host:runs", "host:/runs", "C:\\runs"),
        *("$HOME/out", "${SCRATCH}/out", "runs/$USER", "$(pwd)/out", "%TEMP%/out", "~no-such-user/out"),
    ],
)
def test_what_is_not_a_local_path_is_neither_inside_nor_new(value, demand):
    finding = only_finding(run(path("{out}", demand), out=value))
    assert (finding["key"], finding["expected"]) == ("out", "a local path")


@pytest.mark.parametrize(("value", "code"), [("$DATA", 1), ("data/*", 1), ("$DATA/train", 0), ("s3://a/train", 0)])
def test_forbid_needs_only_the_last_component(value, code):
    assert run(path("{out}", "forbid = 'eval'"), out=value).code == code


def test_forbid_looks_at_what_a_pattern_matches():
    write({"data/train.json": "", "data/eval.csv": ""})
    assert run(path("{out}", "forbid = 'eval'"), out="data/*.json").code == 0
    assert only_finding(run(path("{out}", "forbid = 'eval'"), out="data/*"))["found"] == "'eval.csv'"


def test_a_variable_that_no_rule_reads():
    assert "--var tag changes nothing" in warnings_of(run(rule("flag"), "--var=tag=v2"))[0]
    assert run(path("{vars.tag}", "exists = false"), "--var=tag=v2", "--var=root=.", "--strict").code == 0


def test_an_odd_name_that_is_local_is_a_path():
    Path("$odd").mkdir()
    for value in ("$odd", "runs/12:30", "cost$"):
        assert run(path("{out}", "inside = '.'"), out=value).code == 0


def test_a_loop_over_nothing_is_listed():
    assert "the items of empty, since there are none" in run(rule("all(one > 0 for one in empty)")).stdout


def test_a_table_with_no_rows_is_a_warning_unless_it_is_expected():
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), "t.parquet")
    rules = "[[table]]\npath = 't.parquet'\nunique = 'id'\n"
    assert "has no rows" in warnings_of(run(rules))[0]
    assert run(rules + "rows = 0", "--strict").code == 0


def test_a_mistyped_key_of_a_manifest():
    Path("m.json").write_text('{"errors": 3}')
    assert "there is a key errors" in warnings_of(run("[[manifest]]\npath = 'm.json'\ncheck = 'not has(error)'"))[0]
