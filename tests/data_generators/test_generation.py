import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from t2t import storage
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.vocabularies import ByteVocabulary
from tests.helpers import command, files_flags, read_records, toy_pairs, user_dir, write_tsv

PAIRS = toy_pairs(120)
MANIFEST = "data/text2text_files.manifest.json"


def texts(records):
    """Undoes the byte vocabulary."""
    return sorted(
        tuple(bytes(i - 2 for i in record[name][:-1]).decode() for name in ("inputs", "targets"))
        for record in records
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_shards_hold_every_pair_once_shuffled_and_ending_in_eos(cli, tmp_path):
    cli("datagen", *files_flags(tmp_path, PAIRS, vocab_type="bytes"))
    train, dev = (read_records(tmp_path / "data", split) for split in ("train", "dev"))
    assert texts(train + dev) == sorted(PAIRS)
    assert dev and not set(texts(dev)) & set(texts(train))
    assert [texts([record])[0] for record in train[2:20]] != PAIRS[3:21]
    assert {record[name][-1] for record in train for name in ("inputs", "targets")} == {1}
    assert (tmp_path / "data/text2text_files-train-00000-of-00001").is_file()
    assert json.loads((tmp_path / MANIFEST).read_text())["format_version"] == 1


def test_parallel_files_give_the_same_shards_as_a_table(cli, tmp_path):
    cli("datagen", *files_flags(tmp_path, PAIRS))
    other = tmp_path / "other"
    other.mkdir()
    (other / "en").write_bytes("\r\n".join(a for a, _ in PAIRS).encode("utf-16"))
    (other / "de").write_bytes("".join(f"{b} \n" for _, b in PAIRS).encode("cp1252"))
    paths = str(other / "en"), str(other / "de")
    assert "Text2TextFiles.encoding" in cli.fails("datagen", *files_flags(other, train=paths))
    cli("datagen", *files_flags(other, train=paths, encoding="cp1252"))
    assert read_records(other / "data", "train") == read_records(tmp_path / "data", "train")


@pytest.mark.parametrize(
    "train",
    [
        ["a.tsv", "b.tsv"],
        "?.tsv",
        ("*.en", "*.de"),
        [("a.en", "a.de"), "b.tsv"],
        ["a.txt", "b.txt"],
        [("a.en", "a.de"), ("en.csv", "de.csv")],
    ],
    ids=str,
)
def test_a_split_is_a_list_or_a_pattern(cli, tmp_path, monkeypatch, train):
    (folder := tmp_path / "odd [name]").mkdir()
    monkeypatch.chdir(folder)
    whole = [(f"source {n}", f"target {n}") for n in range(6)]
    for name, pairs in ("a", whole[:3]), ("b", whole[3:]):
        for ending in "tsv", "txt":
            Path(f"{name}.{ending}").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
        for language, lines in zip(["en", "de"], zip(*pairs, strict=True), strict=True):
            for path in f"{name}.{language}", f"{language}.csv":
                Path(path).write_text("\n".join(lines), "utf-8")
    cli("datagen", *files_flags(folder, train=train, dev=("en.csv", "de.csv"), vocab_type="bytes"))
    found = [texts(read_records(folder / "data", split)) for split in ("train", "dev")]
    assert found == [whole, whole[3:]]
    write_tsv(Path("c.tsv"), PAIRS)
    stale = cli.attempt("datagen", *files_flags(folder), "--describe").err
    assert ("c.tsv is new" in stale) == (train == "?.tsv")


def test_json_strings_keep_their_indentation_and_so_does_decoding(cli, tmp_path):
    pairs = [(f"  x{n}", f"    y = {n}\n    return y") for n in range(4)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    cli("datagen", *files_flags(tmp_path, train=str(path), dev=str(path), vocab_type="bytes"))
    assert texts(read_records(tmp_path / "data", "train")) == pairs
    features = Corpus(tmp_path / "data", "text2text_files").features
    assert [features[x].whitespace for x in features] == [("margins",), ("line_breaks", "margins")]
    assert features["inputs"].trimmed("  x") == "  x"


def test_a_huge_line_is_not_tokenized(cli, tmp_path, monkeypatch):
    sizes, plain = [], ByteVocabulary.encode
    monkeypatch.setattr(ByteVocabulary, "encode", lambda v, x: sizes.append(len(x)) or plain(v, x))
    pairs = [*PAIRS, ("a " * 600_000, "b")]
    assert (
        "skipped 1 sample" in cli("datagen", *files_flags(tmp_path, pairs, vocab_type="bytes")).err
    )
    assert max(sizes) < 100


def test_empty_and_overlong_pairs_are_counted(cli, tmp_path):
    pairs = [*PAIRS[:5], ("", "x"), ("x", " "), ("x", "y" * 70_000)]
    dev = str(write_tsv(tmp_path / "dev.tsv", PAIRS[5:7]))
    err = cli("datagen", *files_flags(tmp_path, pairs, vocab_type="bytes", dev=dev)).err
    assert "skipped 2 sample(s) with an empty side" in err
    assert "skipped 1 sample(s) longer than 65536" in err
    out = cli("datagen", *files_flags(tmp_path), "--describe").out
    assert "train: 5 examples" in out and "2 skipped as empty, 1 skipped as too long" in out
    assert "bytes vocabulary of 258" in out and "example 3 targets: '" in out


def test_data_is_kept_until_a_source_or_an_option_changes(cli, tmp_path):
    flags = files_flags(tmp_path, PAIRS, vocab_type="tokens")
    train = "trainer", *files_flags(tmp_path), "--dry_run", f"--output_dir={tmp_path / 'run'}"
    cli("datagen", *flags)
    write_tsv(tmp_path / "train.tsv", PAIRS)
    assert "is up to date" in cli("datagen", *flags).err

    # The same size and modification time, but other contents.
    before = (tmp_path / "train.tsv").stat()
    write_tsv(tmp_path / "train.tsv", PAIRS[::-1])
    os.utime(tmp_path / "train.tsv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "train.tsv has changed" in cli.fails(*train)
    assert "the source files have changed" in cli("datagen", *files_flags(tmp_path)).err
    assert (tmp_path / "data/vocab.text2text_files.inputs.tokens.json").is_file()

    other = "--gin_param=Text2TextFiles.vocab_type='bytes'"
    assert "vocab_type was 'tokens' and is now 'bytes'" in cli.fails(*train, other)
    assert "vocab_type was 'tokens'" in cli("datagen", *flags, other).err
    assert [path.suffix for path in tmp_path.glob("data/vocab*")] == [".bytes"]


def test_a_vocabulary_file_is_a_source(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = files_flags(tmp_path, PAIRS, vocab_file="my.tokens.json")
    for tokens in '["red"]', '["red", "rot"]':
        (tmp_path / "my.tokens.json").write_text(tokens)
        err = cli("datagen", *flags).err
    assert "source files have changed" in err and "vocabulary of 5" in err
    assert f"{tmp_path}/my.tokens.json" in cli("datagen", *flags, "--describe").out


def test_a_failed_generation_keeps_the_old_data(cli, tmp_path):
    cli("datagen", *files_flags(tmp_path, PAIRS))
    before = contents(tmp_path / "data")
    (tmp_path / "bad.tsv").write_text("a b\tc d\nno tab\n")
    message = cli.fails("datagen", *files_flags(tmp_path, PAIRS, test=str(tmp_path / "bad.tsv")))
    assert "bad.tsv, line 2" in message
    assert contents(tmp_path / "data") == before


@pytest.mark.parametrize("damage", ["no manifest", "short shard", "no shard", "changed vocabulary"])
def test_damaged_data_is_refused_and_a_rerun_mends_it(cli, tmp_path, damage):
    flags = files_flags(tmp_path, PAIRS)
    cli("datagen", *flags)
    whole, shard = contents(tmp_path / "data"), next(tmp_path.glob("data/*-train-*"))
    action, message = {
        "no manifest": ((tmp_path / MANIFEST).unlink, "did not finish"),
        "short shard": (lambda: os.truncate(shard, 100), "missing or damaged"),
        "no shard": (shard.unlink, "missing or damaged"),
        "changed vocabulary": (
            lambda: os.truncate(next(tmp_path.glob("data/vocab*")), 9),
            "changed",
        ),
    }[damage]
    action()
    assert message in cli.fails("trainer", *flags, f"--output_dir={tmp_path / 'run'}")
    cli("datagen", *flags)
    assert contents(tmp_path / "data") == whole


def test_a_killed_generation_is_refused_and_mended(cli, tmp_path):
    usr = user_dir(
        tmp_path,
        """
        import os, signal

        @registry.register_problem
        class KilledMidway(text_problems.Text2TextProblem):
            is_generate_per_split = True

            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                if dataset_split == DatasetSplit.EVAL and os.environ.get("DIE"):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield {"inputs": "a", "targets": "b"}
        """,
    )
    flags = usr, "--problem=killed_midway", f"--data_dir={tmp_path / 'data'}"
    killed = subprocess.run(command("datagen", *flags), env={**os.environ, "DIE": "1"})
    assert killed.returncode == -signal.SIGKILL
    assert "has no data" in cli.fails("trainer", *flags, f"--output_dir={tmp_path / 'run'}")
    cli("datagen", *flags)
    assert len(read_records(tmp_path / "data", "dev")) == 1
    assert not list(tmp_path.glob("data/.*partial"))


@pytest.mark.parametrize("moves", range(8))
def test_a_kill_at_any_step_of_the_swap_leaves_whole_data(cli, tmp_path, monkeypatch, moves):
    cli("datagen", *files_flags(tmp_path, PAIRS[:50], vocab_type="tokens"))
    flags, plain, left = files_flags(tmp_path, PAIRS, vocab_type="bytes"), Path.replace, [moves]

    def replace(path, target):
        left[0] -= 1
        if left[0] == -1:  # What is on the disk now is what a kill would leave.
            shutil.copytree(tmp_path / "data", tmp_path / "killed")
        return plain(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    cli("datagen", *flags)
    killed = tmp_path / ("killed" if left[0] < 0 else "data")
    corpus = Corpus(killed, "text2text_files")
    corpus.check_shards(by_hash=True)
    examples = len(read_records(killed, "train") + read_records(killed, "dev"))
    assert (corpus.features["inputs"].vocabulary.kind, examples) in [("tokens", 50), ("bytes", 120)]
    assert len(list(killed.glob("vocab*"))) == 1


def test_a_second_generation_is_refused(cli, tmp_path):
    (tmp_path / "data").mkdir()
    with storage.locked(tmp_path / "data/.text2text_files.lock", ""):
        assert "Another process" in cli.fails("datagen", *files_flags(tmp_path, PAIRS))


def test_data_of_a_later_format_is_left_alone(cli, tmp_path):
    flags = files_flags(tmp_path, PAIRS)
    cli("datagen", *flags)
    (tmp_path / MANIFEST).write_text('{"format_version": 2}')
    assert "format version 2" in cli.fails("datagen", *flags)


def test_data_opens_after_a_move_and_without_its_sources(cli, tmp_path):
    cli("datagen", *files_flags(tmp_path, PAIRS))
    (tmp_path / "train.tsv").unlink()
    moved = Path(shutil.move(tmp_path / "data", tmp_path / "new [place]" / "data"))
    count = len(read_records(moved, "train"))
    assert f"train: {count} ex" in cli("datagen", *files_flags(moved.parent), "--describe").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Text2TextFiles.train = "),
        ({"train": "/no/such.tsv"}, "/no/such.tsv does not exist"),
        ({"train": [("a", "b", "c")]}, "two parallel files"),
        ({"pairs": []}, "no training text"),
        ({"pairs": [("\u2585 \u2585", "\u2585")] * 3}, "SentencePiece cannot learn"),
        ({"pairs": [], "vocab_type": "bytes"}, "no training examples"),
        ({"pairs": PAIRS, "vocab_type": "subword"}, "Did you mean subwords"),
        ({"pairs": PAIRS, "vocab_typ": "tokens"}, "Did you mean vocab_type"),
        ({"pairs": PAIRS, "approx_vocab_size": "8k"}, "must be of type int"),
        ({"pairs": PAIRS, "quoted": "False"}, "must be of type bool | None"),
        ({"pairs": PAIRS, "approx_vocab_size": 10**10}, "from 4 to 2**24"),
        ({"pairs": PAIRS, "tokenize": "moses"}, "Unknown BLEU tokenizer"),
        ({"pairs": PAIRS, "vocab_file": __file__}, "must end in one of"),
    ],
)
def test_bad_options(cli, tmp_path, options, message):
    assert message in cli.fails("datagen", *files_flags(tmp_path, **options))
