import json

import pytest
import sacrebleu

import t2t
from tests import helpers

PAIRS = helpers.toy_pairs(30, "new")
MARKUP = '</td><script>document.title = "x"</script> &amp;'


@pytest.fixture(scope="module")
def runs(cli, toy, trained, tmp_path_factory):
    other = tmp_path_factory.mktemp("compared") / "<b>other"
    flags = "--train_steps=4", "--local_eval_frequency=150", "--save_checkpoints_steps=100"
    cli("trainer", *toy.flags, *flags, "--hparams=num_heads=2", f"--output_dir={other}")
    return trained, other


def test_the_table_has_only_the_settings_that_differ(cli, runs):
    flags = [f"--output_dir={run}" for run in runs]
    found = json.loads(cli("compare", *flags, "--format=json").out)
    assert [each["settings"] for each in found] == [
        {"Experiment.train_steps": 300, "hparams.num_heads": 4},
        {"Experiment.train_steps": 4, "hparams.num_heads": 2},
    ]
    for each, run in zip(found, runs, strict=True):
        assert each["metrics"]["bleu"] == helpers.metrics_of(run, "eval")[-1]["bleu"]
        assert (each["run"], each["p_values"]) == (str(run), {})
    header, first, _ = (line.split() for line in cli("compare", *flags).lines)
    assert dict(zip(header, first, strict=True))["hparams.num_heads"] == "4"
    assert "once for each run" in cli.fails("compare", *flags, "--translation=a", "--reference=b")


def test_outputs_stand_side_by_side_as_text(cli, runs, tmp_path, browser):
    sources, references = zip(*PAIRS, (f"red {MARKUP}", f"rot {MARKUP}"), strict=True)
    for name, lines in ("source", sources), ("reference", references):
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
    flags = [f"--{name}={tmp_path / name}" for name in ("source", "reference")]
    flags += [*(f"--output_dir={run}" for run in runs), "--decode_hparams=max_length=9"]
    done = cli("compare", *flags, f"--html={tmp_path / 'page.html'}", "--format=json")
    outputs, found = t2t.load(runs[0]).decode(sources, max_length=9), json.loads(done.out)
    assert found[0]["metrics"]["chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(outputs, [references]).score
    )
    assert found[1]["p_values"]["bleu"] < 0.01
    browser.get((tmp_path / "page.html").as_uri())
    rows = browser.execute_script(
        "return [...document.querySelectorAll('#outputs tr')]"
        ".map(x => [...x.cells].map(y => y.textContent))"
    )
    assert rows[0] == ["line", "source", "reference", *map(str, runs)]
    assert [tuple(row[1:4]) for row in rows[1:]] == list(
        zip(sources, references, outputs, strict=True)
    )
    assert browser.title == "Comparison" and not browser.find_elements("css selector", "script, b")
    assert "would overwrite" in cli.fails("compare", *flags, f"--html={tmp_path / 'source'}")
