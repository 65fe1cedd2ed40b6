import json
import math
import os
import pty
import subprocess
import termios

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import t2t
from t2t.training.checkpoints import Checkpoints
from t2t.training.history import Criterion
from tests import helpers
from tests.helpers import arrays_of, metrics_of, saved_steps

NO_EVALUATION = "--local_eval_frequency=0"
USER_CODE = """
@gin.configurable
class Spoil(Hook):
    def __init__(self, step, value):
        self.step, self.value = step, value

    def after_step(self, step, model):
        if step == self.step:
            scale = model.parameters["decoder/norm/scale"].variable
            scale.assign(tf.ones_like(scale) * float(self.value))

def variant(name, call):
    registry.register_model(name)(type("Variant", (Transformer,), {"__call__": call}))

variant("gives_none", lambda self, batch, context: None)
variant("gives_no_loss", lambda self, batch, context: Outputs({}))
variant("gives_a_mean", lambda self, batch, context: Outputs({"mean": self.input_bias[0]}))
variant("gives_a_constant", lambda self, batch, context: Outputs({"one": Sum(1.0, 1.0)}))
variant("is_lazy", lambda self, batch, context: Dense(self, "late", self.hidden, self.hidden))

@registry.register_model
class Peeks(Transformer):
    def body(self, targets, memory, state, context):
        ahead = tf.pad(targets, [[0, 0], [0, 1], [0, 0]])[:, 1:]
        return super().body(targets + 0.01 * ahead, memory, state, context)

@registry.register_model
class HasForeignVariable(Transformer):
    def __init__(self, hparams, features):
        super().__init__(hparams, features)
        self.stray = tf.Variable(1.0, name="stray")
"""


@pytest.fixture(scope="module")
def usr(tmp_path_factory):
    return helpers.user_dir(tmp_path_factory.mktemp("trainer"), USER_CODE)


@pytest.fixture
def flags(toy, tmp_path):
    return *toy.flags, f"--output_dir={tmp_path}"


def spoil(usr, step, value):
    bindings = "Experiment.hooks=[@Spoil()]", f"Spoil.step={step}", f"Spoil.value='{value}'"
    return usr, *(f"--gin_param={binding}" for binding in bindings)


def test_a_run_learns_and_reports_in_three_places(trained):
    train, evaluations = metrics_of(trained, "train"), metrics_of(trained, "eval")
    assert [line["step"] for line in train] == [100, 200, 300]
    assert train[-1]["loss"] < train[0]["loss"] / 2 and train[-1]["tokens_per_second"] > 0
    assert evaluations[-1]["accuracy"] > 0.85 and evaluations[-1]["examples"] == 40
    assert f"step 300/300  loss {train[-1]['loss']:.4f}" in (trained / "train.log").read_text()
    [path] = trained.glob("tensorboard/eval/*")
    events = [(e.step, v) for e in EventFileLoader(str(path)).Load() for v in e.summary.value]
    bleus = {
        step: np.frombuffer(v.tensor.tensor_content, "f")[0]
        for step, v in events
        if v.tag == "bleu"
    }
    assert bleus == pytest.approx({line["step"]: line["bleu"] for line in evaluations})


def test_a_terminal_gets_a_bar_and_the_log_gets_plain_lines(flags, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    arguments = helpers.command("trainer", *flags, NO_EVALUATION, "--train_steps=30")
    with subprocess.Popen(arguments, stderr=theirs), open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        while b"Done" not in shown:
            shown += terminal.read(1000)
    assert all(part in shown for part in (b"30/30 [", b"<00:00", b"loss ", b"tokens/s"))
    assert b"step 30/30" not in shown and "step 30/30" in (tmp_path / "train.log").read_text()


def test_the_logged_rate_is_the_optimizers(cli, flags, tmp_path):
    cli("trainer", *flags, NO_EVALUATION, "--train_steps=0")
    cli("trainer", *flags, NO_EVALUATION, "--train_steps=1")
    # Adam's first update moves each weight by the rate.
    moved = np.abs(arrays_of(tmp_path, 1)["input_bias"] - arrays_of(tmp_path, 0)["input_bias"])
    [line] = metrics_of(tmp_path, "train")
    assert line["learning_rate"] == pytest.approx(0.01 / 30)
    np.testing.assert_allclose(moved, line["learning_rate"], rtol=1e-3)


def test_xla_matches_the_plain_step(cli, toy, tmp_path):
    exact = "--hparams=precision=float32," + helpers.NO_DROPOUT
    flags = *toy.flags, exact, NO_EVALUATION, "--train_steps=5", "--log_step_count_steps=1"
    assert "with XLA" in cli("trainer", *flags, f"--output_dir={tmp_path}/xla", "--xla_compile").err
    cli("trainer", *flags, f"--output_dir={tmp_path}/plain", "--noxla_compile")
    xla, plain = (
        [x["loss"] for x in metrics_of(tmp_path / run, "train")] for run in ("xla", "plain")
    )
    np.testing.assert_allclose(xla, plain, rtol=1e-4)


@pytest.mark.parametrize(
    "extra",
    [
        "--xla_compile",
        "--hparams=precision=bfloat16",
        "--hparams=optimizer=adafactor,optimizer_multistep_accumulate_steps=2,clip_grad_norm=1",
    ],
)
def test_other_ways_to_train_learn(cli, flags, tmp_path, extra):
    cli("trainer", *flags, NO_EVALUATION, "--train_steps=60", "--log_step_count_steps=10", extra)
    losses = [line["loss"] for line in metrics_of(tmp_path, "train")]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("step", "message"),
    [(7, "loss is NaN or infinite at step 8"), (10, "scale is NaN or infinite at step 10")],
)
def test_nan_stops_training_and_reaches_no_checkpoint(cli, usr, flags, tmp_path, step, message):
    found = cli.fails(
        "trainer", *flags, *spoil(usr, step, "nan"), NO_EVALUATION, "--save_checkpoints_steps=5"
    )
    assert message in found and "model.ckpt-5.npz" in found
    assert saved_steps(tmp_path) == [5]
    assert message in (tmp_path / "train.log").read_text()


