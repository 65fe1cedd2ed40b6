import json

import pytest
import sacrebleu

import t2t
from tests import helpers
from tests.helpers import metrics_of, toy_pairs, write_tsv


def evaluate(cli, run, *flags):
    result = cli("eval", f"--output_dir={run}", *flags)
    assert len(result.lines) == 1
    return json.loads(result.out)


def test_the_metrics_equal_those_of_decoding_and_scoring(cli, trained):
    sources, targets = zip(*toy_pairs(25, "test"), strict=True)
    found = evaluate(
        cli, trained, "--eval_use_test_set", "--decode_hparams=beam_size=1", "--checkpoint_path=100"
    )
    model, peer = t2t.load(trained, checkpoint_path=100), sacrebleu.BLEU()
    outputs = model.decode(sources, beam_size=1)
    assert 0 < found["bleu"] == pytest.approx(peer.corpus_score(outputs, [targets]).score)
    assert found["bleu_signature"] == str(peer.get_signature())
    right = sum(a == b for a, b in zip(outputs, targets, strict=True))
    assert 0 < found["accuracy_per_sequence"] == pytest.approx(right / 25)
    tokens = sum(len(target.split()) + 1 for target in targets)
    assert found["log_perplexity"] == pytest.approx(
        -sum(model.score(sources, targets)) / tokens, abs=1e-5
    )
    assert (found["step"], found["split"], found["examples"]) == (100, "test", 25)


def test_the_command_repeats_the_trainers_evaluation(cli, trained):
    assert evaluate(cli, trained) == metrics_of(trained, "eval")[-1]


def run_with_dev(cli, folder, dev, *flags, **options):
    dev = str(write_tsv(folder / "dev.tsv", dev))
    data = helpers.files_flags(
        folder, toy_pairs(100), dev=dev, **{"vocab_type": "tokens", **options}
    )
    common = (
        f"--hparams={helpers.TINY}",
        "--generate_data",
        "--train_steps=1",
        f"--output_dir={folder}/run",
    )
    return cli("trainer", *data, *common, *flags).err


def test_references_are_the_users_text_and_not_its_unknown_tokens(cli, tmp_path):
    dev = [(a, " ".join(f"neu{i}x{j}" for j in range(6))) for i, (a, _) in enumerate(toy_pairs(20))]
    # With one known word, the model learns to say <UNK>.
    run_with_dev(cli, tmp_path, dev, "--train_steps=60", approx_vocab_size=4)
    assert "<UNK> <UNK>" in " ".join(t2t.load(tmp_path / "run").decode([a for a, _ in dev]))
    assert metrics_of(tmp_path / "run", "eval")[0]["bleu"] == 0


def test_every_example_is_seen_unless_eval_steps_limits_it(cli, tmp_path):
    dev = [*toy_pairs(150, "dev"), ("red " * 300, "rot"), ("red " * 5000, "rot")]
    short = "--decode_hparams=max_length=1"
    err = run_with_dev(cli, tmp_path, dev, "--hparams=batch_size=8", short)
    assert "examples 152" in err and "1 example(s) of up to 5001 positions are too long" in err
    limited = cli("eval", f"--output_dir={tmp_path}/run", "--eval_steps=7", short)
    assert json.loads(limited.out)["examples"] == 7 and "7 of 152" in limited.err


def test_an_example_that_cannot_be_decoded_counts_as_wrong(cli, trained, tmp_path):
    dev = [("red", "rot"), ("red " * 1500, "rot " * 9), ("red " * 70_000, "rot " * 90)]
    flags = helpers.files_flags(tmp_path, toy_pairs(9), dev=str(write_tsv(tmp_path / "d.tsv", dev)))
    cli("datagen", *flags, f"--warm_start_from={trained}")
    found = evaluate(cli, trained, f"--data_dir={tmp_path}/data")
    assert (found["examples"], found["wer"], found["skipped_too_long"]) == (3, 0.99, 1)
    assert found["accuracy_per_sequence"] == pytest.approx(1 / 3) and found["accuracy"] < 0.12


def test_an_empty_dev_set_is_reported(cli, tmp_path):
    assert "0 dev examples" in run_with_dev(cli, tmp_path, [])
    assert "0 dev examples" in cli.fails("eval", f"--output_dir={tmp_path}/run")
    assert "0 test examples" in cli.fails(
        "eval", f"--output_dir={tmp_path}/run", "--eval_use_test_set"
    )


def test_data_with_another_vocabulary_is_refused(cli, trained, tmp_path):
    cli("datagen", *helpers.files_flags(tmp_path, toy_pairs(50), vocab_type="character"))
    assert "does not fit the run" in cli.fails(
        "eval", f"--output_dir={trained}", f"--data_dir={tmp_path}/data"
    )
