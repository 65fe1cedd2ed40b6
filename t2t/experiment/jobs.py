"""What `t2t-trainer` does with a configuration."""

import functools
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from t2t import gpus, logs, registry, storage
from t2t.bridge import server
from t2t.data_generators.reading.corpus import Corpus, has_data
from t2t.distribute import devices
from t2t.distribute.cluster import Cluster
from t2t.distribute.layouts import Layout
from t2t.distribute.placement import ONE_DEVICE, Placement
from t2t.distribute.planning import Plan
from t2t.distribute.workers import Workers
from t2t.errors import UserError
from t2t.experiment import growth, run_dir, saved_code
from t2t.experiment.configuration import Configuration
from t2t.experiment.data_jobs import data_dir_of, generate_data, open_data
from t2t.experiment.settings import Experiment
from t2t.hparams import HParams
from t2t.models.abilities import TakesServer
from t2t.models.declarations import check_family, why_unread
from t2t.models.model import Model, build_model, sets_with, weight_count
from t2t.ops import fused
from t2t.training.checkpoints import Checkpoints
from t2t.training.profiling import Profiler
from t2t.training.stage import Stage
from t2t.training.step import TrainStep, precision_of
from t2t.training.trainer import Trainer
from t2t.training.watchdog import SLOW_WORK, Watchdog

_log = logging.getLogger(__name__)

_TO_SAVE_MEMORY = (
    "Lower the hparam batch_size, and raise optimizer_multistep_accumulate_steps as much to keep "
    "the same update. Or set recompute_activations=true."
)


def _corpus(config: Configuration, generates: bool) -> Corpus:
    if generates and not config.asks_to_generate:  # Only the run's saved settings do.
        with suppress(UserError):
            return open_data(config)
    return generate_data(config) if generates else open_data(config)


def _layout(hparams: HParams) -> Layout | None:
    # With no mesh the layout is not read, so that one which was set in vain gets its warning.
    has_mesh = hparams.mesh_shape not in ("", "none")
    return Layout.parse(hparams.mesh_shape, hparams.layout) if has_mesh else None


def _model(config: Configuration, hparams: HParams, corpus: Corpus, placement: Placement) -> Model:
    experiment = config.experiment
    model = build_model(
        experiment.model, hparams, corpus.features, experiment.random_seed, placement
    )
    check_family(experiment.model, experiment.hparams_set, hparams)
    if placement.is_mesh and (layout := _layout(hparams)):
        layout.check_names(dim for each in model.parameters.values() for dim in each.dims)
        if model.uses_custom_ops or model.has_dynamic_shapes:
            raise UserError(
                f"{experiment.model} uses our own ops here, which a mesh cannot split. Leave out "
                "mesh_shape, and use replicas."
            )
    return model


def _stages(
    config: Configuration, make_hparams: Callable[[], HParams], corpus: Corpus
) -> list[Stage]:
    def outline(hparams: HParams) -> Model:
        name, placement = config.experiment.model, Plan(_layout(hparams) or Layout({}, {}))
        return build_model(name, hparams, corpus.features, placement=placement)

    return growth.plan(config.experiment.stages, make_hparams, outline)


def _server(config: Configuration) -> AbstractContextManager[server.Server | None]:
    given = config.experiment
    return server.started(given.server_command, given.server_is_rasr, given.server_timeout_secs)


def _check_settings_act(
    config: Configuration, hparams: HParams, stage: Stage, given: Collection[str]
) -> None:
    """Refuses an hparam of ours that the user gave in vain. Their own code may read one later."""
    # What an early stage does not read, a later one may.
    for name in (each for each in hparams.unused() if stage.end is None or each in stage.overrides):
        message = f"The hparam {name} is set but never read, and has no effect."
        message = f"{message} {why_unread(name, hparams)}".rstrip()
        if name in given and sets_with(name):
            raise UserError(message)
        _log.warning(message)
    is_served = "served" in hparams and hparams.served != "none"
    if config.experiment.server_command and stage.end is None and not is_served:
        _log.warning("--server_command has no effect while the hparam served is none.")


