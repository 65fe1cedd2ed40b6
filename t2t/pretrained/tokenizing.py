"""A checkpoint's tokenizer files as vocabularies, with the ids around a text and at its end."""

import base64
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from t2t.data_generators.vocabularies.pretrained_vocabularies import (
    MarianVocabulary,
    PretrainedVocabulary,
    TokenizerVocabulary,
)
from t2t.errors import UserError, import_extra
from t2t.pretrained import older_tokenizers
from t2t.pretrained.family import Config, Family, unsupported
from t2t.pretrained.generation import ids_of
from t2t.pretrained.hub import Files

_SETTINGS = "tokenizer_config.json"


def vocabularies(
    files: Files, family: Family, config: Config, generation: Mapping[str, Any]
) -> dict[str, PretrainedVocabulary]:
    """By feature. `generation` has the ids that a search starts from and ends at."""
    settings = files.json("special_tokens_map.json") | files.json(_SETTINGS)
    facts = {"size": config["vocab_size"], "end_ids": ids_of(generation.get("eos_token_id"))}
    if family.kind == "seq2seq":
        facts["start_id"] = generation["decoder_start_token_id"]
    if config["model_type"] == "marian":
        return _marian(files, config, settings, facts)
    tokenizer = tokenizer_of(files, config, settings)
    special = {k: content(x) for k, x in settings.items() if re.fullmatch(r"[a-z]+_token", k) and x}
    before, between, after = _template(tokenizer)
    if config["model_type"] == "m2m_100":
        before, after = _languages(tokenizer, settings, facts), facts["end_ids"][:1]
    if family.kind == "language model":
        if after:
            raise UserError("its tokenizer ends each prompt with a token, which t2t does not do.")
        own = ids_of(tokenizer.token_to_id(special.get("eos_token", "")))
        after = [x for x in own if x in facts["end_ids"]] or facts["end_ids"][:1] or own
        facts["empty_ids"] = ids_of(generation.get("bos_token_id")) or after
        facts |= {"chat_template": _chat_template(files, settings), "special_tokens": special}
    if len(after) != 1:
        raise UserError("its tokenizer has no one token that ends a text.")
    ends = [] if family.kind == "encoder" else facts["end_ids"]
    facts |= {"end_ids": list(dict.fromkeys(after + ends)), "tokenizer": tokenizer.to_str()}
    facts |= {"prefix_ids": before, "between_ids": between, "unknown_id": _unknown_id(tokenizer)}
    sides = {"seq2seq": ["inputs", "targets"], "encoder": ["inputs"]}.get(family.kind, ["targets"])
    return dict.fromkeys(sides, checked(TokenizerVocabulary.of(facts)))


def checked(vocabulary: PretrainedVocabulary) -> PretrainedVocabulary:
    special = *vocabulary.end_ids, *vocabulary.prefix_ids, *vocabulary.facts.get("empty_ids", ())
    for each in (*special, vocabulary.start_id or 0):
        if not (isinstance(each, int) and 0 <= each < vocabulary.vocab_size):
            raise UserError(f"the special id {each!r} is not below its vocab_size.")
    return vocabulary


def content(token: Any) -> str:
    return str(token["content"] if isinstance(token, Mapping) else token)


