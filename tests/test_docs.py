"""Runs what the docs show. Only depth, and the length of training and decoding, are cut."""

import inspect
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import soundfile
from PIL import Image

import t2t
from t2t import registry
from t2t.search.options import DecodeOptions
from tests import helpers
from tests.compat import old_files
from tests.helpers import ROOT
from tests.pretrained.checkpoints import TINY
from tests.promises import surface

# Later pages use the runs that these two make.
FIRST = [ROOT / "README.md", ROOT / "docs/training.md"]
PAGES = [*FIRST, *sorted(set(ROOT.glob("docs/*.md")) - set(FIRST))]
STAND_INS = {
    "google/flan-t5-small": "flan",
    "google-t5/t5-small": "bart",  # The tiny T5 lacks letters of the pairs.
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "sentence-transformers/all-MiniLM-L6-v2": "xlm_roberta",
    "distilbert/distilbert-base-uncased": "distilbert",
    "openai/whisper-base": "../tiny_speech/whisper",
}
OTHER_TABLES = registry.BOTTLENECKS, registry.METRICS, registry.RANGES
SHORTER = {"trainer": ["--train_steps=2", "--local_eval_frequency=0"]}
SHORTER |= {name: ["--decode_hparams=max_length=3"] for name in ("eval", "decoder", "exporter")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the docs suppose a user to have. Later pages use the README's data and run."""
    folder, pairs = tmp_path_factory.mktemp("docs"), helpers.toy_pairs(60)
    helpers.write_tsv(folder / "pairs.tsv", pairs)
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    files = {"train.en": sides[0], "train.de": sides[1], "scored.tsv": ["red\trot"]}
    files["labelled.csv"] = ["text,label", *(f"{each},{len(each) % 2}" for each in sides[0])]
    files["topics.csv"] = ["text,label", *(f"{x},{x.replace(' ', ';')}" for x in sides[0])]
    files["names.conll"] = ["Ann B-PER\nwent O\n", "Rome B-LOC\n"] * 4
    files["recordings.tsv"] = ["path\ttranscript", *["hello.wav\tred"] * 3]
    files["transcribed.tsv"] = ["hello.wav\tred"]
    soundfile.write(folder / "hello.wav", helpers.tones(["red"]), 8000)
    for label in "cat", "dog":
        (folder / "photos" / label).mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(folder / "photos" / label / "1.png")
    for name, lines in (files | {"new.txt": sides[0][:2], "reference.txt": sides[1][:2]}).items():
        (folder / name).write_text("\n".join(lines), "utf-8")
    old_files.write_model(
        folder / "old/model", old_files.old_weights([("shared", len(old_files.SUBTOKENS))])
    )
    old_files.write_subwords(folder / "old/data/vocab.colours.64.subwords")
    examples = [{"inputs": old_files.ids_of(a), "targets": old_files.ids_of(b)} for a, b in pairs]
    old_files.write_shard(folder / "old/data/colours-train-00000-of-00001", examples)
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "rot"}]
    (folder / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 9)
    for name, tiny in STAND_INS.items():  # A folder wins over the hub's model of that name.
        shutil.copytree(TINY / tiny, folder / name)
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


def run_line(cli, line):
    words, stdin = shlex.split(line, comments=True), b""
    if words[0] == "echo":
        stdin, words = words[1].encode(), words[3:]
    name = words[0].removeprefix("t2t-").replace("-", "_")
    evaluates = (
        ["--local_eval_frequency=2", *SHORTER["eval"]] if "--output_dir=first" in words else []
    )
    is_deep = name == "trainer" and not re.search("resnet|examples/|latent|pretrained", line)
    cli(
        name,
        *words[1:],
        *["--hparams=num_hidden_layers=1"] * is_deep,
        *SHORTER.get(name, []) * (not re.search("huggingface|--translation", line)),
        *(evaluates if name == "trainer" else []),
        stdin=stdin,
    )


def test_the_code_blocks_run(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    train, short = t2t.train, {"train_steps": 2, "local_eval_frequency": 0}
    monkeypatch.setattr(t2t, "train", lambda *given, **flags: train(*given, **flags | short))
    blocks = [
        x
        for page in PAGES
        for x in re.findall(r"```(bash|python|gin)\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    assert {language for language, _ in blocks} == {"bash", "python", "gin"}
    for language, code in blocks:
        if language == "python":
            exec(code, {"__name__": "docs"})
        elif language == "gin":
            (folder / "docs.gin").write_text(code)
            out = cli("trainer", "--gin_file=docs.gin", "--data_dir=data", "--dry_run").out
            assert "layer_2" in out
        else:
            for line in re.sub(r"\\?\n +", " ", code).splitlines():
                run_line(cli, line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_every_hparam_and_registered_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = set(DecodeOptions.create().values())
    for table in registry.PROBLEMS, registry.MODELS, registry.HPARAMS, *OTHER_TABLES:
        for name, entry in table.entries().items():
            if registry.is_built_in(entry):
                names |= {name, *(entry().values() if table is registry.HPARAMS else [])}
    assert [name for name in sorted(names) if not re.search(rf"[`=]{name}\b", text)] == []


def undocumented_arguments():
    for module in surface.public_modules():
        for key in module.__all__:
            value = getattr(module, key)
            own = vars(value).items() if inspect.isclass(value) else ()
            methods = ((k, getattr(value, k)) for k, _ in own if k[0] != "_" or k == "__call__")
            told = [(f"{key}.{k}", x) for k, x in methods if inspect.isroutine(x) and x.__doc__]
            for name, each in [(key, value), *told]:
                is_ours = callable(each) and getattr(each, "__module__", "").startswith("t2t")
                if is_ours and not (inspect.isclass(each) and issubclass(each, Exception)):
                    text = "\n".join(
                        inspect.getdoc(x) or "" for x in getattr(each, "__mro__", [each])
                    )
                    arguments = set(inspect.signature(each).parameters) - {"self"}
                    if lacking := [
                        x for x in arguments if not re.search(rf"^ +\**{x}:", text, re.M)
                    ]:
                        yield f"{module.__name__}.{name}: {' '.join(sorted(lacking))}"


def test_public_functions_and_classes_list_their_arguments():
    assert list(undocumented_arguments()) == []


def test_the_site_builds_strictly_and_its_generated_pages_are_current(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", f"--site-dir={tmp_path}"]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "block_options" in (tmp_path / "api/index.html").read_text("utf-8")
    for name, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run python docs/generate.py."
