"""Rounds a search's batch up to one of a few shapes, since XLA compiles again for each."""

from collections.abc import Callable

import numpy as np

from t2t import backend, graph_cache
from t2t.errors import UserError
from t2t.features import Batch, Padded
from t2t.models.model import Model, has_bounded_state, is_ours, is_searched
from t2t.search.base import Hypotheses, SearchRequest
from t2t.search.options import DecodeOptions

_LEAST_ROWS, _LEAST_LENGTH = 8, 32


def are_wanted(model: Model, options: DecodeOptions) -> bool:
    is_able = is_searched(model) and has_bounded_state(model)
    if options.xla_compile == "true" and not is_able:
        raise UserError(
            "xla_compile is for a model that writes token by token, with a state that grows only "
            "in attention's caches."
        )
    is_usual = (
        options.xla_compile == "auto" and is_able and is_ours(model) and backend.prefers_xla()
    )
    return is_usual or options.xla_compile == "true"


def _power_of_two(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


@graph_cache.mended()
def search(
    model: Model, compiled: Callable[..., Hypotheses], batch: Batch, request: SearchRequest
) -> Hypotheses:
    """The added rows repeat the last one, and so end with it."""
    count = len(request.limits)
    rows = np.minimum(np.arange(1 if count == 1 else _power_of_two(count, _LEAST_ROWS)), count - 1)

    def filled(x: Padded, is_sequence: bool, before: bool = False) -> Padded:
        values, lengths = (np.asarray(each)[rows] for each in x)
        if not is_sequence:
            return Padded(values, lengths)
        more = _power_of_two(values.shape[1], _LEAST_LENGTH) - values.shape[1]
        padding = [[0, 0], [more, 0] if before else [0, more]] + [[0, 0]] * (values.ndim - 2)
        return Padded(np.pad(values, padding, constant_values=-before), lengths + more * before)

    prompts = filled(request.prompts, not batch, model.skips_padding)
    limits, keys, *heat = (np.asarray(x)[rows] for x in (*request[1:3], *request.heat))
    room = prompts.values.shape[1] + _power_of_two(int(limits.max()), _LEAST_LENGTH)
    ids, lengths, scores = compiled(
        {name: filled(x, model.features[name].is_sequence) for name, x in batch.items()},
        SearchRequest(prompts, limits, keys, tuple(heat), (np.int32(room),)),
    )
    added = prompts.lengths[0] - np.asarray(request.prompts.lengths)[0]
    found = np.asarray(ids)[:, :, added:], np.asarray(lengths) - added, np.asarray(scores)
    return Hypotheses(*(each[:count] for each in found))
