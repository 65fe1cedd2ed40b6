"""Finds a user's decoder that sees later targets, and so scores well without having learned."""

import numpy as np
import tensorflow as tf

from t2t import registry
from t2t.errors import UserError
from t2t.features import Padded
from t2t.layers.module import Context
from t2t.models.model import Model, is_searched
from t2t.models.t2t_model import T2TModel

_LENGTH = 8


def refuse_peeking(model: Model) -> None:
    """Changes the later targets of a made-up example, and compares the logits before them.

    A model with a `decode` of its own may be meant to see all its targets.
    """
    kind = type(model)
    if not isinstance(model, T2TModel) or registry.is_built_in(kind):
        return
    length = model.features["targets"].dims[0].size or _LENGTH
    if not is_searched(model) or length < 2:
        return
    size = model.vocab_dim("targets").size or 0
    ids = np.random.default_rng(0).integers(0, size, length)
    # Row n differs from the last row in its targets from n on.
    rows = [np.where(np.arange(length) < n, ids, (ids + 1) % size) for n in range(length + 1)]
    batch = {"targets": Padded.from_rows(rows)}
    if inputs := model.features.get("inputs"):
        ones = np.ones([dim.size or 4 * _LENGTH for dim in inputs.dims])
        batch["inputs"] = Padded.from_rows([ones] * len(rows), inputs.dtype)
    run = tf.function(lambda: T2TModel._teacher_forced(model, batch, Context()), autograph=False)
    outputs = run().numpy()
    for n in range(length):
        if np.abs(outputs[n, : n + 1] - outputs[-1, : n + 1]).max() > 1e-4 * np.abs(outputs).max():
            raise UserError(
                f"The `body` of {kind.__name__} lets a position see later targets, so it would "
                "score well in training and fail in decoding. Pad convolutions on the left only, "
                "and mask attention and pooling over time."
            )
