"""An hparam set is a function that edits a parent set."""

from t2t import registry
from t2t.hparams import HParams
from t2t.models.basic_hparams import basic_params1


@registry.register_hparams
def conv_attention_small() -> HParams:
    """For the model conv_attention."""
    hparams = basic_params1()
    hparams.batch_size = 512
    hparams.learning_rate_constant = 0.005
    hparams.add_hparam("window", 4, minimum=1)
    hparams.add_hparam("dropout", 0.05, minimum=0, below=1)
    return hparams
