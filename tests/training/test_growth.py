"""Stages through t2t-trainer, and the copier that they share with warm starts."""

import json
import shutil

import numpy as np
import pytest

from t2t import UserError
from t2t.training import checkpoints
from t2t.training.warm_start import copy_weights
from tests import helpers
from tests.helpers import arrays_of, assert_identical, make_model, metrics_of

CODE = """
import os

class Killed(BaseException):
    pass

@gin.configurable
class KillAt(Hook):
    def after_step(self, step, model):
        if str(step) == os.environ.get("KILL_AT"):
            raise Killed
        if str(step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), 15)

@gin.configurable
def narrow_first(index):
    if index < 2:
        hparams = {"filter_size": 8 << index}
        return {"steps": 5, "repeat": 1 + index, "hparams": hparams, "copy": "overlap"}
    return {"copy": "matching"} if index == 2 else None
"""
STAGES = [
    {"steps": 3, "hparams": "num_hidden_layers=1,filter_size=16", "learning_rate": 0.02},
    {"steps": 7, "hparams": {"filter_size": 16}, "grow_at": "input", "only_new": True},
    {"copy": "overlap"},
]


@pytest.fixture(scope="module")
def flags(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")
    (folder / "text.txt").write_text("\n".join(pair[0] for pair in helpers.toy_pairs(200)))
    data = "--problem=text2self_files", f"--data_dir={folder}"
    options = f"train='{folder}/text.txt'", "vocab_type='tokens'"
    cli("datagen", *data, *(f"--gin_param=Text2SelfFiles.{each}" for each in options))
    return [
        *data,
        helpers.user_dir(folder, CODE),
        f"--hparams={helpers.TINY},num_hidden_layers=2,learning_rate_warmup_steps=0",
        "--hparams=learning_rate_control=newbob_relative,newbob_threshold=-10",
        *("--train_steps=15", "--local_eval_frequency=2", "--log_step_count_steps=1"),
        "--gin_param=Experiment.hooks = [@KillAt()]",
        f"--gin_param=Experiment.stages = {STAGES}",
    ]


@pytest.fixture(scope="module")
def grown(cli, flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("grown")
    assert "no effect" not in cli("trainer", *flags, f"--output_dir={run}").err
    return run


def test_each_stage_has_its_model_and_its_rate(grown):
    rates = [x["learning_rate"] for x in metrics_of(grown, "train")]
    assert rates == [0.02] * 3 + [0.01] * 3 + [0.005] * 2 + [0.0025] * 2 + [0.01] * 4 + [0.005]
    first, second, last = (arrays_of(grown, step) for step in (3, 10, 15))
    assert_identical(first, {k: second[k.replace("layer_0", "layer_1")] for k in first})
    path = "decoder/layer_0/feed_forward/widen/kernel"
    assert not np.array_equal(arrays_of(grown, 4)[path], second[path])
    assert last[path].shape == (32, 48) and np.abs(last[path][:, :16] - second[path]).max() < 0.06
    assert json.loads((grown / "hparams.json").read_text())["filter_size"] == 48


def test_a_run_that_is_killed_in_a_stage_ends_the_same(cli, flags, grown, tmp_path, monkeypatch):
    """First it is stopped as a stage ends. Then nothing is saved as it dies, and it resumes from
    step 8, after Newbob's second change."""
    monkeypatch.setenv("STOP_AT", "3")
    with pytest.raises(SystemExit, match="143"):
        cli("trainer", *flags, f"--output_dir={tmp_path}", "--local_eval_frequency=0")
    monkeypatch.setenv("KILL_AT", "9")
    with pytest.raises(BaseException, match=r"^$") as killed:
        cli("trainer", *flags, f"--output_dir={tmp_path}")
    assert killed.typename == "Killed" and helpers.saved_steps(tmp_path)[-1] == 8
    monkeypatch.delenv("KILL_AT")
    cli("trainer", f"--gin_file={tmp_path}/config.gin")
    assert_identical(arrays_of(tmp_path, 15, ""), arrays_of(grown, 15, ""))
    assert metrics_of(tmp_path, "eval") == metrics_of(grown, "eval")[1:]


def test_a_checkpoint_of_any_stage_opens_and_a_mean_keeps_to_one(cli, grown, tmp_path):
    done = cli("eval", f"--output_dir={grown}", "--checkpoint_path=3")
    assert json.loads(done.out)["loss"] == pytest.approx(metrics_of(grown, "eval")[1]["loss"])
    assert "is of stage 0" in done.err
    err = cli("avg_all", f"--model_dir={grown}", f"--output_dir={tmp_path}", "--n=5").err
    assert "steps 12, 14, 15" in err


def test_a_replay_under_other_settings(cli, grown):
    def replay(text):
        epochs = json.loads(cli("eval", f"--output_dir={grown}", f"--replay_hparams={text}").out)[
            "epochs"
        ]
        return {x["step"]: x["factor"] for x in epochs if x["stage"] == 1}

    assert replay("") == {4: 1, 6: 0.5, 8: 0.25, 10: 0.125}
    assert replay("newbob_decay=0.1,newbob_hold_epochs=3") == {4: 1, 6: 1, 8: 0.1, 10: 0.1}
    assert "and not batch_size" in cli.fails(
        "eval", f"--output_dir={grown}", "--replay_hparams=batch_size=1"
    )


def test_other_stages_are_refused_in_mid_run(cli, flags, grown, tmp_path):
    shutil.copytree(grown, tmp_path, dirs_exist_ok=True)
    longer = "--gin_param=Experiment.stages = [{'steps': 50, 'hparams': 'num_hidden_layers=1'}]"
    assert "holds another model" in cli.fails("trainer", *flags, longer, f"--output_dir={tmp_path}")


@pytest.mark.parametrize(
    ("stages", "lines"),
    [
        (
            "@narrow_first",
            [
                "0, from step 1 to 5: filter_size=8",
                "1, from step 6 to 15: filter_size=16; copy mode overlap",
                "2, from step 16: the full model; copy mode matching",
            ],
        ),
        (
            "@LayerByLayer()\nLayerByLayer.only_new = True",
            [
                "0, from step 1 to 1000: num_hidden_layers=1",
                "1, from step 1001 to 2000: 15 frozen; copy mode exact",
                "2, from step 2001: the full model; copy mode exact",
            ],
        ),
        (
            "@LayerByLayer()\nLayerByLayer.grow_at = 'input'",
            [
                "0, from step 1 to 1000: num_hidden_layers=1",
                "1, from step 1001: the full model; copy mode exact, new layers at the input",
            ],
        ),
    ],
)
def test_a_dry_run_prints_the_stages(cli, flags, stages, lines):
    out = cli("trainer", *flags, f"--gin_param=Experiment.stages = {stages}", "--dry_run").lines
    assert [line.removeprefix("# stage ") for line in out if line.startswith("# stage")] == lines


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[{'step': 5}]", "In stage 0: Unknown key 'step'. Did you mean steps"),
        ("[{'hparams': 'd_ff=8'}]", "In stage 0: it needs steps"),
        ("[{'steps': 5, 'hparams': 'd_ff=8'}]", "In stage 1: decoder/layer_0/feed_forward/widen"),
        ("[{'steps': 5, 'hparams': 'num_heads=5'}]", "In stage 0: num_heads (5) must divide"),
        ("[{'steps': 5}, {'steps': 5, 'only_new': True}]", "it has no new weights"),
        ("[{'steps': 5}, {'copy': 'subset'}]", "Choose from: exact, matching, none, overlap"),
        ("[{'steps': 5}, {'steps': 5, 'hparams': 'optimizer=adm'}]", "In stage 1: Unknown optim"),
        ("@LayerByLayer", "or @LayerByLayer()"),
    ],
)
def test_mistakes_show_before_training(cli, flags, tmp_path, stages, message):
    binding = f"--gin_param=Experiment.stages = {stages}"
    assert message in cli.fails("trainer", *flags, binding, f"--output_dir={tmp_path}")


