"""Past a limit, preflight refuses. A damaged file ends in a verdict or a clear error, and never in a wrong pass."""

import json
import random
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from omegaconf import OmegaConf

from parity_cli.preflight import tables
from support.preflight_project import hold, only_finding, preflight, rule


def chain(first, step, length=30):
    return f"a0: {first}\n" + "".join(f"a{n + 1}: {step(n)}\n" for n in range(length))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.yaml", chain("&a0 [1]", lambda n: f"&a{n + 1} [*a{n}, *a{n}]"), "20,000 values"),
        ("run.yaml", chain("&a0 {k: 1}", lambda n: f"&a{n + 1} {{<<: [*a{n}, *a{n}]}}"), "20,000 values"),
        ("run.yaml", chain("&a0 [1]", lambda n: f"&a{n + 1} [*a{n}]", 40), "32 levels"),
        ("run.yaml", "a: &a [*a]", "contains itself"),
        ("run.yaml", "a: " + "[" * 100_000, "32 levels"),
        ("run.yaml", "#" * (2 << 20), "1 MiB"),
        ("run.yaml", "a: " + "1:" * 30_000 + "1", "20,000 values"),
        ("run.json", '{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("run.json", "[" * 100_000, "32 levels"),
        ("run.toml", "a" + ".a" * 40 + " = 1", "32 levels"),
        ("run.toml", "a = " + "[" * 100_000, "too deeply"),
    ],
    ids=range(11),
)
def test_a_config_past_a_limit(name, text, message):
    assert message in hold(text, rule("has(a)"), name=name).json["error"]


def test_included_files_have_limits_too():
    Path("bomb.yaml").write_text(chain("&a0 [1]", lambda n: f"&a{n + 1} [*a{n}, *a{n}]"))
    assert "20,000 values" in hold("defaults: [bomb]", rule("has(a)")).json["error"]
    for level in range(12):
        Path(f"f{level}.yaml").write_text(f"defaults: [f{level + 1}@a, f{level + 1}@b]")
    Path("f12.yaml").write_text("n: 1")
    assert "limit of 500" in hold("defaults: [f0]", rule("has(a)")).json["error"]


@pytest.mark.parametrize(
    "config",
    [
        chain("x", lambda n: f"${{a{n}}}${{a{n}}}"),
        chain("x" * 500_000, lambda n: f"${{a{n}}}" * 3),
        chain("[1]", lambda n: f"['${{a{n}}}', '${{a{n}}}']"),
        "a30: {inner: '${a30}'}",
        chain("x", lambda n: f"${{.a{n}}}${{oc.select:a{n},''}}"),
        chain("{k: [x]}", lambda n: f"{{k: ['${{b{n}.k[0]}}${{b{n}.k.0}}']}}\nb{n}: ${{a{n}}}"),
    ],
    ids=["doubling", "long", "lists", "cycle", "relative", "through aliases"],
)
def test_an_interpolation_that_explodes(config):
    finding = only_finding(hold(config, rule("a30 != null")))
    assert finding["key"].startswith("a30")
    assert "limit" in finding["found"] or "Recursive" in finding["found"] or "parent" in finding["found"]


def test_an_interpolation_that_explodes_while_files_are_merged():
    Path("base.yaml").write_text(chain("x" * 500_000, lambda n: f"${{a{n}}}${{a{n}}}"))
    assert "limit of 1 MiB" in hold("defaults: [base, _self_]\na30: {n: 1}", rule("a30.n == 1")).json["error"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (rule("n" + " + n" * 1000 + " > 0"), "the limit is 2,000"),
        (rule("not " * 400 + "n"), "32 levels"),
        (rule("(" * 900 + "n" + ")" * 900), "is not an expression"),
        (rule("len([[x, x] for x in [[x, x] for x in n]]) > 0"), "cannot run over another"),
        (rule(*["n == 1"] * 1001), "1,000 rules"),
        ("[vars]\nbig = 0x" + "f" * 5000 + "\n" + rule("n == vars.big"), "1024 bits"),
    ],
    ids=range(6),
)
def test_rules_past_a_limit(rules, message):
    assert message in hold("n: 1", rules).json["error"]


