"""Data sets of the Hugging Face hub, from folders and from a stand-in on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import threading
import urllib.parse

import pytest

from t2t.data_generators.reading.corpus import Corpus
from tests import helpers

PAIRS = helpers.toy_pairs(30)
COMMIT = "a" * 40
FILES = {
    "README.md": b"---\nconfigs:\n- config_name: en-de\n  data_files:\n  - split: train\n"
    b"    path: train.jsonl\n---\n",
    "train.jsonl": "".join(
        json.dumps({"translation": {"en": a, "de": b}}) + "\n" for a, b in PAIRS
    ).encode(),
}
SAVE = """
import datasets, sys
texts = ["red blue", "green", "grey red", "blue"] * 3
kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
kinds |= {"tokens": datasets.List(datasets.Value("string")), "raw": datasets.Value("binary")}
kinds |= {"ner_tags": datasets.List(datasets.ClassLabel(names=["O", "B-WARM"]))}
rows = [
    {"text": x, "label": int("red" in x), "tokens": x.split(), "raw": b"\\xff"}
    | {"ner_tags": [int(word == "red") for word in x.split()]}
    for x in texts
]
data = datasets.Dataset.from_list(rows, datasets.Features(kinds))
datasets.DatasetDict(train=data).save_to_disk(sys.argv[1])
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """It has one data set, and is the proxy too, so that no request leaves this machine."""

    def answer(self, has_body):
        path, body, headers = urllib.parse.urlsplit(self.path).path, None, {}
        listed = [
            {"type": "file", "path": k, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
            for k, x in FILES.items()
        ]
        if path.startswith("/datasets/us/colours/resolve/") and (
            body := FILES.get(path.split("/")[-1])
        ):
            headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        elif path.startswith("/api/datasets/us/colours/paths-info/"):
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([each for each in listed if each["path"] in asked]).encode()
        elif path in (f"/api/datasets/us/colours/tree/{each}" for each in ("main", COMMIT)):
            body = json.dumps(listed).encode()
        elif path.startswith("/api/datasets/us/colours") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "us/colours", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        code = "EntryNotFound" if "us/colours" in path else "RepoNotFound"
        headers |= {"Content-Length": len(body or b"")} | (
            {"X-Error-Code": code} if body is None else {}
        )
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body or b"") * has_body)

    def do_GET(self):
        self.answer(True)

    def do_HEAD(self):
        self.answer(False)

    do_POST = do_GET

    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def environment(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url, server.strays = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        own = {
            k: x for k, x in os.environ.items() if not (k.startswith("HF_") or "proxy" in k.lower())
        }
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}
        yield own | proxies | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub")}
        server.shutdown()
        assert server.strays == []


def generate_all(environment, folder, jobs, before=""):
    """In one process of its own, since the libraries read their settings as they are imported."""
    program = f"{before}\nfrom t2t.bin.t2t_datagen import main\nprint([main(x) for x in {jobs}])"
    command = [*helpers.command("")[:1], "-c", program, "saved"]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def flags(data_dir, owner, **options):
    bindings = (f"--gin_param={owner}.{name}={value!r}" for name, value in options.items())
    return [f"--data_dir={data_dir}", *bindings]


def stored(folder, problem):
    features = Corpus(folder, problem).features
    sides = [name for name in ("inputs", "targets") if name in features]
    records = helpers.read_records(folder, "train")
    return {tuple(features[x].vocabulary.decode(record[x]) for x in sides) for record in records}


def test_a_data_set_by_name_or_folder_is_a_source_of_any_text_problem(environment, tmp_path):
    named, saved = "hf:us/colours:en-de:train[:20]", "hf:saved:train"
    columns = "translation.en", "translation.de"
    jobs = [
        flags(
            "pairs", "Text2TextFiles", train=named, dev="hf:us/colours:en-de:train", columns=columns
        ),
        flags("classes", "Text2ClassFiles", train=saved, dev=saved),
        flags("tags", "Text2TagsFiles", train=saved, dev=saved, vocab_type="tokens"),
        flags("plain", "Text2SelfFiles", train=saved, dev=saved, packed_length=None),
        ["--data_dir=classes"],
        *(
            flags("no", "Text2TextFiles", train=x)
            for x in ("hf:us/none:train", "hf:saved:test", "hf:x")
        ),
    ]
    statuses, log = generate_all(environment, tmp_path, jobs, SAVE)
    assert statuses == [0, 0, 0, 0, 0, 1, 1, 1], log
    assert stored(tmp_path / "pairs", "text2text_files") == set(PAIRS[:20])
    labels = {("red blue", "yes"), ("green", "no"), ("grey red", "yes"), ("blue", "no")}
    assert stored(tmp_path / "classes", "text2class_files") == labels
    assert stored(tmp_path / "plain", "text2self_files") == {(text,) for text, _ in labels}
    assert ("grey red", "O B-WARM B-WARM") in stored(tmp_path / "tags", "text2tags_files")
    for words in (
        "is up to date",
        "Cannot load hf:us/none:train",
        "these splits: train",
        "Write a data set as",
    ):
        assert words in log
