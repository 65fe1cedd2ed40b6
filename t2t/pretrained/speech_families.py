"""The families that hear: Whisper and wav2vec 2.0."""

from typing import Any

import numpy as np

from t2t.layers.speech_convolutions import WAVE_LAYERS
from t2t.pretrained.family import (
    POST_NORM,
    Config,
    Family,
    Weight,
    feed_forward,
    in_attention,
    unsupported,
)
from t2t.pretrained.seq2seq_families import NLLB

_NO_MASKS = {"specaugment_time_masks": 0, "specaugment_channel_masks": 0}


def _whisper_hparams(config: Config) -> dict[str, Any]:
    most, frames = config["max_target_positions"], 2 * config["max_source_positions"]
    return (
        NLLB.hparams({**config, "max_position_embeddings": most})
        | _NO_MASKS
        | {
            "frontend": "conv_mel",
            "input_window": frames,
            "max_input_positions": config["max_source_positions"],
            "train_positions": True,
            "multiply_embedding_mode": "none",
            "max_length": frames,
            "max_target_seq_length": most,
            # Each recording is padded to the whole window, so a batch counts recordings.
            "use_fixed_batch_size": True,
            "batch_size": 4,
        }
    )


def _whisper_odd(path: str, config: Config, weight: Weight) -> Weight:
    """A key's bias changes no attention, so it is stored nowhere."""
    return Weight((), made=np.zeros) if path.endswith("key/bias") else weight


WHISPER = Family(
    kind="speech to text",
    classes="Whisper",
    defaults={"vocab_size": 51865, "num_mel_bins": 80, "d_model": 384, "scale_embedding": False}
    | {f"{x}_layers": 4 for x in ("encoder", "decoder")}
    | {f"{x}_attention_heads": 6 for x in ("encoder", "decoder")}
    | {f"{x}_ffn_dim": 1536 for x in ("encoder", "decoder")}
    | dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0)
    | {"activation_function": "gelu", "max_target_positions": 448, "max_source_positions": 1500},
    only={"max_source_positions": 1500, "scale_embedding": False},
    hparams=_whisper_hparams,
    rate=2e-5,
    prefix="model.",
    block=NLLB.block,
    parts=NLLB.parts,
    layers={
        "embedding": "decoder.embed_tokens",
        "head": "/proj_out",
        "inputs/first_filter": "encoder.conv1",
        "inputs/second_filter": "encoder.conv2",
        **{f"{x}/norm": f"{x}.layer_norm" for x in ("encoder", "decoder")},
        **{f"{x}_entry/positions": f"{x}.embed_positions" for x in ("encoder", "decoder")},
    },
    odd=_whisper_odd,
)


def _wav2vec2_hparams(config: Config) -> dict[str, Any]:
    if len({*config["conv_dim"]}) > 1:
        raise unsupported("conv_dim", config["conv_dim"])
    if config["feat_extract_norm"] not in ("group", "layer"):
        raise unsupported("feat_extract_norm", config["feat_extract_norm"])
    order = {} if config["do_stable_layer_norm"] else POST_NORM | {"embedding_norm": True}
    return order | {
        "hidden_size": config["hidden_size"],
        "filter_size": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_encoder_layers": config["num_hidden_layers"],
        "ffn_layer": feed_forward(config, "hidden_act"),
        "attention_bias": True,
        "norm_epsilon": config["layer_norm_eps"],
        "frontend": "conv_wave",
        "wave_channels": config["conv_dim"][0],
        "wave_bias": config["conv_bias"],
        "wave_layer_norms": config["feat_extract_norm"] == "layer",
        "pos": "conv",
        "position_taps": config["num_conv_pos_embeddings"],
        "position_groups": config["num_conv_pos_embedding_groups"],
        "layer_prepostprocess_dropout": config["hidden_dropout"],
        "attention_dropout": config["attention_dropout"],
        "relu_dropout": config["activation_dropout"],
        "default_decode_hparams": "beam_size=1",
        "batch_size": 2000,
        "max_length": 3000,
    }


def _filter(index: int) -> str:
    return f"wave_{index}_filter"


def _wav2vec2_odd(path: str, config: Config, weight: Weight) -> Weight:
    """The filter of the positions is stored as a direction and a length, in one of two ways."""
    if path == "encoder_entry/position_filter/kernel":
        return weight._replace(
            names=(f"{_FILTER}{_NEWER}1", f"{_FILTER}.weight_v"), has_aliases=True
        )
    if path == "encoder_entry/position_filter/lengths":
        return Weight((f"{_FILTER}{_NEWER}0", f"{_FILTER}.weight_g"), as_row=2, has_aliases=True)
    return weight


_FILTER, _NEWER = "encoder.pos_conv_embed.conv", ".parametrizations.weight.original"
_TAPS, _STRIDES = map(list, zip(*WAVE_LAYERS, strict=True))
_USUAL_CONVOLUTIONS = {"conv_kernel": _TAPS, "conv_stride": _STRIDES}

WAV2VEC2 = Family(
    kind="ctc",
    classes="Wav2Vec2",
    defaults={"vocab_size": 32, "hidden_size": 768, "num_hidden_layers": 12, "hidden_act": "gelu"}
    | {"num_attention_heads": 12, "intermediate_size": 3072, "layer_norm_eps": 1e-5}
    | dict.fromkeys(("hidden_dropout", "attention_dropout", "activation_dropout"), 0.1)
    | {"feat_extract_norm": "group", "conv_dim": [512] * 7, "conv_bias": False}
    | {"num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 16}
    | {"do_stable_layer_norm": False},
    only=_USUAL_CONVOLUTIONS
    | {"feat_extract_activation": "gelu", "layer_norm_eps": 1e-5, "pad_token_id": 0}
    | {"add_adapter": False, "adapter_attn_dim": None},
    hparams=_wav2vec2_hparams,
    rate=3e-5,
    prefix="wav2vec2.",
    block="encoder.layers.{n}.",
    parts={
        **in_attention("self_attention", "q_proj k_proj v_proj out_proj", "attention."),
        "self_attention_norm": "layer_norm",
        "feed_forward/widen": "feed_forward.intermediate_dense",
        "feed_forward/narrow": "feed_forward.output_dense",
        "feed_forward_norm": "final_layer_norm",
    },
    layers={
        **{f"inputs/{_filter(i)}": f"feature_extractor.conv_layers.{i}.conv" for i in range(7)},
        **{f"inputs/norm_{i}": f"feature_extractor.conv_layers.{i}.layer_norm" for i in range(7)},
        "inputs/norm": "feature_projection.layer_norm",
        "inputs/projection": "feature_projection.projection",
        "encoder_entry/position_filter": _FILTER,
        **dict.fromkeys(("encoder_entry/norm", "encoder/norm"), "encoder.layer_norm"),
        "head": "/lm_head",
    },
    odd=_wav2vec2_odd,
    spare="masked_spec_embed",
)
