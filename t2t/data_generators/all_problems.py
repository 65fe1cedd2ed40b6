"""Importing this registers every built-in problem."""

from t2t.data_generators import (  # noqa: F401
    algorithmic,
    babi,
    g2p_cmudict,
    mnist,
    multi30k,
    own_files,
    shakespeare,
    sst2,
    tfds_problems,
)
