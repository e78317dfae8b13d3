"""The causes, on real dumps (tests/data/logprobs/README.md), and on faults that only look like one of them."""

import numpy as np
import pytest

from parity_harness.model.dtypes import round_to
from support.dumps import REAL, named, real, run, write

# Dump: exit code, cause, and the setting that the estimate should recover.
TRUTH = {
    "healthy_fp32": (0, None, None),
    "healthy_bf16": (0, None, None),
    "healthy_bf16_long": (0, None, None),
    "healthy_fp16": (0, None, None),
    "stale_003": (0, None, None),
    "stale": (1, None, None),
    "stale_02_bf16": (1, None, None),
    "stale_05": (1, None, None),
    "shift": (1, "shift", -1),
    "late_2_bf16": (1, "shift", 2),
    "top_p_095": (1, "truncation", 0.96),
    "top_p_099_bf16": (1, "truncation", 0.99),
    "top_p_top_k": (1, "truncation", None),
    "top_k_20": (1, "truncation", None),
    "top_k_50_bf16": (1, "truncation", None),
    "min_p_005_fp16": (1, "truncation", None),
    "temperature_06": (1, "temperature", 0.6),
    "temperature": (1, "temperature", 0.7),
    "temperature_09_bf16": (1, "temperature", 0.9),
    "temperature_12_fp16": (1, "temperature", 1.2),
    "temperature_13": (1, "temperature", 1.3),
    "temperature_15": (1, "temperature", 1.5),
    "trainer_temperature_08_bf16": (1, "temperature", 1 / 0.8),
}

# Dump: exit code, and every cause.
ENGINE = {
    "llama_f16": (0, []),
    "llama_f16_entropy": (0, []),
    "llama_t07_post": (0, []),
    "gpt2_bf16_f32_head": (0, []),
    "gpt2_bf16": (1, []),
    "llama_q4_0": (1, []),
    "llama_no_system": (1, []),
    "llama_t07_raw": (1, ["temperature"]),
    "gpt2_t08_f32": (1, ["temperature"]),
    "llama_default_post": (1, ["truncation", "temperature"]),
    "llama_t07_hidden": (1, ["sampling"]),
    "llama_repeat11_post": (1, ["penalty"]),
    "distilgpt2_repeat": (1, ["penalty"]),
    "pythia_repeat": (1, ["penalty"]),
    "distilgpt2_presence_t08": (1, ["temperature", "penalty"]),
    "gpt2_unshifted_labels": (1, ["unrelated"]),
    "llama_one_bad_shift": (1, ["rows", "shift"]),
    "llama_one_bad_system": (1, ["rows"]),
    "bf16_one_bad_system": (1, ["rows"]),
    "llama_retokenised": (1, ["rows"]),
    "llama_pack_attention": (1, ["rows"]),
    "llama_left_padding": (1, ["rows"]),
}


def fields(name):
    return dict(np.load(REAL / "engine" / f"{name}.npz"))


def causes(done):
    return [finding["cause"] for finding in done.json["findings"] if "cause" in finding]


def judge(t, q, mask):
    done = run("logprobs", write("a.npz", named((t, q, mask))))
    return done.code, done.json["cause"]


@pytest.mark.parametrize("name", sorted(file.stem for file in REAL.glob("*.npz")))
def test_real_dumps(name):
    code, cause, setting = TRUTH[name]
    done = run("logprobs", REAL / f"{name}.npz")
    assert (done.code, done.json["cause"]) == (code, cause)
    if setting:
        assert list(done.json["estimate"].values()) == [pytest.approx(setting, rel=0.07)]


@pytest.mark.parametrize("name", sorted(file.stem for file in REAL.glob("engine/*.npz")))
def test_real_engines(name):
    done = run("logprobs", REAL / "engine" / f"{name}.npz")
    assert (done.code, causes(done)) == ENGINE[name]
    assert len(done.stdout.splitlines()) <= 22


def test_a_temperature_is_measured_when_the_tokens_were_drawn_from_the_trainers_side():
    estimate = run("logprobs", REAL / "engine" / "llama_t07_raw.npz").json["estimate"]
    assert estimate == {"temperature_ratio": pytest.approx(1 / 0.7, rel=0.05)}


@pytest.mark.parametrize("name", ["llama_repeat11_post", "distilgpt2_repeat"])
def test_without_token_ids_a_penalty_borrows_no_other_cause(name):
    assert judge(*real(f"engine/{name}")) == (1, None)


