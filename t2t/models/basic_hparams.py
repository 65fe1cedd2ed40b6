"""The hparams that the trainer and T2TModel read. Every set starts from these."""

import re

from t2t import registry
from t2t.errors import UserError
from t2t.hparams import HParams

__all__ = ["basic_params1"]

# Hparams that a saved run may lack, each with the value under which that run was trained.
WHEN_ABSENT = {
    "attention_window": 0,
    "max_position_offset": 0,
    "symbol_dropout": 0.0,
    "recompute_activations": False,
    "learning_rate_control": "constant",
    "chunk_size": 0,
    "contrastive_loss_weight": 0.0,
    "ctc_loss_weight": 0.0,
    "sequence_loss": "ctc",
    "label_prior_scale": 0.0,
    "served": "none",
    "num_frame_classes": 0,
    "cut_class_inputs": False,
    "max_dropped_share": 1.0,
}

_ONLY_TRAINING = {"act_halting_bias_init", "act_loss_weight", "prior_scale", "unmasked_percentage"}
_ONLY_TRAINING |= {"beta", "decay", "dead_code_threshold", "noise_dev", "num_samples"}
_ONLY_TRAINING |= {"temperature_warmup_steps", "batch_norm_momentum"}
_ONLY_TRAINING |= {"moe_loss_coef", "moe_overhead_train"}
_ONLY_TRAINING |= {"contrastive_mask_share", "contrastive_mask_length", "served"}
_ONLY_TRAINING |= {"contrastive_loss_weight", "ctc_loss_weight", "label_prior_scale"}
_ONLY_TRAINING |= {"mirror", "color_jitter", "lighting_noise"}
_FAMILIES = {
    "recurrence_type": "universal_transformer or universal_transformer_encoder",
    "num_prior_layers": "transformer_ae",
}

# The hparam that decides whether those with each prefix are read.
_SWITCHES = {
    "learning_rate": "learning_rate_schedule",
    "newbob_": "learning_rate_control",
    "optimizer_": "optimizer",
    "moe_": "ffn_layer",
    "max_relative_position": "self_attention_type",
    "max_position_offset": "pos",
    "act_": "recurrence_type",
    "chunk_step": "chunk_size",
    "contrastive_": "contrastive_loss_weight",
    "batch_norm_": "norm_type",
    "layout": "mesh_shape",
}


def training_hparams() -> HParams:
    """Those that say how to train, and not what."""
    hparams = HParams(precision="auto", training_objective="likelihood", frozen_prefixes=[])
    hparams.add_hparam("mesh_shape", "")
    hparams.add_hparam("layout", "")
    hparams.add_hparam("recompute_activations", False)

    hparams.add_hparam("batch_size", 4096, minimum=1)
    hparams.add_hparam("use_fixed_batch_size", False)
    hparams.add_hparam("batch_shuffle_size", 512, minimum=1)
    hparams.add_hparam("min_length", 0, minimum=0)
    hparams.add_hparam("max_length", 256, minimum=0)
    hparams.add_hparam("max_dropped_share", 0.02, minimum=0)
    hparams.add_hparam("cut_class_inputs", True)
    hparams.add_hparam("max_input_seq_length", 0, minimum=0)
    hparams.add_hparam("max_target_seq_length", 0, minimum=0)
    hparams.add_hparam("min_length_bucket", 8, minimum=1)
    hparams.add_hparam("length_bucket_step", 1.1, minimum=1)

    hparams.add_hparam("label_smoothing", 0.1, minimum=0, below=1)
    hparams.add_hparam("symbol_dropout", 0.0, minimum=0, below=1)
    hparams.add_hparam("max_position_offset", 0, minimum=0, below=2**20)
    hparams.add_hparam("clip_grad_norm", 2.0, minimum=0)
    hparams.add_hparam("weight_decay", 0.0, minimum=0)
    hparams.add_hparam("optimizer", "adam")
    hparams.add_hparam("optimizer_adam_beta1", 0.9, minimum=0, below=1)
    hparams.add_hparam("optimizer_adam_beta2", 0.997, minimum=0, below=1)
    hparams.add_hparam("optimizer_adam_epsilon", 1e-6, minimum=1e-30)
    hparams.add_hparam("optimizer_momentum_momentum", 0.9, minimum=0, below=1)
    hparams.add_hparam("optimizer_momentum_nesterov", False)
    hparams.add_hparam("optimizer_lars_trust", 0.001, minimum=0)
    hparams.add_hparam("optimizer_lars_offset", 1e-9, minimum=0)
    hparams.add_hparam("optimizer_adafactor_beta1", 0.0, minimum=0, below=1)
    hparams.add_hparam("optimizer_adafactor_memory_exponent", 0.8, minimum=0)
    hparams.add_hparam("optimizer_adafactor_clipping_threshold", 1.0, minimum=0)
    hparams.add_hparam("optimizer_adafactor_factored", True)
    hparams.add_hparam("optimizer_adafactor_multiply_by_parameter_scale", True)
    hparams.add_hparam("optimizer_multistep_accumulate_steps", 0, minimum=0)

    hparams.add_hparam("learning_rate_schedule", "constant*linear_warmup")
    hparams.add_hparam("learning_rate_constant", 1e-3, minimum=0)
    hparams.add_hparam("learning_rate", 0.1, minimum=0)
    hparams.add_hparam("learning_rate_warmup_steps", 100, minimum=0)
    hparams.add_hparam("learning_rate_decay_steps", 5000, minimum=1)
    hparams.add_hparam("learning_rate_decay_rate", 1.0, minimum=0)
    hparams.add_hparam("learning_rate_decay_staircase", False)
    hparams.add_hparam("learning_rate_minimum", 0.0, minimum=0)

    hparams.add_hparam("learning_rate_control", "constant")
    hparams.add_hparam("newbob_metric", "loss")
    hparams.add_hparam("newbob_threshold", -0.01)
    hparams.add_hparam("newbob_decay", 0.5, minimum=0)
    hparams.add_hparam("newbob_growth", 1.0, minimum=0)
    hparams.add_hparam("newbob_minimum", 0.0, minimum=0)
    hparams.add_hparam("newbob_window", 5, minimum=1)
    hparams.add_hparam("newbob_interval", 0, minimum=0)
    hparams.add_hparam("newbob_hold_epochs", 1, minimum=1)
    hparams.add_hparam("newbob_divide_by_old", False)
    return hparams


