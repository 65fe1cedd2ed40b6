"""Builds the tokenizer of a checkpoint that has no `tokenizer.json`, from its older files."""

from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, import_extra
from t2t.pretrained.family import Config, unsupported
from t2t.pretrained.hub import Files


def built(files: Files, config: Config, settings: Mapping[str, Any]) -> Any:
    library, kind = import_extra("tokenizers", "pretrained"), config["model_type"]
    name = settings.get("tokenizer_class") or kind
    if kind in ("bert", "distilbert") and (data := files.read("vocab.txt")):
        if name.lower().removesuffix("fast").removesuffix("tokenizer") not in (
            "bert",
            "distilbert",
        ):
            raise unsupported("tokenizer_class", name, "tokenizer_config.json")
        return _word_pieces(library, data.decode(), settings)
    if kind in ("gpt2", "bart", "roberta") and (data := files.read("merges.txt")):
        return _byte_pairs(library, files.json("vocab.json"), data.decode(), kind, settings)
    if kind in ("t5", "mt5") and (data := files.read("spiece.model")):
        return _unigrams(library, data, settings)
    raise UserError("it has no tokenizer.json. Transformers writes one with save_pretrained.")


def _with_special(tokenizer: Any, tokens: list[str]) -> Any:
    tokenizer.add_special_tokens([x for x in tokens if tokenizer.token_to_id(x) is not None])
    return tokenizer


def _ends(tokenizer: Any, *tokens: str) -> list[tuple[str, int]]:
    return [(token, tokenizer.token_to_id(token)) for token in tokens]


def _word_pieces(library: Any, text: str, settings: Mapping[str, Any]) -> Any:
    tokens = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = library.Tokenizer(library.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = library.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = library.decoders.WordPiece()
    tokenizer.post_processor = library.processors.BertProcessing(
        *_ends(tokenizer, "[SEP]", "[CLS]")
    )
    return _with_special(tokenizer, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])


def _byte_pairs(
    library: Any, ids: dict[str, int], text: str, kind: str, settings: Mapping[str, Any]
) -> Any:
    lines = (line for line in text.splitlines() if line and not line.startswith("#version"))
    tokenizer = library.Tokenizer(library.models.BPE(ids, [tuple(x.split(" ")) for x in lines]))
    spaced = settings.get("add_prefix_space", False)
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    tokenizer.decoder = library.decoders.ByteLevel()
    if kind == "gpt2":
        return _with_special(tokenizer, ["<|endoftext|>"])
    tokenizer.post_processor = library.processors.RobertaProcessing(
        *_ends(tokenizer, "</s>", "<s>")
    )
    mask = library.AddedToken("<mask>", lstrip=True, special=True)  # It takes the space before it.
    tokenizer.add_special_tokens([mask] * ("<mask>" in ids))
    return _with_special(tokenizer, ["<s>", "<pad>", "</s>", "<unk>"])


def _unigrams(library: Any, data: bytes, settings: Mapping[str, Any]) -> Any:
    """T5's sentinels follow its pieces, the last first."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    sentinels = [f"<extra_id_{n}>" for n in reversed(range(settings.get("extra_ids", 100)))]
    pieces = [(each.piece, each.score) for each in model.pieces] + [(x, 0.0) for x in sentinels]
    tokenizer = library.Tokenizer(library.models.Unigram(pieces, model.trainer_spec.unk_id))
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = library.normalizers.Precompiled(table)
    tokenizer.decoder = library.decoders.Metaspace()
    tokenizer.post_processor = library.processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=_ends(tokenizer, "</s>")
    )
    return _with_special(tokenizer, ["<pad>", "</s>", "<unk>", *sentinels])
