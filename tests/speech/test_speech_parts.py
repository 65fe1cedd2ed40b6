"""Joint search, time warping, n-grams, front ends and subtitles, each against a plain version."""

import dataclasses
import itertools

import numpy as np
import pytest

from t2t.data_generators import audio, ngrams
from t2t.dims import Dim
from t2t.features import Feature, FilterBank, Padded
from t2t.inference.export import front_ends
from t2t.layers.module import Context
from t2t.search.options import DecodeOptions
from t2t.speech import subtitles, timing, words
from t2t.speech.language_models import Arpa
from t2t.speech.transcribing import decoding_for
from tests import helpers
from tests.helpers import batch_of, make_model


def test_a_joint_search_scores_attention_ctc_and_a_language_model():
    features = helpers.speech_features(6)
    settings = FilterBank(8000, 25, 10, "none")
    features["inputs"] = dataclasses.replace(features["inputs"], audio=settings)
    model = make_model("subsample_inputs=2,ctc_loss_weight=0.3", features=features)
    language = make_model(vocab_size=6, inputs=False)
    sources = [[2, 3, 4], [5]]
    examples = [{"inputs": helpers.input_of(model, each)} for each in sources]
    options = DecodeOptions.create("ctc_weight=0.4,lm=own,lm_weight=0.2,alpha=0,return_beams=true")
    found = decoding_for(model, lambda _: language).decode(examples, options, [0, 1])
    for source, outputs in zip(sources, found, strict=True):
        assert len(outputs) == 4
        for output in outputs:
            batch, context = batch_of(model, [source], [[*output.ids, 1]]), Context()
            attention, labels = model.score(batch, context), Padded.from_rows([output.ids])
            ctc = model.ctc.log_total(model.ctc_logits(context), labels)
            expected = 0.6 * attention + 0.4 * ctc + 0.2 * language.score(batch, Context())
            assert output.score == pytest.approx(float(expected[0]), abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_time_warping_finds_the_best_path(seed):
    def paths(row, column):
        if min(row, column) >= 0:
            yield from [[(0, 0)]] * (row == column == 0)
            for before in (row - 1, column), (row, column - 1), (row - 1, column - 1):
                yield from ([*each, (row, column)] for each in paths(*before))

    gains = np.random.default_rng(seed).normal(size=[4, 6])
    best = max(paths(3, 5), key=lambda path: sum(gains[cell] for cell in path))
    assert timing.warped(gains).tolist() == [min(c for r, c in best if r == i) for i in range(4)]


def test_an_estimated_language_model_adds_up_to_one_after_every_history():
    arpa = Arpa(ngrams.arpa_of(["a b a c", "b b", "a b c c a"], 3).splitlines(), "own")
    model = arpa.over(["a", "b", "c", "other"])
    for history in itertools.chain(*(itertools.product(range(4), repeat=n) for n in range(3))):
        state = model.start(False)
        for each in history:
            state, _ = model.score(state, each)
        scores = [model.finish(state)[1], *(model.score(state, each)[1] for each in range(4))]
        assert np.sum(10 ** np.array(scores)) == pytest.approx(1, abs=1e-4), history


@pytest.mark.parametrize("kind", ["channels", "utterance", "none", "fixed", "whisper", "waveform"])
def test_an_exports_frames_are_the_decoders(kind):
    settings, bins = FilterBank(16000, 25, 10, kind), 161 if kind == "waveform" else 20
    feature = Feature((Dim("time"), Dim("mel_bins", bins)), "float32", audio=settings)
    rows = [np.random.default_rng(n).normal(0.01, 0.1, n).astype("f") for n in (3000, 1, 1600)]
    found = front_ends.frames_of(Padded.from_rows(rows, "float32"), feature)
    for samples, frames, length in zip(rows, *found, strict=True):
        expected = audio.filter_banks(audio.Waveform(samples, 16000), settings, bins)
        np.testing.assert_allclose(frames[:length], expected, atol=1e-4)


def test_cues_end_at_sentences_and_pauses_and_hold_only_text():
    spoken = [
        ("Mr.", 0, 0.2),
        ("<b>&", 0.2, 1),
        ("left.", 1, 2),
        ("So", 2.1, 2.2),
        ("-->", 3599.9996, 3601),
    ]
    cues = subtitles.cues([words.word(*each) for each in spoken], 3601.1)
    assert list(subtitles.subtitles(cues, "vtt")) == [
        *("WEBVTT", "", "00:00:00.000 --> 00:00:02.100", "Mr. &lt;b&gt;&amp; left.", ""),
        *("00:00:02.100 --> 00:00:02.500", "So", "", "01:00:00.000 --> 01:00:01.100", "--&gt;", ""),
    ]
