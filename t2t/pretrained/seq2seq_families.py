"""The families with an encoder and a decoder: T5, mT5, BART, Marian and NLLB."""

import dataclasses
import re
from typing import Any

import numpy as np

from t2t.pretrained.family import (
    POST_NORM,
    Config,
    Family,
    Weight,
    feed_forward,
    in_attention,
    unsupported,
)


def _t5_activation(config: Config) -> tuple[str, bool]:
    kind = config["feed_forward_proj"]
    usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return config.get("dense_act_fn", usual), kind.startswith("gated-")


def _t5_hparams(config: Config) -> dict[str, Any]:
    is_scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    if not 0 < config["relative_attention_max_distance"] <= 2**16:
        raise unsupported(key := "relative_attention_max_distance", config[key])
    dropouts = "layer_prepostprocess_dropout", "attention_dropout", "relu_dropout"
    return dict.fromkeys(dropouts, config["dropout_rate"]) | {
        "hidden_size": config["d_model"],
        "filter_size": config["d_ff"],
        "head_size": config["d_kv"],
        "num_heads": config["num_heads"],
        "num_encoder_layers": config["num_layers"],
        "num_decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "ffn_layer": feed_forward(config, "feed_forward_proj", *_t5_activation(config)),
        "ffn_bias": False,
        "norm_type": "rms",
        "norm_epsilon": config["layer_norm_epsilon"],
        "pos": "none",
        "self_attention_type": "bucketed",
        "num_position_buckets": config["relative_attention_num_buckets"],
        "max_relative_position": config["relative_attention_max_distance"],
        "scale_queries": False,
        "scale_logits": is_scaled and config["model_type"] == "t5",
    }


def _t5_odd(path: str, config: Config, weight: Weight) -> Weight:
    [name, *others] = weight.names
    if "/feed_forward" in path:  # A block numbers its sublayers, and a decoder's has one more.
        name = name.replace("layer.1", "layer.2") if path.startswith("decoder") else name
        name = re.sub(r"wi_0(?=\.)", "wi_0" if _t5_activation(config)[1] else "wi", name)
    return weight._replace(
        names=(name, *others), transposed=weight.transposed or "distance_bias" in path
    )


