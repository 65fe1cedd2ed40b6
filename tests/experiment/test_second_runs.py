"""What starts from a run inherits its settings, its vocabulary and its best checkpoint."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import t2t
from t2t import registry
from tests import helpers
from tests.helpers import arrays_of, metrics_of, saved_steps, toy_pairs, write_tsv

QUICK = "--decode_hparams=beam_size=1,max_length=3"
SHAPE = "num_heads=2,pos=rotary,ffn_layer=dense_gelu_dense,label_smoothing=0.2"


def option(name, value, problem="Text2TextFiles"):
    return f"--gin_param={problem}.{name} = {value!r}"


@pytest.fixture(scope="module")
def first(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_tsv(folder / "train.tsv", toy_pairs(300))
    write_tsv(folder / "dev.tsv", toy_pairs(20, "dev"))
    files = [option(name, str(folder / f"{name}.tsv")) for name in ("train", "dev")]
    flags = "--problem=text2text_files", "--generate_data", f"--output_dir={folder}/run", QUICK
    steps = "--train_steps=40", "--local_eval_frequency=20", "--keep_checkpoint_max=2"
    size = option("approx_vocab_size", 290)
    cli("trainer", *flags, *files, size, *steps, f"--hparams={helpers.TINY},{SHAPE}")
    return folder


@pytest.fixture
def run(first, tmp_path, monkeypatch):
    """A copy in the working directory, whose settings name the copies of its files."""
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    for name in "config.gin", "data/text2text_files.manifest.json":
        path = tmp_path / "run" / name
        path.write_text(path.read_text().replace(str(first), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return Path("run")


def add_rows(path, pairs):
    with Path(path).open("a", encoding="utf-8") as file:
        file.writelines(f"{a}\t{b}\n" for a, b in pairs)


def warm(*flags, pairs=None):
    write_tsv(Path("new.tsv"), pairs or [(f"{a} pink", f"{b} rosa") for a, b in toy_pairs(80, "b")])
    own = "--warm_start_from=run", "--problem=text2text_files", "--output_dir=tuned"
    files = option("train", "new.tsv"), option("dev", "dev.tsv")
    return "trainer", *own, "--generate_data", *files, *flags


def test_a_warm_start_on_new_files_begins_at_the_runs_own_loss(cli, run):
    err = cli(*warm("--train_steps=1", QUICK)).err
    before, after = metrics_of(run, "eval")[-1], metrics_of(Path("tuned"), "eval")[0]
    assert (after["step"], after["loss"]) == (0, pytest.approx(before["loss"], rel=1e-6))
    helpers.assert_identical(arrays_of(run), arrays_of(Path("tuned"), 0))
    assert "0 skipped" in err


def test_a_warm_start_refuses_to_lose_what_was_learned_unless_asked(cli, run):
    dry = "--dry_run", "--local_eval_frequency=0"
    assert "num_heads: 2 before, 4 now" in cli.fails(*warm(*dry, "--hparams=num_heads=4"))
    other = option("vocab_type", "bytes"), "--data_dir=bytes"
    message = cli.fails(*warm(*dry, *other))
    assert "another vocabulary (290 before, 258 now)" in message
    advice = re.search(r"--warm_start_mode=\w+", message)[0]
    assert "embedding/table (another vocabulary)" in cli(*warm(*dry, *other, advice)).err
    assert "decoder/layer_1/" in cli(*warm(*dry, "--hparams=num_decoder_layers=2")).err


def test_a_checkpoint_outside_its_run_still_gives_its_model(cli, run):
    shutil.copy(run / "checkpoints/model.ckpt-40.npz", "alone.npz")
    flags = "--warm_start_from=alone.npz", "--data_dir=run/data", "--local_eval_frequency=0"
    result = cli("trainer", *flags, "--dry_run")
    assert "hparams.pos = 'rotary'" in result.out and "0 skipped" in result.err


def test_a_classifier_takes_a_translators_table_and_keeps_its_own_classes(cli, run):
    def start(source, name, labels):
        Path("rows.csv").write_text("text,label\n" + "".join(f"red {x},{x}\n" for x in labels * 3))
        flags = f"--warm_start_from={source}", f"--output_dir={name}", "--generate_data"
        train = option("train", "rows.csv", "Text2ClassFiles")
        return "trainer", *flags, train, "--train_steps=0", "--local_eval_frequency=0"

    cli(*start(run, "three", "abc"), "--problem=text2class_files", "--model=transformer_encoder")
    np.testing.assert_array_equal(
        arrays_of(Path("three"))["input_embedding/table"], arrays_of(run)["embedding/table"]
    )
    cli(*start("three", "two", "cb"))
    helpers.assert_identical(arrays_of(Path("two")), arrays_of(Path("three")))
    assert "other classes (3 before, 2 now)" in cli.fails(*start("three", "new", "ad"))


def test_an_inherited_vocabulary_that_lacks_much_of_the_text_is_refused(cli, trained, tmp_path):
    flags = helpers.files_flags(tmp_path, [(a.upper(), b) for a, b in toy_pairs(50)])
    assert "vocabulary lacks" in cli.fails("datagen", *flags, f"--warm_start_from={trained}")


def test_a_copys_config_resumes_the_copy_with_all_its_settings(cli, run):
    shutil.copytree(run, "copy")
    config = Path("copy/config.gin")  # As format 1 may have it.
    config.write_text(config.read_text() + f"Experiment.output_dir = '{run.absolute()}'\n")
    cli("trainer", f"--gin_file={config}", "--train_steps=41", "--local_eval_frequency=0")
    assert saved_steps(run) == [20, 40]
    err = cli("trainer", "--output_dir=run", "--train_steps=41", "--local_eval_frequency=0").err
    helpers.assert_identical(arrays_of(run, 41), arrays_of(Path("copy"), 41))
    assert metrics_of(run, "train")[-1]["learning_rate"] == 0.01 and "Warning" not in err


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("Experiment.server_command = 'touch ran'", "--server_command='touch ran'"),
        ("Experiment.t2t_usr_dir = 'usr'", "--t2t_usr_dir=usr"),
        ("import usr", '--gin_param="import usr"'),
        ("C = 'touch ran'\nExperiment.server_command = %C", None),
    ],
)
def test_resuming_runs_no_code_that_only_the_run_names(cli, run, line, named, monkeypatch):
    monkeypatch.syspath_prepend(".")
    helpers.user_dir(Path(), "open('ran', 'w').close()")
    (run / "config.gin").write_text(f"{(run / 'config.gin').read_text()}{line}\n")
    result = cli.attempt("trainer", "--output_dir=run", "--dry_run", "--local_eval_frequency=0")
    assert not Path("ran").exists() and (named in result.err if named else result.status == 0)


def test_going_on_with_more_rows_is_one_command(cli, run):
    vocabulary = (run / "vocab.inputs.spm").read_bytes()
    add_rows("train.tsv", [("pink purple", "rosa lila")] * 200)
    saves = "--save_checkpoints_steps=1", "--keep_checkpoint_max=0", "--local_eval_frequency=0"
    assert (
        "train: 500 examples" in cli("trainer", "--output_dir=run", "--train_steps=42", *saves).err
    )
    assert next(run.glob("data/*.spm")).read_bytes() == vocabulary
    assert "steps 41, 42 to" in cli("avg_all", "--model_dir=run", "--output_dir=mean").err


def test_datagen_keeps_the_vocabulary_of_a_run_and_its_advice_works(cli, run):
    shutil.move(run / "data", "data")
    cli("trainer", "--output_dir=run", "--data_dir=data", "--local_eval_frequency=0")
    loss = metrics_of(run, "eval")[-1]["loss"]
    add_rows("train.tsv", [("pink purple", "rosa lila")] * 200)
    cli("datagen", "--data_dir=data")
    assert json.loads(cli("eval", "--output_dir=run", QUICK).out)["loss"] == pytest.approx(loss)

    write_tsv(Path("other.tsv"), [(a.upper(), b.upper()) for a, b in toy_pairs(50)])
    other = option("train", "other.tsv"), option("dev", "dev.tsv"), option("approx_vocab_size", 290)
    assert "needs the vocabulary that is being" in cli("datagen", "--data_dir=data", *other).err
    advice = cli.fails("eval", "--output_dir=run").partition("t2t-datagen ")[2]
    cli("datagen", *shlex.split(advice))
    assert json.loads(cli("eval", "--output_dir=run", QUICK).out)["loss"] == pytest.approx(loss)


def test_the_best_under_each_dev_set_is_kept(cli, run):
    write_tsv(Path("other.tsv"), toy_pairs(5, "other"))
    flags = "--output_dir=run", "--keep_checkpoint_max=1", "--save_checkpoints_steps=1"
    cli("trainer", *flags, option("dev", "other.tsv"), "--generate_data", "--train_steps=43")
    cli("trainer", "--output_dir=run", "--train_steps=45", "--local_eval_frequency=0")
    assert saved_steps(run) == [40, 43, 45]


def test_with_no_problem_named_it_is_the_one_that_is_there(cli, run):
    assert "text2text_files in" in cli("datagen", "--data_dir=run/data", "--describe").out
    shutil.copy(next(run.glob("data/*.manifest.json")), run / "data/other.manifest.json")
    assert "Pass --problem" in cli.fails("trainer", "--data_dir=run/data", "--output_dir=new")
    cli("datagen", "--data_dir=empty", option("train", "dev.tsv", "Text2SelfFiles"))
    assert Path("empty/text2self_files.manifest.json").exists()


def test_an_edit_of_the_users_own_set_acts_on_a_resume(cli, toy, tmp_path):
    code = """
        VALUES = {"weight_decay": 0.1, "label_smoothing": 0.2}
        registry.register_hparams("edited")(lambda: transformer_tiny().override(VALUES))
    """
    flags = helpers.user_dir(tmp_path, code), f"--output_dir={tmp_path}/run"
    given = "--hparams_set=edited", "--hparams=label_smoothing=0.3", "--local_eval_frequency=0"
    cli("trainer", *toy.flags, *flags, *given, "--train_steps=0")
    registry.HPARAMS["edited"].__globals__["VALUES"]["weight_decay"] = 0.5
    out = cli("trainer", *flags, "--dry_run").out
    assert "weight_decay = 0.5" in out and "label_smoothing = 0.3" in out


def test_a_run_keeps_the_users_code_and_names_a_change(cli, toy, tmp_path):
    code = """
        SCALE = 1.0

        @registry.register_model
        class Scaled(Transformer):
            def body(self, targets, memory, state, context):
                return super().body(targets * SCALE, memory, state, context)
    """
    usr, run = helpers.user_dir(tmp_path, code), f"--output_dir={tmp_path / 'run'}"
    cli("trainer", *toy.flags, usr, run, "--model=scaled", "--train_steps=1", QUICK)
    source, score = tmp_path / "usr/__init__.py", ("decoder", run, "--score_file=-")
    source.write_text(f"# A comment.\n{source.read_text()}")
    before = cli(*score, usr, stdin=b"red\trot")
    source.write_text(source.read_text().replace("1.0", "9.0"))
    err = cli(*score, usr).err
    assert "Warning" not in before.err and "has changed since this checkpoint" in err
    copy = re.search(r"--t2t_usr_dir=\S+usr", err)[0]
    again = subprocess.run(helpers.command(*score, copy), input=b"red\trot", capture_output=True)
    assert again.stdout.decode() == before.out and b"Warning" not in again.stderr
    with np.load(tmp_path / "run/checkpoints/model.ckpt-1.npz") as saved:
        assert json.loads(saved["state"])["made_by"]["t2t"] == t2t.__version__


@pytest.mark.parametrize("opener", ["open", "tf.io.gfile.GFile"])
def test_the_files_that_a_problem_read_are_its_sources(cli, tmp_path, opener):
    name, path = f"reads_{len(opener)}", tmp_path / "mine.txt"
    code = f"""
        @registry.register_problem("{name}")
        class Reads{len(opener)}(text_problems.Text2TextProblem):
            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                with {opener}("{path}") as file:
                    yield from ({{"inputs": line, "targets": line}} for line in file)
    """
    flags = helpers.user_dir(tmp_path, code), f"--problem={name}", f"--data_dir={tmp_path}/data"
    path.write_text("a\nb\n")
    cli("datagen", *flags)
    cli("datagen", *flags, "--describe")
    path.write_text("a\nc\n")
    assert "mine.txt has changed" in cli.fails("trainer", *flags, "--dry_run")
