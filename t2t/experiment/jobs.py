"""What `t2t-datagen` and `t2t-trainer` do with a configuration."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from t2t import logs, registry, storage
from t2t.data_generators import freshness, generation, streams
from t2t.data_generators.corpus import Corpus, manifest_path
from t2t.data_generators.problem import DatasetSplit, missing_options
from t2t.errors import UserError
from t2t.experiment import run_dir
from t2t.experiment.configuration import Configuration
from t2t.features import Features
from t2t.hparams import HParams
from t2t.models.basic_hparams import check_family
from t2t.models.model import Model, build_model
from t2t.training.trainer import Trainer

_log = logging.getLogger(__name__)


def _data_dir(config: Configuration) -> Path:
    if not config.experiment.data_dir:
        raise UserError("Pass --data_dir, the directory for the problem's shards.")
    return Path(config.experiment.data_dir)


def generate_data(
    config: Configuration,
    seed: int | None = None,
    check_features: Callable[[Features], None] = lambda features: None,
) -> Corpus:
    """The options given describe the data whole.

    The data directory supplies the seed if none is given, and the options if none are given to a
    problem that cannot do without.
    """
    data_dir, options, saved = _data_dir(config), config.problem_options, {}
    with contextlib.suppress(UserError):
        saved = Corpus(data_dir, config.problem_name).manifest
    if not options and missing_options(config.problem_class, options):
        options = saved.get("given_options", {})
    problem = registry.problem(config.problem_name, **options)
    seed = saved.get("seed", generation.DEFAULT_SEED) if seed is None else seed
    generation.generate(problem, data_dir, Path(config.experiment.tmp_dir), seed, check_features)
    return Corpus(data_dir, config.problem_name, config.reverse)


def open_data(config: Configuration) -> Corpus:
    corpus = Corpus(_data_dir(config), config.problem_name, config.reverse)
    corpus.check_shards()
    freshness.check_fresh(corpus, config.problem_options)
    return corpus


def describe_data(config: Configuration, seed: int | None) -> Iterator[str]:
    """The features, the splits, the spread of lengths, the options and a few examples."""
    exists = manifest_path(_data_dir(config), config.problem_name).exists()
    corpus = open_data(config) if exists else generate_data(config, seed)
    yield f"{corpus.problem}{'_rev' if corpus.reverse else ''} in {corpus.data_dir}"
    yield from corpus.summary()
    counts = corpus.length_counts(DatasetSplit.TRAIN)
    for name in counts[0][0]:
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


def _build(
    config: Configuration, hparams: HParams, generates: bool
) -> tuple[Corpus, Model, Trainer]:
    experiment = config.experiment
    run = run_dir.trained_run(Path(experiment.output_dir)) if experiment.output_dir else None
    if run and not config.names_problem and run.problem != config.problem_name:
        raise UserError(
            f"{run.path} holds a run on {run.problem}. To go on with it, pass "
            f"--gin_file={run.path / 'config.gin'}."
        )
    # New data that the run could not use must not replace the data that it can.
    check = run.check_features if run else lambda features: None
    corpus = generate_data(config, None, check) if generates else open_data(config)
    model = build_model(experiment.model, hparams, corpus.features, experiment.random_seed)
    check_family(experiment.model, experiment.hparams_set, hparams)
    trainer = Trainer(
        experiment.model, model, corpus, experiment, Path(experiment.output_dir or os.devnull)
    )
    for name in hparams.unused():
        hint = ""
        if name.startswith("learning_rate"):
            hint = f" The schedule is {hparams.learning_rate_schedule}."
            hint += " learning_rate_constant scales it." if name == "learning_rate" else ""
        _log.warning("The hparam %s is set but never read, and has no effect.%s", name, hint)
    config.warn_of_unused_bindings()
    return corpus, model, trainer


def _size(model: Model) -> int:
    return sum(each.variable.shape.num_elements() for each in model.parameters.values())


def train(config: Configuration, hparams_overrides: Sequence[str]) -> None:
    experiment = config.experiment
    hparams = config.hparams(hparams_overrides)
    registry.model(experiment.model)  # A mistyped name should not wait for the data.
    if not experiment.output_dir:
        raise UserError("Pass --output_dir, the directory for the run.")
    path = Path(experiment.output_dir)
    path.mkdir(parents=True, exist_ok=True)
    run_dir.trained_run(path)  # This refuses a directory that is not ours, before we write to it.
    busy = f"Another trainer is writing to {path}. Stop it, or choose another --output_dir."
    with storage.locked(path / ".lock", busy), logs.to_file(path / "train.log"):
        try:
            corpus, model, trainer = _build(config, hparams, experiment.generate_data)
            text = config.complete_text(hparams, corpus.manifest["given_options"])
            run_dir.write(experiment, model, corpus, text)
            for line in corpus.summary():
                _log.info(line)
            _log.info(
                f"Training {experiment.model} ({experiment.hparams_set}, {_size(model):,} weights) "
                f"on {experiment.problem}, in {trainer.update.dtype.name}"
                f"{' with XLA' if trainer.update.xla else ''}."
            )
            trainer.train()
        except Exception as error:
            _log.error("%s", error, extra={"file_only": True})
            raise


def dry_run(config: Configuration, hparams_overrides: Sequence[str]) -> Iterator[str]:
    """Checks all that training would, and yields the whole configuration and every variable."""
    hparams = config.hparams(hparams_overrides)
    # It generates data that is missing, and replaces none.
    is_missing = not manifest_path(_data_dir(config), config.problem_name).exists()
    corpus, model, _ = _build(config, hparams, config.experiment.generate_data and is_missing)
    yield config.complete_text(hparams, corpus.manifest["given_options"])
    for path, parameter in model.parameters.items():
        yield f"# {path} [{', '.join(f'{dim.name}={dim.size}' for dim in parameter.dims)}]"
    yield f"# {_size(model):,} weights"
