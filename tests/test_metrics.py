"""Each metric against its library's own command, or its own function where it has no command."""

import csv
import json
import random
import re
import subprocess
import sys

import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics

import t2t
from t2t import UserError, metrics
from t2t.metrics import bootstrap, labels
from tests import helpers
from tests.helpers import CASES


def garbled(lines, share, seed):
    chance = random.Random(seed)
    return [" ".join(x for x in line.split() if chance.random() > share) or "x" for line in lines]


REFERENCES = [f"The {a}, and {b}." for a, b in helpers.toy_pairs(60)]
TEXTS = {"ref": REFERENCES, "ref2": garbled(REFERENCES, 0.1, 1)}
TEXTS |= {"a": garbled(REFERENCES, 0.2, 2), "b": garbled(REFERENCES, 0.24, 3)}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in TEXTS.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", "utf-8")
    return tmp_path


def module(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, check=True
    ).stdout


def of_lines(folder, name, outputs, references):
    for file, lines in ("outputs", outputs), ("references", references):
        (folder / file).write_text("\n".join(lines) + "\n", "utf-8")
    given = {"translation": folder / "outputs", "reference": folder / "references"}
    return t2t.evaluate(**given, eval_metrics=[name])[name]


@pytest.mark.parametrize("references", [["ref"], ["ref", "ref2"]])
def test_bleu_chrf_and_ter_are_what_sacrebleu_prints(cli, files, references):
    flags = "--translation=a", *(f"--reference={x}" for x in references)
    found = json.loads(cli("eval", *flags, "--eval_metrics=bleu,chrf,ter").out)
    theirs = module("sacrebleu", *references, "-i", "a", "-m", *metrics.SACREBLEU, "-b", "-w", "6")
    assert [found[x] for x in metrics.SACREBLEU] == pytest.approx(json.loads(theirs), abs=1e-5)
    assert found["examples"] == 60


def test_rouge_is_the_mean_of_what_rouge_score_writes(cli, files):
    patterns = "--target_filepattern=ref", "--prediction_filepattern=a"
    module("rouge_score.rouge", *patterns, "--output_filename=out.csv", "--noaggregate")
    rows = list(csv.DictReader((files / "out.csv").read_text().splitlines()))
    names = "--eval_metrics=rouge_1,rouge_2,rouge_l"
    found = json.loads(cli("eval", "--translation=a", "--reference=ref", names).out)
    for ours, theirs in ("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL"):
        mean = sum(float(row[f"{theirs}-F"]) for row in rows) / len(rows)
        assert 0.3 < found[ours] == pytest.approx(mean, abs=1e-5)


def test_scripts_that_the_libraries_drop_or_do_not_split_are_measured(tmp_path):
    assert of_lines(tmp_path, "rouge_1", ["Кот спит"], ["кот не спит."]) == pytest.approx(0.8)
    files = {"translation": CASES / "zh.hyp", "reference": CASES / "zh.ref"}
    found = t2t.evaluate(**files, eval_metrics="rouge_l,ter")
    assert found["rouge_l"] > 0.7 and found["ter"] < 30


def test_metrics_of_labels_tags_and_numbers(tmp_path):
    chance = random.Random(0)
    true, found = (chance.choices("abcd", [5, 3, 1, n], k=50) for n in (1, 0))
    expected = sklearn.metrics.f1_score(true, found, average="macro")
    assert of_lines(tmp_path, "macro_f1", found, true) == pytest.approx(expected)
    right = sklearn.metrics.accuracy_score(true, found)
    assert of_lines(tmp_path, "exact_match", [f" {x}" for x in found], true) == pytest.approx(right)
    report = sklearn.metrics.classification_report(true, found, output_dict=True, zero_division=0)
    ours = labels.by_class(found, true, several=False)
    for label, figures in ours["classes"].items():
        assert list(figures.values()) == pytest.approx(list(report[label].values()))
    matrix = [[ours["confusion"][a].get(b, 0) for b in "abcd"] for a in "abcd"]
    assert matrix == sklearn.metrics.confusion_matrix(true, found).tolist()
    # a: 2 of 2 found. b: 1 of 2 found, and nothing else taken for it.
    several = of_lines(tmp_path, "macro_f1", ["b, a", "a", ""], ["a, b", "a", "b"])
    assert several == pytest.approx((1 + 2 / 3) / 2)

    tags = [[chance.choices(["O", "B-X", "I-X", "B-Y"], k=4) for _ in range(40)] for _ in "ab"]
    lines = [[" ".join(row) for row in side] for side in tags]
    expected = seqeval.metrics.f1_score(tags[1], tags[0])
    assert 0 < of_lines(tmp_path, "span_f1", *lines) == pytest.approx(expected)

    first = [chance.gauss(0, 1) for _ in range(30)]
    second = [x**3 + chance.random() for x in first]
    texts = [list(map(repr, first)), [repr(x).replace(".", ",") for x in second]]
    for name, theirs in ("pearson", scipy.stats.pearsonr), ("spearman", scipy.stats.spearmanr):
        assert of_lines(tmp_path, name, *texts) == pytest.approx(theirs(first, second)[0])