def copied(folder, mode, old, new, **options):
    """The saved weights, and the new model's before and after."""
    source, model = make_model(old, **options), make_model(new, **options)
    saved = {path: x.read() + 1 for path, x in source.parameters.items()}
    state = {"step": 1, **checkpoints.describe_model("any", source)}
    path = checkpoints.Checkpoints(folder).save(
        state, ((f"weights/{k}", x) for k, x in saved.items())
    )
    before = dict(checkpoints.arrays_of(model.parameters, ""))
    copy_weights(model, checkpoints.Checkpoint(path), mode, "Warm start")
    return saved, before, dict(checkpoints.arrays_of(model.parameters, ""))


def test_an_overlap_is_copied_gate_by_gate_and_direction_by_direction(tmp_path):
    sizes = "hidden_size=4", "hidden_size=6"
    saved, before, after = copied(
        tmp_path, "overlap", *sizes, name="lstm_ctc", base="lstm_ctc_tiny"
    )
    for path, inputs, outputs in ("encoder/layer_1/forward/kernel", 2, 4), ("head/kernel", 2, 2):
        old, expected = (
            x[path].reshape(inputs, len(x[path]) // inputs, outputs, -1) for x in (saved, before)
        )
        expected[:, :2, :, : old.shape[3]] = old
        np.testing.assert_array_equal(after[path].ravel(), expected.ravel())


def test_an_overlap_is_copied_head_by_head(tmp_path):
    saved, before, after = copied(
        tmp_path, "overlap", "hidden_size=8,num_heads=2", "hidden_size=24"
    )
    path = "encoder/layer_0/self_attention/query/kernel"
    expected = before[path].reshape(24, 4, 6)
    expected[:8, :2, :4] = saved[path].reshape(8, 2, 4)
    np.testing.assert_array_equal(after[path], expected.reshape(24, 24))


def test_a_ctc_label_becomes_the_first_state_of_its_hmm(tmp_path):
    losses = (f"hidden_size=4,upsample_inputs=1,sequence_loss={x}" for x in ("ctc", "full_sum"))
    saved, _, after = copied(tmp_path, "overlap", *losses, name="lstm_ctc", base="lstm_ctc_tiny")
    np.testing.assert_array_equal(after["head/kernel"][:, ::3], saved["head/kernel"])


def test_the_other_modes(tmp_path):
    saved, before, after = copied(tmp_path, "matching", "filter_size=8", "")
    assert_identical(
        after, {k: x if x.shape == before[k].shape else before[k] for k, x in saved.items()}
    )
    assert_identical(*copied(tmp_path, "none", "", "")[1:])
    with pytest.raises(
        UserError, match=r"widen/kernel does not fit \(shape \(32, 8\), not \(32, 48\)"
    ):
        copied(tmp_path, "exact", "filter_size=8", "")
