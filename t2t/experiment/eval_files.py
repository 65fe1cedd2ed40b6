"""Makes a dev set of a new file, with a run's own vocabularies."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from t2t import registry, storage
from t2t.data_generators import hub_datasets
from t2t.data_generators.problem import default_options
from t2t.data_generators.reading.corpus import SWAPPED, Corpus, manifest_path
from t2t.data_generators.writing import generation
from t2t.errors import UserError
from t2t.experiment import new_tables
from t2t.experiment.origin import vocabularies_of
from t2t.experiment.run_dir import RunDir
from t2t.experiment.settings import default_tmp_dir
from t2t.features import SCORED, SEGMENTS, Feature

# These shape the examples of a file, whatever its form.
_SHAPING = ("unit", "packed_length", "tokenize")


def corpus_of(run: RunDir, flags: Any, part: str, folder: Path) -> Corpus:
    """It takes the flags of `t2t-eval`, and writes into an empty folder."""
    features, saved, name = _stored(run), run.problem_options(part), problem_for(run)
    noise = run.hparam_values()["noise"]
    known = default_options(registry.PROBLEMS[name])
    options = {key: saved[key] for key in _SHAPING if key in saved and key in known}
    if name == "text2self_files" and noise != "none":
        features |= (
            {SEGMENTS: Feature(features["targets"].dims)} if options.get("packed_length", 1) else {}
        )
    elif name == "text2self_files" and SEGMENTS not in features:
        options["packed_length"] = None
    given = features.get("inputs") or features["targets"]
    if not part and len({*given.parts.values()}) > 1:
        raise UserError(f"Set the decode hparam part to one of: {', '.join(given.parts)}.")
    options["input_prefix"] = given.prefix_of(part or min(given.parts, default=""))
    options["unicode_normalization"] = given.normal_form or features["targets"].normal_form
    options |= {"task": features["targets"].task} if "task" in known else {}
    options |= {"train": flags.eval_file, "dev": flags.eval_file, "encoding": flags.encoding}
    options |= _reading(run, flags, part, name, saved)
    problem = registry.problem(name, **options)
    problem._inherited, problem._owner = vocabularies_of(features, reverse=False), "--"
    generation.write_dev_set(problem, features, folder, Path(default_tmp_dir()))
    with contextlib.suppress(UserError):  # The run's data may be gone.
        trained = run.corpus(flags.data_dir)
        trained = trained.parts().get(part, trained)
        own = {"metrics": trained.manifest["metrics"], "bleu_tokenize": trained.bleu_tokenize}
        own["given_options"] = {"tokenize": trained.bleu_tokenize}
        storage.write_json(path := manifest_path(folder, name), storage.read_json(path) | own)
    return Corpus(folder, name, run.reverse)


def _stored(run: RunDir) -> dict[str, Feature]:
    """The features that its data has."""
    features = dict(run.features)
    if "targets" not in features:
        raise UserError("This encoder has no head, and so nothing to evaluate.")
    if features["targets"].task == "tags":  # One that was imported has never met data.
        features[SCORED] = Feature(features["targets"].dims)
    if run.reverse:
        return {
            k: dataclasses.replace(features[SWAPPED.get(k, k)], role=x.role)
            for k, x in features.items()
        }
    return features if run.hparam_values()["noise"] == "none" else {"targets": features["targets"]}


def problem_for(run: RunDir) -> str:
    """The problem of own files that gives such examples as the run's."""
    features = _stored(run)
    inputs, task = features.get("inputs"), features["targets"].task
    if not inputs:
        return "text2text_files" if SCORED in features else "text2self_files"
    if inputs.audio and not task:
        return "speech_files"
    if not inputs.vocabulary:
        raise UserError("--eval_file is for text and speech. For other data, pass --data_dir.")
    return {"": "text2text_files", "tags": "text2tags_files"}.get(task, "text2class_files")


def _reading(
    run: RunDir, flags: Any, part: str, name: str, saved: dict[str, Any]
) -> dict[str, Any]:
    """The options that say which columns to read."""
    if name == "text2self_files":
        return {}
    if flags.columns:
        return {"columns": new_tables.named(flags.columns)[:: -1 if run.reverse else 1]}
    if name == "text2tags_files" or hub_datasets.parse(flags.eval_file):
        return {key: saved[key] for key in ("columns", "input_template") if key in saved}
    table = new_tables.table_of(
        Path(flags.eval_file).expanduser(), run, 2, flags.encoding, "", part
    )
    if table:
        return {"columns": table.options.columns, "input_template": table.options.template}
    return (
        {"columns": (0, 1, 2)}
        if run.features.get("inputs", run.features["targets"]).is_pair
        else {}
    )
