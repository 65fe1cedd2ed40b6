"""The models and the objective that use our ops, through the commands."""

import json

import pytest

import t2t
from t2t import UserError
from tests import helpers
from tests.helpers import metrics_of, toy_pairs
from tests.ops.references import levenshtein_row

MODELS = ["lstm_seq2seq", "lstm_seq2seq_attention", "lstm_2d", "lstm_ctc", "transformer_ctc"]
SMALL = "--hparams=hidden_size=48,num_hidden_layers=1,batch_size=256,learning_rate_warmup_steps=20"


@pytest.mark.parametrize("model", MODELS)
def test_each_recipe_starts_to_learn_g2p(cli, g2p, tmp_path, model):
    flags = f"--gin_file=g2p_{model}", g2p, SMALL, "--train_steps=250", "--eval_steps=6"
    quick = "--hparams=learning_rate_decay_steps=100,learning_rate_constant=0.015"
    short = "--decode_hparams=max_length=15"
    assert "never" not in cli("trainer", *flags, quick, short, f"--output_dir={tmp_path}").err
    # An untrained model's phoneme error rate is above 0.9.
    assert metrics_of(tmp_path, "eval")[-1]["wer"] < 0.7


def test_ctc_counts_what_it_cannot_align_and_error_rates_come_from_decoding(cli, tmp_path):
    pairs = [*toy_pairs(200), ("red", "rot " * 9), ("blue", "blau " * 9)]
    dev = toy_pairs(20, "dev") + pairs[-1:]
    dev_file = str(helpers.write_tsv(tmp_path / "dev.tsv", dev))
    data = helpers.files_flags(tmp_path, pairs, vocab_type="tokens", dev=dev_file)
    model = (
        "--model=lstm_ctc",
        "--hparams_set=lstm_ctc_tiny",
        SMALL,
        "--hparams=lstm_low_memory=true",
    )
    # One bucket, so that an epoch is two batches and an update.
    epochs = "--hparams=min_length_bucket=10,batch_size=1010,optimizer_multistep_accumulate_steps=2"
    flags = (
        *data,
        *model,
        epochs,
        "--generate_data",
        "--train_steps=25",
        f"--output_dir={tmp_path}/run",
    )
    assert "skipped as unalignable" in cli("trainer", *flags).err
    assert metrics_of(tmp_path / "run", "train")[-1]["skipped_unalignable"] == 2 * 25

    found = json.loads(
        cli("eval", f"--output_dir={tmp_path}/run", "--decode_hparams=beam_size=1").out
    )
    loaded, (sources, targets) = t2t.load(tmp_path / "run"), zip(*dev, strict=True)
    outputs, targets = loaded.decode(sources, beam_size=1), [x.strip() for x in targets]
    for name, split in ("wer", str.split), ("cer", list):
        edits = sum(
            levenshtein_row(split(a), split(b))[-1] for a, b in zip(outputs, targets, strict=True)
        )
        assert 0 < found[name] == pytest.approx(edits / sum(len(split(x)) for x in targets))
    right = sum(a == b for a, b in zip(outputs, targets, strict=True))
    assert 0 < found["accuracy_per_sequence"] == pytest.approx(right / 21)
    assert found["skipped_unalignable"] == 1
    assert loaded.score(sources[-1:], targets[-1:]) == [float("-inf")]
    with pytest.raises(UserError, match="neither sample"):
        loaded.decode(["red"], temperature=1)


def test_distillation_learns_and_resumes_exactly(cli, toy, tmp_path):
    flags = (
        *toy.flags,
        "--hparams=training_objective=ocd",
        "--decode_hparams=beam_size=1,max_length=9",
    )
    cli(
        "trainer",
        *flags,
        "--train_steps=200",
        "--save_checkpoints_steps=190",
        f"--output_dir={tmp_path}",
    )
    assert metrics_of(tmp_path, "eval")[-1]["wer"] < 0.4
    whole = helpers.arrays_of(tmp_path)
    (tmp_path / "checkpoints/model.ckpt-200.npz").unlink()
    cli(
        "trainer",
        *flags,
        "--train_steps=200",
        "--local_eval_frequency=0",
        f"--output_dir={tmp_path}",
    )
    helpers.assert_identical(helpers.arrays_of(tmp_path), whole)
