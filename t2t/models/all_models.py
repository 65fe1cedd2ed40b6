"""Importing this registers every built-in model and hparam set."""

from t2t.models import (  # noqa: F401
    autoencoder,
    basic_hparams,
    classifier,
    ctc,
    lstm,
    mtf_transformer,
    resnet,
    transformer,
    transformer_ae,
    universal_transformer,
)
