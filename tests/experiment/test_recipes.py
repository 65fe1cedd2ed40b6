"""Each research recipe, for a few steps on small stand-ins for its data."""

import gzip

import pytest
import soundfile

from t2t.experiment.configuration import Configuration
from tests import helpers
from tests.pretrained.checkpoints import TINY, TINY_SPEECH

SMALL_RUNS = {
    "algorithmic_reverse_universal": (
        ["--hparams=num_rec_steps=1", "--gin_param=AlgorithmicReverse.train_size=50"],
        {"accuracy", "cer"},
    ),
    "algorithmic_reverse_transformer": (
        ["--hparams=num_hidden_layers=1", "--gin_param=AlgorithmicReverse.train_size=50"],
        {"cer"},
    ),
    "babi_universal": (["--hparams=act_max_steps=2"], {"accuracy", "ponder_time"}),
    "shakespeare_lm": (["--hparams=num_hidden_layers=1"], {"log_perplexity"}),
    "sst2_encoder": ([], {"accuracy"}),
    "fashion_mnist_vq": ([], {"psnr", "mse", "code_use", "code_perplexity"}),
    "fsdd_ctc": (["--gin_param=LayerByLayer.steps=1", "--hparams=num_hidden_layers=2"], {"wer"}),
    "fsdd_connected": (["--hparams=num_hidden_layers=1"], {"wer"}),
    "fsdd_word_times": (["--hparams=num_hidden_layers=1"], {"wer", "frame_accuracy"}),
    "an4_conformer": (["--hparams=num_hidden_layers=1"], {"wer", "deletions"}),
    "an4_transducer": (["--hparams=num_hidden_layers=1"], {"wer"}),
    "an4_whisper": ([f"--pretrained={TINY_SPEECH / 'whisper'}"], {"wer"}),
    "fashion_mnist_resnet_lars": (["--hparams=layer_sizes=[1],filter_sizes=[4,4]"], {"accuracy"}),
    "moving_digits_video": (
        [
            "--hparams=layer_sizes=[1],filter_sizes=[4,4]",
            *(f"--gin_param=VideoMovingDigits.{x}_size=20" for x in ("train", "test")),
            "--decode_hparams=crops=14",
        ],
        {"accuracy"},
    ),
    "sst2_pretrained": ([f"--pretrained={TINY / 'distilbert'}"], {"accuracy"}),
    "multi30k_t5": ([f"--pretrained={TINY / 't5'}"], {"bleu"}),
    "multi30k_tiny": (["--hparams=num_hidden_layers=1"], {"bleu"}),
    "multi30k_both_ways": (
        ["--hparams=num_encoder_layers=1,num_decoder_layers=1"],
        {"bleu", "ende/bleu", "deen/bleu"},
    ),
    "multi30k_latent": (
        ["--hparams=num_encoder_layers=1,num_decoder_layers=1,num_prior_layers=1"],
        {"bleu", "code_use", "prior_accuracy"},
    ),
}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder, pairs = tmp_path_factory.mktemp("downloads"), helpers.toy_pairs(20)
    helpers.write_babi(folder)
    helpers.write_mnist(folder / "fashion_mnist")
    helpers.write_mnist(folder / "mnist")
    helpers.write_fsdd(folder)
    files = {"tinyshakespeare/input.txt": [source for source, _ in pairs]}
    files["an4/etc/an4.dic"] = ["A AH", "RED R EH D"]
    for part, speakers in ("train", "ab"), ("test", "c"):
        files[f"an4/etc/an4_{part}.fileids"] = [f"{part}/{x}/one-{x}" for x in speakers]
        files[f"an4/etc/an4_{part}.transcription"] = [f"<s> RED </s> (one-{x})" for x in speakers]
        for x in speakers:
            (folder / f"an4/wav/{part}/{x}").mkdir(parents=True)
            soundfile.write(
                folder / f"an4/wav/{part}/{x}/one-{x}.wav", helpers.tones(["red"]), 8000
            )
    for part in "train", "dev", "test":
        files[f"sst2/stsa.binary.{part}"] = [f"{len(a) % 2} {a}" for a, _ in pairs]
    for stem in "train", "val", "test_2016_flickr":
        for side, language in enumerate(["en", "de"]):
            files[f"multi30k/tok/{stem}.lc.norm.tok.{language}"] = [each[side] for each in pairs]
            (raw := folder / "multi30k/raw").mkdir(parents=True, exist_ok=True)
            text = "\n".join(each[side] for each in pairs)
            (raw / f"{stem}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines), "utf-8")
    return folder


@pytest.mark.parametrize("recipe", SMALL_RUNS)
def test_it_trains_and_reports(cli, downloads, tmp_path, recipe):
    flags, names = SMALL_RUNS[recipe]
    is_public = "--pretrained" in str(flags)
    hparams = () if is_public else Configuration([recipe], [], {}).hparams([])
    err = cli(
        "trainer",
        *(f"--gin_file={recipe}.gin", f"--tmp_dir={downloads}", f"--output_dir={tmp_path}"),
        *("--train_steps=2", "--eval_steps=1", "--decode_hparams=beam_size=1,max_length=2"),
        *(f"--hparams={name}=16" for name in ("hidden_size", "filter_size") if name in hparams),
        *flags,
    ).err
    evaluation = helpers.metrics_of(tmp_path, "eval")[-1]
    assert names <= evaluation.keys() and "no effect" not in err
