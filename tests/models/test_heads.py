"""Several labels, numbers, pairs, tags and class weights, from files to exports."""

import itertools
import json
import random

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import t2t
from t2t import UserError
from t2t.data_generators.reading.batching import cut_pairs
from t2t.data_generators.tables import tag_files
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.data_generators.vocabularies import words
from t2t.features import SCORED, Padded
from t2t.layers.module import Context
from tests import helpers
from tests.helpers import COLOURS, quick_run
from tests.pretrained.checkpoints import TINY

TEXTS = [source for source, _ in helpers.toy_pairs(300)]
ENCODER = {"problem": "text2class_files", "model": "transformer_encoder"}
WARM = "red", "yellow", "brown"


def batch_of(model, texts, targets):
    rows = [model.vocabulary.encode_with_eos(text) for text in texts]
    dtype = model.model.features["targets"].dtype
    return {"inputs": Padded.from_rows(rows), "targets": Padded.from_rows(targets, dtype)}


def loss_of(model, batch):
    [(total, count)] = model.model(batch, Context()).losses.values()
    return float(total / count)


def exported(cli, run, model, texts):
    folder = cli("exporter", f"--output_dir={run}").out.strip()
    ids = Padded.from_rows(each["input_ids"] for each in model.predict(texts))
    signature = (loaded := tf.saved_model.load(folder)).signatures["serving_default"]
    [found] = signature(inputs=ids.values, inputs_lengths=ids.lengths).values()
    return loaded and found.numpy()


def test_several_labels_a_row(cli, tmp_path):
    rows = [(text, [x for x in WARM if x in text]) for text in TEXTS]
    given = {"problem": "text2class_files", "options": {"task": "multi"}, "dev": rows[:40]}
    model = quick_run(tmp_path, 120, "class_weights=[balanced]", train=rows, **given)
    [both, none] = model.predict(["yellow blue red", "blue"])
    assert (both["text"], both["labels"], none["text"]) == ("red, yellow", ["red", "yellow"], "")
    assert model.labels == sorted(WARM) and model.n_best(["brown"])[0][0].text == "brown"
    found = t2t.evaluate(tmp_path, verbosity="error")
    assert found["macro_f1"] > 0.95 and list(found["classes"]) == sorted(WARM)

    true = np.array([[x in text for x in model.labels] for text in TEXTS], float)
    weights, texts = (len(true) - true.sum(0)) / true.sum(0), TEXTS[:9]
    p = np.array([list(x["probabilities"].values()) for x in model.predict(texts)])
    expected = -np.mean(weights * true[:9] * np.log(p) + (1 - true[:9]) * np.log(1 - p))
    assert loss_of(model, batch_of(model, texts, true[:9])) == pytest.approx(expected, rel=1e-3)
    np.testing.assert_allclose(exported(cli, tmp_path, model, texts), p, atol=1e-5)
    with pytest.raises(UserError, match="need --model=transformer_encoder"):
        quick_run(tmp_path / "other", train=rows, model="transformer", **given)


def test_a_regression_learns_numbers_of_any_scale(cli, tmp_path):
    rows = [(text, 5000 + 300.5 * ("red" in text) - 100 * ("blue" in text)) for text in TEXTS]
    given = {"problem": "text2class_files", "options": {"task": "regression"}, "dev": rows[:40]}
    model = quick_run(tmp_path, 150, train=rows, **given)
    found = np.array([each["value"] for each in model.predict(TEXTS[:40])])
    true = np.array([value for _, value in rows[:40]])
    assert [float(x) for x in model.decode(TEXTS[:40])] == pytest.approx(found, abs=1e-3)
    results = t2t.evaluate(tmp_path)
    assert 0.95 < results["pearson"] == pytest.approx(np.corrcoef(found, true)[0, 1], abs=1e-5)
    assert results["mse"] == pytest.approx(np.mean((found - true) ** 2), rel=1e-3)
    np.testing.assert_allclose(exported(cli, tmp_path, model, TEXTS[:40]), found, rtol=1e-5)


def test_a_total_below_the_numbers_is_named(tmp_path):
    rows = [(text, 1.5 + index) for index, text in enumerate(TEXTS[:9])]
    given = {"problem": "text2class_files", "options": {"task": "regression"}, "dev": rows}
    with pytest.raises(UserError, match="sum of all the others"):
        quick_run(tmp_path, train=[*rows, ("Total", 49.5)], **given)


@pytest.mark.parametrize(("task", "label"), [("multi", ["a", "b"]), ("regression", 70.5)])
def test_such_heads_go_to_transformers_and_back(cli, tmp_path, task, label):
    rows = [("the boat", label), ("tea", ["a"] if task == "multi" else 20)] * 3
    given = {"problem": "text2class_files", "options": {"task": task}, "train": rows}
    flags = {"pretrained": TINY / "distilbert", "train_steps": 2, "local_eval_frequency": 0}
    [ours] = t2t.train(tmp_path / "run", **given, **flags).predict(["the tea"])
    folder = cli("exporter", f"--output_dir={tmp_path / 'run'}", "--format=huggingface").out.strip()
    cli("import", f"--pretrained={folder}", f"--output_dir={tmp_path / 'back'}")
    [back] = t2t.load(tmp_path / "back").predict(["the tea"])
    key = "value" if task == "regression" else "probabilities"
    assert back[key] == pytest.approx(ours[key], abs=1e-4)