def test_early_stopping_keeps_the_best_checkpoint(cli, usr, flags, tmp_path):
    options = (
        "--local_eval_frequency=10",
        "--eval_early_stopping_steps=30",
        "--keep_checkpoint_max=1",
    )
    flags = *flags, *spoil(usr, 25, 100), *options, "--decode_hparams=max_length=2,beam_size=1"
    assert "Stopping early" in cli("trainer", *flags).err
    assert saved_steps(tmp_path) == [20, 50]
    assert [t2t.load(tmp_path, checkpoint_path=x).step for x in (None, "newest")] == [20, 50]
    assert "Stopping early" in cli("trainer", *flags).err
    assert saved_steps(tmp_path) == [20, 50]
    # A checkpoint need not say that its run stopped early.
    saved = Checkpoints(tmp_path)
    state = {k: v for k, v in saved.newest().state.items() if k != "stopped_early"}
    saved.save(state, arrays_of(tmp_path, 50, "").items())
    assert t2t.load(tmp_path).step == 20


def test_the_criterion():
    history = [{"step": 10 * i, "bleu": x} for i, x in enumerate([5, 9, 9.2, 9.3, 9.3], 1)]
    assert Criterion("bleu", minimize=False).best_step(history, range(99)) == 40
    assert Criterion("bleu", minimize=True).best_step(history, [20, 30]) == 20
    assert not Criterion("bleu", False, delta=0, patience=20).should_stop(history)
    assert Criterion("bleu", False, delta=0.5, patience=30).should_stop(history)
    assert not Criterion("bleu", False, delta=0.5, patience=31).should_stop(history)
    assert not Criterion("bleu", False, delta=0.5, patience=30).should_stop(history, since=30)


def test_a_warm_start_lists_what_it_did_and_frozen_weights_stay(cli, trained, flags, tmp_path):
    changes = (
        "--hparams=num_decoder_layers=2,filter_size=24,"
        "frozen_prefixes=[encoder/layer_0/self_attention,embedding]"
    )
    err = cli(
        "trainer", *flags, changes, f"--warm_start_from={trained}", "--train_steps=3", NO_EVALUATION
    ).err
    loaded, skipped, new = err.split("Warm start: ")[1:]
    assert "embedding/table" in loaded and "decoder/layer_1/self_attention/key/kernel" in new
    assert "encoder/layer_0/feed_forward/widen/bias (shape (48,), not (24,))" in skipped
    old, now = arrays_of(trained), arrays_of(tmp_path)
    same = {path for path in old if np.array_equal(old[path], now[path])}
    parts = ["query", "key", "value", "output"]
    assert same == {
        "embedding/table",
        *(f"encoder/layer_0/self_attention/{x}/kernel" for x in parts),
    }
    np.testing.assert_allclose(now["input_bias"], old["input_bias"], atol=0.01)


