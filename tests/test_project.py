"""The shape of the project: import order, light imports, and the installed wheel."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.helpers import ROOT, SIZES

FLOORS = [
    {"registry", "hparams", "dims", "errors", "ops", "logs", "runtime", "storage", "bridge"}
    | {"_version", "gpus", "graph_cache", "ranges"},
    {"features", "metrics", "state", "distribute"},
    {"backend"},
    {"layers", "data_generators", "search"},
    {"models"},
    {"speech"},
    {"training"},
    {"pretrained"},
    {"experiment"},
    {"inference", "compat"},
    {"studies"},
    {"bin", "__init__"},
]
COMMANDS = ["avg_all", "bleu", "datagen", "decoder", "eval", "exporter", "import", "launch", "ops"]
COMMANDS += ["compare", "server", "sweep", "trainer"]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            if name.startswith("t2t."):
                yield name.split(".")[1].replace("__version__", "__init__")


def test_modules_import_only_their_own_package_and_lower_floors():
    floor = {part: level for level, parts in enumerate(FLOORS) for part in parts}
    for path in (ROOT / "t2t").rglob("*.py"):
        own = path.relative_to(ROOT / "t2t").parts[0].removesuffix(".py")
        # The loose modules of a floor are all in one package, t2t itself.
        is_loose = floor[own] in (0, 1, len(FLOORS) - 1)
        for part in imported_parts(path):
            allowed = (
                floor[part] < floor[own] or part == own or (is_loose and floor[part] == floor[own])
            )
            assert allowed, f"{path} imports t2t.{part}"


def test_no_layer_model_or_search_asks_where_it_runs():
    asking = re.compile(
        r"is_mesh|fused\.kernels|kernels_unless_twin|has_gpu|chosen\(|Kernels|OnMesh"
    )
    paths = [x for part in ("layers", "models", "search") for x in ROOT.glob(f"t2t/{part}/*.py")]
    assert paths and [path.name for path in paths if asking.search(path.read_text())] == []
    assert asking.search((ROOT / "t2t/backend/__init__.py").read_text())


def test_import_help_and_flag_errors_do_not_import_tensorflow():
    program = f"""
import importlib, sys, t2t
from t2t import registry
for name in {COMMANDS}:
    main = importlib.import_module("t2t.bin.t2t_" + name).main
    assert [main([flag]) for flag in ("--help", "--version", "--no_such_flag")] == [0, 0, 1]
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--train_steps=250000" in done.stdout


@pytest.fixture
def wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "t2t", source / "t2t", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "-w", tmp_path, source], check=True, capture_output=True)
    return next(tmp_path.glob("*.whl"))


def test_the_wheel_runs_the_demo_recipe_outside_the_checkout(wheel, tmp_path):
    kernels = {str(path.relative_to(ROOT)) for path in ROOT.glob("t2t/ops/kernels/*/*")}
    assert {
        *kernels,
        "t2t/data_generators/corpora/cmudict/NOTICE",
        "t2t/inference/serving/page.html",
    } <= set(zipfile.ZipFile(wheel).namelist())
    target = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", target]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    assert len(list(target.glob("bin/t2t-*"))) == len(COMMANDS)

    def run(script, *flags, **options):
        # Without `site`, an editable install of the checkout cannot be found.
        environment = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
        environment = os.environ | environment
        arguments = [sys.executable, "-S", target / "bin" / script, "--output_dir=run", *flags]
        done = subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done

    quiet = "--verbosity=warning", "--local_eval_frequency=0"
    training = run(
        "t2t-trainer", "--gin_file=g2p_demo", "--train_steps=2", f"--hparams={SIZES}", *quiet
    )
    assert (training.stdout, training.stderr) == ("", "")  # No start-up noise from TensorFlow.
    assert (
        run("t2t-decoder", "--decode_hparams=max_length=3", input="a\nb\n").stdout.count("\n") == 2
    )