T5 = Family(
    kind="seq2seq",
    classes="T5",
    defaults={"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6}
    | {"num_heads": 8, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}
    | {"dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu"}
    | {"eos_token_id": 1, "decoder_start_token_id": 0},
    hparams=_t5_hparams,
    rate=5e-4,
    prefix="",
    block="{stack}.block.{n}.",
    parts={
        **in_attention("self_attention", "q k v o", "layer.0.SelfAttention."),
        "self_attention_norm": "layer.0.layer_norm",
        **in_attention("cross_attention", "q k v o", "layer.1.EncDecAttention."),
        "cross_attention_norm": "layer.1.layer_norm",
        "feed_forward/widen": "layer.1.DenseReluDense.wi_0",
        "feed_forward/gate": "layer.1.DenseReluDense.wi_1",
        "feed_forward/narrow": "layer.1.DenseReluDense.wo",
        "feed_forward_norm": "layer.1.layer_norm",
    },
    layers={
        "shared": "shared",
        "input_embedding": "encoder.embed_tokens",
        "embedding": "decoder.embed_tokens",
        "head": "/lm_head",
        **{f"{x}/norm": f"{x}.final_layer_norm" for x in ("encoder", "decoder")},
        **{
            f"{x}/distance_bias": f"{x}.block.0.layer.0.SelfAttention.relative_attention_bias"
            for x in ("encoder", "decoder")
        },
    },
    odd=_t5_odd,
    spare=r".*EncDecAttention\.relative_attention_bias\.weight",
)
MT5 = dataclasses.replace(
    T5,
    classes="MT5",
    defaults={**T5.defaults, "vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
    | {"feed_forward_proj": "gated-gelu"},
)


def _nllb_hparams(config: Config) -> dict[str, Any]:
    for key in "attention_heads", "ffn_dim":
        if config[f"decoder_{key}"] != config[f"encoder_{key}"]:
            raise unsupported(f"decoder_{key}", f"{config[f'decoder_{key}']}, unlike the encoder")
    return {
        "hidden_size": config["d_model"],
        "filter_size": config["encoder_ffn_dim"],
        "num_heads": config["encoder_attention_heads"],
        "num_encoder_layers": config["encoder_layers"],
        "num_decoder_layers": config["decoder_layers"],
        "ffn_layer": feed_forward(config, "activation_function"),
        "attention_bias": True,
        "norm_epsilon": 1e-5,
        "pos": "emb",
        "max_positions": config["max_position_embeddings"],
        "train_positions": False,
        "multiply_embedding_mode": "sqrt_depth" if config["scale_embedding"] else "none",
        "layer_prepostprocess_dropout": config["dropout"],
        "attention_dropout": config["attention_dropout"],
        "relu_dropout": config["activation_dropout"],
    }


def _marian_hparams(config: Config) -> dict[str, Any]:
    return _nllb_hparams(config) | POST_NORM | {"logits_bias": True}


def _bart_hparams(config: Config) -> dict[str, Any]:
    return _marian_hparams(config) | {"train_positions": True, "embedding_norm": True}


def _with_bias(path: str, weight: Weight) -> Weight:
    is_bias = path in ("embedding/bias", "head/bias")
    return Weight(("/final_logits_bias",), as_row=True, made=np.zeros) if is_bias else weight


def _bart_odd(path: str, config: Config, weight: Weight) -> Weight:
    return weight._replace(skipped=2) if "/positions/" in path else _with_bias(path, weight)


def _marian_odd(path: str, config: Config, weight: Weight) -> Weight:
    def sinusoids(shape: tuple[int, ...]) -> np.ndarray:
        channels = np.arange(shape[1])
        angles = np.arange(shape[0])[:, None] / 10000 ** (channels // 2 * 2 / shape[1])
        return np.hstack([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])])

    return weight._replace(made=sinusoids) if "/positions/" in path else _with_bias(path, weight)


def _nllb_odd(path: str, config: Config, weight: Weight) -> Weight:
    def sinusoids(shape: tuple[int, ...]) -> np.ndarray:
        half, odd = divmod(shape[1], 2)
        frequencies = (10000 ** -(np.arange(half) / (half - 1))).astype("f")
        angles = (config["pad_token_id"] + 1 + np.arange(shape[0], dtype="f"))[
            :, None
        ] * frequencies
        return np.hstack([np.sin(angles), np.cos(angles), np.zeros([shape[0], odd])])

    return Weight((), made=sinusoids) if "/positions/" in path else weight


BART = Family(
    kind="seq2seq",
    classes="Bart",
    defaults={"vocab_size": 50265, "d_model": 1024, "max_position_embeddings": 1024}
    | {f"{x}_layers": 12 for x in ("encoder", "decoder")}
    | {f"{x}_attention_heads": 16 for x in ("encoder", "decoder")}
    | {f"{x}_ffn_dim": 4096 for x in ("encoder", "decoder")}
    | {"activation_function": "gelu", "scale_embedding": False, "dropout": 0.1}
    | {"attention_dropout": 0.0, "activation_dropout": 0.0}
    | {"eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": 2},
    only={"normalize_before": False, "add_final_layer_norm": False},
    hparams=_bart_hparams,
    rate=3e-5,
    prefix="model.",
    block="{stack}.layers.{n}.",
    parts={
        **in_attention("self_attention", "q_proj k_proj v_proj out_proj", "self_attn."),
        "self_attention_norm": "self_attn_layer_norm",
        **in_attention("cross_attention", "q_proj k_proj v_proj out_proj", "encoder_attn."),
        "cross_attention_norm": "encoder_attn_layer_norm",
        "feed_forward/widen": "fc1",
        "feed_forward/narrow": "fc2",
        "feed_forward_norm": "final_layer_norm",
    },
    layers={
        **{x: T5.layers[x] for x in ("shared", "input_embedding", "embedding", "head")},
        **{f"{x}_entry/positions": f"{x}.embed_positions" for x in ("encoder", "decoder")},
        **{f"{x}_entry/norm": f"{x}.layernorm_embedding" for x in ("encoder", "decoder")},
        **{f"{x}/norm": f"{x}.layer_norm" for x in ("encoder", "decoder")},
    },
    odd=_bart_odd,
    spare=r"(en|de)coder\.version",
)
MARIAN = dataclasses.replace(
    BART,
    classes="Marian",
    defaults={**BART.defaults, "vocab_size": 58101, "decoder_start_token_id": 58100}
    | {"eos_token_id": 0, "forced_eos_token_id": 0},
    hparams=_marian_hparams,
    rate=5e-5,
    odd=_marian_odd,
)
NLLB = dataclasses.replace(
    BART,
    classes="M2M100",
    defaults={**BART.defaults, "vocab_size": 128112, "activation_function": "relu"}
    | {"scale_embedding": True, "attention_dropout": 0.1, "pad_token_id": 1}
    | {"forced_eos_token_id": None},
    only={},
    hparams=_nllb_hparams,
    odd=_nllb_odd,
    spare=r".*embed_positions\.weights",
)