def test_a_warm_start_that_loads_nothing_is_an_error(cli, trained, flags):
    other = "--hparams=hidden_size=16,filter_size=16", NO_EVALUATION
    assert "would load nothing" in cli.fails(
        "trainer", *flags, *other, f"--warm_start_from={trained}"
    )
    assert "neither a run" in cli.fails("trainer", *flags, *other, f"--warm_start_from={trained}x")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("gives_none", "returns no loss"),
        ("gives_no_loss", "returns no loss"),
        ("gives_a_mean", "as Sum(total, count)"),
        ("gives_a_constant", "depends on no variable"),
        ("is_lazy", "late/kernel is made after the model was built"),
        ("peeks", "lets a position see later targets"),
        ("has_foreign_variable", "neither trained nor saved: stray"),
    ],
)
def test_faulty_models_are_refused(cli, usr, flags, model, message):
    assert message in cli.fails("trainer", *flags, usr, f"--model={model}")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "--hparams=max_length=1",
            "nothing to train on. 1,500 of 1,500 training examples are left out",
        ),
        ("--hparams=frozen_prefixes=[encodr]", "Did you mean encoder"),
        ("--hparams=frozen_prefixes=[encoder,decoder,embedding,input_bias]", "No variable is left"),
        ("--hparams=precision=half", "Unknown precision"),
        ("--eval_early_stopping_metric=blue", "Did you mean bleu"),
        ("--gin_param=Experiment.hooks=[3]", "hooks must be like"),
    ],
)
def test_impossible_settings(cli, flags, flag, message):
    assert message in cli.fails("trainer", *flags, flag)


def test_long_training_examples_are_counted(cli, flags):
    long = sum(len(source.split()) + 1 > 5 for source, _ in helpers.toy_pairs(1500))
    flags = *flags, "--hparams=max_length=5", "--dry_run", NO_EVALUATION
    said = f"{long} of 1,500 training examples are left out, being longer than max_length=5"
    assert f"{said}. With max_length=7 all fit" in cli.fails("trainer", *flags)
    assert said in cli("trainer", *flags, "--hparams=max_dropped_share=0.4").err


@pytest.mark.parametrize("settings", ["label_smoothing=0,batch_size=8", "label_smoothing=0.4"])
def test_a_uniform_models_perplexity_is_the_vocabulary_size(cli, usr, flags, tmp_path, settings):
    options = (
        "--train_steps=1",
        f"--hparams={settings},norm_type=rms",
        "--decode_hparams=max_length=1",
    )
    cli("trainer", *flags, *spoil(usr, 1, 0), *options)
    size = 3 + len(json.loads((tmp_path / "vocab.inputs.tokens.json").read_text()))
    assert math.exp(metrics_of(tmp_path, "eval")[0]["log_perplexity"]) == pytest.approx(
        size, rel=1e-5
    )


def test_a_checkpoint_is_pruned_only_once_a_later_one_has_proved_good(cli, usr, flags, tmp_path):
    options = NO_EVALUATION, "--save_checkpoints_steps=1", "--keep_checkpoint_max=1"
    message = cli.fails("trainer", *flags, *spoil(usr, 3, 3e38), *options)
    assert "at step 4" in message and "model.ckpt-2.npz" in message
    assert saved_steps(tmp_path) == [2, 3]


def test_profile_writes_a_trace_and_changes_no_weight(cli, toy, tmp_path):
    flags = *toy.flags, "--train_steps=5", "--local_eval_frequency=0"
    header, *rows = cli("trainer", *flags, f"--output_dir={tmp_path / 'a'}", "--profile").lines
    times = [float(row.split()[1]) for row in rows]
    assert "ms/step" in header and times == sorted(times, reverse=True) and times[0] > 0
    assert any(row.startswith(("T2tDense", "MatMul", "_Mkl")) for row in rows)
    assert len(list(tmp_path.glob("a/plugins/profile/*/*.xplane.pb"))) == 1
    # The thread count is fixed at the start of a process.
    other = helpers.command("trainer", *flags, f"--output_dir={tmp_path / 'b'}")
    subprocess.run(other, check=True, env=os.environ | {"TF_NUM_INTRAOP_THREADS": "3"})
    helpers.assert_identical(*(helpers.arrays_of(tmp_path / name) for name in "ab"))


def test_a_ctc_model_that_skips_much_of_its_data_stops(cli, tmp_path):
    pairs = [
        (a, " ".join([b] * (1 + 9 * (n % 2)))) for n, (a, b) in enumerate(helpers.toy_pairs(99))
    ]
    flags = *helpers.files_flags(tmp_path, pairs, vocab_type="tokens"), "--generate_data"
    flags += "--model=transformer_ctc", "--hparams_set=transformer_ctc_tiny", NO_EVALUATION
    flags += f"--hparams={helpers.TINY}", f"--output_dir={tmp_path}/run", "--train_steps=12"
    assert "as unalignable. Lower subsample_inputs, or raise up" in cli.fails("trainer", *flags)
    cli("trainer", *flags, "--hparams=max_dropped_share=1")
