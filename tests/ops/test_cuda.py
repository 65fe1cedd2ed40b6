"""The CUDA kernels without a GPU: nvcc compiles them, and a stand-in runs their source."""

import os
import subprocess

import pytest
import tensorflow as tf

from t2t.ops import libraries, toolchain
from tests.helpers import ROOT

CHECK = ROOT / "benchmarks/cuda_check.cu"
needs_nvcc = pytest.mark.skipif(
    not (toolchain.find_nvcc() or os.environ.get("T2T_TEST_NEEDS_NVCC")), reason="needs nvcc"
)


def test_the_kernels_match_the_cpu_on_the_stand_in(tmp_path):
    """This build has no -march, so it also tests the CPU kernels' portable form."""
    stand_in = "-x", "c++", "-include", ROOT / "tests/ops/cuda_stand_in.h"
    flags = "-std=c++17", "-O1", f"-I{toolchain.KERNELS}", "-o", tmp_path / "check"
    subprocess.run([*toolchain.find_cxx().command, *stand_in, *flags, CHECK], check=True)
    for order in "rising", "falling":
        environment = {**os.environ, "T2T_STAND_IN_ORDER": order}
        done = subprocess.run(
            [tmp_path / "check", "small"], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * 17


@needs_nvcc
@pytest.mark.parametrize(
    ("library", "ops"),
    [
        ("ctc", ["T2tCtcLoss"]),
        ("automata", ["T2tForwardBackward", "T2tViterbi"]),
        ("edit_distance", ["T2tEditDistance"]),
        ("transducer", [f"T2tTransducer{x}" for x in ("Lattice", "Steps", "Slopes")]),
        ("lstm", ["T2tLstmCell", "T2tLstmCellGrad", "T2tLstm", "T2tLstmGrad"]),
    ],
)
def test_nvcc_builds_the_library_and_its_kernels_are_registered_for_the_gpu(library, ops):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    libraries.kernels(library)
    assert libraries.BUILT_IN[library].built().cuda_error == ""
    for op in ops:
        assert {each.device_type for each in get_registered_kernels_for_op(op).kernel} == {
            "CPU",
            "GPU",
        }


@needs_nvcc
def test_nvcc_alone_builds_the_standalone_check(tmp_path):
    nvcc = toolchain.find_nvcc()
    flags = "-std=c++17", f"-I{toolchain.KERNELS}", *toolchain.cuda_library_flags(nvcc)
    subprocess.run([*nvcc.command, *flags, "-o", tmp_path / "check", CHECK], check=True)
    done = subprocess.run([tmp_path / "check", "small"], capture_output=True, text=True)
    # With no GPU, it must say so and not pass.
    assert done.returncode == 0 or (
        done.returncode == 2 and not tf.config.list_physical_devices("GPU")
    )
    assert ("ok" in done.stdout) != done.stderr.startswith("cuda_check: ")
