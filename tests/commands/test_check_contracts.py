"""`--contract`, `--dtype` and `--device`, through the command."""

from pathlib import Path

import pytest
import torch

from support import upstreams
from support.checks import DOUBLED, adapter, assert_code, assert_error, check, command

REGROUPED = """
def loss_fn(inputs, **options):
    flipped = LossInputs(**{name: value if value is None else value.flip(0) for name, value in vars(inputs).items()})
    return formula(flipped, **options)
"""
SLIGHTLY_OFF = DOUBLED.replace("2 *", "1.00005 *")
LOOSE = """version = 1
[[cells]]
judgment = ["forward_accuracy", "gradient_accuracy"]
dtype = ["float64", "float32"]
mode = "conditioned"
factor = 1e12
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return "--upstream-path", upstreams.prime_rl(tmp_path_factory.mktemp("contracts") / "upstream").path


@pytest.mark.slow
def test_exact_takes_the_bundled_adapter_and_refuses_another_order_of_summing(source):
    run = assert_code(check(*source, "--contract", "exact"), 0)
    assert (run.json["provenance"]["contract"]["name"], run.json["max_abs_diff_any"]) == ("exact", 0)
    assert_code(check(*source, "--adapter", adapter(REGROUPED)), 0)
    assert_code(check(*source, "--adapter", adapter(REGROUPED), "--contract", "exact"), 1)


def test_a_contract_without_float64_still_tries_the_adapters_own_constants(source):
    at_one_length = DOUBLED.replace("2 *", "(1 + (len(inputs.advantages) == 777)) *")
    assert_code(check(*source, "--adapter", adapter(at_one_length), "--contract", "rl-kernel"), 1)


def test_exact_needs_live_code():
    assert_error(check("--contract", "exact"), "a recording cannot serve it", "--upstream-rev")


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True], ids=["live", "recorded"])
def test_rl_kernel_applies_its_table_and_leaves_out_float64(source, recorded):
    args = (*(() if recorded else source), "--contract", "rl-kernel")
    run = assert_code(check(*args), 0)
    assert list(run.json["provenance"]["dtypes"]) == ["float32", "bfloat16"]
    assert any("cannot vouch for padding" in text for text in run.json["not_checked"]) == recorded
    assert_code(check(*args, "--adapter", adapter(DOUBLED)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True], ids=["live", "recorded"])
def test_a_users_contract_sets_the_allowance(source, recorded):
    Path("loose.toml").write_text(LOOSE)
    args = (*(() if recorded else source), "--adapter", adapter(SLIGHTLY_OFF))
    assert_code(check(*args), 1)
    assert "Contract: loose" in assert_code(check(*args, "--contract", "loose.toml", "-v"), 0).stdout


@pytest.mark.slow
def test_float16_is_swept_on_request(source):
    wrong_in_half = DOUBLED.replace("2 *", "(1 + (inputs.advantages.dtype == torch.float16)) *")
    args = ("--adapter", adapter(wrong_in_half))
    assert_code(check(*source, *args), 0)
    assert_code(check(*source, *args, "--dtype", "fp16"), 1)
    assert "float16" in assert_code(check(*source, "--dtype", "float16"), 0).json["provenance"]["dtypes"]

    assert_error(check("--dtype", "float16"), "no float16 cases")
    assert_code(command("record", *source, "--dtype", "float16", "--seeds", 1, "--output", "half.parity"), 0)
    assert_code(check("--recording", "half.parity", "--dtype", "float16"), 0)
    assert_code(check("--recording", "half.parity", "--dtype", "float16", *args), 1)


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--contract", "exactt", "exact"),
        ("--dtype", "float8", "out of scope"),
        ("--dtype", "half", "Choose from"),
        ("--device", "tpu", "takes cpu, cuda"),
        ("--device", f"cuda:{torch.cuda.device_count()}", "CUDA devices"),
    ],
)
def test_what_cannot_be_had_is_an_error(flag, value, words):
    assert_error(check(flag, value), words)


@pytest.mark.slow
def test_cuda_is_used_or_refused_and_never_replaced_by_the_cpu(source):
    run = check(*source, "--device", "cuda")
    if torch.cuda.is_available():
        assert assert_code(run, 0).json["provenance"]["device"]["actual"] == "cuda:0"
    else:
        assert_error(run, "sees 0 CUDA devices")
