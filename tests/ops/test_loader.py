"""Libraries with no TensorFlow in them build in a moment, so most tests here use those."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, ops
from t2t.experiment.usr_dir import import_usr_dir
from t2t.ops import loader, toolchain
from tests.helpers import ROOT, command, metrics_of
from tests.ops.references import gradients, normal


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("T2T_OPS_CACHE", str(tmp_path / "the cache"))
    (tmp_path / "inner.h").write_text("#define ANSWER 42\n")
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (tmp_path / "a.cc").write_text(
        '#include "outer.h"\nextern "C" int answer() { return ANSWER; }\n'
    )
    return loader.Library.create("answers", [tmp_path / "a.cc"])


def answer(build):
    return ctypes.CDLL(build.path).answer()


def test_the_key_covers_all_that_a_build_depends_on(library, tmp_path, monkeypatch):
    monkeypatch.delenv("T2T_OPS_PORTABLE", raising=False)
    paths = [library.build().path]
    assert library.built().path == paths[0]
    for change in (
        lambda: (tmp_path / "inner.h").write_text("#define ANSWER 43\n"),
        lambda: monkeypatch.setattr(tf, "__version__", "9.9"),
        lambda: monkeypatch.setenv("CXX", script(tmp_path / "cxx", 'exec g++ "$@"')),
        lambda: monkeypatch.setenv("T2T_OPS_CXXFLAGS", "-g"),
        lambda: monkeypatch.setenv("T2T_OPS_PORTABLE", "1"),
        lambda: monkeypatch.setattr(toolchain, "processor", lambda: "another"),
    ):
        change()
        assert library.built() is None
        paths.append(library.build().path)
    assert len(set(paths)) == 7 and answer(library.built()) == 43


def test_builders_at_the_same_time_compile_once(library, tmp_path, monkeypatch):
    counting = f'[ "$1" = --version ] || echo >> "{tmp_path}/count"; exec g++ "$@"'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", counting))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [answer(x) for x in pool.map(lambda _: library.build(), range(4))] == [42] * 4
    assert (tmp_path / "count").read_text() == "\n"


def test_a_dead_builder_blocks_nothing_and_a_damaged_build_is_made_again(
    library, tmp_path, monkeypatch
):
    fatal = '[ "$1" = --version ] || [ -z "$DIE" ] || { kill -9 $PPID; exit; }; exec g++ "$@"'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", fatal))
    program = f"import t2t; t2t.ops.load('answers', [{str(library.sources[0])!r}])"
    assert (
        subprocess.run([sys.executable, "-c", program], env={**os.environ, "DIE": "1"}).returncode
        == -9
    )
    assert list(tmp_path.rglob("*.partial"))
    os.truncate(library.build().path, 100)
    assert answer(library.build()) == 42 and not list(tmp_path.rglob("*.partial"))


def test_with_no_compiler_a_finished_build_serves_and_a_new_one_says_what_to_install(
    library, monkeypatch
):
    built = library.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert library.build() == built
    with pytest.raises(UserError, match="apt install g"):
        ops.load("other", library.sources)


def test_a_failed_cuda_build_leaves_the_cpu_library(library, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(
        "NVCC", script(tmp_path / "nvcc", "echo 'error: unsupported host compiler'; exit 1")
    )
    (tmp_path / "a.cu").write_text("")
    ops.load("with_cuda", [*library.sources, tmp_path / "a.cu"])
    assert "runs only on the CPU" in caplog.text and "unsupported host compiler" in caplog.text
    build = loader.loaded()[-1].built()
    assert (build.devices, answer(build)) == (["CPU"], 42)
    loader._loaded.popitem()


def test_bad_sources(library, tmp_path):
    library.sources[0].write_text("int broken(")
    with pytest.raises(UserError, match=r"a.cc:1:\d+: error"):
        ops.load("broken", library.sources)
    with pytest.raises(UserError, match="must be a file"):
        ops.load("missing", [tmp_path / "missing.cc"])
    with pytest.raises(UserError, match="letters, digits"):
        ops.load("../up", library.sources)


def test_with_no_compiler_only_what_needs_an_op_fails(toy, tmp_path):
    environment = {**os.environ, "CXX": "", "T2T_OPS_CACHE": str(tmp_path / "cache")}
    environment.pop("T2T_OPS_TWINS", None)

    def train(model):
        flags = (
            f"--model={model}",
            f"--hparams_set={model}_tiny",
            f"--output_dir={tmp_path / model}",
        )
        arguments = command(
            "trainer", *toy.flags[:2], *flags, "--train_steps=2", "--local_eval_frequency=0"
        )
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    with_twin, without = train("lstm_seq2seq"), train("transformer_ctc")
    assert with_twin.returncode == 0 and "Plain TensorFlow stands in" in with_twin.stderr
    assert without.returncode == 1 and "apt install g++" in without.stderr.splitlines()[-1]


def test_the_command(cli, tmp_path, monkeypatch):
    assert "build or info" in cli.fails("ops")
    built = cli("ops", "build").out
    assert all(
        f"\n{name}: built for CPU" in built for name in ("automata", "ctc", "edit_distance", "lstm")
    )
    assert cli("ops", "info").out == built
    monkeypatch.setenv("T2T_OPS_CACHE", str(tmp_path))
    assert "ctc: not built" in cli("ops", "info").lines


def test_the_example_op_has_its_gradient_and_trains(cli, toy, tmp_path):
    usr = f"--t2t_usr_dir={ROOT / 'examples/my_op'}"
    assert "my_softsign: built for CPU" in cli("ops", "build", usr).out
    import_usr_dir(ROOT / "examples/my_op")
    softsign, x = sys.modules["my_op"].softsign, normal(3, 5)
    np.testing.assert_allclose(softsign(tf.constant(x)), tf.nn.softsign(x), rtol=1e-6)
    np.testing.assert_allclose(gradients(softsign, x), gradients(tf.nn.softsign, x), rtol=1e-6)
    flags = "--model=softsign_transformer", "--train_steps=40", "--log_step_count_steps=20"
    cli("trainer", *toy.flags, usr, *flags, "--local_eval_frequency=0", f"--output_dir={tmp_path}")
    first, second = metrics_of(tmp_path, "train")
    assert second["loss"] < first["loss"]
