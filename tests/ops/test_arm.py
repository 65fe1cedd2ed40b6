"""The products on Arm, under emulation. Debian has g++-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest

from t2t.ops import toolchain

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
ERRORS = {"float32": 2e-6, "int16": 5e-4, "int8": 0.03}


@pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))), reason=f"needs {COMPILER} and {EMULATOR}"
)
def test_products_with_dot_instructions_agree_with_plain_loops(tmp_path):
    source, program = Path(__file__).with_name("products.cc"), tmp_path / "products"
    flags = "-O2", "-std=c++17", "-static", "-pthread", "-march=armv8.2-a+dotprod"
    subprocess.run([COMPILER, *flags, f"-I{toolchain.KERNELS}", source, "-o", program], check=True)
    lines = subprocess.check_output([EMULATOR, "-cpu", "max", program], text=True).splitlines()
    assert len(lines) == 12
    for name, error, _ in map(str.split, lines):
        assert float(error) < ERRORS[name]