def test_made_up_token_ids_do_not_turn_truncation_into_a_penalty():
    t, q, mask = real("top_p_top_k")
    for ids in (np.indices(t.shape)[1], np.random.default_rng(0).integers(0, 50_000, t.shape)):
        assert causes(run("logprobs", write("a.npz", named((t, q, mask)) | {"token_ids": ids}))) == ["truncation"]


def test_a_missing_prompt_is_a_hint_until_the_gap_is_plainly_at_the_start():
    assert "as with another system prompt" in run("logprobs", REAL / "engine" / "llama_no_system.npz").stdout
    t, q, mask = real("engine/llama_no_system")
    t[:, 4:] = q[:, 4:] + (t - q)[:, 4:] / 3
    assert judge(t, q, mask) == (1, "prompt")


def test_rows_in_another_order_are_unrelated():
    t, q, mask = real("engine/llama_f16")
    assert judge(t[::-1], q, mask & mask[::-1]) == (1, "unrelated")


@pytest.mark.parametrize(
    "wrong", [lambda entropy: np.roll(entropy, 1, axis=1), np.zeros_like], ids=["shifted", "zeros"]
)
def test_an_entropy_that_does_not_fit_the_logprobs_is_not_used(wrong):
    columns = fields("llama_f16_entropy")
    done = run("logprobs", write("a.npz", columns | {"entropy": wrong(columns["entropy"])}))
    assert done.code == 0
    assert "entropy" in done.json["not_checked"][0]


@pytest.mark.parametrize("name", TRUTH)
def test_with_few_tokens_a_cause_may_be_missed_but_is_never_wrong(name):
    arrays = real(name)
    found = {judge(*(array[start::4] for array in arrays))[1] for start in range(4)}
    assert found <= {None, TRUTH[name][1]}


@pytest.mark.parametrize("name", TRUTH)
def test_storing_in_bfloat16_keeps_the_cause(name):
    t, q, mask = real(name)
    assert judge(round_to(t, "bfloat16"), round_to(q, "bfloat16"), mask)[1] == TRUTH[name][1]


def test_a_cause_fails_even_within_the_limits():
    done = run("logprobs", REAL / "top_p_095.npz")
    assert [finding.get("cause") for finding in done.json["findings"]] == ["truncation"]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shift", [-8, -2, -1, 1, 3])
def test_a_shift_of_either_side_is_measured(side, shift):
    arrays = list(real("healthy_bf16"))
    arrays[side] = np.roll(arrays[side], shift, axis=1)
    assert run("logprobs", write("a.npz", named(arrays))).json["estimate"] == {"shift": -shift if side else shift}


def test_a_shift_shows_under_another_fault():
    t, q, mask = real("temperature")
    assert judge(np.roll(t, 1, axis=1), q, mask) == (1, "shift")


@pytest.mark.parametrize("bias", [lambda q: -0.002, lambda q: 0.003 * (q + 1.5)], ids=["offset", "tilt"])
def test_a_tiny_bias_is_no_cause_however_significant(bias):
    random = np.random.default_rng(0)
    q = -0.01 - random.exponential(1.5, (200, 1000))
    t = q + bias(q) + random.normal(0, 1e-4, q.shape)
    assert judge(t, q, np.ones(q.shape, bool)) == (0, None)


@pytest.mark.parametrize("name", ["healthy_bf16", "healthy_fp16", "stale"])
def test_repeating_a_dump_adds_no_evidence(name):
    assert judge(*(np.tile(array, (50, 1)) for array in real(name))) == TRUTH[name][:2]


def some(mask, share):
    return np.random.default_rng(0).random(mask.shape) < share


LOOK_ALIKES = {
    "the prompt in the mask": lambda t, q, mask: (t, q, t != 0),
    "some sampler logprobs zeroed": lambda t, q, mask: (t, np.where(some(mask, 0.1), 0, q), mask),
    "trainer in bits": lambda t, q, mask: (t / np.log(2), q, mask),
    "sampler in base 10": lambda t, q, mask: (t, q / np.log(10), mask),
    "a few tokens retokenised": lambda t, q, mask: (t - 6 * some(mask, 0.04), q, mask),
}


@pytest.mark.parametrize("name", ["healthy_fp32", "healthy_bf16"])
@pytest.mark.parametrize("fault", LOOK_ALIKES)
def test_other_faults_fail_without_borrowing_a_cause(name, fault):
    assert judge(*LOOK_ALIKES[fault](*real(name))) == (1, None)


@pytest.mark.parametrize("step", [1e-4, 1e-2, 1 / 16])
def test_coarse_rounding_to_zero_is_not_truncation(step):
    t, q, mask = real("healthy_fp32")
    assert judge(t, np.round(q / step) * step, mask) == (0, None)
