"""The families of language models: GPT-2, Llama, and Qwen 2 and 3."""

import dataclasses
from typing import Any

from t2t.pretrained.family import Config, Family, Weight, feed_forward, in_attention, unsupported

_THIRDS = ("query", "key", "value")


def _gpt2_hparams(config: Config) -> dict[str, Any]:
    return {
        "hidden_size": config["n_embd"],
        "filter_size": config.get("n_inner") or 4 * config["n_embd"],
        "num_heads": config["n_head"],
        "num_hidden_layers": config["n_layer"],
        "ffn_layer": feed_forward(config, "activation_function"),
        "attention_bias": True,
        "scale_queries": config["scale_attn_weights"],
        "norm_epsilon": config["layer_norm_epsilon"],
        "pos": "emb",
        "max_positions": config["n_positions"],
        "layer_prepostprocess_dropout": config["resid_pdrop"],
        "attention_dropout": config["attn_pdrop"],
    }


def _gpt2_odd(path: str, config: Config, weight: Weight) -> Weight:
    """Its matrices are as ours. To divide a layer's logits is to divide its queries."""
    parts = path.split("/")
    third = _THIRDS.index(parts[-2]) if parts[-2] in _THIRDS else None
    is_divided = third == 0 and config.get("scale_attn_by_inverse_layer_idx")
    divisor = 1 + int(parts[1].removeprefix("layer_")) if is_divided else 1
    return weight._replace(transposed=False, third=third, divisor=divisor)


GPT2 = Family(
    kind="language model",
    classes="GPT2",
    defaults={"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "scale_attn_weights": True}
    | {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "bos_token_id": 50256, "eos_token_id": 50256},
    hparams=_gpt2_hparams,
    rate=5e-5,
    prefix="transformer.",
    block="h.{n}.",
    parts={
        **in_attention("self_attention", "c_attn c_attn c_attn c_proj", "attn."),
        "self_attention_norm": "ln_1",
        "feed_forward/widen": "mlp.c_fc",
        "feed_forward/narrow": "mlp.c_proj",
        "feed_forward_norm": "ln_2",
    },
    layers={
        "embedding": "wte",
        "head": "/lm_head",
        "decoder_entry/positions": "wpe",
        "decoder/norm": "ln_f",
    },
    odd=_gpt2_odd,
    spare=r".*\.attn\.(masked_)?bias",
)


def _rotary(config: Config) -> dict[str, Any]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = {"rope_theta": config["rope_theta"], **(config.get(key) or {})}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or given.get("partial_rotary_factor", 1) != 1:
        raise unsupported(key, config[key])
    hparams = {"pos": "rotary", "rotary_base": given["rope_theta"]}
    if kind == "llama3":
        length = given["original_max_position_embeddings"]
        hparams["rotary_wavelengths"] = [
            length / given[f"{x}_freq_factor"] for x in ("high", "low")
        ]
    return hparams if kind == "default" else hparams | {"rotary_factor": given["factor"]}


def _llama_hparams(config: Config) -> dict[str, Any]:
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise unsupported("layer_types", config["layer_types"])
    return _rotary(config) | {
        "hidden_size": config["hidden_size"],
        "filter_size": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config.get("num_key_value_heads") or 0,
        "head_size": config.get("head_dim") or 0,
        "num_hidden_layers": config["num_hidden_layers"],
        "ffn_layer": feed_forward(config, "hidden_act", gated=True),
        "ffn_bias": config.get("mlp_bias", False),
        "attention_bias": config.get("attention_bias", False),
        "norm_type": "rms",
        "norm_epsilon": config["rms_norm_eps"],
        "max_positions": config["max_position_embeddings"],
        "attention_dropout": config.get("attention_dropout", 0.0),
    }


LLAMA = Family(
    kind="language model",
    classes="Llama",
    defaults={"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    | {"tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2},
    only={"partial_rotary_factor": 1, "use_sliding_window": False, "rope_interleaved": False},
    hparams=_llama_hparams,
    rate=5e-5,
    prefix="model.",
    block="layers.{n}.",
    parts={
        **in_attention("self_attention", "q_proj k_proj v_proj o_proj", "self_attn."),
        "self_attention/query_norm": "self_attn.q_norm",
        "self_attention/key_norm": "self_attn.k_norm",
        "self_attention_norm": "input_layernorm",
        "feed_forward/widen": "mlp.gate_proj",
        "feed_forward/gate": "mlp.up_proj",
        "feed_forward/narrow": "mlp.down_proj",
        "feed_forward_norm": "post_attention_layernorm",
    },
    layers={"embedding": "embed_tokens", "head": "/lm_head", "decoder/norm": "norm"},
    spare=r".*rotary_emb\.inv_freq",
)
QWEN2 = dataclasses.replace(
    LLAMA,
    classes="Qwen2",
    defaults={**LLAMA.defaults, "vocab_size": 151936, "intermediate_size": 22016}
    | {"num_key_value_heads": 32, "max_position_embeddings": 32768}
    | {"bos_token_id": None, "eos_token_id": None},
    hparams=lambda config: (
        _llama_hparams(config) | {"attention_bias": True, "attention_output_bias": False}
    ),
    rate=2e-5,
)
QWEN3 = dataclasses.replace(
    QWEN2,
    classes="Qwen3",
    defaults={**QWEN2.defaults, "head_dim": 128},
    hparams=lambda config: _llama_hparams(config) | {"query_key_norm": True},
)