def _local_devices(experiment: Experiment, hparams: HParams) -> devices.Local:
    """Chooses them, and says how they will compute."""
    has_mesh = hparams.mesh_shape not in ("", "none")
    local = devices.choose(experiment.worker_gpu, experiment.logical_cpus, has_mesh)
    path = "our kernels" if fused.may_serve() else "plain TensorFlow ops"
    path = "XLA" if experiment.compiles(has_mesh) else "DTensor" if has_mesh else path
    precision = precision_of(hparams, has_kernels=path == "our kernels")
    _log.info("Devices: %s, in %s, with %s.", local, precision, path)
    if experiment.worker_gpu is None and not experiment.logical_cpus:
        gpus.warn_if_unusable()
    return local


def train(config: Configuration, hparams_overrides: Sequence[str], profiles: bool = False) -> None:
    experiment, cluster = config.experiment, Cluster.from_environment()
    # A mistyped name should not wait for the data.
    hparams = config.hparams(hparams_overrides)
    registry.model(experiment.model)
    if not experiment.output_dir:
        raise UserError("Pass --output_dir, the directory for the run.")
    path = Path(experiment.output_dir)
    path.mkdir(parents=True, exist_ok=True)
    busy = f"Another trainer is writing to {path}. Stop it, or choose another --output_dir."
    lock = nullcontext() if cluster.index else storage.locked(path / ".lock", busy)
    log = f"train.worker-{cluster.index}.log" if cluster.index else "train.log"
    with lock, logs.to_file(path / log):
        try:
            local = _local_devices(experiment, hparams)
            with (
                Workers(cluster, experiment.worker_timeout_secs) as workers,
                Watchdog(experiment.watchdog_secs) as watchdog,
                _server(config) as served_by,
                Profiler(path) if profiles and not cluster.index else nullcontext() as hook,
                gpus.out_of_memory(_TO_SAVE_MEMORY),
            ):
                _train(config, hparams_overrides, local, workers, watchdog, served_by, hook)
        except Exception as error:
            _log.error("%s", error, extra={"file_only": True})
            raise


def _train(
    config: Configuration,
    hparams_overrides: Sequence[str],
    local: devices.Local,
    workers: Workers,
    watchdog: Watchdog,
    served_by: server.Server | None,
    profiler: Profiler | None,
) -> None:
    make_hparams = functools.partial(config.hparams, hparams_overrides)
    experiment, layout, origin = config.experiment, _layout(make_hparams()), config.origin
    path = Path(experiment.output_dir)
    with workers.connecting():
        placement = devices.start(workers, layout, local)
    config.fit_problem(make_hparams())
    corpus = _corpus(config, experiment.generate_data) if workers.is_chief else None
    workers.gather()
    corpus = (corpus or _corpus(config, generates=False)).under(make_hparams().noise)
    for line in corpus.summary():
        _log.info(line)
    config.fit_steps(corpus, hparams_overrides)
    experiment = config.experiment
    watchdog.expect("building the model", SLOW_WORK)
    stages, saved = _stages(config, make_hparams, corpus), Checkpoints(path)
    done = saved.newest().step if stages[1:] and saved.steps() else 0
    last = max(experiment.train_steps, done, 1)
    if stages[-1].start >= last:
        _log.warning("--train_steps counts all stages, and ends before the full model's.")

    def train_stage(stage: Stage, is_first: bool) -> None:
        hparams = make_hparams().override(stage.overrides)
        if layout := _layout(hparams):  # Mistakes then show before any memory is taken.
            TrainStep(_model(config, hparams, corpus, Plan(layout)))
        model = _model(config, hparams, corpus, placement)
        if isinstance(model, TakesServer):
            model.use_server(served_by)
        source = origin.source if origin else None
        trainer = Trainer(
            experiment.model, model, corpus, experiment, path, workers, watchdog, stage, source
        )
        _check_settings_act(config, hparams, stage, config.given_hparams(hparams_overrides))
        if is_first:
            config.warn_of_unused_bindings()
        if is_first and origin and origin.run:
            state = (source or saved.newest()).state
            saved_code.compare(origin.run.path, state, experiment.t2t_usr_dir)
        if is_first and workers.is_chief:
            text = config.complete_text(make_hparams(), corpus.manifest["given_options"])
            own_set, public = config.values_of_own_set(), origin.public_files() if origin else {}
            run_dir.write(experiment, make_hparams(), corpus, text, own_set, public)
            run_dir.enlist(path, corpus)
        if workers.is_chief:
            trainer.state.made_by = saved_code.save(path, experiment.t2t_usr_dir)
        _log.info(
            f"Training {experiment.model} ({experiment.hparams_set}, "
            f"{weight_count(model):,} weights) on {experiment.problem}, "
            f"in {trainer.update.precision}"
            f"{' with XLA' if trainer.update.xla else ''}"
            f"{'' if placement is ONE_DEVICE else f', on {placement}'}"
            f"{f', in {stage}' if stages[1:] else ''}."
        )
        trainer.train([profiler] if profiler else [])

    left = [x for x in stages if x.start < last and (x.end is None or x.end >= done)]
    for stage in left:
        watchdog.expect("building the model", SLOW_WORK)
        train_stage(stage, is_first=stage is left[0])