def may_change(name: str) -> bool:
    """Whether the same weights still mean the same under another value of this hparam."""
    is_known = name in training_hparams() or name in _ONLY_TRAINING
    return is_known or bool(re.search("dropout|initializer|low_memory|specaugment", name))


def why_unread(name: str, hparams: HParams) -> str:
    """Says which hparam to set, so that `name` acts or in its place."""
    values = hparams.values()
    if name == "learning_rate":
        return f"Set learning_rate_constant, which scales {values['learning_rate_schedule']}."
    if name == "learning_rate_constant" and values["learning_rate_schedule"] == "legacy":
        return "Set learning_rate, which scales the legacy schedule."
    if name == "num_hidden_layers" and values.get("num_encoder_layers"):
        return "Set num_encoder_layers and num_decoder_layers, which override it."
    for prefix, switch in _SWITCHES.items():
        if name.startswith(prefix) and switch in values:
            return f"Set {switch} too, which is {values[switch]!r}, or leave it out."
    return "This model does not use it on this data. Leave it out."


def check_family(model: str, hparams_set: str, hparams: HParams) -> None:
    """Refuses a set of one family under a model of another, which would train and be neither."""
    for name, models in _FAMILIES.items():
        if name in hparams and not hparams.was_read(name):
            raise UserError(
                f"{hparams_set} has the hparam {name}, which the model {model} does not read. "
                f"Pass --model={models}, or another --hparams_set."
            )


@registry.register_hparams("basic_1")
def basic_params1() -> HParams:
    """What every model needs: batching, Adam, a schedule and embeddings."""
    hparams = training_hparams()
    hparams.add_hparam("hidden_size", 64, minimum=1)
    hparams.add_hparam("shared_embedding", False)
    hparams.add_hparam("shared_embedding_and_softmax_weights", False)

    hparams.add_hparam("subsample_inputs", 4, minimum=1, below=65)
    for axis, share in ("time", 0.05), ("channel", 0.2):
        hparams.add_hparam(f"specaugment_{axis}_masks", 2, minimum=0, below=101)
        hparams.add_hparam(f"specaugment_{axis}_share", share, minimum=0, below=1)
    hparams.add_hparam("chunk_size", 0, minimum=0, below=2**16)
    hparams.add_hparam("chunk_step", 0, minimum=0)
    hparams.add_hparam("contrastive_loss_weight", 0.0, minimum=0)
    hparams.add_hparam("contrastive_mask_share", 0.2, minimum=0, below=1)
    hparams.add_hparam("contrastive_mask_length", 3, minimum=1, below=1025)
    return hparams


def batch_frames(hparams: HParams) -> HParams:
    """Batches of a minute of speech, with utterances of up to 36 seconds."""
    hparams.batch_size = 6000
    hparams.max_length = 3600
    hparams.min_length_bucket = 32
    hparams.length_bucket_step = 1.2
    hparams.batch_shuffle_size = 64
    return hparams
