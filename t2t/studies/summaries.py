"""What a table or a page shows of a run: its settings, its metrics and its curves."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t.experiment.run_dir import RunDir
from t2t.experiment.saved_settings import SavedSettings

# They say where a run lies, and not what it is.
_PLACES = ("output_dir", "data_dir", "tmp_dir", "generate_data")


@dataclasses.dataclass
class Summary:
    """Of a run, or of a file of outputs alone.

    Attributes:
        settings: By gin name.
        p_values: By metric, against the first run.
        curves: By a title, the steps and the values.
        note: Such as "pruned".
    """

    run: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    p_values: dict[str, float] = dataclasses.field(default_factory=dict)
    curves: dict[str, list[tuple[int, float]]] = dataclasses.field(default_factory=dict)
    outputs: Sequence[str] = ()
    note: str = ""


def lines_of(run: Path, split: str) -> list[dict[str, Any]]:
    """Those of `metrics.jsonl`. A line that is still being written is left out."""
    lines = []
    with contextlib.suppress(FileNotFoundError):
        for line in (run / "metrics.jsonl").read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (found := json.loads(line))["split"] == split and isinstance(found["step"], int):
                    lines.append(found)
    return lines


def of_run(path: str) -> Summary:
    """Its metrics are those of the checkpoint that decoding takes, or of the last evaluation."""
    run = RunDir(path)
    saved = SavedSettings.read(run.path)
    values = saved.values | {
        "Experiment": saved.experiment | run.names,
        "hparams": run.hparam_values(),
    }
    settings = {
        f"{owner}.{name}": value
        for owner, own in values.items()
        for name, value in own.items()
        if not (owner == "Experiment" and name in _PLACES)
    }
    lines = saved.rest.text.splitlines()
    starts = [each.location.line_num - 1 for each in saved.rest.statements]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        name, _, value = " ".join(lines[start:end]).replace("\\", "").partition("=")
        settings[name.strip()] = " ".join(value.split())
    step = run.checkpoint().step if run.checkpoints.steps() else 0
    before = [each for each in lines_of(run.path, "eval") if each["step"] <= step]
    return Summary(path, settings, _figures(before[-1:]), curves=_curves(run.path))


def of_trial(
    path: Path, settings: dict[str, Any], metric: str, minimize: bool, note: str
) -> Summary:
    """Its metrics are those of its best evaluation."""
    lines = [each for each in lines_of(path, "eval") if metric in each]
    lines.sort(key=lambda each: each[metric], reverse=not minimize)
    return Summary(path.name, settings, _figures(lines[:1]), curves=_curves(path), note=note)


def _figures(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {k: x for line in lines for k, x in line.items() if k == "step" or isinstance(x, float)}


def _curves(run: Path) -> dict[str, list[tuple[int, float]]]:
    curves = {"training loss": [(x["step"], x["loss"]) for x in lines_of(run, "train")]}
    for line in lines_of(run, "eval"):
        for name in (each for each in line if isinstance(line[each], float)):
            curves.setdefault(f"dev {name}", []).append((line["step"], line[name]))
    return curves


def keep_differences(runs: Sequence[Summary]) -> None:
    """Leaves only the settings in which the runs differ. A setting that one lacks is None there."""
    names = sorted({name for run in runs for name in run.settings})
    differ = [x for x in names if len({repr(run.settings.get(x)) for run in runs}) > 1]
    for run in runs:
        run.settings = {name: run.settings.get(name) for name in differ}


def table_of(runs: Sequence[Summary]) -> list[list[str]]:
    """A header, and a row for each run."""
    settings, metrics = (
        list(dict.fromkeys(name for run in runs for name in getattr(run, kind)))
        for kind in ("settings", "metrics")
    )
    has_notes = any(run.note for run in runs)
    rows = [["run", *settings, *metrics, *["state"] * has_notes]]
    for run in runs:
        figures = (
            _shown(run.metrics.get(x))
            + (f" (p = {run.p_values[x]:.3f})" if x in run.p_values else "")
            for x in metrics
        )
        own = (_shown(run.settings.get(name)) for name in settings)
        rows.append([run.run, *own, *figures, *[run.note] * has_notes])
    return rows


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
