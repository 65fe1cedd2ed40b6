"""Noise and subword dropout, and vocabularies that grow."""

import itertools

import numpy as np
import pytest

import t2t
from t2t import UserError
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.streams import Position, TrainingStream
from t2t.data_generators.reading.transforms import Transforms
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.data_generators.vocabularies import growing
from t2t.features import SCORED
from tests import helpers
from tests.helpers import arrays_of, assert_identical, quick_run
from tests.pretrained.checkpoints import TINY

PAIRS = helpers.toy_pairs(300)
LINES = [" ".join(f"{a} {b}" for a, b in PAIRS[i : i + 3]) for i in range(300)]


@pytest.fixture(scope="module")
def corpus(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "a.txt").write_text("\n".join(LINES), "utf-8")
    options = {"train": str(folder / "a.txt"), "dev": str(folder / "a.txt"), "packed_length": None}
    cli(
        "datagen",
        f"--data_dir={folder}",
        *(f"--gin_param=Text2SelfFiles.{k}={x!r}" for k, x in options.items()),
    )
    return Corpus(folder, "text2self_files")


def epoch_of(corpus, text, epoch=0):
    hparams = t2t.registry.hparams("basic_1").parse(text)
    transforms = Transforms.from_hparams(hparams, corpus := corpus.under(hparams.noise), 256)
    batches = TrainingStream(corpus, Batching(1024), 0, 8, transforms).batches(Position(epoch))
    return [
        {name: x.values[row, : x.lengths[row]].numpy().tolist() for name, x in batch.items()}
        for batch, _ in itertools.takewhile(lambda each: each[1].epoch == epoch, batches)
        for row in range(len(batch["targets"].lengths))
    ]


def test_corrupted_spans_can_be_put_back(corpus):
    vocabulary, texts, hidden, spans = corpus.features["targets"].vocabulary, [], 0, 0
    for example in epoch_of(corpus, "noise=span_corruption,noise_density=0.3,noise_span_length=2"):
        groups = itertools.groupby(example["targets"][:-1], vocabulary.mask_ids.__contains__)
        parts = [list(group) for _, group in groups]
        by_mask = {mask: span for [mask], span in zip(parts[::2], parts[1::2], strict=True)}
        texts.append(vocabulary.decode(x for i in example["inputs"] for x in by_mask.get(i, [i])))
        hidden, spans = hidden + sum(map(len, by_mask.values())), spans + len(by_mask)
    assert sorted(texts) == sorted(LINES)
    total = sum(len(vocabulary.encode(line)) for line in LINES)
    assert (hidden / total, hidden / spans) == pytest.approx((0.3, 2), rel=0.06)


def test_masked_tokens_have_berts_shares_and_differ_by_epoch(corpus):
    vocabulary, examples = (
        corpus.features["targets"].vocabulary,
        epoch_of(corpus, "noise=masked_tokens"),
    )
    assert sorted(vocabulary.decode(each["targets"]) for each in examples) == sorted(LINES)
    inputs, targets, scored = (
        np.concatenate([x[k] for x in examples]) for k in ("inputs", "targets", SCORED)
    )
    assert (inputs == targets)[scored == 0].all() and not scored[targets == 1].any()
    is_mask, is_same = (
        (inputs == vocabulary.mask_ids[0])[scored > 0],
        (inputs == targets)[scored > 0],
    )
    assert (scored[targets != 1].mean(), is_mask.mean(), is_same.mean()) == pytest.approx(
        (0.15, 0.8, 0.1), abs=0.03
    )
    assert examples == epoch_of(corpus, "noise=masked_tokens")
    later = epoch_of(corpus, "noise=masked_tokens", 1)
    assert sum(each in later for each in examples) < 10


def test_subword_dropout_keeps_the_text_and_breaks_a_word_by_its_merges(corpus):
    vocabulary = corpus.features["targets"].vocabulary
    found = [each["targets"] for each in epoch_of(corpus, "subword_dropout=0.1")]
    assert sorted(map(vocabulary.decode, found)) == sorted(LINES)
    for word in "rot", "schwarz":  # With the space before it, it takes a merge for each letter.
        [whole] = vocabulary.encode(word)
        share = sum(ids.count(whole) for ids in found) / " ".join(LINES).split().count(word)
        assert share == pytest.approx(0.9 ** len(word), abs=0.07)