@pytest.mark.parametrize(
    ("name", "outputs", "references", "message"),
    [
        ("span_f1", ["O O"], ["O"], "Line 1 has 2 tags, and its reference 1"),
        ("span_f1", ["NN"], ["NN"], "needs tags such as B-PER"),
        ("pearson", ["1", "nan"], ["1", "2"], "'nan' is not a number"),
        ("pearson", ["1", "1,000"], ["1", "2"], "may mark thousands or decimals"),
        ("rouge", ["a"], ["a"], "Did you mean rouge_"),
        ("bleu", ["a", "b"], ["a"], "same number of lines"),
    ],
)
def test_what_cannot_be_measured_is_named(tmp_path, name, outputs, references, message):
    with pytest.raises(UserError, match=message):
        of_lines(tmp_path, name, outputs, references)


def test_the_paired_bootstrap_is_sacrebleus(cli, files, monkeypatch):
    names = "-m", *metrics.SACREBLEU
    theirs = module("sacrebleu", "ref", "-i", "a", "b", *names, "--paired-bs", "-q", "-f", "text")
    flags = "--reference=ref", "--eval_metrics=bleu,chrf,ter", "--format=json"
    ours = json.loads(cli("compare", *(f"--translation={x}" for x in "aba"), *flags).out)
    expected = list(map(float, re.findall(rb"p = (0\.\d+)\)", theirs)))
    assert list(ours[1]["p_values"].values()) == pytest.approx(expected, abs=1e-4)
    assert ours[0]["p_values"] == {} and set(ours[2]["p_values"].values()) == {1}
    # Any other metric gets the same test, whether or not it can count by line.
    chrf = t2t.registry.METRICS["chrf"]
    sides = TEXTS["a"][:12], TEXTS["b"][:12], [REFERENCES[:12]]
    exact, by_line = bootstrap.p_value("chrf", *sides), bootstrap.p_value("rouge_1", *sides)
    rouge = t2t.registry.METRICS["rouge_1"]
    counts = {
        pair: rouge(*zip(pair)) for x in sides[:2] for pair in zip(x, sides[2][0], strict=True)
    }
    plain = {"mean": lambda *x: sum(counts[pair] for pair in zip(*x, strict=True)) / 12}
    plain["own_chrf"] = lambda *x: chrf(*x)
    monkeypatch.setattr(t2t.registry.METRICS, "_entries", t2t.registry.METRICS.entries() | plain)
    assert bootstrap.p_value("mean", *sides) == pytest.approx(by_line, abs=0.002)
    assert bootstrap.p_value("own_chrf", *sides) == pytest.approx(exact, abs=0.002)


def test_a_users_metric_is_reported_and_stops_training_early(cli, toy, tmp_path):
    code = """
    @registry.register_metric(minimize=False)
    def always_the_same(outputs, references):
        return len(outputs) / len(references)
    """
    usr, run = helpers.user_dir(tmp_path, code), f"--output_dir={tmp_path / 'run'}"
    flags = "--eval_early_stopping_metric=always_the_same", "--eval_early_stopping_steps=4"
    more = (
        "--local_eval_frequency=2",
        "--eval_metrics=chrf",
        "--decode_hparams=beam_size=1,max_length=3",
    )
    cli("trainer", *toy.flags, usr, run, *flags, *more, "--train_steps=50")
    lines = helpers.metrics_of(tmp_path / "run", "eval")
    assert [(x["step"], x["always_the_same"]) for x in lines] == [(2, 1), (4, 1), (6, 1)]
    assert json.loads(cli("eval", run, more[2]).out)["chrf"] == lines[0]["chrf"]
    assert "Unknown metric" in cli.fails("eval", run, "--eval_metrics=chrff")


def test_a_new_file_is_evaluated_as_the_dev_set_is_and_as_its_outputs_are(cli, toy, trained):
    run, names = f"--output_dir={trained}", "--eval_metrics=chrf,ter,exact_match"
    own = json.loads(cli("eval", run, names, "--eval_use_test_set").out)
    new = json.loads(cli("eval", run, names, f"--eval_file={toy.folder / 'test.tsv'}").out)
    assert new == pytest.approx(own | {"split": "file"})
    pairs = helpers.toy_pairs(25, "test")
    assert t2t.evaluate(trained, data=pairs, eval_metrics=["chrf", "ter", "exact_match"]) == new
    outputs = t2t.load(trained).decode([source for source, _ in pairs])
    assert of_lines(toy.folder, "chrf", outputs, [x for _, x in pairs]) == pytest.approx(
        new["chrf"]
    )
