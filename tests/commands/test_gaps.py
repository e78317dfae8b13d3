"""What a gap of each weight does to the exit code, the screen and the JSON."""

from pathlib import Path

from support.checks import assert_code, assert_error, check, said

LOSSES = """
def mine(log_probs, old_log_probs, advantages, mask):
    return (-advantages * (log_probs - old_log_probs).exp() * mask).sum()

def doubled(log_probs, old_log_probs, advantages, mask):
    return 2 * mine(log_probs, old_log_probs, advantages, mask)

def trains_only(log_probs, old_log_probs, advantages, mask):
    log_probs.register_hook(lambda gradient: gradient)
    return mine(log_probs, old_log_probs, advantages, mask)

def reference(log_probs, old_log_probs, advantages, mask):
    loss = -(mask * advantages * (log_probs - old_log_probs).exp()).sum()
    {}
    return loss
"""


def against(line, *args, adapter="mine"):
    """Check a loss against a reference that equals it, but for one more line."""
    Path("losses.py").write_text(LOSSES.format(line))
    return check("--adapter", f"losses.py:{adapter}", "--reference", "losses.py:reference", *args)


def gaps(run, severity):
    return [gap for gap in run.json["gaps"] if gap["severity"] == severity]


def test_a_note_is_shown_and_passes_even_when_strict():
    run = assert_code(against("pass", "--strict", adapter="trains_only"), 0)
    (gap,) = gaps(run, "note")
    assert (gap["kind"], gap["message"] in run.json["not_checked"]) == ("unsupported_call", True)
    assert f"Not checked: {gap['message']}" in run.stdout
    details = [gap["message"] for gap in gaps(run, "detail")]
    assert details and not any(message in run.stdout for message in details)


def test_a_warning_passes_unless_strict():
    line = "loss = loss * float('nan') if str(mask.shape[-1] > 1000) == 'True' else loss"
    run = assert_code(against(line), 0)
    (gap,) = gaps(run, "warning")
    assert (gap["kind"], gap["cases"] > 0) == ("reference_not_finite", True)
    assert "long cases" in gap["message"] and gap["message"] in said(run, "warnings")
    assert_code(against(line, "--strict"), 1)


def test_an_error_voids_a_pass_and_keeps_the_gaps_in_the_json():
    run = against("assert mask.shape[-1] <= 1000, 'needs the kernel'")
    assert_error(run, "long cases", "needs the kernel")
    (gap,) = gaps(run, "error")
    assert (gap["kind"], gap["message"], gap["cases"] > 0) == ("reference_raises", run.json["error"], True)


def test_an_error_never_hides_a_mismatch():
    run = assert_code(against("assert mask.shape[-1] <= 1000", adapter="doubled"), 1)
    assert gaps(run, "error")[0]["message"] in said(run, "warnings")


def test_an_error_before_any_case_has_no_gaps():
    assert assert_code(against("pass", adapter="absent"), 2).json["gaps"] == []
