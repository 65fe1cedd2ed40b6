"""Importing this registers every built-in problem."""

from t2t.data_generators import (  # noqa: F401
    algorithmic,
    babi,
    cifar,
    folder_problems,
    fsdd,
    g2p_cmudict,
    librispeech,
    mnist,
    moving_digits,
    multi30k,
    program_problems,
    shakespeare,
    speech_files,
    sst2,
    text2class_files,
    text2self_files,
    text2text_files,
    tfds_problems,
)
