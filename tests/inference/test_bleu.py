import math

import pytest

from t2t import metrics
from tests.helpers import CASES

REFERENCE_B = "--reference={}/references/generaltest2022.en-de.ref.B.de"


@pytest.mark.parametrize(
    ("flags", "score"),
    [
        ([], "35.69"),
        (["--lowercase"], "36.21"),
        (["--tokenize=intl"], "36.65"),
        ([REFERENCE_B], "48.40"),
    ],
)
def test_wmt22(cli, shared, flags, score):
    translation = "--translation={}/system-outputs/generaltest2022.en-de.hyp.OpenNMT.de"
    flags = [translation, REFERENCE_B.replace(".B.", ".A."), *flags]
    assert (
        cli("bleu", *(flag.format(shared / "data/wmt22") for flag in flags)).out
        == f"BLEU = {score}\n"
    )


def test_a_case_worked_by_hand(cli, tmp_path):
    (tmp_path / "ours").write_bytes("a b c d x\r\n".encode("utf-16"))
    (tmp_path / "theirs").write_text("a b c d e f")
    flags = f"--translation={tmp_path / 'ours'}", f"--reference={tmp_path / 'theirs'}"
    result = cli("bleu", *flags)
    expected = 100 * math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert result.out == f"BLEU = {expected:.2f}\n" and "tok:13a" in result.err
    assert "Unknown BLEU tokenizer" in cli.fails("bleu", *flags, "--tokenize=flores200")
    (tmp_path / "theirs").write_text("a\nb\n")
    assert "ours has 1" in cli.fails("bleu", *flags)
    for name in "ours", "theirs":
        (tmp_path / name).write_text("")
    assert "no lines" in cli.fails("bleu", *flags)


def test_the_tokenizer_suits_the_script(cli):
    result = cli("bleu", f"--translation={CASES}/zh.hyp", f"--reference={CASES}/zh.ref")
    assert result.out == "BLEU = 74.31\n" and "tok:zh" in result.err


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("今日は天気がいいですね", "char"),
        ("วันนี้อากาศดีมาก", "char"),
        ("我们 今天 去 公园 散步", "13a"),
        ("The sign says 出口 over the door", "13a"),
        ("오늘 날씨가 정말 아주 좋다", "13a"),
    ],
)
def test_any_text_equals_itself(text, tokenizer):
    found = metrics.texts.bleu([text], [[text]])
    assert found.score == pytest.approx(100) and f"tok:{tokenizer}" in found.signature


def test_a_blank_reference_is_a_missing_one():
    outputs = ["a b c d e", "we saw it"]
    full, second = ["a b c d e", "we saw it from the hill"], ["a b c d f", " "]
    expected = 100 * math.exp(1 - 11 / 8)  # Every n-gram is right, and the output is short.
    assert metrics.texts.bleu(outputs, [full, second]).score == pytest.approx(expected)


def test_the_advice_on_tokenized_text_names_our_option(caplog):
    metrics.texts.bleu(["a b c ."] * 100, [["a b c ."] * 100])
    assert "tokenize to none" in caplog.text and "force" not in caplog.text
