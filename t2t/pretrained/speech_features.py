"""What a public checkpoint for speech hears, and what it writes with."""

from collections.abc import Mapping
from typing import Any

from t2t.data_generators.speech_problems import TIME
from t2t.data_generators.text_problems import text_feature
from t2t.data_generators.vocabularies.speech_vocabularies import LetterVocabulary, WhisperVocabulary
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Feature, FilterBank
from t2t.pretrained import generation, tokenizing
from t2t.pretrained.family import Config, unsupported
from t2t.pretrained.hub import Files

_HEARING, _GENERATION = "preprocessor_config.json", "generation_config.json"
_ONLY = {"sampling_rate": 16000, "padding_value": 0, "dither": 0}
_OF_THE_RULES = ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "max_length")


def _inputs(files: Files, only: Mapping[str, Any], normalization: str, width: int) -> Feature:
    given = files.json("processor_config.json").get("feature_extractor") or files.json(_HEARING)
    for key, value in {**_ONLY, **only}.items():
        if given.get(key, value) != value:
            raise unsupported(key, given[key], _HEARING)
    dims, settings = (TIME, Dim("mel_bins", width)), FilterBank(16000, 25, 10, normalization)
    return Feature(dims, "float32", role="input", audio=settings, kind="frames")


def of_whisper(files: Files, config: Config) -> tuple[dict[str, Feature], dict[str, Any]]:
    """The features, and the hparams that say how it predicts."""
    bins, settings = config["num_mel_bins"], files.json(_GENERATION)
    only = {"n_fft": 400, "hop_length": 160, "chunk_length": 30, "feature_size": bins}
    if "no_timestamps_token_id" not in settings:
        raise UserError(f"its {_GENERATION} has no no_timestamps_token_id. Add that of Whisper.")
    tokenizer = tokenizing.tokenizer_of(files, config, files.json("tokenizer_config.json"))
    languages = settings.get("lang_to_id", {}) if settings.get("is_multilingual", True) else {}
    facts = {
        "size": config["vocab_size"],
        "tokenizer": tokenizer.to_str(),
        "start_id": settings["decoder_start_token_id"],
        "end_ids": generation.ids_of(settings["eos_token_id"])[:1],
        "languages": {name.strip("<|>"): index for name, index in languages.items()},
        "tasks": settings.get("task_to_id", {}),
        "no_times": settings["no_timestamps_token_id"],
        "no_speech": settings["no_timestamps_token_id"] - 1,
        "suppressed": settings.get("suppress_tokens") or [],
        "never_first": settings.get("begin_suppress_tokens") or [],
        "latest_start": settings.get("max_initial_timestamp_index") or config["vocab_size"],
        "alignment_heads": settings.get("alignment_heads") or [],
    }
    vocabulary = tokenizing.checked(WhisperVocabulary.of(facts))
    rest = {key: value for key, value in settings.items() if key not in _OF_THE_RULES}
    rest.setdefault("max_new_tokens", config["max_target_positions"] - len(vocabulary.prefix_ids))
    usual = generation.decode_hparams(rest, _GENERATION, has_prompts=False, chats=False)
    # A checkpoint that was tuned for one language names it.
    if (language := str(settings.get("language")).strip("<|>")) in vocabulary.languages:
        usual += f",language={language}"
    features = {"inputs": _inputs(files, only, "whisper", bins)}
    features["targets"] = text_feature("targets", vocabulary)
    return features, {"default_decode_hparams": usual}


def of_wav2vec2(files: Files, config: Config) -> tuple[dict[str, Feature], dict[str, Any]]:
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    ids = files.json("vocab.json") | files.json("added_tokens.json")
    if "Phoneme" in settings.get("tokenizer_class", ""):
        raise unsupported("tokenizer_class", settings["tokenizer_class"], "tokenizer_config.json")
    usual = {"unk": "<unk>", "eos": "</s>", "word_delimiter": "|"}
    unknown, end, space = (
        ids[tokenizing.content(settings.get(f"{name}_token") or token)]
        for name, token in usual.items()
    )
    letters = [""] * config["vocab_size"]
    for token, index in ids.items():
        letter = token.lower() if settings.get("do_lower_case") else token
        letters[index] = " " if index == space else letter if len(token) == 1 and index else ""
    facts = {"size": len(letters), "letters": letters, "end_ids": [end], "unknown_id": unknown}
    only = {"do_normalize": True, "feature_size": 1}
    targets = text_feature("targets", LetterVocabulary.of(facts))
    return {"inputs": _inputs(files, only, "waveform", 161), "targets": targets}, {}
