"""A trained run as a layer of RASR's network. RASR fixes the names in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from t2t import runtime
from t2t.bridge import messages
from t2t.errors import UserError, unknown_name

__all__ = ["SprintNnPythonLayer"]

_KEYS = ("output_dir", "checkpoint_path", "t2t_usr_dir")


class SprintNnPythonLayer:
    """Gives the log posteriors of each frame. `config` is like `output_dir:/runs/a`.

    Args:
        config: Pairs for `output_dir`, `checkpoint_path` and `t2t_usr_dir`.
        **others: Whatever else RASR passes.
    """

    def __init__(self, config: str, **others: Any) -> None:
        runtime.import_tensorflow()
        import tensorflow as tf

        from t2t.experiment.run_dir import RunDir
        from t2t.features import Padded
        from t2t.layers.module import Context
        from t2t.models.abilities import ScoresFrames, require

        given = messages.parse_config(config)
        for key in given.keys() - _KEYS:
            raise unknown_name("key in the layer's config", key, _KEYS)
        if not given.get("output_dir"):
            raise UserError("The layer's config needs output_dir:<the run directory>.")
        loaded, _ = RunDir(given["output_dir"]).load_model(given.get(_KEYS[1]), given.get(_KEYS[2]))
        model = require(loaded, ScoresFrames, "RASR's layer")
        if not model.features["inputs"].is_frames or model.hparams.sequence_loss == "segmental":
            raise UserError(f"{given['output_dir']} is not a run that scores frames of speech.")
        self._inputs, self._outputs = model.features["inputs"].dims[1].size, model.loss.classes.size

        def log_posteriors(frames: tf.Tensor) -> tf.Tensor:
            batch = {"inputs": Padded(frames[None], tf.shape(frames)[:1])}
            log_probs = model.frame_scores(batch, Context()).values
            return model.loss.at_input_rate(log_probs, tf.shape(frames)[0])[0]

        signature = [tf.TensorSpec([None, self._inputs])]
        self._log_posteriors = tf.function(log_posteriors, signature, autograph=False)

    def setInputDimension(self, stream: int, size: int) -> None:
        if (stream, size) != (0, self._inputs):
            raise UserError(
                f"The run takes stream 0 with {self._inputs} features, not stream {stream} with "
                f"{size}."
            )

    def setOutputDimension(self, size: int) -> None:
        if size != self._outputs:
            raise UserError(f"The run scores {self._outputs} classes, not {size}.")

    def forward(self, input: Sequence[np.ndarray]) -> np.ndarray:
        """From one matrix of [feature, time] to [class, time].

        Args:
            input: A list of that one matrix.
        """
        shapes = [np.shape(each) for each in input]
        if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != self._inputs:
            raise UserError(f"The layer takes one matrix of {self._inputs} rows, not {shapes}.")
        if not shapes[0][1]:
            return np.zeros([self._outputs or 0, 0], np.float32)
        return self._log_posteriors(np.asarray(input[0], np.float32).T).numpy().T

    def backpropagate(self, errorSignalIn: np.ndarray) -> None:
        raise UserError("RASR cannot train this layer. Have it serve a loss to t2t-trainer.")

    def isTrainable(self) -> bool:
        return False

    def getNumberOfFreeParameters(self) -> int:
        return 0

    def initializeNetworkParameters(self, *arguments: Any, **others: Any) -> None:
        """The weights are the run's, and RASR neither sets nor saves them.

        Args:
            *arguments: Not used.
            **others: Not used.
        """

    loadNetworkParameters = saveNetworkParameters = finalize = initializeNetworkParameters
