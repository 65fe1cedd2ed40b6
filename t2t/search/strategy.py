"""Which search the decode hparams ask for."""

import math

import tensorflow as tf

from t2t.search.base import Hypotheses, Search, SearchRequest
from t2t.search.beam import BeamSearch
from t2t.search.greedy import GreedySearch, Sampling, draw, uniforms
from t2t.search.options import DecodeOptions


def kind_of_search(options: DecodeOptions) -> type[Search]:
    likeliest = BeamSearch if options.beam_size > 1 else GreedySearch
    return Sampling if options.temperature else likeliest


def classes(log_probs: tf.Tensor, request: SearchRequest, options: DecodeOptions) -> Hypotheses:
    """The likeliest of [batch, classes], or samples of them. There is nothing to search."""
    beam = options.beam_size
    if options.temperature:
        ids = draw(
            tf.stack([log_probs] * beam, 1), uniforms(request.keys, 1, options)[:, 0], options
        )
        scores = tf.gather(log_probs, ids, batch_dims=1)
    else:
        enough = tf.pad(log_probs, [[0, 0], [0, beam]], constant_values=-math.inf)
        scores, ids = tf.math.top_k(enough, beam)
    return Hypotheses(ids[..., None], tf.ones_like(ids), scores).best(beam)
