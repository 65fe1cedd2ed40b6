import json
import subprocess

import gin
import pytest

from t2t import UserError
from t2t.experiment.configuration import Configuration
from t2t.experiment.gin_files import RECIPES
from tests import helpers
from tests.experiment.test_recipes import SMALL_RUNS
from tests.helpers import ROOT, arrays_of, assert_identical, metrics_of
from tests.models.test_with_ops import MODELS


def settings(cli, *flags):
    lines = cli("trainer", "--dry_run", *flags).lines
    return dict(line.split(" = ") for line in lines if " = " in line)


def test_the_last_source_wins_and_repeated_hparams_merge(cli, toy, tmp_path, caplog):
    names = ["batch_size", "max_length", "min_length_bucket", "batch_shuffle_size", "filter_size"]
    (tmp_path / "base.gin").write_text("".join(f"hparams.{name} = 11\n" for name in names))
    (tmp_path / "first.gin").write_text("include 'base.gin'\nExperiment.train_steps = 11\n")
    second = "N = 12\r\n" + "".join(f"hparams.{name} = %N\r\n" for name in names[1:])
    (tmp_path / "second.gin").write_bytes(second.encode("utf-16"))
    found = settings(
        cli,
        *toy.flags[:2],
        "--hparams=batch_shuffle_size=14,filter_size=14",
        "--hparams=filter_size=15",
        "--eval_steps=0",
        *(f"--gin_param=hparams.{name} = 13" for name in names[2:]),
        "--gin_param=Experiment.eval_steps = 13",
        *(f"--gin_file={tmp_path / name}" for name in ("first.gin", "second.gin")),
    )
    assert [found[f"hparams.{name}"] for name in names] == ["11", "12", "13", "14", "15"]
    assert (found["Experiment.train_steps"], found["Experiment.eval_steps"]) == ("11", "0")
    assert found["hparams.hidden_size"] == "128"
    assert "Path not found" not in caplog.text


def test_an_include_is_its_neighbour_at_any_depth(tmp_path, monkeypatch):
    files = {
        "a/exp.gin": "include 'base.gin'",
        "a/base.gin": "A = 'a'",
        "b/exp.gin": "B = 'first'\ninclude 'base.gin'\ninclude 'sub/mid.gin'\nE = 'last'",
        "b/base.gin": "B = 'b'\ninclude 'g2p_demo.gin'",
        "b/g2p_demo.gin": "include 'g2p_demo.gin'\nD = 'my copy'",
        "b/sub/mid.gin": "include 'leaf.gin'",
        "b/sub/leaf.gin": "C = 'leaf'\r\nE = 'early'",
        "base.gin": "A = 'of the working directory'",
        "loop.gin": "include 'loop.gin'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode("utf-16"))
    monkeypatch.chdir(tmp_path)
    config = Configuration(["a/exp.gin", "b/exp.gin"], [], {})
    found = [gin.query_parameter(f"%{name}") for name in "ABCDE"]
    assert found == ["a", "b", "leaf", "my copy", "last"] and config.experiment.generate_data
    with pytest.raises(UserError, match="includes itself"):
        Configuration(["loop.gin"], [], {})


def test_saved_settings_keep_infinity(tmp_path):
    config = Configuration([], ["LayerByLayer.learning_rate = {'a': [-1e999]}"], {})
    (tmp_path / "saved.gin").write_text(config.complete_text(config.hparams([]), {}))
    Configuration([str(tmp_path / "saved.gin")], [], {})
    assert gin.query_parameter("LayerByLayer.learning_rate") == {"a": [-float("inf")]}


def test_downloads_go_to_the_users_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Configuration([], [], {}).experiment.tmp_dir == f"{tmp_path}/t2t/downloads"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--train_step=3", "Unknown flag '--train_step'. Did you mean --train_steps"),
        ("--train_steps=many", "train_steps"),
        ("--train_steps=-1", "train_steps"),
        ("stray", "Unexpected argument 'stray'"),
        ("--verbosity=loud", "Unknown verbosity"),
        ("--problem=g2p_cmudic", "Did you mean g2p_cmudict"),
        ("--model=transfomer", "Did you mean transformer"),
        ("--hparams_set=transformer_tyni", "Did you mean transformer_tiny"),
        ("--hparams_set=basic_1", "Unknown hparam 'filter_size'"),
        ("--hparams=hiden_size=3", "Did you mean hidden_size"),
        ("--gin_param=hparams.hiden_size=3", "Did you mean hidden_size"),
        ("--gin_param=hparams.hidden_size='big'", "must be a whole number"),
        ("--gin_param=Experiment.train_step=3", "Did you mean train_steps"),
        ("--gin_param=Experiment.train_steps='3'", "train_steps must be a whole number"),
        ("--gin_param=Experimnt.train_steps=3", "Did you mean Experiment"),
        ("--gin_param=Text2TextFile.train='a'", "Did you mean Text2TextFiles"),
        ("--gin_param=Experiment.hooks=[@Nothing()]", "Unknown gin name 'Nothing'"),
        ("--gin_param=Experiment.train_steps=%UNSET", "macro 'UNSET' has no value"),
        ("--gin_param=Text2TextFiles.train=a.tsv", "A string needs quotes"),
        ("--gin_param=Text2TextFiles.train=('a',", "cannot read"),
        ("--gin_param=Experiment.train_steps=__import__('os').getpid()", "cannot read"),
        ("--gin_param=include 'missing.gin'", "missing.gin"),
        ("--gin_param=hparams.pos={[1]: 2}", "cannot be a dict's key"),
        ("--gin_param=import no_such_module", "no_such_module"),
        ("--gin_file=g2p_dem.gin", "Did you mean g2p_demo.gin"),
        ("--t2t_usr_dir=/no/such/place", "is not a directory"),
        ("--data_dir=/no/such/place", "Run t2t-datagen"),
    ],
)
def test_a_mistake_gives_one_short_message(cli, toy, tmp_path, flag, message):
    found = cli.fails("trainer", *toy.flags, f"--output_dir={tmp_path}", flag)
    assert message in found and len(found) < 300


