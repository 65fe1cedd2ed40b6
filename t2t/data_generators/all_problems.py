"""Importing this registers every built-in problem."""

from t2t.data_generators import (  # noqa: F401
    algorithmic,
    babi,
    g2p_cmudict,
    mnist,
    multi30k,
    shakespeare,
    sst2,
    text2class_files,
    text2self_files,
    text2text_files,
    tfds_problems,
)
