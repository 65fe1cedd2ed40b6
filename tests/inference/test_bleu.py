import math

import pytest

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
