"""Importing this registers every built-in problem."""

from t2t.data_generators import (
    program_problems,  # noqa: F401
    tfds_problems,  # noqa: F401
)
from t2t.data_generators.corpora import (
    algorithmic,  # noqa: F401
    babi,  # noqa: F401
    cifar,  # noqa: F401
    fsdd,  # noqa: F401
    g2p_cmudict,  # noqa: F401
    librispeech,  # noqa: F401
    mnist,  # noqa: F401
    moving_digits,  # noqa: F401
    multi30k,  # noqa: F401
    shakespeare,  # noqa: F401
    sst2,  # noqa: F401
)
from t2t.data_generators.own_files import (
    folder_problems,  # noqa: F401
    speech_files,  # noqa: F401
    text2class_files,  # noqa: F401
    text2self_files,  # noqa: F401
    text2text_files,  # noqa: F401
)