def tokenizer_of(files: Files, config: Config, settings: Mapping[str, Any]) -> Any:
    library = import_extra("tokenizers", "pretrained")
    try:
        if data := files.read("tokenizer.json"):
            described = json.loads(data)
            # The model has no row for a token past its size, so that is read as plain text.
            added = described.get("added_tokens", [])
            described["added_tokens"] = [x for x in added if x["id"] < config["vocab_size"]]
            tokenizer = library.Tokenizer.from_str(json.dumps(described))
        else:
            tokenizer = older_tokenizers.built(files, config, settings)
    except UserError:
        raise
    except Exception as error:  # The library raises no other kind.
        raise UserError(f"its tokenizer is damaged: {str(error).rstrip('.')}.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if "T5" in settings.get("tokenizer_class", config["model_type"].upper()):
        # Some of these files would make a token of a space before a special token, or at the end.
        parts = library.pre_tokenizers
        tokenizer.pre_tokenizer = parts.Sequence([parts.WhitespaceSplit(), parts.Metaspace()])
    listed = {int(index): x for index, x in settings.get("added_tokens_decoder", {}).items()}
    for index in sorted(listed.keys() - tokenizer.get_added_tokens_decoder().keys()):
        if index < config["vocab_size"]:
            tokenizer.add_tokens([library.AddedToken(**listed[index])])
            if tokenizer.token_to_id(listed[index]["content"]) != index:
                raise unsupported("added_tokens_decoder", {index: listed[index]}, _SETTINGS)
    return tokenizer


def _template(tokenizer: Any) -> tuple[list[int], list[int], list[int]]:
    """The ids before a text, between the two of a pair, and after a text."""

    def around(*texts: Any) -> list[list[int]]:
        found = tokenizer.post_process(*texts)
        runs = itertools.groupby(
            zip(found.special_tokens_mask, found.ids, strict=True), lambda x: x[0]
        )
        parts: list[list[int]] = [[]]
        for is_added, run in runs:
            parts = [*parts[:-1], [x for _, x in run]] if is_added else [*parts, []]
        return parts

    ordinary = (x for x in tokenizer.get_vocab(with_added_tokens=False) if x.isalpha())
    text = tokenizer.encode(min(ordinary, default="a"), add_special_tokens=False)
    before, after = around(text)
    pair = around(text, text)
    return before, pair[1] if pair[2:] else [], after


def _unknown_id(tokenizer: Any) -> int | None:
    model = json.loads(tokenizer.model.__getstate__())
    if model.get("byte_fallback") or "ByteLevel" in str(tokenizer.pre_tokenizer):
        return None  # It can spell any text.
    return (
        tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    )


def _languages(tokenizer: Any, settings: Mapping[str, Any], facts: dict[str, Any]) -> list[int]:
    """NLLB starts each text with its language. Returns the one for a text that names none."""
    if settings.get("legacy_behaviour"):
        raise unsupported("legacy_behaviour", True, _SETTINGS)
    added = tokenizer.get_added_tokens_decoder().items()
    codes = {x.content: i for i, x in added if re.fullmatch("[a-z]{3}_[A-Z][a-z]{3}", x.content)}
    if (usual := settings.get("src_lang") or "eng_Latn") not in codes:
        raise unsupported("src_lang", usual, _SETTINGS)
    facts["language_ids"] = sorted(codes.values())
    return [codes[usual]]


def _chat_template(files: Files, settings: Mapping[str, Any]) -> str:
    if data := files.read("chat_template.jinja"):
        return data.decode()
    if isinstance(template := settings.get("chat_template") or "", list):
        return str({each["name"]: each["template"] for each in template}.get("default", ""))
    return str(template)


def _marian(
    files: Files, config: Config, settings: Mapping[str, Any], facts: Mapping[str, Any]
) -> dict[str, PretrainedVocabulary]:
    found = {}
    for name, side in ("inputs", "source"), ("targets", "target"):
        is_apart = name == "targets" and settings.get("separate_vocabs")
        file, pieces = "target_vocab.json" if is_apart else "vocab.json", files.read(f"{side}.spm")
        if not (pieces and (ids := files.json(file))):
            raise UserError(f"it needs the files {side}.spm and {file}.")
        own = {"ids": ids, "pieces": base64.b64encode(pieces).decode(), "unknown_id": ids["<unk>"]}
        has_own_table = not config.get("share_encoder_decoder_embeddings", True)
        if name == "inputs":
            own |= {"start_id": None, "end_ids": [ids["</s>"]], "has_own_table": has_own_table}
        elif has_own_table:
            own["size"] = config.get("decoder_vocab_size") or config["vocab_size"]
        if max(ids.values()) >= (own := {**facts, **own})["size"]:
            raise UserError(f"{file} has more ids than the model.")
        try:
            found[name] = checked(MarianVocabulary.of(own))
        except (RuntimeError, OSError):
            raise UserError(f"{side}.spm is not a SentencePiece model.") from None
    return found
