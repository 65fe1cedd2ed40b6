"""The families of encoders: BERT, DistilBERT, RoBERTa and XLM-R."""

import dataclasses
from typing import Any

from t2t.pretrained.family import POST_NORM, Config, Family, Weight, feed_forward, in_attention

_SHARED = POST_NORM | {
    "attention_bias": True,
    "pos": "emb",
    "embedding_norm": True,
    "class_pooling": "first",
    "logits_bias": True,
}


def _bert_hparams(config: Config) -> dict[str, Any]:
    return _SHARED | {
        "hidden_size": config["hidden_size"],
        "filter_size": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_hidden_layers": config["num_hidden_layers"],
        "ffn_layer": feed_forward(config, "hidden_act"),
        "norm_epsilon": config["layer_norm_eps"],
        "max_positions": config["max_position_embeddings"],
        "num_token_types": config["type_vocab_size"],
        "head_activation": "tanh",
        "layer_prepostprocess_dropout": config["hidden_dropout_prob"],
        "attention_dropout": config["attention_probs_dropout_prob"],
    }


BERT = Family(
    kind="encoder",
    classes="Bert",
    defaults={"vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072}
    | {"num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512}
    | {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    | {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
    only={"position_embedding_type": "absolute", "is_decoder": False},
    hparams=_bert_hparams,
    rate=3e-5,
    prefix="bert.",
    block="encoder.layer.{n}.",
    parts={
        **in_attention(
            "self_attention", "self.query self.key self.value output.dense", "attention."
        ),
        "self_attention_norm": "attention.output.LayerNorm",
        "feed_forward/widen": "intermediate.dense",
        "feed_forward/narrow": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    layers={
        "input_embedding": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "encoder_entry/positions": "embeddings.position_embeddings",
        "encoder_entry/norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
        "head": "/classifier",
    },
    spare=r"(pooler|cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector)\..*",
)


def _distilbert_hparams(config: Config) -> dict[str, Any]:
    return _SHARED | {
        "hidden_size": config["dim"],
        "filter_size": config["hidden_dim"],
        "num_heads": config["n_heads"],
        "num_hidden_layers": config["n_layers"],
        "ffn_layer": feed_forward(config, "activation"),
        "norm_epsilon": 1e-12,
        "max_positions": config["max_position_embeddings"],
        "head_activation": "relu",
        "layer_prepostprocess_dropout": config["dropout"],
        "attention_dropout": config["attention_dropout"],
    }


DISTILBERT = dataclasses.replace(
    BERT,
    classes="DistilBert",
    defaults={"vocab_size": 30522, "dim": 768, "hidden_dim": 3072, "n_layers": 6, "n_heads": 12}
    | {"max_position_embeddings": 512, "activation": "gelu"}
    | {"dropout": 0.1, "attention_dropout": 0.1},
    hparams=_distilbert_hparams,
    rate=5e-5,
    prefix="distilbert.",
    block="transformer.layer.{n}.",
    parts={
        **in_attention("self_attention", "q_lin k_lin v_lin out_lin", "attention."),
        "self_attention_norm": "sa_layer_norm",
        "feed_forward/widen": "ffn.lin1",
        "feed_forward/narrow": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    },
    layers={**BERT.layers, "pooler": "/pre_classifier"},
)


def _roberta_hparams(config: Config) -> dict[str, Any]:
    """Its positions count on from the id of padding, and both texts of a pair are of one type."""
    positions = config["max_position_embeddings"] - config["pad_token_id"] - 1
    return _bert_hparams(config) | {"max_positions": positions, "num_token_types": 1}


def _roberta_odd(path: str, config: Config, weight: Weight) -> Weight:
    if path == "encoder_entry/positions/table":
        return weight._replace(skipped=config["pad_token_id"] + 1)
    if path == "token_types/table":
        return weight._replace(unread=config["type_vocab_size"] - 1)
    if path.startswith("head/") and config["architectures"][0].endswith("SequenceClassification"):
        return weight._replace(names=(weight.names[0].replace(".", ".out_proj."),))
    return weight


ROBERTA = dataclasses.replace(
    BERT,
    classes="Roberta",
    defaults={**BERT.defaults, "vocab_size": 50265, "pad_token_id": 1},
    hparams=_roberta_hparams,
    rate=2e-5,
    prefix="roberta.",
    layers={**BERT.layers, "pooler": "/classifier.dense"},
    odd=_roberta_odd,
)
XLM_ROBERTA = dataclasses.replace(
    ROBERTA, classes="XLMRoberta", defaults={**ROBERTA.defaults, "vocab_size": 30522}
)
