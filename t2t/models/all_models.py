"""Importing this registers every built-in model and hparam set."""

from t2t.models import basic_hparams, ctc, lstm, transformer

__all__ = ["basic_hparams", "ctc", "lstm", "transformer"]
