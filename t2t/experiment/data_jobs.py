"""What `t2t-datagen` does with a configuration, and how the trainer gets its data."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.data_generators.own_files import file_lists
from t2t.data_generators.problem import DatasetSplit, Problem, given_options, missing_options
from t2t.data_generators.reading import streams
from t2t.data_generators.reading.corpus import Corpus, has_data, is_adopted
from t2t.data_generators.text_problems import VOCABULARY_OPTIONS
from t2t.data_generators.writing import freshness, generation
from t2t.data_generators.writing.generation_tasks import Tasks
from t2t.errors import UserError
from t2t.experiment import run_dir
from t2t.experiment.configuration import Configuration
from t2t.experiment.origin import vocabularies_of
from t2t.features import Vocabulary

_log = logging.getLogger(__name__)


def data_dir_of(config: Configuration) -> Path:
    if not config.experiment.data_dir:
        raise UserError("Pass --data_dir, the directory for the problem's shards.")
    return Path(config.experiment.data_dir)


def _options(config: Configuration, saved: dict[str, Any] | None) -> dict[str, Any]:
    """`saved` are the options that the data directory has, if it has data."""
    given, origin, kind = config.problem_options, config.origin, config.problem_class
    saved = saved if kind._remembers_options else None
    if origin and (origin.resumes or not given) and saved is not None:
        return saved | given
    if origin and (origin.resumes or (not given and missing_options(kind, {}))):
        return origin.options(config.problem_name, kind) | given
    if origin:
        return origin.shaping_options(config.problem_name, kind) | given
    # Outside a run, the options given describe the data whole.
    return (saved or {}) if not given and missing_options(kind, {}) else given


def _keeps_vocabulary(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return all(before.get(name) == now[name] for name in VOCABULARY_OPTIONS if name in now)


def _inherited(
    config: Configuration, problem: Problem, old: Corpus | None
) -> dict[str, Vocabulary]:
    """The vocabularies that new data keeps: its run's, or those that a run on the old needs."""
    origin, name = config.origin, config.problem_name
    if origin:
        before = origin.options(name, config.problem_class)
        if origin.resumes or _keeps_vocabulary(before, config.problem_options):
            return origin.vocabularies(config.reverse)
    elif old and (runs := run_dir.runs_on(old)):
        before, now = old.manifest["given_options"], given_options(problem)
        # With the old training files among the new, it is more of the same data.
        names = (map(str, tf.nest.flatten(each.get("train", []))) for each in (before, now))
        files = [{path for name in each for path in file_lists.matches(name)} for each in names]
        if _keeps_vocabulary(before, dict.fromkeys(before) | now) and files[0] <= files[1]:
            message = "The vocabulary stays as %s needs it. A new --data_dir would get a new one."
            _log.info(message, runs[0].path)
            return vocabularies_of(old.stored_features, reverse=False)
        _log.warning(
            f"{runs[0].path} needs the vocabulary that is being replaced. To go on with it on the "
            f"new data: t2t-trainer --output_dir={runs[0].path} --generate_data"
        )
    return {}


def _recipe(config: Configuration, seed: int | None) -> tuple[Problem, Path, Path, int]:
    """The problem, its directories and its seed. The data directory supplies what is not given."""
    data_dir, old = data_dir_of(config), None
    if is_adopted(data_dir, config.problem_name):
        raise UserError(f"{data_dir} has adopted data, which is not replaced. Use a new one.")
    with contextlib.suppress(UserError):
        old = Corpus(data_dir, config.problem_name)
    saved = old.manifest if old else {}
    problem = registry.problem(config.problem_name, **_options(config, saved.get("given_options")))
    problem._inherited = _inherited(config, problem, old)
    origin = config.origin
    is_carried = origin and "extra_vocab_size" in origin.options(problem.name, config.problem_class)
    is_asked = "extra_vocab_size" in config.problem_options or not is_carried
    problem._has_grown = not (origin and not origin.resumes and is_asked)
    seed = saved.get("seed", generation.DEFAULT_SEED) if seed is None else seed
    return problem, data_dir, Path(config.experiment.tmp_dir), seed


def generate_data(config: Configuration, seed: int | None = None) -> Corpus:
    if is_adopted(data_dir_of(config), config.problem_name):
        _log.info("The data of %s is adopted, and stays as it is.", config.problem_name)
        return open_data(config)
    # New data that the run could not use must not replace the data that it can.
    run = config.origin.run if config.origin and config.origin.resumes else None
    generation.generate(*_recipe(config, seed), run.check_features if run else lambda _: None)
    return Corpus(data_dir_of(config), config.problem_name, config.reverse)


def tasks_of(config: Configuration, seed: int | None, count: int) -> Tasks:
    return Tasks(*_recipe(config, seed), count)


def generate_in_tasks(
    config: Configuration, tasks: Tasks, write_parts: Callable[[list[int]], None]
) -> Corpus | None:
    """`write_parts` is given the tasks that are left. None means that some still are."""
    if tasks.prepare():
        write_parts(tasks.missing())
        if not tasks.finish():
            return None
    return Corpus(data_dir_of(config), config.problem_name, config.reverse)


def open_data(config: Configuration) -> Corpus:
    corpus = Corpus(data_dir_of(config), config.problem_name, config.reverse)
    corpus.check_shards()
    freshness.check_fresh(corpus, config.problem_options)
    return corpus


def describe_data(config: Configuration, seed: int | None) -> Iterator[str]:
    """The features, the splits, the spread of lengths, the options and a few examples."""
    exists = has_data(data_dir_of(config), config.problem_name)
    corpus = open_data(config) if exists else generate_data(config, seed)
    yield f"{corpus.problem}{'_rev' if corpus.reverse else ''} in {corpus.data_dir}"
    yield from corpus.summary()
    counts = corpus.length_counts(DatasetSplit.TRAIN)
    for name in counts[0][0] if counts else ():
        ordered = sorted((lengths[name], count) for lengths, count in counts)
        ranks = list(itertools.accumulate(count for _, count in ordered))
        median, high, most = (
            next(x[0] for x, rank in zip(ordered, ranks, strict=True) if rank >= share * ranks[-1])
            for share in (0.5, 0.99, 1)
        )
        yield f"training {name} length: median {median}, 99th percentile {high}, longest {most}"
    for name, value in corpus.manifest["given_options"].items():
        yield f"option {name} = {value!r}"
    for number, example in enumerate(streams.first_examples(corpus, DatasetSplit.TRAIN, 3), 1):
        for name, values in example.items():
            vocabulary = corpus.features[name].vocabulary
            shown = (
                repr(vocabulary.decode(values.ravel())) if vocabulary else str(values.ravel()[:20])
            )
            yield f"example {number} {name}: {shown[:300]}"