def dry_run(config: Configuration, hparams_overrides: Sequence[str]) -> Iterator[str]:
    """Yields the whole configuration and every variable.

    With no mesh it checks all that training would. With one it allocates nothing, and yields each
    variable's layout and each device's memory too.
    """
    experiment, hparams = config.experiment, config.hparams(hparams_overrides)
    gpus.use(0)  # It computes nothing, and may run where the GPUs are not.
    plan = Plan(layout) if (layout := _layout(hparams)) else None
    # It generates data that is missing, and replaces none.
    is_missing = not has_data(data_dir_of(config), config.problem_name)
    config.fit_problem(hparams)
    corpus = _corpus(config, experiment.generate_data and is_missing).under(hparams.noise)
    config.fit_steps(corpus, hparams_overrides)
    experiment, hparams = config.experiment, config.hparams(hparams_overrides)
    model = _model(config, hparams, corpus, plan or ONE_DEVICE)
    stages = _stages(config, functools.partial(config.hparams, hparams_overrides), corpus)
    if not plan:
        folder = Path(experiment.output_dir or os.devnull)
        saved = Checkpoints(folder)
        if stages[1:] and saved.steps() and saved.newest().step <= stages[-1].start:
            folder = Path(os.devnull)  # Its checkpoint is not yet of the full model.
        with _server(config) as served_by:
            if isinstance(model, TakesServer):
                model.use_server(served_by)
            source = config.origin.source if config.origin else None
            Trainer(experiment.model, model, corpus, experiment, folder, source=source)
        _check_settings_act(config, hparams, stages[-1], config.given_hparams(hparams_overrides))
        config.warn_of_unused_bindings()
    yield config.complete_text(hparams, corpus.manifest["given_options"])
    for path, parameter in model.parameters.items():
        dims = ", ".join(f"{dim.name}={dim.size}" for dim in parameter.dims)
        yield f"# {path} [{dims}] {plan.describe(parameter) if plan else ''}".rstrip()
    yield f"# {weight_count(model):,} weights"
    yield from (f"# {stage}" for stage in stages if stages[1:])
    if plan:
        step = TrainStep(model)
        groups = {
            "weights": [*model.parameters.values()],
            "gradients": [*step.optimizer.parameters.values(), *step.sums.values()],
            "optimizer slots": [*step.optimizer.slots.values()],
        }
        yield from (f"# {line}" for line in plan.memory(groups))
