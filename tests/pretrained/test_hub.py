"""Downloads, from a stand-in for the hub on loopback."""

import functools
import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest

from tests import helpers
from tests.pretrained.checkpoints import TINY

COMMIT = "1a2b" * 10
ERRORS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound"), "closed": (403, "")}


class Hub(http.server.BaseHTTPRequestHandler):
    """Each repository is the tiny BERT, with the fault that its name says."""

    def do_GET(self):
        _, _, name, _, revision, file = self.path.split("/", 5)
        self.server.requests.append((revision, file))
        status, code = ERRORS.get(name, (200, ""))
        if revision not in ("main", "v1", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif status == 200 and name == "flaky" and file != "config.json":
            status = 400
        elif status == 200 and (
            not (TINY / "bert" / file).is_file() or (name, file) == ("pickled", "model.safetensors")
        ):
            status, code = 404, "EntryNotFound"
        body = (TINY / "bert" / file).read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": code, "Content-Length": len(body)}
        for key, value in (headers | {"ETag": hashlib.sha256(body).hexdigest()}).items():
            self.send_header(key, str(value))
        self.end_headers()
        is_cut = name == "cut" and file == "model.safetensors" and self.server.cuts
        self.wfile.write(b"" if self.command == "HEAD" or is_cut else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda seconds: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.cuts = [], True
        own = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "hub"}
        fetch = functools.partial(huggingface_hub.hf_hub_download, token=False, **own)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "lab/gated is gated. Accept its terms"),
        ("missing", "the hub has no such model for you"),
        ("closed", "the hub has no such model for you"),
        ("bert@v9", "lab/bert has no revision v9"),
        ("pickled", "has no model.safetensors. Weights in a .bin file are a pickle"),
        ("flaky", "special_tokens_map.json of lab/flaky"),  # It is not taken for absent.
    ],
)
def test_each_failure_has_its_message(cli, hub, tmp_path, name, message):
    run = tmp_path / "run"
    assert message in cli.fails("import", f"--pretrained=lab/{name}", f"--output_dir={run}")
    assert not run.exists() and not any(file.endswith(".bin") for _, file in hub.requests)


def test_a_cut_download_says_so_and_the_next_try_ends_it(cli, hub, tmp_path, imported):
    flags = "--pretrained=lab/cut", f"--output_dir={tmp_path / 'run'}"
    assert "download of model.safetensors of lab/cut did not finish" in cli.fails("import", *flags)
    hub.cuts = False
    cli("import", *flags)
    helpers.assert_identical(*map(helpers.arrays_of, (tmp_path / "run", imported("bert"))))


def test_a_revision_is_resolved_once_and_a_run_then_needs_no_hub(cli, hub, tmp_path, monkeypatch):
    table, run = tmp_path / "a.csv", tmp_path / "run"
    table.write_text("text,label\n" + "the boat,yes\nold tea,no\n" * 5)
    flags = ["--pretrained=lab/bert@v1", f"--gin_param=Text2ClassFiles.train='{table}'"]
    flags += ["--generate_data", "--local_eval_frequency=0", f"--output_dir={run}"]
    cli("trainer", *flags, "--train_steps=1")
    assert {file for revision, file in hub.requests if revision != COMMIT} == {"config.json"}
    hub.requests.clear()
    cli("trainer", *flags, "--train_steps=2")
    assert cli("decoder", f"--output_dir={run}", stdin=b"tea").lines[0] in ("no", "yes", "maybe")
    recorded = json.loads((run / "run.json").read_bytes())["pretrained"]
    assert recorded == {"name": "lab/bert", "revision": COMMIT}
    assert f"'lab/bert@{COMMIT}'" in (run / "config.gin").read_text()
    assert "did not start from lab/other" in cli.fails("trainer", *flags, "--pretrained=lab/other")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cli("import", flags[0], f"--output_dir={tmp_path / 'saved'}")
    message = cli.fails("import", "--pretrained=lab/new", f"--output_dir={tmp_path / 'new'}")
    assert "has not been downloaded" in message and not hub.requests
