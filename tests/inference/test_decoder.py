import dataclasses
import math
import re
import subprocess

import numpy as np
import pytest

import t2t
from t2t import UserError, storage
from t2t.data_generators.vocabularies import ByteVocabulary, CharacterVocabulary, TokenVocabulary
from t2t.inference import decoding_files
from t2t.inference.input_reader import InputReader
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.search.options import DecodeOptions
from tests import helpers
from tests.helpers import CASES, command, toy_pairs

SOURCES, TARGETS = map(list, zip(*toy_pairs(12, "fresh"), strict=True))


@pytest.fixture(scope="module")
def model(trained):
    return t2t.load(trained)


@pytest.fixture
def decoder(cli, trained):
    def decoder(lines, *flags, **values):
        options = ",".join(f"{key}={value}" for key, value in values.items())
        text = "".join(f"{line}\n" for line in lines).encode()
        return cli(
            "decoder", f"--output_dir={trained}", f"--decode_hparams={options}", *flags, stdin=text
        )

    return decoder


def test_the_model_translates(model):
    assert sum(a == b for a, b in zip(model.decode(SOURCES), TARGETS, strict=True)) >= 7
    assert model.decode([]) == []


@pytest.mark.parametrize("count", [0, 1, 3, 4, 5, 12])
def test_one_line_out_for_each_line_in(model, decoder, monkeypatch, count):
    monkeypatch.setattr(decoding_files, "_WINDOW_BATCHES", 2)
    lines = [" " * (i // 6) if i % 5 == 2 else source for i, source in enumerate(SOURCES[:count])]
    expected = [model.decode([line], beam_size=1)[0] if line.strip() else "" for line in lines]
    assert decoder(lines, batch_size=4, beam_size=1).lines == expected


@pytest.mark.parametrize("search", [{"beam_size": 3}, {"temperature": 3.0, "top_k": 9, "seed": 0}])
def test_the_batch_size_changes_nothing(model, decoder, search):
    expected = model.decode(SOURCES, **search)
    assert decoder(SOURCES, batch_size=1, **search).lines == expected
    assert (model.decode(SOURCES, **search | {"seed": 1}) == expected) == ("beam_size" in search)


def test_samples_are_fresh_unless_seeded(model):
    assert model.decode(SOURCES, temperature=3.0) != model.decode(SOURCES, temperature=3.0)


def test_files_in_any_form_and_whole_or_not_at_all(cli, model, trained, tmp_path):
    source, output = tmp_path / "in", tmp_path / "new" / "out"
    flags = f"--output_dir={trained}", f"--decode_from_file={source}", f"--decode_to_file={output}"
    source.write_bytes("\r\n".join(SOURCES).encode("utf-16"))
    result = cli("decoder", *flags)
    expected = "".join(f"{line}\n" for line in model.decode(SOURCES)).encode()
    assert output.read_bytes() == expected and result.out == "" and "ckpt-300.npz" in result.err
    source.write_bytes("red\ngrün\n".encode("cp1252"))
    assert "line 2" in cli.fails("decoder", *flags, "--decode_hparams=batch_size=1")
    assert output.read_bytes() == expected and len(list(output.parent.iterdir())) == 1
    cli("decoder", *flags, "--encoding=cp1252")
    assert "would overwrite the input" in cli.fails("decoder", *flags, f"--decode_to_file={source}")
    assert "Cannot read" in cli.fails("decoder", *flags, "--decode_from_file=/no/such/file")


def test_line_breaks_and_tabs_that_the_model_emits_add_nothing(decoder, monkeypatch):
    monkeypatch.setattr(TokenVocabulary, "separator", "\n\t\r\u2028")
    assert len(decoder(["red blue green"] * 2).out.splitlines()) == 2
    [line] = decoder(["red blue green"], return_beams=True).out.splitlines()
    assert line.count("\t") == 3


def test_n_best_scores_equal_rescoring(model, decoder):
    fields = decoder(
        ["red blue"], beam_size=3, return_beams=True, write_beam_scores=True
    ).out.split("\t")
    texts, scores = fields[::2], [float(field) for field in fields[1::2]]
    assert len(set(texts)) == 3 and scores == sorted(scores, reverse=True)
    assert [text for text, _ in model.n_best(["red blue"], beam_size=3)[0]] == texts
    for text, score, total in zip(texts, scores, model.score(["red blue"] * 3, texts), strict=True):
        assert score == pytest.approx(total / ((6 + len(text.split())) / 6) ** 0.6, abs=1e-4)


def test_score_file(cli, model, trained, tmp_path):
    path = tmp_path / "pairs"
    path.write_text("red\trot\n\nred\tblau\nred\t\nred\t" + "rot " * 2000)
    result = cli.attempt("decoder", f"--output_dir={trained}", f"--score_file={path}")
    good, blank, bad, empty, long = result.lines
    expected = model.score(["red"] * 3, ["rot", "blau", ""])
    assert [float(x) for x in (good, bad, empty)] == pytest.approx(expected, abs=1e-4)
    assert expected[0] > expected[1] and blank == "" and math.isnan(float(long))
    assert "1 target(s) exceed max_input_size" in result.err and result.status == 1
    path.write_text("red\trot\nred rot\n")
    assert "line 2: expected input<TAB>target" in cli.fails(
        "decoder", f"--output_dir={trained}", f"--score_file={path}"
    )


def test_nothing_is_cut_unasked_and_all_that_is_cut_is_named(cli, model, trained, decoder):
    lines = ["red " * 200_000, "red", "purple", "red " * 1024, "red blue green"]
    short = "--decode_hparams=max_length=2,beam_size=1"
    done = cli.attempt("decoder", f"--output_dir={trained}", short, stdin="\n".join(lines).encode())
    assert (done.status, done.lines[:2], done.lines[3]) == (1, ["", "rot"], "")
    assert "got no output: line 1, line 4." in done.err and "vocabulary: line 3." in done.err
    assert re.search(r"cut at the length limit: .*line 5\.", done.err)
    done = decoder(lines, short, truncate=True)
    assert done.lines[0] == done.lines[3] != "" and "allows: line 1, line 4." in done.err
    with pytest.raises(UserError, match=r"inputs at \[0, 3\] are longer than 1,023 words"):
        model.decode(lines)


@pytest.mark.parametrize(
    ("name", "contents", "flags"),
    [
        ("a.csv", '\ufeffID;Text\r\n1;red\r\n;\r\n2;"blue\ngreen"\r\n3;\r\n', []),
        ("a.CSV", "My list\n\nTarget,SOURCE\nx,red\ny,blue green\nz,\n", []),
        ("a.tsv", "red\trot\nblue green\tblau grün\n\tx\n", []),
        ("a.csv", 'red\n"blue green"\n', []),
        ("a.jsonl", '{"id": 1, "input": "red"}\n{"input": "blue green"}\n{"input": null}', []),
        (
            "a.csv",
            "text,en\nIt is one.,red\nIt is two.,blue green\nIt is not.,\n",
            ["--columns=en"],
        ),
    ],
)
def test_a_table_gives_one_output_a_row(cli, model, trained, tmp_path, name, contents, flags):
    (tmp_path / name).write_text(contents, "utf-8", newline="")
    done = cli(
        "decoder", f"--output_dir={trained}", f"--decode_from_file={tmp_path / name}", *flags
    )
    assert done.lines[:2] == model.decode(["red", "blue green"]) and done.lines[2:] in ([], [""])


def test_a_table_is_scored_and_its_doubts_are_named(cli, model, trained, tmp_path):
    run, path = f"--output_dir={trained}", tmp_path / "a.csv"
    path.write_text('target,source\nrot,red\n"blau\ngrün",blue green\n', "utf-8")
    found = [*map(float, cli("decoder", run, f"--score_file={path}").lines)]
    assert found == pytest.approx(
        model.score(["red", "blue green"], ["rot", "blau grün"]), abs=1e-4
    )
    questions = f"--decode_from_file={CASES}/question_pairs.tsv"
    assert "set --columns to question,label" in cli.fails("decoder", run, questions)
    cli("decoder", run, questions, "--columns=question,label")


def test_the_output_keeps_its_mode_and_a_killed_writers_file_goes(decoder, tmp_path):
    (output := tmp_path / "out").touch(0o600)
    (tmp_path / ".out.123.partial").touch()
    with storage.replacing(tmp_path / "other"):
        decoder(["red"], f"--decode_to_file={output}")
    assert output.stat().st_mode & 0o777 == 0o600 and output.read_text() == "rot\n"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["other", "out"]


def test_a_wide_beam_has_small_batches(model, monkeypatch):
    sizes, plain = [], Decoding.batch
    monkeypatch.setattr(Decoding, "batch", lambda self, x: sizes.append(len(x)) or plain(self, x))
    model.decode(["red"] * 5, beam_size=128, max_length=1)
    assert sizes == [2, 2, 1]


def test_an_n_best_list_has_each_text_once():
    features = helpers.text_features()
    features["targets"] = dataclasses.replace(features["targets"], vocabulary=ByteVocabulary())
    model = helpers.make_model(features=features)
    options = DecodeOptions.create("return_beams=true,beam_size=40,max_length=1")
    logits = model.logits(helpers.batch_of(model, [[3, 1]], [[2]]), Context())[0, 0].numpy()
    likeliest = [id for id in np.argsort(-logits).tolist() if id > 1]
    spelled = [ByteVocabulary().decode([id]) for id in likeliest[:40]]
    [found] = helpers.candidates(model, ["w3"], options)
    texts = [each.text for each in found if each.text]
    assert texts == [*dict.fromkeys(spelled)][: len(texts)] and 10 < len(texts) < 39


def test_characters_of_one_case_are_read_in_either():
    features = helpers.text_features()
    features["inputs"] = dataclasses.replace(
        features["inputs"], vocabulary=CharacterVocabulary("ehlo")
    )
    made, options = helpers.make_model(features=features), DecodeOptions.create()
    model = InputReader(made, Decoding(made))
    assert model.source("HeLLO", options) == model.source("hello", options)
    assert model.unknown_in("Hello!") == ["!"] and not CharacterVocabulary("aB").other_cases


def test_min_length_and_bfloat16(model):
    assert len(model.decode(["red"], min_length=4)[0].split()) >= 4
    assert model.decode(["red", "blue"], precision="bfloat16") == ["rot", "blau"]


def test_interactive_answers_each_line_from_the_checkpoint_it_started_with(run_copy):
    arguments = command("decoder", f"--output_dir={run_copy}", "--decode_interactive")
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        for source, target in (b"red\n", b"rot\n"), (b"\n", b"\n"), (b"blue\n", b"blau\n"):
            child.stdin.write(source)
            assert child.stdout.readline() == target
            for path in run_copy.glob("checkpoints/*"):
                path.unlink()
    assert child.returncode == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.decode("red"), "must be a list of strings"),
        (lambda model: model.decode([b"red"]), "An input is a string"),
        (lambda model: model.decode(["red"], beam=2), "Did you mean beam_size"),
        (lambda model: model.score(["red"], []), "1 inputs but 0 targets"),
        (lambda model: model.score(["red"]), "takes inputs and targets"),
    ],
)
def test_misuse(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


@pytest.mark.parametrize("twins", ["0", "1"], ids=["kernels", "twins"])
def test_int8_is_close_to_float32_and_is_not_float32(trained, twins, monkeypatch):
    monkeypatch.setenv("T2T_OPS_TWINS", twins)
    model, (inputs, targets) = t2t.load(trained), zip(*toy_pairs(20, "int8"), strict=True)
    exact, rough = (model.score(inputs, targets, precision=x) for x in ("float32", "int8"))
    assert rough == pytest.approx(exact, abs=0.3) and rough != pytest.approx(exact, abs=1e-4)
    found = model.n_best(inputs, precision="int8", beam_size=1)
    assert sum(each.text == target for [each], target in zip(found, targets, strict=True)) > 12
    rescored = model.score(inputs, [each.text for [each] in found], precision="int8")
    assert [each.score for [each] in found] == pytest.approx(rescored, abs=0.02)


@pytest.mark.parametrize(
    "values", [{"beam_size": 1}, {"beam_size": 3}, {"temperature": 2, "seed": 3}]
)
def test_a_stream_joins_to_the_decoded_text(model, values):
    for text in "red green blue white black", "yellow grey", "":
        pieces = list(model.stream(text, **values))
        assert "".join(pieces) == model.decode([text], **values)[0] and all(pieces)
        assert values != {"beam_size": 1} or len(pieces) == len(text.split())
