"""A Latent Transformer's decoding for one example, from whole passes with no cache or search."""

import numpy as np
import tensorflow as tf

from t2t.features import Padded
from t2t.layers.module import Context
from t2t.state import State
from tests.helpers import log_softmax


def _encoded(model, source):
    return model._encode({"inputs": Padded.from_rows([source])}, Context())


def prior_log_probs(model, source, codes):
    """[len(codes) + 1, 2 + codes]: those of each code, and of what follows the last."""
    prior = model.prior
    x = tf.pad(prior.embedding(np.array([codes], int) + 2), [[0, 0], [1, 0], [0, 0]])
    x, _ = prior._run(x, prior.decoder.remember(_encoded(model, source)), State.start(), Context())
    return log_softmax(prior.embedding.logits(x[0]))


def greedy_codes(model, source, most):
    """Also returns the id that follows: the end, or at the limit perhaps another code."""
    codes = []
    while True:
        first = 1 if codes else 2  # There is at least one code.
        best = first + prior_log_probs(model, source, codes)[-1, first:].argmax()
        if best == 1 or len(codes) == most:
            return codes, best
        codes.append(best - 2)


def token_log_probs(model, source, codes):
    x = model._decompress(model.bottleneck.embed(tf.constant([codes])))
    x = model._run_decoder(x, tf.shape(x)[1:2], _encoded(model, source), Context())
    return log_softmax(model.head.logits(x[0]))


def decoded(model, source, codes, last, limit):
    """The ids with no end of sentence, and the log-probability of the codes and those."""
    prior, tokens = prior_log_probs(model, source, codes), token_log_probs(model, source, codes)
    ids = (1 + tokens[:limit, 1:].argmax(1)).tolist()
    ids = ids[: ids.index(1) + 1] if 1 in ids else ids
    score = prior[range(len(codes) + 1), [*np.add(codes, 2), last]].sum()
    return [i for i in ids if i != 1], score + tokens[range(len(ids)), ids].sum()
