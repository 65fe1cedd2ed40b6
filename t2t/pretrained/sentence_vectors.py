"""The steps that sentence-transformers lists after an encoder, as hparams."""

from typing import Any

from t2t.pretrained.family import unsupported
from t2t.pretrained.hub import Files

_POOLINGS = {"mean": "mean", "cls": "first", "max": "max", "lasttoken": "last"}
_SETTINGS, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"


def hparams(files: Files, positions: int) -> dict[str, Any]:
    """With no such list, a vector is the mean, of as much text as fits."""
    values: dict[str, Any] = {"max_input_seq_length": positions}
    steps = files.json("modules.json", list)
    for index, step in enumerate(steps):
        kind = step["type"].rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize")[index : index + 1]:
            raise unsupported("the step", step["type"], "modules.json")
        if kind == "Pooling":
            values["vector_pooling"] = _pooling(files, f"{step['path']}/config.json")
        values["normalize_vectors"] = kind == "Normalize"
    if steps:
        settings = files.json(_SETTINGS)
        for file, key in (_SETTINGS, "do_lower_case"), (_PROMPTS, "default_prompt_name"):
            if value := files.json(file).get(key):
                raise unsupported(key, value, file)
        longest = files.json("tokenizer_config.json").get("model_max_length", positions)
        values["max_input_seq_length"] = min(settings.get("max_seq_length") or longest, positions)
    return values


def _pooling(files: Files, file: str) -> str:
    settings = files.json(file)
    chosen = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in settings.items()
        if value and key.startswith("pooling_mode_")
    ]
    mode = settings.get("pooling_mode") or "+".join(chosen)
    if not isinstance(mode, str) or mode not in _POOLINGS:
        raise unsupported("the pooling", mode, file)
    return _POOLINGS[mode]
