import json
import subprocess
import time

import optuna
import pytest

from t2t import UserError, storage
from t2t.studies import spaces
from t2t.studies.trials import Trial
from tests import helpers
from tests.helpers import metrics_of

MARKUP = "<img src=x onerror=alert(1)>"
QUICK = "--train_steps=4", "--local_eval_frequency=2", "--decode_hparams=beam_size=1,max_length=2"
RATE = "hparams.learning_rate_constant"


def states(folder):
    journal = optuna.storages.journal
    kept = journal.JournalStorage(journal.JournalFileBackend(str(folder / "study.journal")))
    return [each.state.name for each in optuna.load_study(study_name="sweep", storage=kept).trials]


@pytest.fixture(scope="module")
def killed(cli, toy, tmp_path_factory):
    """A sweep of six trials, killed within its fourth and run again. With what it printed."""
    folder = tmp_path_factory.mktemp("sweep")
    own = f"--output_dir={folder}", f"--space={RATE}=[0.001,0.1,0.03]", "--pruner=none"
    own += (f"--space=Text2TextFiles.input_prefix=['', '{MARKUP} ']", "--parallel_trials=2")
    flags = *own, "--", *toy.flags, *QUICK
    with subprocess.Popen(helpers.command("sweep", *flags), stderr=subprocess.PIPE) as process:
        while not (folder / "trial-003/run.json").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.kill()
    assert "RUNNING" in states(folder) and not (folder / "trial-005").exists()
    return folder, flags, json.loads(cli("sweep", *flags).out)


def test_a_killed_sweep_ends_with_six_runs_and_names_the_best(cli, killed):
    folder, flags, printed = killed
    runs = sorted(folder.glob("trial-*"))
    assert [run.name for run in runs] == [f"trial-00{n}" for n in range(6)]
    assert states(folder) == ["COMPLETE"] * 6 and {helpers.saved_steps(x)[-1] for x in runs} == {4}

    def settings(run):
        rate = storage.read_json(run / "hparams.json")["learning_rate_constant"]
        prefix = storage.read_json(run / "run.json")["features"]["inputs"].get("prefix", "")
        return {RATE: rate, "Text2TextFiles.input_prefix": prefix}

    assert len({str(settings(run)) for run in runs}) == 6
    value, best = min((x["loss"], run) for run in runs for x in metrics_of(run, "eval"))
    assert printed == {"best": str(best), "value": value, "settings": settings(best)}
    assert len(cli("decoder", f"--output_dir={best}", QUICK[2], stdin=b"red").lines) == 1
    assert json.loads(cli("sweep", *flags).out) == printed
    assert "began with another trainer's flags" in cli.fails("sweep", *flags, "--train_steps=5")


def test_the_page_shows_the_trials_and_text_stays_text(killed, browser):
    folder, _, printed = killed
    browser.get((folder / "report.html").as_uri())

    def shown(selector):
        return [each.text for each in browser.find_elements("css selector", selector)]

    assert shown("#runs th")[:3] == ["run", RATE, "Text2TextFiles.input_prefix"]
    assert [x.strip() for x in shown("#runs td:nth-child(3)")] == ["", MARKUP] * 3
    assert shown("tr.best td")[0] == printed["best"].rpartition("/")[2] and not shown("img, script")
    assert {"training loss", "dev loss", "dev bleu"} <= set(shown("figcaption"))
    lines = browser.find_elements("css selector", "svg[aria-label='dev loss by step'] polyline")
    assert len(lines) == 6 and all(each.size["width"] > 100 for each in lines)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


class Scripted(Trial):
    """It writes the losses that its rate decides, one at each look, in place of a trainer."""

    def start(self, flags):
        self.rate = float(next(x for x in flags[::-1] if "rate_constant" in x).rpartition("=")[2])
        self.steps, self.ended = iter([1, 2, 3]), None
        self.folder.mkdir(exist_ok=True)

    def status(self):
        if self.ended is None and (step := next(self.steps, None)) and self.rate < 9:
            with (self.folder / "metrics.jsonl").open("a") as file:
                print(
                    json.dumps({"step": step, "split": "eval", "loss": self.rate + 1 / step}),
                    file=file,
                )
            return None
        return self.ended or int(self.rate >= 9)

    def stop(self):
        self.ended = 143

    def close(self):
        self._errors.close()
        return "It diverged."