@pytest.mark.parametrize("noise", ["span_corruption", "masked_tokens"])
def test_pretraining_on_own_text_resumes_exactly_and_hands_on_its_weights(tmp_path, noise):
    is_encoder = noise == "masked_tokens"
    given = {"problem": "text2self_files", "train": LINES, "options": {"packed_length": 64}}
    given |= {"model": "transformer_encoder" if is_encoder else "transformer"}
    quick_run(tmp_path / "whole", 60, f"noise={noise}", local_eval_frequency=20, **given)
    losses = [each["loss"] for each in helpers.metrics_of(tmp_path / "whole", "eval")]
    assert losses[-1] < losses[0] and t2t.evaluate(tmp_path / "whole")["loss"] == pytest.approx(
        losses[-1]
    )
    assert t2t.evaluate(tmp_path / "whole", data=LINES[:20])["loss"] < losses[0]
    quick_run(tmp_path / "halves", 25, f"noise={noise}", **given)
    t2t.train(tmp_path / "halves", train_steps=60)
    assert_identical(*(arrays_of(tmp_path / name, 60, "") for name in ("whole", "halves")))

    rows = [(a, "ab"[len(a) % 2] if is_encoder else b) for a, b in PAIRS]
    task = {"problem": "text2class_files"} if is_encoder else {}
    flags = {"train_steps": 0, "local_eval_frequency": 0, "warm_start_from": tmp_path / "whole"}
    tuned = t2t.train(tmp_path / "tuned", train=rows, **flags, **task)
    before, after = (arrays_of(tmp_path / name) for name in ("whole", "tuned"))
    assert_identical(before, {path: after[path] for path in before})
    assert tuned.hparams["noise"] == "none"


@pytest.mark.parametrize(
    ("name", "noise", "mask"),
    [("t5", "span_corruption", "<extra_id_0>"), ("bert", "masked_tokens", "[MASK]")],
)
def test_a_public_checkpoint_goes_on_pretraining_with_its_own_mask(tmp_path, name, noise, mask):
    given = {
        "problem": "text2self_files",
        "train": ["the boat and the tea ."] * 9,
        "train_steps": 2,
    }
    given |= {"options": {"packed_length": None}, "xla_compile": name == "bert"}
    model = t2t.train(tmp_path, pretrained=TINY / name, hparams={"noise": noise}, **given)
    assert model.vocabulary.token(model.vocabulary.mask_ids[0]) == mask
    assert np.isfinite(helpers.metrics_of(tmp_path, "eval")[-1]["loss"])


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ("noise=masked_tokens", "noise is for plain text"),
        ("subword_dropout=0.1", "needs a vocabulary of subwords"),
        ("mixture_weights=[1,2]", "mixture_weights is set but never read"),
        ("noise_density=0.2", "Set noise too"),
    ],
)
def test_a_transform_that_cannot_act_is_refused(cli, toy, hparams, message):
    assert message in cli.fails("trainer", *toy.flags, f"--hparams={hparams}", "--dry_run")


NEW = [("violet red", "violett rot"), ("crimson violet", "карминный violett")] * 20


@pytest.mark.parametrize("kind", ["subwords", "tokens", "character"])
def test_a_vocabulary_grows_and_keeps_its_rows(tmp_path, kind):
    tied = f"shared_embedding_and_softmax_weights={kind != 'tokens'}"
    old = quick_run(tmp_path / "old", 2, tied, train=PAIRS, options={"vocab_type": kind}).vocabulary
    flags = {"warm_start_from": tmp_path / "old", "train_steps": 0, "local_eval_frequency": 0}
    new = t2t.train(
        tmp_path / "new", train=NEW, options={"extra_vocab_size": 40}, **flags
    ).vocabulary
    assert old.vocab_size < new.vocab_size <= old.vocab_size + 40
    assert new.encode("red grün") == old.encode("red grün")
    ids = new.encode("карминный violet")
    assert new.decode(ids) == "карминный violet"
    assert len(ids) == (16 if kind == "character" else 2)
    before, after = (arrays_of(tmp_path / name) for name in ("old", "new"))
    assert_identical(before, {path: after[path][: len(x)] for path, x in before.items()})
    spelled = old.encode("violet") if kind == "subwords" else slice(None)
    row = after["embedding/table"][ids[0 if kind == "character" else 1]]
    np.testing.assert_allclose(row, before["embedding/table"][spelled].mean(0), atol=1e-6)
    # More rows for the same run do not grow it again.
    more = t2t.train(tmp_path / "new", train=[*NEW, *PAIRS[:9]], train_steps=1)
    assert more.vocabulary.fingerprint == new.fingerprint


def test_new_pieces_are_those_that_byte_pair_encoding_would_merge_next(tmp_path):
    old = SubwordVocabulary.build(["a b c d"], 4)
    new = growing.grown(old, ["abab"] * 5 + ["abc"] * 2 + ["dd"], 3)
    assert [piece for piece in new.pieces if piece not in old.pieces] == ["ab", "▁ab", "▁abab"]
    with pytest.raises(UserError, match="needs a vocab_file or a warm start"):
        quick_run(tmp_path, train=NEW, options={"extra_vocab_size": 5})
    (file := tmp_path / "vocab.spm").write_bytes(old.to_bytes())
    options = {"extra_vocab_size": 5, "vocab_file": file}
    assert (
        quick_run(tmp_path, train=NEW, options=options).vocabulary.vocab_size == old.vocab_size + 5
    )
