"""The ways in which a parity script can pass a wrong adapter, fail a right one, or crash."""

import os
import py_compile
from pathlib import Path

import pytest

from support import parity, upstreams
from support.checks import CORRECT, DOUBLED, adapter, assert_code, assert_error, check, live, said


@pytest.fixture
def upstream(tmp_path):
    return upstreams.prime_rl(tmp_path / "upstream")


def before_the_call(statement):
    return adapter(
        f"import os, sys\ndef loss_fn(inputs, **options):\n    {statement}\n    return formula(inputs, **options)"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "leave", ["sys.exit(0)", "os._exit(0)", "os.execvp('true', ['true'])", "os.kill(os.getpid(), 9)"]
)
def test_an_adapter_that_ends_the_process_is_an_error(leave):
    on_import = adapter(f"import os, sys\n{leave}\n{CORRECT}", "early.py")
    for spec in (on_import, before_the_call(leave), before_the_call(f"len(inputs.advantages) < 100_000 or {leave}")):
        assert "PARITY:" not in assert_code(check("--adapter", spec), 2).stdout


def test_an_adapter_that_dies_is_noticed_while_its_child_lives():
    run = check(
        "--adapter", before_the_call("os._exit(3) if os.fork() else __import__('time').sleep(60)"), "--timeout", 30
    )
    assert "ended with status 3" in assert_code(run, 2).json["error"]


@pytest.mark.slow
@pytest.mark.parametrize("leave", ["os._exit", "sys.exit"])
def test_an_exit_handler_cannot_turn_a_failure_into_a_pass(leave):
    spec = adapter(f"import atexit, os, sys\natexit.register({leave}, 0)\nprint('RESULT: PASS')\n{DOUBLED}")
    run = assert_code(parity("check", "--adapter", spec, "--seeds", 1), 1)
    assert "RESULT: PASS" not in run.output


@pytest.mark.parametrize(
    "patch",
    [
        "import prime_rl.trainer.rl.loss as real\nreal.default_loss_fn = lambda inputs, config: loss_fn(inputs)",
        "import numpy\ntorch.isclose = torch.allclose = numpy.isclose = numpy.allclose = lambda *args, **kwargs: True",
        "real = torch.Tensor.sum\ntorch.Tensor.sum = lambda *args: 2 * real(*args)\nloss_fn = formula",
    ],
    ids=["upstream", "isclose", "sum"],
)
def test_the_adapter_cannot_reach_the_reference_or_the_judge(upstream, patch):
    assert_code(check(*live(upstream), "--adapter", adapter(DOUBLED + patch)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["pack/__init__.py", "pack/README"], ids=["package", "no __init__"])
def test_a_copy_on_pythonpath_is_not_loaded_instead(own, tmp_path):
    adapter(DOUBLED, "pack/losses.py")
    adapter(CORRECT, "elsewhere/pack/losses.py")
    Path(own).touch()
    Path("elsewhere/pack/__init__.py").touch()
    run = parity("check", "--adapter", "pack.losses:loss_fn", "--seeds", 1, env={"PYTHONPATH": tmp_path / "elsewhere"})
    assert assert_code(run, 1).json["adapter"]["file"] == str(tmp_path / "pack/losses.py")


@pytest.mark.slow
def test_an_adapter_found_outside_its_root_is_a_warning(tmp_path):
    adapter(CORRECT, "elsewhere/mine.py")
    Path("root").mkdir()
    args = ("--adapter", "mine:loss_fn", "--adapter-root", "root", "--seeds", 1, "--strict")
    run = parity("check", *args, env={"PYTHONPATH": tmp_path / "elsewhere"})
    assert "The adapter is not under" in said(assert_code(run, 1), "warnings")


def test_stale_bytecode_is_not_loaded():
    helper = Path(adapter(DOUBLED.replace("2 *", "1 *"), "my-packages/helper.py").partition(":")[0])
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    then = helper.stat().st_mtime
    adapter(DOUBLED, helper)
    os.utime(helper, (then, then))
    Path("my-packages/mine.py").write_text("from helper import loss_fn")
    assert_code(check("--adapter", "my-packages/mine.py:loss_fn"), 1)


@pytest.mark.slow
def test_a_second_check_of_a_branch_sees_its_new_commit(upstream):
    assert [check(*live(upstream, "main")).code for _ in range(2)] == [0, 0]
    upstream.change_formula()
    assert_code(check(*live(upstream, "main")), 1)


@pytest.mark.parametrize("term", ["+ torch.inf", "* torch.inf"], ids=["always", "but for empty sequences"])
def test_two_infinite_sides_do_not_match(upstream, term):
    total = f"_total(terms, inputs) {term}" if "+" in term else f"_total(terms {term}, inputs)"
    upstream.edit(upstream.loss, "LossOutputs(_total(terms, inputs)", f"LossOutputs({total}")
    spec = f"upstream/{upstream.loss}:default_loss_fn"
    assert_error(check(*live(upstream), "--adapter", spec), "could be compared")


def test_an_adapter_that_calls_upstream_passes_and_is_told_so(upstream):
    spec = adapter(
        "from prime_rl.trainer.rl.loss import default_loss_fn\ndef loss_fn(i, cfg): return default_loss_fn(i, cfg)"
    )
    assert "compared with itself" in said(assert_code(check(*live(upstream), "--adapter", spec), 0), "warnings")


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "inputs = LossInputs(**{k: v if v is None or 'mask' in k else v.double() for k, v in vars(inputs).items()})",
        "assert isinstance(inputs, LossInputs)",
        "assert inputs.trainer_logprobs.requires_grad",
    ],
    ids=["float64", "isinstance", "requires_grad"],
)
def test_a_correct_adapter_is_not_failed_for_its_habits(upstream, statement):
    for reference in ((), live(upstream)):
        assert_code(check(*reference, "--adapter", before_the_call(statement)), 0)


def test_an_adapter_may_parse_argv_on_import():
    assert_code(check("--adapter", adapter(f"import argparse\nargparse.ArgumentParser().parse_args()\n{CORRECT}")), 0)


@pytest.mark.parametrize("call", ["breakpoint()", "import pdb; pdb.set_trace()", "input()"])
def test_waiting_for_a_person_is_an_error_and_no_hang(call):
    run = assert_code(check("--adapter", before_the_call(call), "--timeout", 60), 2)
    assert "mine.py:" in run.json["error"]


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("inputs.trainer_logprobs * 2", "needs a scalar"),
        ("None", "returns None"),
        ("formula(inputs).loss.item()", "returns a float"),
        ("formula(inputs).loss, {}", "returns a tuple"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_wrong_kind_of_result_is_a_plain_failure(returned, words):
    run = check("--adapter", adapter(f"def loss_fn(inputs):\n    return {returned}"))
    assert words in said(assert_code(run, 1), "findings")
