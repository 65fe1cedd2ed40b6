"""What `t2t-datagen` does with a configuration, and how the trainer gets its data."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from t2t import registry
from t2t.data_generators import freshness, generation, streams
from t2t.data_generators.corpus import Corpus, is_adopted, manifest_path
from t2t.data_generators.generation_tasks import Tasks
from t2t.data_generators.problem import DatasetSplit, Problem, missing_options
from t2t.errors import UserError
from t2t.experiment.configuration import Configuration
from t2t.features import Features

_log = logging.getLogger(__name__)


def data_dir_of(config: Configuration) -> Path:
    if not config.experiment.data_dir:
        raise UserError("Pass --data_dir, the directory for the problem's shards.")
    return Path(config.experiment.data_dir)


def _recipe(config: Configuration, seed: int | None) -> tuple[Problem, Path, Path, int]:
    """The problem, its directories and its seed. The options given describe the data whole.

    The data directory supplies the seed if none is given, and the options if none are given to a
    problem that cannot do without.
    """
    data_dir, options, saved = data_dir_of(config), config.problem_options, {}
    if is_adopted(data_dir, config.problem_name):
        raise UserError(f"{data_dir} has adopted data, which is not replaced. Use a new one.")
    with contextlib.suppress(UserError):
        saved = Corpus(data_dir, config.problem_name).manifest
    is_needy = not options and missing_options(config.problem_class, options)
    if is_needy and config.problem_class._remembers_options:
        options = saved.get("given_options", {})
    problem = registry.problem(config.problem_name, **options)
    seed = saved.get("seed", generation.DEFAULT_SEED) if seed is None else seed
    return problem, data_dir, Path(config.experiment.tmp_dir), seed


def generate_data(
    config: Configuration,
    seed: int | None = None,
    check_features: Callable[[Features], None] = lambda features: None,
) -> Corpus:
    if is_adopted(data_dir_of(config), config.problem_name):
        _log.info("The data of %s is adopted, and stays as it is.", config.problem_name)
        return open_data(config)
    generation.generate(*_recipe(config, seed), check_features)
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
    exists = manifest_path(data_dir_of(config), config.problem_name).exists()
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
