"""Finds a config's family, and refuses by name whatever in it t2t cannot honour."""

from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, excerpt
from t2t.pretrained import encoder_families, language_families, seq2seq_families, speech_families
from t2t.pretrained.family import Config, Family, unsupported

FAMILIES = {
    "t5": seq2seq_families.T5,
    "mt5": seq2seq_families.MT5,
    "bart": seq2seq_families.BART,
    "marian": seq2seq_families.MARIAN,
    "m2m_100": seq2seq_families.NLLB,
    "gpt2": language_families.GPT2,
    "llama": language_families.LLAMA,
    "qwen2": language_families.QWEN2,
    "qwen3": language_families.QWEN3,
    "bert": encoder_families.BERT,
    "distilbert": encoder_families.DISTILBERT,
    "roberta": encoder_families.ROBERTA,
    "xlm-roberta": encoder_families.XLM_ROBERTA,
    "whisper": speech_families.WHISPER,
    "wav2vec2": speech_families.WAV2VEC2,
}
CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
# What the name of a class of Transformers may end in.
_ENDINGS = {
    "seq2seq": ("Model", "ForConditionalGeneration", "MTModel", "WithLMHeadModel"),
    "language model": ("Model", "ForCausalLM", "LMHeadModel"),
    "encoder": ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER, TAGGER),
    "speech to text": ("Model", "ForConditionalGeneration"),
    "ctc": ("ForCTC",),
}
_ONLY = {
    **dict.fromkeys(("auto_map", "quantization_config", "pruned_heads")),
    "add_cross_attention": False,
}
# By the task of a head.
PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}


def family_of(given: Mapping[str, Any]) -> tuple[Family, Config]:
    """Returns it, and the config with its defaults."""
    if not isinstance(kind := given.get("model_type"), str) or kind not in FAMILIES:
        raise UserError(
            f"config.json has model_type = {excerpt(kind)}, and t2t has only {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    config = {"tie_word_embeddings": True, **family.defaults, **given}
    config["architectures"] = given.get("architectures") or [f"{family.classes}Model"]
    if not config["architectures"][0].endswith(_ENDINGS[family.kind]) or "EncoderModel" in str(
        config["architectures"]
    ):
        raise unsupported("architectures", config["architectures"])
    for key, value in {**_ONLY, **family.only}.items():
        if config.get(key) not in (None, {}, value):
            raise unsupported(key, config[key])
    if config.get("problem_type") not in (None, *PROBLEM_TYPES.values()):
        raise unsupported("problem_type", config["problem_type"])
    return family, config
