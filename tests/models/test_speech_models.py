"""The way in for frames, chunks, and each loss against its formula."""

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError
from t2t.dims import Dim
from t2t.features import Feature, Padded
from t2t.layers import contrastive
from t2t.layers.frames import SpecAugment
from t2t.layers.module import Context, Module
from t2t.models.model import checked_outputs
from t2t.training.step import TrainStep
from tests.helpers import batch_of, log_softmax, make_model, speech_features
from tests.ops.references import ctc_by_brute_force, normal

INPUTS, TARGETS = [[3, 4], [5]], [[3, 4, 1], [5, 1]]


def speech_model(overrides, features=None):
    overrides = f"hidden_size=16,num_hidden_layers=1,dropout=0,{overrides}"
    features = features or speech_features(6)
    return make_model(overrides, name="lstm_ctc", base="lstm_ctc_speech", features=features)


def test_specaugment_zeroes_whole_spans_within_each_utterance_and_only_in_training():
    x = Padded(tf.ones([200, 40, 10]), tf.constant([40, 20] * 100))
    masks = SpecAugment(1, 0.25, 1, 0.3)
    assert (masks(x, Context()) == 1).numpy().all()
    kept = masks(x, Context(training=True)).numpy()
    times, channels = kept.max(2), kept.max(1)
    np.testing.assert_array_equal(kept, times[:, :, None] * channels[:, None, :])
    assert set((1 - times[::2]).sum(1)) == set(range(11)) and times[1::2, 20:].all()
    assert set((1 - times[1::2]).sum(1)) == set(range(6)) and set((1 - channels).sum(1)) == {
        0,
        1,
        2,
        3,
    }
    assert np.abs(np.diff(times)).sum(1).max() == 2


def test_chunks_are_encoded_apart_and_averaged():
    whole, chunked = (
        speech_model(f"subsample_inputs=1,{x}") for x in ("", "chunk_size=8,chunk_step=4")
    )
    batch = batch_of(whole, INPUTS[:1], TARGETS[:1])
    x = whole._embed_inputs(batch["inputs"], Context()).values
    first, second = (whole.body(Padded(x[:, a : a + 8], [8]), Context()).values for a in (0, 4))
    joined = np.concatenate([first[:, :4], (first[:, 4:] + second[:, :4]) / 2, second[:, 4:]], 1)
    expected = whole.head(tf.constant(joined)) + whole.topology.bias
    np.testing.assert_allclose(chunked.frame_logits(batch, Context()).values, expected, atol=1e-5)


def test_ctc_with_a_prior():
    model = speech_model("label_prior_scale=0.5")
    model.parameters["prior/mean"].write(prior := np.float32([0.5, 0.1, 0.1, 0.2, 0.05, 0.05]))
    batch = batch_of(model, INPUTS[:1], TARGETS[:1])
    log_probs = log_softmax(model.frame_logits(batch, Context()).values[0])
    outputs = model(batch, Context())
    scaled = ctc_by_brute_force(log_probs - 0.5 * np.log(prior))[3, 4]
    assert float(outputs.losses["ctc"].total) == pytest.approx(-scaled, abs=1e-4)
    exact = ctc_by_brute_force(log_probs)[3, 4]
    assert float(outputs.metrics["log_perplexity"].total) == pytest.approx(-exact, abs=1e-4)


@pytest.mark.parametrize("loss", ["viterbi", "segmental"])
def test_it_learns_and_counts_what_is_too_short(loss):
    model = speech_model(f"sequence_loss={loss},subsample_inputs=2,specaugment_channel_masks=0")
    batch = batch_of(model, [*INPUTS, [2]], [*TARGETS, [2, 3, 4, 5, 1]])
    update = TrainStep(model)
    results = [update([batch], step, 0.02) for step in range(1, 61)]
    assert results[-1].skipped == {"unalignable": 1} and results[-1].loss < results[0].loss / 10
    assert model(batch, Context()).metrics["accuracy_per_sequence"] == (2, 3)


