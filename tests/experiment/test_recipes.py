"""Each research recipe, for a few steps on small stand-ins for its data."""

import pytest

from tests import helpers

NARROW = "--hparams=hidden_size=16,filter_size=16"
SMALL_RUNS = {
    "algorithmic_reverse_universal": (
        ["--hparams=num_rec_steps=1", "--gin_param=AlgorithmicReverse.train_size=50"],
        {"accuracy", "cer"},
    ),
    "algorithmic_reverse_transformer": (["--gin_param=AlgorithmicReverse.train_size=50"], {"cer"}),
    "babi_universal": (["--hparams=act_max_steps=2"], {"accuracy", "ponder_time"}),
    "shakespeare_lm": (["--hparams=num_hidden_layers=1"], {"log_perplexity"}),
    "sst2_encoder": ([], {"accuracy"}),
    "fashion_mnist_vq": ([], {"psnr", "mse", "code_use", "code_perplexity"}),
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
    files = {"tinyshakespeare/input.txt": [source for source, _ in pairs]}
    for part in "train", "dev", "test":
        files[f"sst2/stsa.binary.{part}"] = [f"{len(a) % 2} {a}" for a, _ in pairs]
    for stem in "train", "val", "test_2016_flickr":
        for side, language in enumerate(["en", "de"]):
            files[f"multi30k/tok/{stem}.lc.norm.tok.{language}"] = [each[side] for each in pairs]
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines), "utf-8")
    return folder


@pytest.mark.parametrize("recipe", SMALL_RUNS)
def test_it_trains_and_reports(cli, downloads, tmp_path, recipe):
    flags, names = SMALL_RUNS[recipe]
    err = cli(
        "trainer",
        *(f"--gin_file={recipe}.gin", f"--tmp_dir={downloads}", f"--output_dir={tmp_path}"),
        *("--train_steps=2", "--eval_steps=1", "--decode_hparams=beam_size=1,max_length=2"),
        *(NARROW, *flags),
    ).err
    [evaluation] = helpers.metrics_of(tmp_path, "eval")
    assert names <= evaluation.keys() and "no effect" not in err
