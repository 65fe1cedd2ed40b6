import math
import subprocess

import pytest

import t2t
from t2t import UserError
from t2t.data_generators.vocabularies import TokenVocabulary
from t2t.inference import decoding_files
from tests.helpers import command, toy_pairs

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


@pytest.mark.parametrize("search", [{"beam_size": 3}, {"temperature": 3.0, "top_k": 9}])
def test_the_batch_size_changes_nothing(model, decoder, search):
    expected = model.decode(SOURCES, **search)
    assert decoder(SOURCES, batch_size=1, **search).lines == expected
    assert (model.decode(SOURCES, seed=1, **search) == expected) == ("beam_size" in search)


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
    result = cli("decoder", f"--output_dir={trained}", f"--score_file={path}")
    good, blank, bad, empty, long = result.lines
    expected = model.score(["red"] * 3, ["rot", "blau", ""])
    assert [float(x) for x in (good, bad, empty)] == pytest.approx(expected, abs=1e-4)
    assert expected[0] > expected[1] and blank == "" and math.isnan(float(long))
    assert "1 target(s) exceed max_input_size" in result.err
    path.write_text("red\trot\nred rot\n")
    assert "line 2: expected input<TAB>target" in cli.fails(
        "decoder", f"--output_dir={trained}", f"--score_file={path}"
    )


def test_whatever_is_cut_or_unknown_is_counted(decoder):
    result = decoder(["red " * 200_000, "red", "purple"], max_length=2, beam_size=1)
    assert len(result.lines) == 3 and result.lines[1] == "rot"
    assert "1 input(s) were cut to max_input_size" in result.err
    assert "1 output(s) were cut at the length limit" in result.err and "max_length" in result.err
    assert "1 input(s) hold tokens that are not in the vocabulary" in result.err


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
        (lambda model: model.decode([b"red"]), "must be a list of strings"),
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
