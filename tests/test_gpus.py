"""Getting to a GPU, with stand-ins for its driver. No test here needs one."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from t2t import gpus, ops, runtime
from t2t.distribute import launch
from t2t.distribute.cluster import Cluster
from t2t.gpus import Driver, Gpu
from t2t.ops import libraries, loader, toolchain
from tests import helpers
from tests.helpers import ROOT
from tests.ops.test_cuda import needs_nvcc
from tests.ops.test_loader import script

DRIVER = """
#include <string.h>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = 10 + index, 0; }
int cuDeviceGetName(char* name, int, int at) { return strcpy(name, at == 10 ? "A" : "B"), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? device - 2 : which == 76 ? 6 * (device == 10) : -1, 0;
}
}
"""
ONE_STEP = "--train_steps=1", "--local_eval_frequency=0"


@pytest.fixture
def with_driver(monkeypatch):
    def pretend(*capabilities, cuda=(13, 0)):
        found = Driver(cuda, tuple(Gpu("H100", each) for each in capabilities))
        monkeypatch.setattr(gpus, "driver", lambda: found)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return pretend


@pytest.mark.skipif(not toolchain.find_cxx(), reason="needs a C++ compiler")
def test_the_driver_is_asked_through_its_own_interface(tmp_path):
    build = *toolchain.find_cxx().command, "-shared", "-fPIC", "-xc++", "-", "-olibcuda.so.1"
    subprocess.run(build, input=DRIVER, text=True, cwd=tmp_path, check=True)
    program = sys.executable, "-c", "from t2t import gpus; print(gpus.driver())"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    found = subprocess.check_output(program, env=environment, text=True)
    assert found.strip() == str(Driver((12, 4), (Gpu("A", 86), Gpu("B", 90))))


def test_a_run_first_names_its_devices_and_warns_of_an_idle_gpu(
    cli, toy, tmp_path, with_driver, monkeypatch
):
    flags = *toy.flags, *ONE_STEP, f"--output_dir={tmp_path}", "--hparams=precision=float32"
    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    monkeypatch.setattr(gpus, "load_libraries", lambda: ["libcusolver.so.11"])
    with_driver(90)
    first, second, *_ = cli("trainer", *flags).err.splitlines()
    assert first == "Devices: CPU, in float32, with plain TensorFlow ops."
    assert (tmp_path / "train.log").read_text().splitlines()[0].endswith(first)
    cause = "cannot use the H100: it lacks libcusolver.so.11. In a clone of t2t, run: pip install"
    assert second.startswith("Warning: This runs on the CPU.") and cause in second
    assert cause in cli("ops", "info").out
    decoder = "decoder", f"--output_dir={tmp_path}"
    assert cause in cli(*decoder).err and "CPU" not in cli(*decoder, "--worker_gpu=0").err
    for command in decoder, ("trainer", *flags), ("eval", f"--output_dir={tmp_path}"):
        assert cause in cli.fails(*command, "--worker_gpu=1")
    err = cli("trainer", *flags, "--logical_cpus=2", "--xla_compile", "--train_steps=0").err
    assert err.startswith("Devices: 2 x CPU, in float32, with XLA.") and "Warning" not in err


def test_the_1_of_a_released_config_asks_for_no_gpu_but_one_of_today_does(cli, tmp_path):
    shutil.copytree(ROOT / "tests/experiment/released/text", tmp_path, dirs_exist_ok=True)
    config, copy = tmp_path / "run/config.gin", tmp_path / "copy.gin"
    assert "Experiment.worker_gpu = 1\n" in config.read_text()
    shutil.copy(config, copy)
    flags = "--train_steps=101", "--local_eval_frequency=0"
    cli("trainer", f"--gin_file={config}", *flags)
    assert helpers.saved_steps(tmp_path / "run")[-1] == 101
    text = config.read_text()
    assert "Experiment.worker_gpu = None\n" in text
    cli(
        "trainer",
        f"--gin_file={copy}",
        f"--output_dir={tmp_path}/run",
        *flags,
        "--nogenerate_data",
        f"--data_dir={tmp_path}/run/data",
    )
    config.write_text(text.replace("worker_gpu = None", "worker_gpu = 1"))
    assert "--worker_gpu is 1" in cli.fails("trainer", f"--output_dir={tmp_path}/run", *flags)


@pytest.mark.parametrize(
    ("capabilities", "driver", "version", "expected"),
    [
        ([90], (13, 0), "13.0", ["90,code=sm_90"]),
        ([89, 75], (13, 1), "13.0", ["75,code=sm_75", "80,code=sm_80"]),
        ([90], (12, 2), "12.8", ["90,code=sm_90"]),
        ([120], (13, 0), "12.8", ["90,code=compute_90"]),
        ([120], (12, 2), "12.8", None),  # The driver could not read its PTX.
        ([90], (12, 8), "13.0", None),
        ([70], (13, 0), "13.0", None),
    ],
)
def test_kernels_are_built_for_the_gpus_and_the_driver(
    capabilities, driver, version, expected, with_driver, tmp_path, monkeypatch
):
    known = "compute_75 compute_80 compute_90"
    answers = f"case $1 in --version) echo release {version};; *) echo {known};; esac"
    (folder := tmp_path / "nvidia/cu13/bin").mkdir(parents=True)
    monkeypatch.setenv("NVCC", script(folder / "nvcc", answers))
    with_driver(*capabilities, cuda=driver)
    found = toolchain.find_nvcc()
    assert (found and [x.removeprefix("-gencode=arch=compute_") for x in found.flags]) == expected
    monkeypatch.syspath_prepend(tmp_path)
    assert gpus.installed("bin/nvcc")[0] == str(folder / "nvcc")


@needs_nvcc
def test_kernels_that_fail_their_trial_give_way_to_the_cpu_s(tmp_path, monkeypatch, caplog):
    """The launch is real, and finds no GPU."""
    monkeypatch.setenv("T2T_OPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(
        tf.config,
        "get_visible_devices",
        lambda _: [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")],
    )
    sources = tmp_path / "a.cc", tmp_path / "a.cu"
    for path in sources:
        path.write_text("")
    for _ in range(2):
        ops.load("on_trial", sources)
    [message] = (x.getMessage() for x in caplog.records if x.levelname == "WARNING")
    assert "runs only on the CPU, since a trial launch failed: " in message
    assert loader.loaded_build(loader.loaded()[0]).devices == ["CPU"]


@pytest.mark.parametrize(("devices", "op"), [(["CPU"], "While"), (["CPU", "GPU"], "T2tLstm")])
def test_on_a_gpu_the_lstm_is_one_op_or_else_its_twin(devices, op, monkeypatch):
    libraries.kernels("lstm")
    monkeypatch.setattr(runtime, "has_gpu", lambda: True)
    monkeypatch.setattr(loader, "loaded_build", lambda _: loader.Build(None, devices, [], ""))
    x, *weights = (np.ones(n, "f") for n in ([2, 5, 3], [3, 16], [4, 16], [16]))
    graph = tf.function(lambda: ops.lstm(x, [5, 4], *weights)).get_concrete_function().graph
    types = {each.type.removeprefix("Stateless") for each in graph.get_operations()}
    assert types & {"While", "T2tLstm"} == {op}


@pytest.mark.parametrize(
    ("count", "listed", "expected"),
    [(2, None, ["0", "1"]), (4, "7,5,GPU-a,3", ["7,5", "GPU-a,3"]), (1, None, ["0", ""])],
)
def test_each_worker_gets_gpus_of_its_own(count, listed, expected, with_driver, monkeypatch):
    with_driver(*[90] * count)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    show = "sh", "-c", 'printf %s "${CUDA_VISIBLE_DEVICES-unset}"'
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **x: start(show, stdout=-1, text=True, **x))
    workers = (launch._start(Cluster(("a:1", "b:1"), index), []) for index in range(2))
    assert [each.communicate()[0] for each in workers] == expected


def test_running_out_of_memory_gives_one_message(cli, toy, tmp_path):
    code = """
    @registry.register_model
    class Greedy(Transformer):
        def body(self, targets, memory, state, context):
            if context.training or context.is_step:
                huge = tf.zeros([2**20, 2**20, 2**10 * tf.shape(targets)[0]]) + targets[0, 0, 0]
                targets += tf.cast(huge[1, 2, 3], targets.dtype)
            return super().body(targets, memory, state, context)
    """
    user, run = helpers.user_dir(tmp_path, code), f"--output_dir={tmp_path}/run"
    flags = *toy.flags, user, run, "--model=greedy", "--hparams=precision=float32", *ONE_STEP
    cli("trainer", *flags, "--train_steps=0")
    message = cli.fails("trainer", *flags)
    for name in "out of memory", "batch_size", "accumulate_steps", "recompute_activations":
        assert name in message
    assert "out of memory. Lower the decode" in cli.fails("decoder", run, user, stdin=b"red\n")


def test_float32_is_not_tensor_float_32():
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