def test_class_weights_and_the_report_of_each_class(cli, tmp_path):
    rows = [(text, "warm" if text.startswith("red") else "cold") for text in TEXTS]
    hparams = "class_weights=[warm:5],label_smoothing=0"
    model = quick_run(tmp_path, 3, hparams, train=rows, dev=rows, local_eval_frequency=3, **ENCODER)
    found, true = model.predict(TEXTS), [label for _, label in rows]
    losses = [
        -np.log(each["probabilities"][label]) for each, label in zip(found, true, strict=True)
    ]
    [results] = helpers.metrics_of(tmp_path, "eval")
    weights = [5 if label == "warm" else 1 for label in true]
    assert results["loss"] == pytest.approx(np.average(losses, weights=weights), rel=1e-4)
    assert results["log_perplexity"] == pytest.approx(np.mean(losses), rel=1e-4)
    pairs = [(label, each["text"]) for label, each in zip(true, found, strict=True)]
    assert {(a, b): n for a, x in results["confusion"].items() for b, n in x.items()} == {
        pair: pairs.count(pair) for pair in pairs
    }
    done = cli("eval", f"--output_dir={tmp_path}", f"--picture_dir={tmp_path / 'pictures'}")
    assert json.loads(done.out)["classes"] == results["classes"] and "as warm" in done.err
    first, second = (Image.open(x / "confusion.png") for x in (tmp_path, tmp_path / "pictures"))
    assert first.tobytes() == second.tobytes() and first.convert("L").getextrema()[0] < 100
    for wrong, message in ("hot:2", "Unknown label"), ("2", "labels with numbers"):
        with pytest.raises(UserError, match=message):
            quick_run(tmp_path, 4, f"class_weights=[{wrong}]")


def test_pairs_are_cut_alike_in_training_and_decoding(cli, tmp_path, imported):
    rows = [(a, b, "longer" if len(a) > len(b) else "not") for a, b in itertools.pairwise(TEXTS)]
    model = quick_run(
        tmp_path, 2, "max_length=8", train=rows, options={"vocab_type": "tokens"}, **ENCODER
    )
    [found] = model.predict([("red " * 9, "blue green")])
    assert found["input_ids"] == model.vocabulary.encode_pair("red " * 4, "blue green")
    run = f"--output_dir={tmp_path}"
    [line] = cli("decoder", run, "--format=json", stdin=b"red red red red\tblue green").lines
    assert json.loads(line) == found and sum(found["probabilities"].values()) == pytest.approx(1)
    assert "Line 1 must hold two texts" in cli.fails("decoder", run, stdin=b"red")
    for feature in (x.model.features["inputs"] for x in (model, t2t.load(imported("roberta")))):
        ids = [feature.vocabulary.encode_pair(a, b) for a, b, _ in rows[:40]]
        for length in 3, 7, 10:
            values, lengths = map(np.array, cut_pairs(Padded.from_rows(ids), length, feature))
            expected = [
                x if len(x) <= length else feature.vocabulary.cut_pair(x, length) for x in ids
            ]
            assert [x[:n].tolist() for x, n in zip(values, lengths, strict=True)] == expected


def sentences(count, seed=0):
    chance, found = random.Random(seed), []
    for _ in range(count):
        parts = [[("Ann", "B-PER"), ("O'Neil", "I-PER")], [("Zürich", "B-LOC")], [(".", "O")]]
        parts += [[(colour, "O")] for colour in COLOURS]
        found.append([x for part in chance.sample(parts, chance.randint(2, 6)) for x in part])
    return found


def conll(rows, line="{0} NN {1}", start="-DOCSTART- -X- O\n\n"):
    blocks = ("".join(line.format(*x, i) + "\n" for i, x in enumerate(row, 1)) for row in rows)
    return start + "\n".join(blocks)


