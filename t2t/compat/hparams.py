"""The hparams of Tensor2Tensor 1.x that ours lack, in sets, command lines and `hparams.json`."""

import logging
from collections.abc import Mapping
from typing import Any

from t2t.compat.settings import fixed, ignored, off
from t2t.errors import UserError
from t2t.hparams import HParams, split_assignments

_log = logging.getLogger(__name__)

# With another value, the same weights would compute something else.
OF_THE_MODEL = {
    **off(
        """add_ffn_unit_to_the_transition_function add_sru attention_key_channels
        attention_value_channels attention_variables_3d bottom hard_attention_k input_modalities
        mix_with_transformer modality name num_area_layers position_features position_start_index
        proximity_bias symbol_modality_skip_top top unidirectional_encoder"""
    ),
    **fixed(
        {
            "add_or_concat_timing_signal": "add",
            "causal_decoder_self_attention": True,
            "multiproblem_vocab_size": -1,
            "prepend_mode": "none",
            "target_modality": "default",
            "vocab_divisor": 1,
            "weight_dtype": "float32",
        }
    ),
}
# With another value, training or decoding would go otherwise, and trained weights stay good.
OF_THE_RECIPE = {
    **off(
        """grad_noise_scale gumbel_noise_weight loss optimizer_zero_grads pretrained_model_dir
        scheduled_sampling_prob split_targets_chunk_length split_to_length warm_start_from_second
        weight_noise weights_fn"""
    ),
    **fixed({"optimizer_adafactor_decay_type": "pow"}),
    **fixed({"sampling_method": "argmax"}, "The decode hparams temperature and top_k sample."),
}
_NO_EFFECT = {
    **ignored(
        """add_relative_to_values area_key_mode area_value_mode compress_steps conv_first_kernel
        couple_carry_transform_gates daisy_chain_variables data_dir depth_embedding dwa_elements
        eval_drop_long_sequences eval_freq_in_steps eval_run_autoregressive eval_steps
        eval_timeout_mins factored_logits force_full_predict gate_ffn_layer
        heads_share_relative_embedding kernel_height kernel_width learning_rate_cosine_cycle_steps
        lstm_forget_bias max_area_height max_area_width memory_height mlperf_mode model_dir
        mixed_precision_optimizer_init_loss_scale mixed_precision_optimizer_loss_scaler
        moe_hidden_sizes moe_k moe_loss_coef moe_num_experts moe_overhead_eval moe_overhead_train
        multiproblem_fixed_train_length multiproblem_label_weight multiproblem_max_input_length
        multiproblem_max_target_length multiproblem_mixing_schedule multiproblem_per_task_threshold
        multiproblem_reweight_label_loss multiproblem_schedule_max_examples
        multiproblem_schedule_threshold multiproblem_target_eval_only nbr_decoder_problems
        no_data_parallelism num_mixedin_layers optimizer_adafactor_beta2 overload_eval_metric_name
        pack_dataset pad_batch parameter_attention_key_channels parameter_attention_value_channels
        schedule scheduled_sampling_gold_mixin_prob scheduled_sampling_method
        scheduled_sampling_num_passes scheduled_sampling_warmup_schedule
        scheduled_sampling_warmup_steps split_targets_max_chunks split_targets_strided_training
        std_server_protocol summarize_grads summarize_vars symbol_modality_num_shards
        tpu_enable_host_call train_steps transform_bias_init use_custom_ops
        use_memory_as_final_state use_pad_remover video_num_input_frames video_num_target_frames
        warm_start_from"""
    ),
    **ignored("activation_dtype gpu_automatic_mixed_precision", "See the hparam precision."),
    **ignored(
        """attention_dropout_broadcast_dims layer_prepostprocess_dropout_broadcast_dims
        relu_dropout_broadcast_dims""",
        "Each value gets a draw of its own.",
    ),
    **ignored("dropout", "The Transformer's is layer_prepostprocess_dropout."),
    **ignored("initializer initializer_gain", "Each layer has an initializer of its own."),
    **ignored("learning_rate_decay_scheme", "learning_rate_schedule says it all."),
    **ignored("sampling_keep_top_k sampling_temp", "See the decode hparams top_k and temperature."),
}
KNOWN = OF_THE_MODEL | OF_THE_RECIPE | _NO_EFFECT

# What a set may read before it changes it, as in `hparams.dropout *= 2`.
_OLD_VALUES = {"dropout": 0.2, "symbol_modality_num_shards": 16, "sampling_temp": 1.0}
_NONE_IS_ZERO = ("clip_grad_norm", "learning_rate_minimum", "optimizer_multistep_accumulate_steps")


def in_our_terms(name: str, value: Any) -> Any:
    return 0 if value is None and name in _NONE_IS_ZERO else value


def _check(hparams: HParams, name: str, value: Any) -> None:
    is_legacy = hparams.values().get("learning_rate_schedule") == "legacy"
    if name == "learning_rate_decay_scheme" and is_legacy and value != "noam":
        raise UserError(
            f"The hparam {name} is {value!r}, and our legacy schedule is only noam. Write "
            "learning_rate_schedule as factors, such as constant*linear_warmup*cosdecay."
        )
    KNOWN[name].check(f"The hparam {name}", value)


def parse(hparams: HParams, text: str) -> None:
    """As `HParams.parse`, but an old name that the set lacks warns, or is refused as lacking."""
    pairs = split_assignments(text)
    old = {name: value for name, value in pairs if name in KNOWN and name not in hparams}
    hparams.parse(",".join(f"{name}={value}" for name, value in pairs if name not in old))
    for name, value in old.items():
        _check(hparams, name, value)


class OldHParams(HParams):
    """What an old user directory gets from a set: ours, with the old names and methods too."""

    @classmethod
    def of(cls, hparams: HParams) -> "OldHParams":
        old = cls()
        vars(old).update(vars(hparams))
        return old

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self or name not in KNOWN:
            return super().__getattr__(name)
        if name in ("bottom", "loss", "modality", "name", "top", "weights_fn"):
            return _NoModalities(name)
        default = _OLD_VALUES.get(name, (KNOWN[name].only or [0])[0])
        return vars(self).get("_ignored", {}).get(name, default)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in KNOWN and name not in self:
            _check(self, name, value)
            vars(self).setdefault("_ignored", {})[name] = value
        else:
            self.override({name: in_our_terms(name, value)})

    set_hparam = __setattr__

    def add_hparam(self, name: str, value: Any, **bounds: Any) -> None:
        is_set = name in self and (name in KNOWN or self._declarations[name].since == 1)
        if is_set or name in OF_THE_MODEL or name in OF_THE_RECIPE:
            setattr(self, name, value)
        else:
            super().add_hparam(name, "none" if value is None else value, **bounds)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def override_from_dict(self, values: Mapping[str, Any]) -> "OldHParams":
        for name, value in values.items():
            setattr(self, name, value)
        return self

    def parse(self, text: str) -> "OldHParams":
        parse(self.plain(), text)
        return self

    def plain(self) -> HParams:
        """It shares these values, and knows none of the old names."""
        plain = HParams()
        vars(plain).update(vars(self))
        return plain


class _NoModalities(dict[str, Any]):
    def __init__(self, name: str) -> None:
        self._name = name

    def __setitem__(self, feature: str, value: Any) -> None:
        OF_THE_RECIPE["loss"].check(f"The hparam {self._name}", {feature: value})