@pytest.fixture
def scripted(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("t2t.studies.sweep.Trial", Scripted)
    monkeypatch.setattr("t2t.studies.sweep._POLL_SECONDS", 0)

    def sweep(*flags, folder=tmp_path, run=cli, trainer=()):
        return run("sweep", f"--output_dir={folder}", *flags, "--", *toy.flags, *trainer)

    return sweep


def test_poor_trials_are_pruned_and_failed_ones_named(scripted, tmp_path):
    done = scripted(f"--space={RATE}=[2,3,1,5,9,0.5]")
    assert states(tmp_path) == ["COMPLETE"] * 3 + ["PRUNED", "FAIL", "COMPLETE"]
    assert len(metrics_of(tmp_path / "trial-003", "eval")) == 1
    assert (
        json.loads(done.out)["settings"] == {RATE: 0.5}
        and "trial-004 failed: It diverged." in done.err
    )


def test_a_search_is_shared_through_storage_and_draws_nothing_twice(scripted, tmp_path):
    url = f"sqlite:///{tmp_path / 'all.db'}"
    flags = (
        f"--space={RATE}=log(0.01,8)",
        "--space=hparams.filter_size=int(8,64)",
        f"--storage={url}",
    )
    scripted(*flags, "--trials=4", folder=tmp_path / "one/study")
    best = json.loads(scripted(*flags, "--trials=9", folder=tmp_path / "two/study").out)
    assert [len(list(tmp_path.glob(f"{x}/study/trial-*"))) for x in ("one", "two")] == [4, 5]
    rates = [
        each.params[RATE] for each in optuna.load_study(study_name="study", storage=url).trials
    ]
    assert len(set(rates)) == 9 and best["settings"][RATE] == min(rates) >= 0.01


def test_a_range_that_is_registered_as_in_tensor2tensor(scripted, tmp_path):
    (usr := tmp_path / "old").mkdir()
    (usr / "__init__.py").write_text(
        "from tensor2tensor.utils import registry\n"
        "@registry.register_ranged_hparams\n"
        "def an_old_range(rhp):\n"
        "    rhp.set_float('learning_rate_constant', 1, 2, scale=rhp.LOG_SCALE)\n"
        "    rhp.set_categorical('pos', ['timing', 'rotary'])\n"
    )
    flags = "--hparams_range=an_old_range", "--trials=2", "--sampler=random"
    found = json.loads(scripted(*flags, trainer=[f"--t2t_usr_dir={usr}"]).out)["settings"]
    assert 1 <= found[RATE] <= 2 and found["hparams.pos"] in ("timing", "rotary")
    shipped = scripted(
        "--hparams_range=transformer_base_range", "--trials=1", folder=tmp_path / "b"
    )
    assert len(json.loads(shipped.out)["settings"]) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--space=hparams.num_head=[2,4]"], "Did you mean num_heads"),
        (["--space=hparams.num_heads=[2,0,4]"], "num_heads must be at least 1"),
        (["--space=hparams.num_heads=uniform(1.5,4)"], "must be a whole number"),
        (["--space=Experiment.train_step=[1,2]"], "Did you mean --train_steps"),
        ([f"--space={RATE}=log(1,2)", "--sampler=grid"], "A grid needs lists"),
        ([f"--space={RATE}=[9,10,11,12]"], "The first 3 trials all failed: It diverged."),
        ([f"--space={RATE}=[1]", "--storage=nonsense"], "Cannot open the study in --storage"),
        ([], "Pass --space"),
    ],
)
def test_mistakes_end_a_sweep_early(cli, scripted, flags, message):
    assert message in scripted(*flags, run=cli.fails)


@pytest.mark.parametrize(
    "text",
    [
        "a.b=[__import__('os')]",
        "a.b=log(0,1)",
        "a.b=int(2,1)",
        "a.b=[1,1]",
        "a.b=[]",
        "b=[1]",
        "a.b=" + "[" * 9999,
    ],
)
def test_a_space_is_read_and_never_run(text):
    with pytest.raises(UserError):
        spaces.read([text], "")
    assert spaces.read([" a.b = [x, 'y,z', [1, 2], true]"], "") == {
        "a.b": ["x", "y,z", [1, 2], True]
    }
