"""Importing this registers every built-in problem."""

from t2t.data_generators import g2p_cmudict, multi30k, text2text_files, tfds_problems

__all__ = ["g2p_cmudict", "multi30k", "text2text_files", "tfds_problems"]
