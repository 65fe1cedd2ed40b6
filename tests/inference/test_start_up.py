"""What makes a command quick changes no result: kept graphs, weights left on disk, and lanes."""

import json
import subprocess
import threading

import numpy as np
import pytest

import t2t
from t2t import UserError
from t2t.backend import kept_graphs
from t2t.experiment.run_dir import RunDir
from t2t.models import decoding, prediction
from t2t.ops import fused, side_by_side
from t2t.search.options import DecodeOptions
from tests.helpers import command, toy_pairs

SOURCES = [source for source, _ in toy_pairs(40, "start")]
LINES = "\n".join(SOURCES).encode()


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    if fused.kernels() is None:
        pytest.skip("needs a C++ compiler")


@pytest.fixture
def decode(cli, tmp_path, monkeypatch):
    """Returns the lines, with their scores, and how many graphs were traced for them."""
    monkeypatch.setenv("T2T_GRAPH_CACHE", str(tmp_path / "graphs"))
    traces, trace = [], prediction._trace
    monkeypatch.setattr(prediction, "_trace", lambda *x: traces.append(x) or trace(*x))

    def run(path, *flags):
        traces.clear()
        given = f"--output_dir={path}", "--decode_hparams=write_beam_scores=true", *flags
        return cli("decoder", *given, stdin=LINES).lines, len(traces)

    return run


@pytest.mark.parametrize("hparams", ["beam_size=3", "beam_size=1,precision=int8"])
def test_a_kept_graph_gives_the_same_and_is_not_traced_again(decode, trained, hparams):
    flag = f"--decode_hparams={hparams}"
    lines, count = decode(trained, flag)
    assert count == 1 and decode(trained, flag) == (lines, 0)


def test_a_new_process_takes_a_kept_graph(decode, imported, tmp_path):
    lines, _ = decode(run := imported("bert"))
    [kept] = (tmp_path / "graphs/traced").iterdir()
    before, flags = (
        kept.stat().st_mtime_ns,
        [f"--output_dir={run}", "--decode_hparams=write_beam_scores=true"],
    )
    found = subprocess.run(command("decoder", *flags), input=LINES, capture_output=True, check=True)
    assert found.stdout.decode().splitlines() == lines
    assert [x.stat().st_mtime_ns for x in kept.parent.iterdir()] == [before]


def test_a_kept_graph_holds_no_weights(decode, trained, monkeypatch):
    newest, _ = decode(trained)
    early, count = decode(trained, "--checkpoint_path=100")
    monkeypatch.setenv("T2T_GRAPH_CACHE", "")
    assert count == 0 and early != newest
    assert decode(trained, "--checkpoint_path=100") == (early, 1)


def test_any_change_is_traced_anew(decode, run_copy, tmp_path, monkeypatch):
    usual, _ = decode(run_copy)
    assert decode(run_copy, "--decode_hparams=alpha=2")[1] == 1
    (tmp_path / "own").mkdir()
    (tmp_path / "own/__init__.py").touch()
    for _ in range(2):
        assert decode(run_copy, f"--t2t_usr_dir={tmp_path / 'own'}") == (usual, 1)
    hparams = json.loads((run_copy / "hparams.json").read_text()) | {"relu_dropout": 0.4}
    (run_copy / "hparams.json").write_text(json.dumps(hparams))
    assert decode(run_copy) == (usual, 1)
    monkeypatch.setattr(kept_graphs, "_source", lambda: "a later release")
    assert decode(run_copy) == (usual, 1)


def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_time(
    decode, trained, tmp_path, monkeypatch
):
    lines, _ = decode(trained)
    [kept] = (tmp_path / "graphs/traced").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert [decode(trained) for _ in range(2)] == [(lines, 1), (lines, 0)]
    monkeypatch.setenv("T2T_GRAPH_CACHE", str(kept))
    assert decode(trained) == (lines, 1)


def test_packed_matrices_stay_on_disk_until_something_else_needs_them(trained):
    model, saved = t2t.load(trained), RunDir(trained).checkpoint()
    model.decode(SOURCES, precision="int8")
    kernels = {k: x.variable for k, x in model.model.parameters.items() if k.endswith("/kernel")}
    assert kernels and all(each.unread for each in kernels.values())
    for path, variable in kernels.items():
        np.testing.assert_array_equal(variable.numpy(), saved.read(path))


def test_an_open_model_outlives_its_file_and_never_takes_other_weights(run_copy, trained):
    deleted, path = t2t.load(run_copy), run_copy / "checkpoints/model.ckpt-300.npz"
    overwritten = t2t.load(run_copy, checkpoint_path="200")
    path.unlink()
    path.with_name("model.ckpt-200.npz").write_bytes(
        path.with_name("model.ckpt-100.npz").read_bytes()
    )
    assert deleted.n_best(SOURCES) == t2t.load(trained).n_best(SOURCES)
    with pytest.raises(UserError, match="ckpt-200"):
        overwritten.decode(SOURCES)


@pytest.mark.parametrize("values", [{"beam_size": 3}, {"temperature": 1.0, "seed": 2}])
def test_batches_side_by_side_give_the_same_bits(trained, monkeypatch, values):
    model, run, threads, found = t2t.load(trained), prediction._run, set(), []
    monkeypatch.setattr(
        prediction, "_run", lambda *x: threads.add(threading.current_thread()) or run(*x)
    )
    for lanes in 1, 3:
        monkeypatch.setattr(side_by_side, "lanes", lambda count=lanes: count)
        found.append(model.n_best(SOURCES, batch_size=4, **values))
        assert len(threads) == 1 if lanes == 1 else len(threads) > 2
    assert found[0] == found[1]


def test_a_large_model_or_a_batch_of_one_keeps_to_one_lane(trained, monkeypatch):
    own, usual = t2t.load(trained).decoding, DecodeOptions.create()
    monkeypatch.setattr(side_by_side, "lanes", lambda: 8)
    assert [own.lanes(usual), own.lanes(DecodeOptions.create("batch_size=1"))] == [8, 1]
    monkeypatch.setattr(decoding, "_WEIGHTS_IN_LANES", 1000)
    assert own.lanes(usual) == 1


def test_a_failure_in_one_lane_reaches_the_caller_and_stops_the_rest(monkeypatch):
    monkeypatch.setattr(side_by_side, "lanes", lambda: 2)
    taken = []
    every = side_by_side.results(lambda x: 1 / x, (taken.append(x) or [x] for x in range(-2, 99)))
    assert [next(every), next(every)] == [-0.5, -1]
    with pytest.raises(ZeroDivisionError):
        next(every)
    assert len(taken) < 10
