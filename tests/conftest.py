import dataclasses
import functools
import http.server
import importlib
import io
import os
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import hypothesis
import pytest

from t2t import runtime, storage

os.environ["NO_GCE_CHECK"] = "true"  # Keeps tensorflow-datasets off the network.
_CACHE = tempfile.TemporaryDirectory()  # For downloads. Ops and public models stay put.
os.environ.setdefault("T2T_OPS_CACHE", str(storage.cache_dir() / "ops"))
os.environ.setdefault("HF_HOME", str(storage.cache_dir().with_name("huggingface")))
os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["T2T_GRAPH_CACHE"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:  # A worker's spinning threads would slow the other one.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
_QUICK = (
    "backend_optimization_level=0",
    "llvm_disable_expensive_passes",
    "cpu_use_fusion_emitters=false",
)
os.environ.setdefault(
    "XLA_FLAGS", " ".join(f"--xla_{x}" for x in _QUICK)
)  # They spare LLVM's work.
runtime.tune_for_command()
runtime.import_tensorflow()
# Devices are fixed once TensorFlow has run an op, and some tests need several.
_config = importlib.import_module("tensorflow").config
_config.set_logical_device_configuration(
    _config.list_physical_devices("CPU")[0], [_config.LogicalDeviceConfiguration()] * 4
)
# TensorFlow notes the Python stack of each op that it traces, and under pytest those are deep.
_stacks = importlib.import_module("tensorflow.python.util.tf_stack")
_stacks.extract_stack = lambda stacklevel=1, one=_stacks.extract_stack(): one  # noqa: B008

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    from t2t.ops import toolchain

    # The longest files go first, so that both workers end together.
    items.sort(key=lambda item: not re.search("every_model|on_devices|test_docs", item.nodeid))
    for item in items if toolchain.find_cxx() is None else []:
        if re.search(
            r"tests/ops/|test_with_ops|_ctc|speech|topolog|transducer|an4|bridge|fsdd|code_blocks",
            item.nodeid,
        ):
            item.add_marker(pytest.mark.skip(reason="needs a C++ compiler"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and known answers, which is not part of the project."""
    named = os.environ.get("T2T_TEST_DATA")
    path = Path(named) if named else Path(__file__).parents[2] / "shared"
    if not (path / "t2t1").is_dir():
        if named:
            pytest.fail(f"T2T_TEST_DATA={named} does not hold the test data.")
        pytest.skip("needs the real data sets; set T2T_TEST_DATA")
    return path.absolute()


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.out == "" or self.out.endswith("\n")
        return self.out.split("\n")[:-1]


class Commands:
    """Runs a command's `main` in this process, which saves importing TensorFlow each time."""

    def attempt(self, name, *flags, stdin=b""):
        main = importlib.import_module(f"t2t.bin.t2t_{name}").main
        streams = [io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8")]
        streams += [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
        before = sys.stdin, sys.stdout, sys.stderr
        sys.stdin, sys.stdout, sys.stderr = streams
        try:
            status = main([str(flag) for flag in flags])
        finally:
            sys.stdin, sys.stdout, sys.stderr = before
        return Result(status, *(stream.buffer.getvalue().decode() for stream in streams[1:]))

    def __call__(self, name, *flags, **options):
        result = self.attempt(name, *flags, **options)
        assert result.status == 0, result.err
        return result

    def fails(self, name, *flags, **options):
        """Returns the one-line message of a refusal."""
        result = self.attempt(name, *flags, **options)
        assert result.status == 1, result.err
        message = result.err.splitlines()[-1]
        assert message.startswith(f"t2t-{name.replace('_', '-')}: ")
        return message


@pytest.fixture(scope="session")
def cli():
    return Commands()


@pytest.fixture(scope="session")
def toy(cli, tmp_path_factory):
    """Generated data for a toy translation, and the flags that train a tiny model on it."""
    from tests import helpers

    folder = tmp_path_factory.mktemp("toy")
    bindings = ["--gin_param=Text2TextFiles.vocab_type='tokens'"]
    for split, count in ("train", 1500), ("dev", 40), ("test", 25):
        path = helpers.write_tsv(folder / f"{split}.tsv", helpers.toy_pairs(count, split))
        bindings.append(f"--gin_param=Text2TextFiles.{split}='{path}'")
    data = ["--problem=text2text_files", f"--data_dir={folder / 'data'}"]
    cli("datagen", *data, *bindings)
    return helpers.Toy(folder, [*data, f"--hparams={helpers.TINY}"])


@pytest.fixture(scope="session")
def trained(cli, toy):
    """A run that has mostly learned the toy translation. Tests must not change it."""
    run = toy.folder / "run"
    flags = ["--train_steps=300", "--local_eval_frequency=150", "--save_checkpoints_steps=100"]
    cli("trainer", *toy.flags, *flags, f"--output_dir={run}")
    return run


@pytest.fixture(scope="session")
def g2p(cli, tmp_path_factory):
    """The flag of the demo's data."""
    flag = f"--data_dir={tmp_path_factory.mktemp('g2p')}"
    cli("datagen", "--problem=g2p_cmudict", flag)
    return flag


@pytest.fixture(scope="session")
def imported(cli, tmp_path_factory):
    """Gives the run of a tiny public checkpoint, by its name. Tests must not change it."""

    @functools.cache
    def run(name):
        path = tmp_path_factory.mktemp(name)
        source = next(Path(__file__).parent.glob(f"pretrained/tiny*/{name}"))
        cli("import", f"--pretrained={source}", f"--output_dir={path}")
        return path

    return run


@pytest.fixture
def run_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "copy"))


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    paths = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(paths):
        (pytest.fail if os.environ.get("T2T_TEST_NEEDS_BROWSER") else pytest.skip)("needs Chromium")
    options = webdriver.ChromeOptions()
    options.binary_location = paths[0]
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    arguments = ["--headless", "--no-first-run", "--no-proxy-server", f"--user-data-dir={tmp_path}"]
    arguments += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    arguments += [f"--disable-{each}" for each in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    arguments += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    for argument in arguments:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(paths[1])) as driver:
        yield driver


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/missing":
            return self.send_error(404)
        start, body = 0, self.server.body
        if self.path == "/parts":
            start = int(self.headers.get("Range", "=0-").partition("=")[2][:-1])
            self.server.starts.append(start)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[start : start + 500] if self.path in ("/short", "/parts") else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves its `body` on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.starts = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
