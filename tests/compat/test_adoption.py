import json
import shutil

import pytest
import sacrebleu

import t2t
from tests import helpers
from tests.compat.old_files import SUBTOKENS, ids_of, write_shard, write_subwords

PAIRS = helpers.toy_pairs(200)
GOOD = [{"inputs": ids_of(a), "targets": ids_of(b)} for a, b in PAIRS]


@pytest.fixture
def old(tmp_path):
    write_subwords(tmp_path / "data/vocab.old_colours.64.subwords")
    for index in 0, 1:
        write_shard(tmp_path / f"data/old_colours-train-0000{index}-of-00002", GOOD[index::2])
    write_shard(tmp_path / "data/old_colours-dev-00000-of-00001", GOOD[:20])
    return "--problem=old_colours", f"--data_dir={tmp_path / 'data'}"


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*-of-*")}


def test_shards_of_an_unknown_problem_train_once_adopted(cli, old, tmp_path):
    before, run = shards(tmp_path / "data"), tmp_path / "run"
    training = *old, f"--output_dir={run}", f"--hparams={helpers.TINY}", "--train_steps=150"
    assert "--adopt" in cli.fails("trainer", *training)
    tokens = sum(len(each["inputs"]) for each in GOOD)
    assert f"200 examples in 2 shard(s), {tokens} inputs" in cli("datagen", *old, "--adopt").err
    cli("trainer", *training, "--generate_data")
    assert shards(tmp_path / "data") == before
    sources, references = zip(*PAIRS[:20], strict=True)
    expected = sacrebleu.corpus_bleu(t2t.load(run).decode(sources), [references]).score
    assert helpers.metrics_of(run, "eval")[-1]["bleu"] == pytest.approx(expected) != 0
    shown = cli("datagen", *old, "--problem=old_colours_rev", "--describe").lines[-6:]
    assert any(("inputs" in line and "gelb" in line) or "blau" in line for line in shown)


def test_the_recorded_shard_trains(cli, shared, tmp_path):
    name, data = "translate_ende_multi30k", tmp_path / "data"
    shutil.copytree(shared / "t2t1/tfrecord", data, copy_function=shutil.copyfile)
    data.chmod(0o755)
    shutil.copyfile(data / f"{name}-dev-00000-of-00001", data / f"{name}-train-00000-of-00001")
    flags = f"--problem={name}", f"--data_dir={data}"
    assert "Pass --vocab_file" in cli.fails("datagen", *flags, "--adopt")
    vocabulary = f"--vocab_file={shared / 't2t1/text/vocab.subwords'}"
    assert "train: 1,014 examples" in cli("datagen", *flags, "--adopt", vocabulary).err
    run = f"--output_dir={tmp_path / 'run'}", f"--hparams={helpers.TINY}", "--eval_steps=2"
    cli("trainer", *flags, *run, "--train_steps=100", "--log_step_count_steps=10")
    losses = [each["loss"] for each in helpers.metrics_of(tmp_path / "run", "train")]
    assert losses[-1] < losses[0] - 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"inputs": [2, 1], "targets": [len(SUBTOKENS), 1]}, "record 4: targets has an id outside"),
        ({"inputs": [2, 1]}, "record 4: it has no targets"),
        ({"inputs": [2], "targets": [2, 1]}, "record 4: inputs does not end in"),
    ],
)
def test_a_bad_record_is_placed(cli, old, tmp_path, record, message):
    write_shard(tmp_path / "data/old_colours-dev-00000-of-00001", [*GOOD[:3], record])
    assert f"dev-00000-of-00001, {message}" in cli.fails("datagen", *old, "--adopt")
    assert not [*tmp_path.glob("data/*manifest*")]


def test_other_mistakes(cli, old, tmp_path):
    def refusal(*flags):
        return cli.fails("datagen", *old, "--adopt", *flags)

    assert "It has shards of: old_colours" in refusal("--problem=old_colors")
    other = write_subwords(tmp_path / "other.subwords", SUBTOKENS[:2] + SUBTOKENS[:1:-1])
    assert "made with another vocabulary" in refusal(f"--vocab_file={other}")
    shard = tmp_path / "data/old_colours-train-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "00001-of-00002 is cut short" in refusal()
    shard.unlink()
    assert "1 shard(s) are missing" in refusal()
    assert "is for --adopt" in cli.fails("datagen", *old, f"--vocab_file={other}")


def test_a_language_models_shards(cli, tmp_path):
    write_subwords(tmp_path / "vocab.subwords")
    write_shard(tmp_path / "old_text-train-00000-of-00001", [{"targets": [2, 3, 4]}] * 3)
    cli("datagen", "--adopt", "--problem=old_text", f"--data_dir={tmp_path}")
    manifest = json.loads((tmp_path / "old_text.manifest.json").read_text())
    assert [*manifest["features"]] == ["targets"] and manifest["splits"]["train"]["lengths"] == [
        [3, 3]
    ]


def test_generating_never_deletes_shards_that_are_not_ours(cli, tmp_path):
    flags = helpers.files_flags(tmp_path, PAIRS)
    (tmp_path / "data").mkdir()
    write_shard(tmp_path / "data/text2text_files-train-00000-of-00001", GOOD)
    before = shards(tmp_path / "data")
    assert "had no manifest" in cli("datagen", *flags).err
    assert shards(next(tmp_path.glob("data/*.old"))) == before
    assert "ready as it is" in cli.fails("datagen", *flags[:2], "--adopt", "--vocab_file=bytes")