@pytest.mark.parametrize(
    "condition",
    [
        "big * big * big > 0",
        "huge > 0",
        "len([[[0 for a in many] for b in many] for c in many]) > 0",
        "text * big != ''",
    ],
)
def test_a_value_too_large_to_evaluate(condition):
    config = f"big = {2**500}\nhuge = 0x{'f' * 5000}\nmany = {[0] * 200}\ntext = 'a'"
    assert hold(config, rule(condition), name="run.toml").code == 1


def test_a_table_past_the_limit(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    pq.write_table(pa.table({"a": [1, 2, 3]}), "t.parquet")
    assert "limit of 2 rows" in hold("n: 1", "[[table]]\npath = 't.parquet'").json["error"]


def damaged(data, seed):
    """Flip, drop, repeat or insert a few bytes, or cut the end off."""
    draw = random.Random(seed)
    at, length = draw.randrange(len(data)), draw.randint(1, 12)
    return draw.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :],
            data[:at] + data[at + length :],
            data[: at + length] + data[at:],
            data[:at] + draw.choice([bytes([byte]) for byte in b"[]{}()'\"#$&*!?:,.-=\n\0 0"]) + data[at:],
            data[:at],
        ]
    )


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        (
            "run.yaml",
            "base: &b {lr: 1e-5, on_disk: true}\nn: 512\noptim: *b\nrun:\n  size: ${n}\n  tags: [a, b]\n",
            OmegaConf.load,
        ),
        (
            "run.toml",
            "[optim]\nlr = 1e-5\non_disk = true\n[run]\nsize = 512\ntags = ['a', 'b']\n",
            lambda name: tomllib.loads(Path(name).read_text()),
        ),
        (
            "run.json",
            '{"optim": {"lr": 1e-5, "on_disk": true}, "run": {"size": 512, "tags": ["a", "b"]}}',
            lambda name: json.loads(Path(name).read_text()),
        ),
    ],
    ids=["yaml", "toml", "json"],
)
def test_a_damaged_config_passes_only_if_its_values_survived(name, text, read):
    assert hold(text, rule("optim.lr == 1e-5", "optim.on_disk", "run.size == 512"), name=name).code == 0
    codes = set()
    for seed in range(60):
        Path(name).write_bytes(damaged(text.encode(), seed))
        codes.add(code := preflight(name, "--rules", "rules.toml").code)
        if code == 0:
            config = read(name)
            assert (config["optim"]["lr"], config["run"]["size"]) == (1e-5, 512), seed
            assert config["optim"]["on_disk"] is True, seed
    assert codes == {0, 1, 2}


def test_damaged_rules_pass_a_bad_config_only_if_they_no_longer_say_the_same():
    rules = """\
version = 1
modes = ["a"]
[vars]
most = 8
[defaults]
video.enabled = false
[[rule]]
modes = ["a"]
each = "sets"
when = "not video.enabled"
check = ["item.size <= vars.most", "len(item.path) > 0"]
[[path]]
each = "sets"
path = "{item.path}/."
inside = "{vars.root}"
[[manifest]]
path = "run.json"
check = "all(one.size > 0 for one in sets)"
"""
    Path("run.json").write_text('{"sets": [{"size": 1000000, "path": "/"}]}')
    codes = set()
    for seed in range(150):
        Path("rules.toml").write_bytes(damaged(rules.encode(), seed))
        codes.add(code := preflight("run.json", "--rules", "rules.toml", "--mode", "a").code)
        if code == 0:
            after, before = tomllib.loads(Path("rules.toml").read_text()), tomllib.loads(rules)
            assert all(after.get(kind) != before[kind] for kind in ("rule", "path")), seed
    assert codes >= {1, 2}


def test_a_damaged_table_is_never_an_error_or_a_wrong_pass():
    pq.write_table(pa.table({"id": list("abcdef"), "n": range(6), "ok": [True, False] * 3}), "t.parquet")
    sound = Path("t.parquet").read_bytes()
    assert hold("{}", "[[table]]\npath = 't.parquet'\nrows = 6\nunique = ['id', 'n']\ntrue_count.ok = 3").code == 0
    for seed in range(100):
        Path("t.parquet").write_bytes(damaged(sound, seed))
        run = preflight("run.yaml", "--rules", "rules.toml")
        assert run.code in (0, 1), run.output
        if run.code == 0:
            rows = pq.ParquetFile("t.parquet").read().to_pylist()
            assert len({(row["id"], row["n"]) for row in rows}) == len(rows) == 6, seed
            assert sum(row["ok"] for row in rows) == 3, seed