@pytest.mark.parametrize("choices", [(), (2,)], ids=["hard", "soft"])
def test_frame_targets_are_scored_by_the_output_that_covers_them(choices):
    dims = Dim("inputs_time"), *(Dim("choices", size) for size in choices)
    features = {"inputs": speech_features()["inputs"], "alignment": Feature(dims)}
    features |= {"alignment_weights": Feature(dims, "float32")} if choices else {}
    model = speech_model("sequence_loss=framewise,num_frame_classes=9,subsample_inputs=4", features)
    random = np.random.default_rng(0)
    rows = {
        "inputs": [normal(n, 5) for n in (7, 3)],
        "alignment": [random.integers(0, 9, [n, *choices]) for n in (7, 3)],
        "alignment_weights": [random.random([n, 2]) if choices else np.ones(n) for n in (7, 3)],
    }
    batch = {name: Padded.from_rows(rows[name], x.dtype) for name, x in features.items()}
    log_probs, total = log_softmax(model.frame_logits(batch, Context()).values), 0
    for row, pair in enumerate(zip(rows["alignment"], rows["alignment_weights"], strict=True)):
        for frame, (classes, weights) in enumerate(zip(*pair, strict=True)):
            total -= np.sum(log_probs[row, frame // 4, classes] * weights)
    count = sum(each.sum() for each in rows["alignment_weights"])
    assert [*map(float, model(batch, Context()).losses["framewise"])] == pytest.approx(
        (total, count), rel=1e-5
    )
    if not choices:
        batch["alignment"] = batch["alignment"]._replace(values=batch["alignment"].values + 9)
        with pytest.raises(UserError, match=r"a class that the model lacks.*There are 9"):
            TrainStep(model)([batch], 1, 0.1)


def test_the_auxiliary_ctc_loss_is_added():
    model = make_model("ctc_loss_weight=0.3,subsample_inputs=3", features=speech_features(6))
    context = Context()
    outputs = checked_outputs(model, batch_of(model, INPUTS[:1], TARGETS[:1]), context)
    kernel, bias = (model.parameters[f"ctc/head/{x}"].read() for x in ("kernel", "bias"))
    logits = context.notes.encoded[0].values[0].numpy() @ kernel + bias
    logits[:, 1] = -1e4
    expected = -0.3 * ctc_by_brute_force(log_softmax(logits))[3, 4], 3
    assert [*map(float, outputs.losses["ctc"])] == pytest.approx(expected, rel=1e-5)


def test_the_contrastive_loss_follows_its_formula():
    layer = contrastive.MaskedContrastive(Module(), "aux", Dim("hidden", 6), 0.5, 0.5, 2)
    x, seen = Padded(tf.constant(normal(4, 12, 6)), tf.constant([12, 7, 1, 0])), []

    def encoder(x):
        seen.append(x.values.numpy())
        return Padded(tf.cumsum(x.values, 1), x.lengths)

    context, again = Context(training=True), Context(training=True)
    encoded = layer(encoder, x, context).values.numpy()
    hides = layer.draw_mask(x, again).numpy()
    assert ((seen[0] == layer.blank.numpy()).all(2) == hides).all() and not hides[1, 7:].any()
    hides = hides & (hides.sum(1, keepdims=True) > 1)
    candidates, rows = contrastive.draw_candidates(hides, again).numpy(), np.nonzero(hides)[0]
    assert candidates.shape == (len(rows), 11) and len(set(rows)) == 2
    assert (rows[candidates] == rows[:, None]).all()
    assert ((candidates == np.arange(len(rows))[:, None]) == (np.arange(11) == 0)).all()
    guess, truth = (
        layer.guess(tf.constant(encoded[hides])).numpy(),
        layer.truth(x.values[hides]).numpy(),
    )
    guess, truth = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (guess, truth))
    losses = -log_softmax(np.take_along_axis(guess @ truth.T, candidates, 1) / 0.1)[:, 0]
    assert [*map(float, context.notes.losses[0][1:])] == pytest.approx(
        (0.5 * losses.sum(), len(rows)), rel=1e-4
    )
    long = Padded(tf.zeros([50, 400, 6]), tf.fill([50], 400))
    assert layer.draw_mask(long, again).numpy().mean() == pytest.approx(0.5, abs=0.02)


def test_a_batch_with_no_masked_frame_is_valid():
    model = speech_model("contrastive_loss_weight=1,contrastive_mask_share=0")
    result = TrainStep(model)([batch_of(model, INPUTS, TARGETS)], 1, 0.1)
    assert np.isfinite([result.loss, result.gradient_norm]).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sequence_loss=fullsum", "Did you mean full_sum"),
        ("sequence_loss=framewise", "needs the feature 'alignment'"),
        ("num_frame_classes=5", "needs sequence_loss=framewise, or a served loss"),
        ("chunk_size=4,chunk_step=5", "exceeds chunk_size"),
        ("served=loss,sequence_loss=segmental", "does not go with"),
    ],
)
def test_impossible_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        speech_model(overrides)
