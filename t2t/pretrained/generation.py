"""A checkpoint's own settings of generation, as its model's `default_decode_hparams`."""

from collections.abc import Mapping
from typing import Any

from t2t.pretrained.family import unsupported

# With these values, or none, they do nothing. t2t has no others.
_IDLE = {
    **dict.fromkeys(("typical_p", "num_beam_groups", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "min_p", "token_healing"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "top_h"), None),
    **dict.fromkeys(("begin_suppress_tokens", "forced_decoder_ids", "force_words_ids"), None),
    **dict.fromkeys(("stop_strings", "dola_layers", "watermarking_config", "constraints"), None),
    "guidance_scale": 1,
}
_RENAMED = {
    **{x: x for x in ("length_penalty", "early_stopping", "top_k", "top_p")},
    **{x: x for x in ("repetition_penalty", "no_repeat_ngram_size")},
    "num_beams": "beam_size",
    "max_new_tokens": "max_length",
    "min_new_tokens": "min_length",
    "forced_bos_token_id": "first_id",
    "renormalize_logits": "renormalize",
}
# What Transformers takes where a checkpoint says nothing.
_USUAL = {"beam_size": 1, "length_penalty": 1.0, "top_k": 50}
_LONGEST_ANSWER = 512


def ids_of(value: Any) -> list[int]:
    """A setting that is one id, several or none."""
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def decode_hparams(given: Mapping[str, Any], file: str, has_prompts: bool, chats: bool) -> str:
    given = {key: value for key, value in given.items() if value not in (None, [])}
    for key, idle in _IDLE.items():
        if given.get(key, idle) != idle:
            raise unsupported(key, given[key], file)
    values = _USUAL | {ours: given[key] for key, ours in _RENAMED.items() if key in given}
    if given.get("do_sample"):
        if values["beam_size"] > 1:
            raise unsupported("do_sample with num_beams", given["num_beams"], file)
        values["temperature"] = given.get("temperature", 1.0)
    # These two count the decoder's start, or the prompt.
    if "max_length" in given and "max_length" not in values:
        values["max_total_length" if has_prompts else "max_length"] = given["max_length"] - (
            not has_prompts
        )
    if given.get("min_length", 0) > 1 and "min_length" not in values:
        if has_prompts:
            raise unsupported("min_length", given["min_length"], file)
        values["min_length"] = given["min_length"] - 1
    if has_prompts and "first_id" in values:
        raise unsupported("forced_bos_token_id", values["first_id"], file)
    if chats:
        values.setdefault("max_length", _LONGEST_ANSWER)
    ends = ids_of(given.get("eos_token_id"))
    if forced := ids_of(given.get("forced_eos_token_id")):
        if forced != ends:
            raise unsupported("forced_eos_token_id", forced, file)
        values["force_end"] = True
    runs = [run for run in given.get("bad_words_ids", []) if run[1:] or run[0] not in ends]
    if runs := runs + [[each] for each in given.get("suppress_tokens", [])]:
        values["banned_ids"] = f"[{','.join(' '.join(map(str, run)) for run in runs)}]"
    return ",".join(f"{name}={value}" for name, value in values.items())
