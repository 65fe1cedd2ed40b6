"""The evaluations on the dev set within training, and what they decide."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from t2t import metrics, registry
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.corpus import Corpus
from t2t.distribute.workers import Workers
from t2t.errors import UserError
from t2t.models.causality import refuse_peeking
from t2t.models.model import Model, build_model
from t2t.search.options import DecodeOptions
from t2t.training.evaluation import Evaluator
from t2t.training.history import Criterion
from t2t.training.options import TrainerOptions
from t2t.training.rate_control import Newbob
from t2t.training.state import TrainingState

_log = logging.getLogger(__name__)


class Validation:
    """Decides the best step, when to stop early, and Newbob's factor on the learning rate.

    Attributes:
        evaluator: None where there is no evaluation.
    """

    def __init__(self, name: str, model: Model, corpus: Corpus, options: TrainerOptions) -> None:
        self._model = self._evaluated = model
        self.evaluator, self.criterion, self.factor = None, Criterion("", minimize=True), 1.0
        # Searches have dynamic shapes, which a mesh cannot run. So evaluation has a whole copy.
        if model.inventory.placement.is_mesh and options.local_eval_frequency:
            with tf.device("CPU:0"):
                self._evaluated = build_model(name, model.hparams, model.features)
        if not self._evaluated.inventory.placement.is_mesh:
            refuse_peeking(self._evaluated)
        how = DatasetSplit.EVAL, DecodeOptions.create(options.decode_hparams), options.eval_steps
        watched = options.eval_early_stopping_metric, model.hparams.values().get("newbob_metric")
        more = [
            x for x in registry.METRICS.entries() if x in (str(y).split("/")[-1] for y in watched)
        ]
        more = [*metrics.names_in(options.eval_metrics), *more]
        evaluator = options.local_eval_frequency and Evaluator(self._evaluated, corpus, *how, more)
        if evaluator and evaluator.examples:
            self.evaluator = evaluator
            self.criterion = Criterion.create(options, evaluator.metric_names)
        elif options.eval_early_stopping_steps:
            raise UserError("Early stopping needs dev examples, and local_eval_frequency above 0.")
        elif evaluator:
            _log.warning("%s has 0 dev examples, so there is no evaluation.", corpus.problem)
        names = self.evaluator.metric_names if self.evaluator else ()
        self._control = Newbob.create(model.hparams, names)

    def __call__(self, between_batches: Callable[[], None], workers: Workers) -> dict[str, Any]:
        assert self.evaluator
        is_copy = self._evaluated is not self._model
        for path, parameter in self._model.parameters.items() if is_copy else ():
            self._evaluated.parameters[path].write(parameter.read())
        with tf.device("CPU:0") if is_copy else contextlib.nullcontext():
            return self.evaluator(between_batches, workers)

    def take_over(self, state: TrainingState, steps: Iterable[int]) -> None:
        """For a resumed run, whose best step may be another under the present measure."""
        best = self.criterion.best_step(state.history, steps)
        if self.evaluator and state.best_step is not None and state.best_step != best:
            _log.info("Step %d was the best until now, and is kept.", state.best_step)
            state.former_bests = sorted({*state.former_bests, state.best_step})
            state.best_step = best

    def update_factor(self, state: TrainingState) -> None:
        if self._control:
            own = [history for index, history in state.past if index == state.stage["index"]]
            before = self.factor
            self.factor = [1, *self._control.factors([*own, state.history])][-1]
            if self.factor != before:
                _log.info("Newbob's factor on the learning rate is %.4g.", self.factor)