@pytest.mark.parametrize("start", ["subwords", "character", "bert_tags"])
def test_a_tagger_trains_from_a_conll_file_and_gives_spans(cli, tmp_path, start):
    (file := tmp_path / "train.conll").write_text(conll(sentences(200)), "utf-8")
    given = {"problem": "text2tags_files", "train": file, "local_eval_frequency": 200}
    given["options"] = {"input_prefix": "tags: ", "unicode_normalization": "NFC"}
    if start in ("subwords", "character"):
        given["options"] |= {"vocab_type": start}
        hparams = f"batch_size=512,pos=rotary,{helpers.NO_DROPOUT}"
        model = quick_run(tmp_path / "run", 200, hparams, dev=file, **given)
    else:
        hparams = {"learning_rate_constant": 0.01, "batch_size": 512}
        given |= {"pretrained": TINY / start, "train_steps": 200, "warm_start_mode": "matching"}
        model = t2t.train(tmp_path / "run", dev=file, hparams=hparams, **given)
    assert helpers.metrics_of(tmp_path / "run", "eval")[-1]["span_f1"] > 0.95
    [found] = model.predict([" red Zu\u0308rich green Ann O'Neil ."])
    spans = [(x["start"], x["end"], x["label"], x["text"]) for x in found["spans"]]
    assert spans == [(5, 12, "LOC", "Zu\u0308rich"), (19, 29, "PER", "Ann O'Neil")]
    assert found["text"] == "O B-LOC O B-PER I-PER O"
    if start == "subwords":
        (file := tmp_path / "new.conll").write_text(conll(new := sentences(9, 1)), "utf-8")
        lines = cli(
            "decoder", f"--output_dir={tmp_path / 'run'}", f"--decode_from_file={file}"
        ).lines
        assert lines == [" ".join(tag for _, tag in row) for row in new]
        rows = [tuple(zip(*row, strict=True)) for row in new]
        assert t2t.evaluate(tmp_path / "run", data=rows)["span_f1"] == 1


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm_roberta"])
def test_the_words_of_each_kind_of_tokenizer_are_found_in_the_text(imported, name):
    feature = t2t.load(imported(name)).model.features["inputs"]
    text = "the  boat tea"
    ids, found = words.encode(text, "a: ", feature)
    assert ids == feature.vocabulary.encode_with_eos(f"a: {text}")
    assert [text[each.start : each.end] for each in found] == text.split()
    spelled = [feature.vocabulary.decode(ids[i] for i in each.tokens) for each in found]
    assert [each.strip() for each in spelled] == text.split()
    assert words.marks(text, len(ids), found).count(1) == 3


def test_a_taggers_metrics_count_words_and_its_loss_all_their_tokens(imported):
    model = t2t.load(imported("bert_tags"))
    batch = batch_of(model, ["the old boats"], [[0]])
    count = int(batch["inputs"].lengths[0])
    marks = [0, 1, 2, 1, *[2] * (count - 5), 0]
    batch |= {"targets": Padded.from_rows([[1] * count]), SCORED: Padded.from_rows([marks])}
    losses = -model.model.tag(batch, Context()).numpy()[0, :, 1]
    outputs = model.model(batch, Context())
    assert loss_of(model, batch) == pytest.approx(losses[1:-1].mean(), rel=1e-4)
    assert list(map(float, outputs.metrics["log_perplexity"])) == pytest.approx(
        [losses[[1, 3]].sum(), 2], rel=1e-4
    )


ROWS = [[("#", "O"), ("Ann", "B-PER"), ("Lee", "I-PER")], [("Rome", "B-LOC")]]
ENDS = [[("#", "O"), ("Ann", "B-PER"), ("Lee", "E-PER")], [("Rome", "S-LOC")]]
FORMS = {
    "a.txt": conll(ROWS).replace("\n", "\r\n"),
    "b.conll": conll(ENDS, "{0}\t{1}", "\n\n# made by a script\n") + "\n\n",
    "c.tsv": conll(ROWS, "{1}\tx\t{0}", "Tag\tPOS\tWord\n"),
    "d.conllu": conll(ROWS, "{2}\t{0}\t_\t{1}" + "\t_" * 6, "# text = x\n1-2" + "\t_" * 9 + "\n"),
    "e.csv": 'token;label\n#;O\n"Ann";B-PER\nLee;I-PER\n;\nRome;B-LOC\n',
    "quoted.tsv": conll(ROWS, '"{0}"\t"{1}"'),
    "titled.txt": conll(ROWS, "{0}\t{1}", "Names of May\nword\ttag\n"),
    "f.jsonl": "\n".join(
        json.dumps({"id": 1, "Tokens": [a for a, _ in x], "ner_tags": [b for _, b in x]})
        for x in ROWS
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_file_of_tags_gives_the_same(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name], "utf-8-sig", newline="")
    found = tag_files.read(TableFile(tmp_path / name, TableOptions()))
    assert [list(zip(x.words, x.tags, strict=True)) for x in found] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ann B-PER\nLee\n", "line 2: expected 2 cells"),
        ("Ann\nLee\n", "line 2: expected 2 cells"),
        ("1 Ann NN B-PER\n2 Lee NN I-PER\n", "numbers its words"),
        ('{"tokens": ["a", "b"], "tags": ["O"]}', "2 tokens and 1 tags"),
        ('{"text": "a b", "tags": ["O", "O"]}', 'lists of "tokens" and "tags"'),
    ],
)
def test_a_doubt_in_a_file_of_tags_is_named(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        list(tag_files.read(TableFile(tmp_path / "a.txt", TableOptions())))
