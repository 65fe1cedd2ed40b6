import numpy as np
import pytest

import t2t
from t2t import UserError
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.models.ensemble import ensemble_of
from t2t.search.options import DecodeOptions
from tests import helpers
from tests.helpers import SIZES, batch_of, log_softmax, make_model, random_rows, toy_pairs


def test_search_and_scores_follow_the_mean_of_the_probabilities():
    lstm = make_model(
        "hidden_size=24", name="lstm_seq2seq_attention", base="lstm_seq2seq_attention_tiny"
    )
    members = [make_model(), make_model("num_hidden_layers=2,hidden_size=16"), lstm]
    decoding, inputs = (
        Decoding(ensemble_of([("any", each) for each in members])),
        random_rows([3, 6, 2]),
    )

    def mean(source, ids):
        logits = [each.logits(batch_of(each, [source], [ids]), Context())[0] for each in members]
        return np.log(np.mean([np.exp(log_softmax(each)) for each in logits], 0))

    for beam in 1, 3:
        options = DecodeOptions.create(f"beam_size={beam},alpha=0,max_length=5,return_beams=true")
        found = decoding.decode([{"inputs": each} for each in inputs], options, range(3))
        pairs = [
            (x, [*y.ids, 1][:5], y.score) for x, ys in zip(inputs, found, strict=True) for y in ys
        ]
        scores = decoding.score([{"inputs": x, "targets": y} for x, y, _ in pairs], options)
        for (source, ids, searched), scored in zip(pairs, scores, strict=True):
            expected = mean(source, ids)
            assert [searched, scored] == pytest.approx(
                [expected[range(len(ids)), ids].sum()] * 2, abs=1e-4
            )
            assert beam > 1 or (1 + expected[:, 1:].argmax(1)).tolist() == ids


def test_members_must_agree():
    ctc = make_model(SIZES, name="transformer_ctc", base="transformer_ctc_tiny")
    for other, message in (
        (make_model(vocab_size=13), "a and b differ in the vocabulary of the inputs"),
        (make_model(inputs=False), "differ in the form of the inputs"),
        (ctc, "With b, .* one token at a time. TransformerCtc"),
    ):
        with pytest.raises(UserError, match=message):
            ensemble_of([("a", make_model()), ("b", other)])


def test_the_decoder_takes_several_runs(cli, trained, run_copy, tmp_path):
    (run_copy / "checkpoints/model.ckpt-300.npz").unlink()
    (run_copy / "checkpoints/model.ckpt-200.npz").unlink()
    words = [pair[0] for pair in toy_pairs(9, "ensemble") if " " not in pair[0]] + ["red", "grey"]
    alone = [t2t.load(run).score(words, ["rot"] * len(words)) for run in (trained, run_copy)]
    both = t2t.load([trained, run_copy])
    assert not np.isclose(both.score(words, ["rot"] * len(words)), alone, atol=1e-3).all(1).any()
    lines = "".join(f"{word}\n" for word in words).encode()
    runs = f"--output_dir={trained}", f"--output_dir={run_copy}"
    found = cli("decoder", *runs, "--decode_hparams=write_beam_scores=true", stdin=lines).lines
    assert found == both.decode(words, write_beam_scores=True)
    assert "a step or best" in cli.fails(
        "decoder", f"{runs[0]},{run_copy}", "--checkpoint_path=a.npz"
    )
    assert "not an ensemble" in cli.fails("decoder", *runs, f"--picture_dir={tmp_path}")
    assert "--export_dir" in cli.fails("exporter", *runs)


def test_classifiers_of_any_family_average_their_probabilities():
    names = "transformer_encoder", "transformer"
    members = [helpers.make_model(name=x, features=helpers.label_features(3)) for x in names]
    batch = helpers.batch_of(members[0], [[3, 4, 1]] * 3, [[0], [1], [2]])
    mean = np.mean([np.exp(each.score(batch, Context())) for each in members], 0)
    options = DecodeOptions.create("return_beams=true")
    [found] = helpers.candidates(ensemble_of([("any", x) for x in members]), ["w3 w4"], options)
    assert {x.text: x.probability for x in found} == pytest.approx(
        dict(zip(["c0", "c1", "c2"], mean, strict=True))
    )
