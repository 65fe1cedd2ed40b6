"""Long recordings, streams, subtitles, lexicons and the server, on words that are tones."""

import functools
import json
import re
import time
import tracemalloc

import numpy as np
import openai
import pytest
import soundfile
import tensorflow as tf
from selenium.webdriver.support.wait import WebDriverWait

import t2t
from t2t import UserError
from t2t.search.options import DecodeOptions
from tests.helpers import COLOURS, tones
from tests.inference.test_openai import client_of
from tests.inference.test_server import Page

SMALL = "hidden_size=32,filter_size=32,num_hidden_layers=1,batch_size=800,conv_kernel_size=3,"
SMALL += "learning_rate_warmup_steps=10,learning_rate_constant=0.01,specaugment_channel_masks=0,"
SMALL += "specaugment_time_masks=0,num_heads=2"
KINDS = {
    "transducer": (
        "conformer_transducer_speech",
        "joint_size=32,attention_chunk=2,subsample_inputs=8,layer_prepostprocess_dropout=0",
        "tokens",
    ),
    "ctc": ("conformer_ctc_speech", "attention_chunk=3,attention_past_chunks=1", "sounds"),
    "hmm": (
        "transformer_ctc_speech",
        "sequence_loss=full_sum,hmm_states=2,label_prior_scale=0.5",
        "tokens",
    ),
}


def colours(count, seed):
    """None follows itself."""
    steps = np.random.default_rng(seed).integers(1, len(COLOURS), count)
    return [list(COLOURS)[each % len(COLOURS)] for each in seed + np.cumsum(steps)]


WORDS = colours(150, 0)