def test_settings_with_no_effect_are_named(cli, toy):
    flags = "trainer", *toy.flags, "--dry_run", "--local_eval_frequency=0"
    assert "Set learning_rate_constant" in cli.fails(*flags, "--hparams=learning_rate=0.5")
    nesterov = "--gin_param=hparams.optimizer_momentum_nesterov=True"
    assert "Set optimizer too, which is 'adam'" in cli.fails(*flags, nesterov)
    err = cli(*flags, "--gin_param=G2pCmudict.vocab_type='bytes'").err
    assert "gin binding G2pCmudict.vocab_type is never used" in err and err.count("Warning") == 1
    read = "--hparams=learning_rate=0.5,learning_rate_schedule=legacy,pos=none,weight_decay=0.1"
    assert "Warning" not in cli("trainer", *toy.flags[:2], "--dry_run", read).err


def test_the_example_learns_and_its_config_rebuilds_the_run_elsewhere(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    first, second = tmp_path / "first", tmp_path / "second"
    flags = "--gin_file=examples/spell_numbers.gin", "--hparams=window=3", "--random_seed=5"
    err = cli("trainer", *flags, f"--output_dir={first}").err
    assert "accuracy_per_sequence has reached 0.9" in err and "Warning" not in err
    assert "Did you mean goal" in cli.fails("trainer", *flags, "--gin_param=Milestone.gaol=1")

    arguments = helpers.command(
        "trainer", f"--gin_file={first}/config.gin", f"--output_dir={second}"
    )
    again = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert "has reached 0.9" in again.stderr and "Warning" not in again.stderr
    assert_identical(arrays_of(first), arrays_of(second))

    # Opening a run imports nothing that it names.
    refused = subprocess.run(
        helpers.command("decoder", f"--output_dir={first}"),
        input="",
        capture_output=True,
        text=True,
    )
    assert refused.returncode == 1
    assert f"Pass --t2t_usr_dir={ROOT / 'examples/my_project'}" in refused.stderr


def test_the_config_holds_the_options_that_the_data_remembered(trained, toy):
    config = (trained / "config.gin").read_text()
    assert (
        "Text2TextFiles.vocab_type = 'tokens'" in config and str(toy.folder / "dev.tsv") in config
    )


def test_the_recipes_are_all_tested():
    tested = {"g2p_demo", "multi30k_quick", *(f"g2p_{model}" for model in MODELS), *SMALL_RUNS}
    included = {"fashion_mnist_resnet"}  # By its twin for LARS.
    assert {path.stem for path in RECIPES.iterdir()} == tested | included


def test_the_g2p_recipe_starts_to_learn(cli, g2p, tmp_path):
    err = cli(
        "trainer",
        "--gin_file=g2p_demo.gin",
        g2p,
        f"--output_dir={tmp_path}",
        "--train_steps=40",
        "--log_step_count_steps=20",
        "--eval_steps=1",
        "--hparams=learning_rate_decay_steps=1,num_hidden_layers=1",
    ).err
    first, second = metrics_of(tmp_path, "train")
    assert second["loss"] < first["loss"] and "Warning" not in err


def test_the_multi30k_recipe_runs_on_files_that_the_user_supplies(cli, tmp_path):
    (tmp_path / "multi30k/tok").mkdir(parents=True)
    for stem in "train", "val", "test_2016_flickr":
        for language, lines in zip(
            ["en", "de"], zip(*helpers.toy_pairs(20), strict=True), strict=True
        ):
            (tmp_path / f"multi30k/tok/{stem}.lc.norm.tok.{language}").write_text(
                "\n".join(lines), "utf-8"
            )
    flags = f"--tmp_dir={tmp_path}", f"--output_dir={tmp_path}/run", "--decode_hparams=max_length=2"
    flags += ("--hparams=num_encoder_layers=1,num_decoder_layers=1",)
    assert "never" not in cli("trainer", "--gin_file=multi30k_quick", *flags, "--train_steps=1").err
    assert "tok:none" in json.dumps(metrics_of(tmp_path / "run", "eval"))
