"""Hparam sets that only Tensor2Tensor 1.x users ask for. Importing this registers them."""

from t2t import registry
from t2t.hparams import HParams
from t2t.models import lstm, transformer


@registry.register_hparams
def transformer_base_v1() -> HParams:
    """The base model as Vaswani et al. published it, with post-norm."""
    hparams = transformer_base_v2()
    hparams.layer_preprocess_sequence, hparams.layer_postprocess_sequence = "none", "dan"
    hparams.attention_dropout = hparams.relu_dropout = 0.0
    hparams.learning_rate, hparams.learning_rate_warmup_steps = 0.1, 4000
    return hparams


@registry.register_hparams
def transformer_base_v2() -> HParams:
    """The base model on the legacy schedule."""
    hparams = transformer.transformer_base()
    hparams.learning_rate_schedule, hparams.learning_rate_constant = "legacy", 1.0
    hparams.optimizer_adam_beta2 = 0.98
    return hparams


@registry.register_hparams
def transformer_base_v3() -> HParams:
    """Another name for transformer_base."""
    return transformer.transformer_base()


@registry.register_hparams
def transformer_big_single_gpu() -> HParams:
    """The big model, with less dropout and a longer warm-up."""
    hparams = transformer.transformer_big()
    hparams.layer_prepostprocess_dropout = 0.1
    hparams.learning_rate_warmup_steps = 16000
    return hparams


@registry.register_hparams
def transformer_tpu() -> HParams:
    """The base model with Adafactor and short texts. It needs no TPU."""
    hparams = transformer.transformer_base()
    hparams.batch_size, hparams.max_length = 2048, 64
    hparams.optimizer = "Adafactor"
    hparams.learning_rate_schedule, hparams.learning_rate_warmup_steps = "rsqrt_decay", 10000
    return hparams


def _with_old_lstm_sizes(hparams: HParams) -> HParams:
    hparams.hidden_size, hparams.num_hidden_layers, hparams.dropout = 128, 2, 0.2
    hparams.batch_size = 1024
    return hparams


@registry.register_hparams
def lstm_seq2seq() -> HParams:
    """2+2 layers of width 128, on the schedule of lstm_seq2seq_tiny."""
    return _with_old_lstm_sizes(lstm.lstm_seq2seq_tiny())


@registry.register_hparams
def lstm_luong_attention() -> HParams:
    """The same, with one head of attention."""
    hparams = _with_old_lstm_sizes(lstm.lstm_seq2seq_attention_tiny())
    hparams.num_heads = 1
    return hparams


@registry.register_hparams
def lstm_attention() -> HParams:
    """Another name for lstm_luong_attention. We have no additive attention."""
    return lstm_luong_attention()
