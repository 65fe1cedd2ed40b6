"""Which search the decode hparams ask for."""

from t2t.search.beam import beam_search
from t2t.search.greedy import greedy_search, sample
from t2t.search.task import Hypotheses, Task


def search(task: Task) -> Hypotheses:
    if task.options.temperature:
        return sample(task)
    return beam_search(task) if task.options.beam_size > 1 else greedy_search(task)