def written(path, words, rate=8000):
    soundfile.write(path, tones(words, rate), rate)
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    (folder / "sounds.dic").write_text("".join(f"{x} {x[-2:]} {x}\n" for x in COLOURS))
    written(folder / "short.wav", WORDS[:3])
    written(folder / "long.wav", WORDS, 11025)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    rows = []
    for index in range(150):
        words, path = colours(1 + index % 8, index + 1), folder / f"{index}.wav"
        soundfile.write(path, tones(words, gap=0.06 + index % 3 * 0.04)[index % 7 * 47 :], 8000)
        rows.append((str(path), " ".join(words)))

    def model(kind):
        if not (folder / kind).exists():
            hparams_set, own, unit = KINDS[kind]
            options = {"sample_rate": 8000, "mel_bins": 20, "vocab_type": "tokens"}
            options |= (
                {"lexicon": str(folder / "sounds.dic"), "ngram_order": 2}
                if unit == "sounds"
                else {}
            )
            options |= {"normalization": "utterance"} if kind == "hmm" else {}
            small = SMALL.replace("conv_kernel_size=3,", "") if kind == "hmm" else SMALL
            given = {"model": "transformer_ctc", "hparams_set": hparams_set, "options": options}
            given |= {"train": rows, "dev": rows[:8], "train_steps": 300, "verbosity": "error"}
            given |= {"problem": "speech_files", "local_eval_frequency": 0}
            # So briefly trained, a transducer spreads a word thinly over its frames.
            eager = "default_decode_hparams='beam_size=1,insertion_penalty=-2'" * (
                kind == "transducer"
            )
            t2t.train(folder / kind, hparams=[small, own, eager], **given)
        return t2t.load(folder / kind)

    return functools.cache(model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_recording_loses_and_doubles_nothing(trained, folder, kind):
    model, path = trained(kind), folder / "long.wav"
    [found] = model.predict([path])
    assert [each["word"] for each in found["words"]] == found["text"].split() == WORDS
    middles = [(each["start"] + each["end"]) / 2 for each in found["words"]]
    np.testing.assert_allclose(middles, 0.2 + 0.3 * np.arange(len(WORDS)), atol=0.25)
    assert "".join(model.stream(path)) == found["text"]
    assert np.isnan(model.score([path], ["red"], max_input_size=99)).all()
    for level in 0, 1e-3:
        noise = np.random.default_rng(0).normal(0, level, 400_000 if level else 9000)
        soundfile.write(folder / "quiet.wav", noise, 8000, "FLOAT")
        assert model.decode([folder / "quiet.wav"]) == [""]


def test_memory_does_not_grow_with_the_recording(trained, folder):
    model, peaks = trained("hmm"), []
    for minutes in 1, 1, 8:
        soundfile.write(
            folder / "hours.wav", np.tile(tones(WORDS[:4], gap=0.9), 11 * minutes), 8000
        )
        tracemalloc.start()
        model.decode([folder / "hours.wav"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize("kind", ["transducer", "ctc"])
def test_a_stream_answers_as_sound_arrives_and_as_the_whole_model_does(trained, folder, kind):
    model, samples, taken = trained(kind), tones(WORDS[:20], 16000).astype("f"), []
    soundfile.write(path := folder / "whole.wav", samples, 16000, "FLOAT")
    options = DecodeOptions.create("lm=none")
    frames = model.reader.source(str(path), options)["inputs"]
    np.save(folder / "frames.npy", frames)  # As frames, it is encoded in one pass.
    [whole] = model.decode([folder / "frames.npy"], lm="none")
    assert whole.split() == WORDS[:20]
    for size in 333, 9000:
        pieces = (taken.append(i) or samples[i : i + size] for i in range(0, len(samples), size))
        stream = model.stream(pieces, sample_rate=16000, lm="none")
        first = next(stream)
        assert taken[-1] < 16000 and first + "".join(stream) == whole
    assert "".join(model.stream([samples], sample_rate=16000, beam_size=2)) == whole
    with pytest.raises(UserError, match="floats from -1 to 1"):
        list(model.stream([samples.astype(int)], sample_rate=16000, lm="none"))


@pytest.mark.parametrize("kind", ["ctc", "hmm"])
def test_a_lexicon_a_language_model_and_hotwords_choose_the_words(trained, folder, kind):
    model, path = trained(kind), written(folder / "two.wav", ["red", "blue"])
    red, blue = ("ed red", "ue blue") if kind == "ctc" else ("red", "blue")
    lexicon, lm = folder / "own.dic", folder / "own.arpa"
    lexicon.write_text(f";;; Homophones\r\nREAD\t{red}\r\n\r\nRED(2)  {red}\nBLEW {blue}\n")
    for likely, other in ("RED", "READ"), ("READ", "RED"):
        unigrams = f"-9 <s>\n-1 </s>\n-1 {likely}\n-1.1 {other}\n-1 BLEW"
        lm.write_text(f"By hand\n\\data\\\nngram 1 = 5\n\\1-grams:\n{unigrams}\n\\end\\\n")
        [[best, second]] = model.n_best([path], lexicon=lexicon, lm=lm, lm_weight=1.5, beam_size=2)
        assert (best.text, second.text) == (f"{likely} BLEW", f"{other} BLEW")
        assert best.score - second.score == pytest.approx(1.5 * 0.1 * np.log(10), abs=1e-3)
    assert model.decode([path], lexicon=lexicon, lm=lm, hotwords=["red"], hotword_weight=1) == [
        "RED BLEW"
    ]
    assert model.decode([path], lm="none", hotwords=["grey"], hotword_weight=1) == ["red blue"]
    assert "grey" in model.decode([path], lm="none", hotwords=["grey"], hotword_weight=200)[0]
    lexicon.write_text("RED red\nMAUVE mauve\n")
    for options, message in (
        ({"lexicon": lexicon}, "line 2: the model cannot spell 'mauve'"),
        ({"lm": lexicon}, "not an ARPA file"),
        ({"hotwords": "mauve"}, "hotword 'mauve'"),
        ({"language": "en"}, "is for Whisper"),
    ):
        with pytest.raises(UserError, match=message):
            model.decode([path], **options)


def test_subtitles_and_ctm(cli, trained, folder):
    [found], run = trained("hmm").predict([folder / "long.wav"]), f"--output_dir={folder / 'hmm'}"
    line = f"{folder / 'long.wav'}\n".encode()
    ctm, srt, vtt = (
        cli("decoder", run, f"--format={x}", stdin=line) for x in ("ctm", "srt", "vtt")
    )
    first = found["words"][0]
    duration = first["end"] - first["start"]
    assert ctm.lines[0] == f"long 1 {first['start']:.3f} {duration:.3f} {WORDS[0]}"
    cues = re.findall(
        r"(\d+)\n00:00:(\d\d,\d{3}) --> 00:00:(\d\d,\d{3})\n((?:.{1,42}\n){1,2})\n", srt.out
    )
    assert [int(each[0]) for each in cues] == [*range(1, len(cues) + 1)]
    assert "".join(each[3] for each in cues).split() == WORDS
    assert (times := [x for each in cues for x in each[1:3]]) == sorted(times)
    assert vtt.out == "WEBVTT\n\n" + re.sub(r"(?m)^\d+\n", "", srt.out).replace(",", ".")
    assert "one recording" in cli.fails("decoder", run, "--format=srt", stdin=2 * line)


def test_the_route_for_transcriptions(trained, folder):
    [found], path = trained("transducer").predict([folder / "short.wav"]), folder / "short.wav"
    with client_of(folder / "transducer") as client:
        create = functools.partial(client.audio.transcriptions.create, model="tiny", file=path)
        assert create(language="en").text == create(response_format="text").strip() == found["text"]
        assert create(response_format="srt").startswith("1\n00:00:00,")
        rich = create(response_format="verbose_json", timestamp_granularities=["word"])
        assert ([x.model_dump() for x in rich.words], rich.duration) == (found["words"], 1)
        *pieces, last = create(stream=True)
        assert "".join(each.delta for each in pieces) == last.text == found["text"]
        for given, message in ({"file": b"text"}, "not sound"), ({"prompt": "x"}, "Unknown field"):
            with pytest.raises(openai.BadRequestError, match=message):
                create(**given)


def test_the_page_takes_a_file_or_the_microphone(browser, trained, folder):
    def answers():
        WebDriverWait(browser, 60).until(lambda _: page.shown("td") or page.shown("#error")[0])
        assert page.shown("#error") == [""]
        return page.shown("td.output")

    trained("transducer")
    with client_of(folder / "transducer") as client:
        page = Page(browser, client.base_url.port)
        browser.find_element("id", "record").click()
        WebDriverWait(browser, 30).until(lambda _: page.shown("#record") == ["Stop"])
        time.sleep(1)  # Chromium's stand-in for a microphone beeps.
        browser.find_element("id", "record").click()
        assert len(answers()) == 1
        page = Page(browser, client.base_url.port)
        browser.find_element("id", "file").send_keys(str(folder / "short.wav"))
        browser.find_element("css selector", "button").click()
        assert answers() == [" ".join(WORDS[:3])]


@pytest.mark.parametrize("kind", ["transducer", "hmm"])
def test_an_export_takes_a_waveform(cli, trained, folder, kind):
    trained(kind)
    cli("exporter", f"--output_dir={folder / kind}")
    served = tf.saved_model.load(str(next((folder / kind).glob("export/**/*.pb")).parent))
    rows = np.stack([tones(WORDS[:3]), tones(WORDS[3:6])]).astype("f")
    found = served.signatures["waveform"](inputs=rows, inputs_lengths=tf.constant([8000, 5600]))
    assert [each.decode().split() for each in found["outputs"].numpy()] == [WORDS[:3], WORDS[3:5]]


def test_evaluation_counts_each_kind_of_error(cli, trained, folder):
    trained("ctc")
    wrong = " ".join(["mauve", WORDS[1], WORDS[2], "grey"]).title()
    results = t2t.evaluate(folder / "ctc", data=[(str(folder / "short.wav"), f"{wrong}.")])
    counts = [results[key] for key in ("wer", "substitutions", "deletions", "insertions")]
    assert counts == [0.5, 1, 1, 0]
    files = {
        "translation": "Hello, Zo\u00eb! It's an ill-made day.",
        "reference": "HELLO IT'S AN ILL MADE DAY",
    }
    flags = ["--eval_metrics=wer"]
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
        flags.append(f"--{name}={folder / name}")
    results = json.loads(cli("eval", *flags).out)
    assert (results["wer"], results["insertions"], results["normalized"]) == (1 / 6, 1, True)
    assert json.loads(cli("eval", *flags, "--normalize=false").out)["wer"] == 1
