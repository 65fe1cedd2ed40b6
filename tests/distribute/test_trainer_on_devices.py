"""t2t-trainer on replicas, on workers and on meshes, against one device."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from t2t import UserError
from t2t.distribute.workers import Workers
from t2t.experiment.run_dir import RunDir
from t2t.training.options import TrainerOptions
from t2t.training.trainer import Trainer
from tests import helpers
from tests.helpers import NO_DROPOUT, TINY, arrays_of, assert_identical, metrics_of

# The vocabulary has 13 ids and a batch 7 rows, so neither divides.
HPARAMS = (
    f"--hparams={NO_DROPOUT},precision=float32,optimizer_adam_epsilon=1e-4,batch_size=56,"
    "max_length=8,learning_rate_warmup_steps=1"
)
MESH = "--hparams=mesh_shape=batch:2;model:2,layout=batch:batch;vocab:model;d_ff:model;heads:model"
SABOTAGE = """
import os, pathlib, signal

@gin.configurable
class Saboteur(Hook):
    def after_step(self, step, model):
        for when, number in (5, signal.SIGKILL), (9, signal.SIGSTOP):
            mark = pathlib.Path(__file__).with_name(number.name)
            if step == when and '"index": 1' in os.environ["TF_CONFIG"] and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), number)
"""


@pytest.fixture(scope="module")
def flags(cli, tmp_path_factory):
    """The shards differ in size, and an epoch ends with a batch of one row."""
    splits = [{"split": "train", "shards": 3}, {"split": "eval", "shards": 1}]
    options = {"train_size": 43, "dev_size": 40, "train_length": 7, "dataset_splits": splits}
    data = ["--problem=algorithmic_copy", f"--data_dir={tmp_path_factory.mktemp('data')}"]
    cli("datagen", *data, *(f"--gin_param=AlgorithmicCopy.{k} = {v}" for k, v in options.items()))
    every = ["--log_step_count_steps=1", "--train_steps=11", "--local_eval_frequency=1000"]
    return [
        *data,
        f"--hparams={TINY}",
        HPARAMS,
        *every,
        "--decode_hparams=beam_size=1,max_length=3",
    ]


@pytest.fixture(scope="module")
def begun(cli, flags, tmp_path_factory):
    """Copies a run of one step on one device. So each case also restores another's checkpoint."""
    run = tmp_path_factory.mktemp("begun")
    cli("trainer", *flags, f"--output_dir={run}", "--train_steps=1", "--local_eval_frequency=0")
    return lambda folder: shutil.copytree(run, folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def reference(cli, flags, begun, tmp_path_factory):
    run = begun(tmp_path_factory.mktemp("reference"))
    cli("trainer", *flags, f"--output_dir={run}")
    return run


def isolated(*arguments):
    return [sys.executable, str(helpers.ROOT / "tests/isolated.py"), *arguments]


def launch(*flags, own=()):
    arguments = isolated(*helpers.command("launch", "--workers=2", *own, "--", *flags))
    return subprocess.run(arguments, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def workers(flags, begun, tmp_path_factory):
    run = begun(tmp_path_factory.mktemp("workers"))
    done = launch(*flags, f"--output_dir={run}")
    assert done.returncode == 0, done.stderr
    return run


def assert_alike(run, reference):
    ours, theirs = ([x["loss"] for x in metrics_of(each, "train")] for each in (run, reference))
    assert len(ours) == 11
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    for group in "weights/", "slots/":
        ours, theirs = arrays_of(run, group=group), arrays_of(reference, group=group)
        assert ours.keys() == theirs.keys()
        for path in ours:
            np.testing.assert_allclose(
                ours[path], theirs[path], atol=2e-5, err_msg=path, strict=True
            )
    [ours], [theirs] = (metrics_of(each, "eval") for each in (run, reference))
    assert ours == pytest.approx(theirs, abs=1e-5) and ours["examples"] == 40


def test_two_replicas(cli, flags, begun, reference, tmp_path):
    err = cli("trainer", *flags, "--logical_cpus=2", f"--output_dir={begun(tmp_path)}").err
    assert "on 2 replicas" in err
    assert_alike(tmp_path, reference)


def test_two_workers(workers, reference):
    assert_alike(workers, reference)
    assert "step 11/11" in (workers / "train.worker-1.log").read_text()


def test_a_mesh_in_one_process_and_then_none(cli, flags, begun, reference, tmp_path):
    run = f"--output_dir={begun(tmp_path)}"
    err = cli("trainer", *flags, run, MESH, "--logical_cpus=4").err
    assert "on a mesh of 2 (batch) by 2 (model)" in err and "no effect" not in err
    assert_alike(tmp_path, reference)
    assert len(cli("decoder", run, "--decode_hparams=max_length=2", stdin=b"12\n").lines) == 1
    none = "--hparams=mesh_shape=", "--logical_cpus=0", "--local_eval_frequency=0"
    assert "mesh of" not in cli("trainer", *flags, run, "--train_steps=12", *none).err
    assert metrics_of(tmp_path, "train")[-1]["step"] == 12


def test_a_mesh_across_two_processes(flags, begun, reference, tmp_path):
    # With the model's axis first, the weights are split between the processes.
    across = "--hparams=mesh_shape=model:2;batch:2", "--logical_cpus=2"
    done = launch(*flags, MESH, *across, f"--output_dir={begun(tmp_path)}")
    assert done.returncode == 0, done.stderr
    assert_alike(tmp_path, reference)


def test_a_launch_outlives_a_killed_and_a_stopped_worker(flags, begun, workers, tmp_path):
    hook = helpers.user_dir(tmp_path, SABOTAGE), "--gin_param=Experiment.hooks = [@Saboteur()]"
    run = begun(tmp_path / "run")
    done = launch(
        *flags,
        *hook,
        "--worker_timeout_secs=10",
        "--save_checkpoints_steps=2",
        f"--output_dir={run}",
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"worker 1 \(127.0.0.1:\d+\) has died.*signal 9. Restart 1", done.stderr, re.S)
    assert re.search("sent nothing within --worker_timeout_secs=10.*Restart 2", done.stderr, re.S)
    assert_identical(arrays_of(run), arrays_of(workers))
    assert [x["step"] for x in metrics_of(run, "train")] == list(range(1, 12))
    for process in re.findall(r"is process (\d+)", done.stderr):
        assert not os.path.exists(f"/proc/{process}")


def test_workers_must_agree_on_a_warm_start(reference, tmp_path):
    """Each loads it on its own, and nothing would make their weights the same again."""

    class Pair(Workers):
        def gather(self, value=None):
            return [value, value | {"the checkpoint of --warm_start_from": None}]

    run = RunDir(reference)
    model, options = run.load_model(None, None)[0], TrainerOptions()
    with pytest.raises(UserError, match=r"--warm_start_from: step 11, checksum \w+ on worker 0"):
        Trainer(
            "transformer", model, run.corpus(), options, tmp_path, Pair(), source=run.checkpoint()
        )


def test_a_missing_worker_is_named(flags, tmp_path):
    cluster = {"chief": ["127.0.0.1:23451"], "worker": ["127.0.0.1:23452"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "chief", "index": 0}})
    arguments = helpers.command(
        "trainer", *flags, "--worker_timeout_secs=1", f"--output_dir={tmp_path}"
    )
    done = subprocess.run(
        isolated(*arguments), env=os.environ | {"TF_CONFIG": config}, capture_output=True, text=True
    )
    assert done.returncode == 75
    assert "worker 1 (127.0.0.1:23452) did not join within --worker_timeout_secs=1" in done.stderr


def test_a_mistake_is_not_restarted():
    done = launch("--no_such_flag")
    assert done.returncode == 1 and "A restart would not mend this" in done.stderr


def test_the_watchdog_ends_a_stalled_step(flags, tmp_path):
    code = """
    import time

    @gin.configurable
    class Sleeper(Hook):
        def after_step(self, step, model):
            time.sleep(100 * (step == 2))
    """
    hook = helpers.user_dir(tmp_path, code), "--gin_param=Experiment.hooks = [@Sleeper()]"
    quick = "--watchdog_secs=3", "--local_eval_frequency=0", f"--output_dir={tmp_path / 'run'}"
    done = subprocess.run(
        helpers.command("trainer", *flags, *hook, *quick),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 75 and "in after_step" in done.stderr
    assert "Watchdog: step 2 made no progress for 3 s" in done.stderr


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([MESH], "needs 4 devices in this process, which has 1 CPU. --logical_cpus"),
        (["--worker_gpu=2"], "--worker_gpu is 2, and there are not so many GPUs"),
        (["--hparams=mesh_shape=batch:1", "--xla_compile"], "--xla_compile is for one device or"),
        (["--dry_run", MESH, "--hparams=d_ff=47"], "splits filter_size over the 2 devices"),
        (["--dry_run", MESH, "--hparams=num_heads=1"], "its size is 1. Make that a multiple of 2"),
        (["--dry_run", MESH, "--hparams=layout=batch:batch;head:model"], "Did you mean heads"),
        (["--dry_run", MESH, "--hparams=layout=batch:batch;heads:modle"], "Did you mean model"),
        (["--dry_run", MESH, "--hparams=layout=batch:batch"], "no dim on the mesh axis model"),
        (["--dry_run", MESH, "--hparams=mesh_shape=2x2"], "must be like batch:2;model:2"),
        (["--dry_run", MESH, "--hparams=training_objective=ocd"], "which a mesh cannot split"),
    ],
)
def test_impossible_settings(cli, flags, tmp_path, extra, message):
    assert message in cli.fails("trainer", *flags, *extra, f"--output_dir={tmp_path}")


def test_a_dry_run_plans_a_model_that_would_not_fit(cli, flags):
    sizes = "--hparams=d_model=65536,d_ff=262144,num_heads=64,mesh_shape=batch:2;model:32"
    out = cli("trainer", *flags, MESH, sizes, "--dry_run").out
    assert (
        "# embedding/table [vocab=13, hidden_size=65536] on [model, -], each device [1, 65536]"
        in out
    )
    matrices, vectors = 12 * 65536**2 + 4 * 65536 * 262144, 17 * 65536
    assert f"# {matrices + vectors + 2 * 262144 + 13 * 65536:,} weights" in out
    each = 4 * ((matrices + 2 * 262144) // 32 + vectors + 65536) / 1e6
    assert f"each of 64 device(s), weights: {each:,.2f} MB" in out
    assert f"each of 64 device(s), all but activations: {4 * each:,.2f} MB" in out
