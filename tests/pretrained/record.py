"""Makes the tiny random checkpoints in `tiny/`, and records what Transformers says of them.

Run it where torch, transformers, sentencepiece and protobuf are installed. It needs no t2t.
"""

import io
import json
import shutil
import sys
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers as hf

TEXTS = [
    "The old ferry leaves at seven.",
    "Zoë  ordered tea in 東京, and the boat left. ",
    "Two red boats pass the old bridge, and then the ferry leaves the harbour. " * 2,
    "tea",
]
CORPUS = [*TEXTS[::2], "A small boat departs from the port early.", "Zwei Kinder bauen einen Turm."]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When is the ferry?"},
    {"role": "assistant", "content": "At seven."},
    {"role": "user", "content": "And the boat?"},
]
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role == 'assistant' %}
<{{ message.role }}>{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
    {% else %}
<{{ message.role }}>{{ message.content | tojson }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
RULES = [
    {"num_beams": 1, "repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_new_tokens": 6},
    {"num_beams": 3, "repetition_penalty": 1.3, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 4, "length_penalty": 0.5, "early_stopping": True, "no_repeat_ngram_size": 1},
]


def pieces(corpus=CORPUS, **ids):
    file, how = io.BytesIO(), {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    how["normalization_rule_name"] = "identity"  # Any other brings a table of 240 kB.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=file, **how, **ids
    )
    read = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return file.getvalue(), [(read.id_to_piece(i), read.get_score(i)) for i in range(len(read))]


def byte_pairs(special):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS * 2, 290, special_tokens=special, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(each) for each in model["merges"]]}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", "utf-8")


def t5_tokenizer(folder):
    vocab = pieces(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)[1]
    vocab += [(f"<extra_id_{n}>", 0.0) for n in (1, 0)]
    hf.T5Tokenizer(vocab=vocab, extra_ids=2).save_pretrained(folder)


def only_pieces(folder):
    (folder / "spiece.model").write_bytes(pieces(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)[0])
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0})


def roberta_tokenizer(folder):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    hf.RobertaTokenizer(**byte_pairs(special)).save_pretrained(folder)


def marian_tokenizer(folder, apart=False):
    (source, first), (target, second) = pieces(CORPUS[:3]), pieces(CORPUS[::-1])
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)
    for file, own in ("vocab.json", first + second * (not apart)), ("target_vocab.json", second):
        names = dict.fromkeys(["</s>", "<unk>", "<pad>", ">>de<<", *sorted(x for x, _ in own)])
        if apart or file == "vocab.json":
            write_json(folder / file, {name: index for index, name in enumerate(names)})
    settings = {"tokenizer_class": "MarianTokenizer", "separate_vocabs": apart}
    write_json(folder / "tokenizer_config.json", settings)


def nllb_tokenizer(folder):
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer.train_from_iterator(CORPUS * 2, 70, special_tokens=special, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    given = {"vocab": model["vocab"], "merges": [tuple(each) for each in model["merges"]]}
    languages = ["eng_Latn", "deu_Latn"]
    hf.NllbTokenizer(**given, extra_special_tokens=languages).save_pretrained(folder)


def only_merges(folder):
    parts = byte_pairs(["<|endoftext|>"])
    write_json(folder / "vocab.json", parts["vocab"])
    merges = "".join(f"{a} {b}\n" for a, b in parts["merges"])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", "utf-8")


def llama_tokenizer(folder):
    parts = byte_pairs(["<|endoftext|>", "<s>", "</s>"])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    hf.GPT2Tokenizer(**parts, **ends, chat_template=TEMPLATE).save_pretrained(folder)


def qwen_tokenizer(folder):
    parts, ends = byte_pairs(["<|endoftext|>", "<|im_end|>"]), {"eos_token": "<|im_end|>"}
    hf.Qwen2Tokenizer(**parts, **ends, chat_template=TEMPLATE).save_pretrained(folder)


def only_words(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "old", "boat", "##s", ".", ","]
    words += [*letters, *(f"##{x}" for x in letters if x != "s")]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")


def sentence_steps(folder):
    vocab = pieces(bos_id=0, pad_id=1, eos_id=2, unk_id=3)[1]
    hf.XLMRobertaTokenizer(vocab=[*vocab, ("<mask>", 0.0)]).save_pretrained(folder)
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [{"path": k, "type": f"sentence_transformers.models.{x}"} for k, x in steps.items()]
    write_json(folder / "modules.json", listed)
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    write_json(folder / "1_Pooling/config.json", modes)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40})


T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 6, "d_ff": 20, "num_heads": 2, "num_layers": 1}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 140}
BART |= {f"{x}_ffn_dim": 20 for x in ("encoder", "decoder")}
BART |= {f"{x}_attention_heads": 2 for x in ("encoder", "decoder")}
MARIAN = BART | {"vocab_size": 80, "pad_token_id": 2, "decoder_start_token_id": 2}
MARIAN |= {"scale_embedding": True, "activation_function": "swish"}
APART = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 70}
GPT2 = {"vocab_size": 292, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 140}
GPT2 |= {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 0, "eos_token_id": 0}
BERT = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4}
BERT |= {"num_hidden_layers": 2, "vocab_size": 64, "max_position_embeddings": 140}
LLAMA = BERT | {"vocab_size": 292, "num_key_value_heads": 2, "max_position_embeddings": 200}
ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}
LABELS = {"id2label": {0: "no", 1: "yes", 2: "maybe"}}
TAGS = {"id2label": dict(enumerate(["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]))}
DISTIL = {"vocab_size": 64, "dim": 16, "hidden_dim": 20, "n_layers": 2, "n_heads": 2}
# The class, its config, its tokenizer, and its settings of generation.
MODELS = {
    "t5": ("T5ForConditionalGeneration", T5, t5_tokenizer, {}),
    "flan": ("T5ForConditionalGeneration", T5 | GATED, t5_tokenizer, {}),
    "mt5": ("MT5ForConditionalGeneration", T5 | GATED, only_pieces, {}),
    "bart": (
        *("BartForConditionalGeneration", BART | {"vocab_size": 290}, roberta_tokenizer),
        {"num_beams": 3, "forced_bos_token_id": 0, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
        | {"min_length": 5, "max_length": 12, "early_stopping": True},
    ),
    "marian": (
        *("MarianMTModel", MARIAN, marian_tokenizer),
        {"num_beams": 2, "bad_words_ids": [[2]], "renormalize_logits": True, "max_length": 14},
    ),
    "marian_apart": ("MarianMTModel", MARIAN | APART, lambda x: marian_tokenizer(x, True), {}),
    "nllb": ("M2M100ForConditionalGeneration", BART | {"vocab_size": 76}, nllb_tokenizer, {}),
    "gpt2": ("GPT2LMHeadModel", GPT2, only_merges, {}),
    "llama": (
        *("LlamaForCausalLM", LLAMA | {"head_dim": 8, "rope_parameters": ROPE}, llama_tokenizer),
        {"eos_token_id": [0, 2]},
    ),
    "qwen2": (
        *("Qwen2ForCausalLM", LLAMA | {"tie_word_embeddings": True} | LINEAR, qwen_tokenizer),
        {"eos_token_id": [1, 0], "repetition_penalty": 1.1},
    ),
    "qwen3": ("Qwen3ForCausalLM", LLAMA | {"head_dim": 6}, qwen_tokenizer, {"eos_token_id": 1}),
    "bert": ("BertForSequenceClassification", BERT | LABELS, only_words, {}),
    "bert_tags": ("BertForTokenClassification", BERT | TAGS, only_words, {}),
    "distilbert": ("DistilBertForSequenceClassification", DISTIL | LABELS, only_words, {}),
    "roberta": (
        *("RobertaForSequenceClassification", BERT | LABELS | {"vocab_size": 290}),
        *(roberta_tokenizer, {}),
    ),
    "xlm_roberta": ("XLMRobertaForMaskedLM", BERT | {"type_vocab_size": 1}, sentence_steps, {}),
}


def make(name, folder):
    kind, config, write_tokenizer, generation = MODELS[name]
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    model = getattr(hf, kind)(getattr(hf, kind).config_class(**config))
    torch.manual_seed(0)
    if "gated" in config.get("feed_forward_proj", ""):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for key, value in model.state_dict().items():
        if not ("embed_positions" in key and "Marian" in kind):
            is_scale = value.ndim == 1 and key.endswith("weight")
            value.normal_(float(is_scale), 0.2 if value.ndim == 1 else 0.35)
    if model.can_generate():
        model.generation_config.update(**generation)
        ends = torch.tensor(model.generation_config.eos_token_id)
        model.get_output_embeddings().weight.data[ends] *= 2.5  # So that some outputs end.
    is_odd = name == "llama"  # It is in bfloat16, and in shards.
    model = model.to(torch.bfloat16) if is_odd else model
    model.save_pretrained(folder, **({"max_shard_size": "20KB"} if is_odd else {}))
    for file in folder.glob("tokenizer.json"):
        write_json(file, json.loads(file.read_bytes()))


def rounded(x):
    return x.double().round(decimals=5).tolist()


def generated(model, tokenizer, given, settings):
    if isinstance(given, str):
        ids = tokenizer(given).input_ids
    else:
        ids = tokenizer.apply_chat_template(given, add_generation_prompt=True)["input_ids"]
    inputs, is_lm = torch.tensor([ids]), not model.config.is_encoder_decoder
    more = {"return_dict_in_generate": True, "output_scores": True}
    # Its cache fails where T5's decoder is the deeper stack.
    more |= {"attention_mask": torch.ones_like(inputs), "use_cache": False}
    found = model.generate(inputs, **settings, **more)
    whole, start = found.sequences, len(ids) if is_lm else 1
    output = whole[0, start:].tolist()
    read = {"input_ids": whole} if is_lm else {"input_ids": inputs, "decoder_input_ids": whole}
    logits = model(**read, use_cache=False).logits[0]
    log_probs = logits[start - 1 : -1].log_softmax(1)[range(len(output)), output]
    is_marian = isinstance(tokenizer, hf.MarianTokenizer)
    known = [x for x in output if not is_marian or x in tokenizer.decoder]
    text = tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    expect = {"input_ids": ids, "ids": output, "text": text, "log_probs": rounded(log_probs)}
    scores = found.get("sequences_scores")
    return expect if scores is None else expect | {"score": rounded(scores[0])}


def encoded(model, tokenizer, given):
    is_bare = isinstance(model, hf.XLMRobertaForMaskedLM)
    texts, cut = [given] if isinstance(given, str) else given, 40 if is_bare else None
    inputs = tokenizer(*texts, return_tensors="pt", truncation=is_bare, max_length=cut)
    expect = {"input_ids": inputs.input_ids[0].tolist()}
    if is_bare:
        vector = model.roberta(**inputs).last_hidden_state[0, 0]
        return expect | {"vector": rounded(vector / vector.norm())}
    logits, names = model(**inputs).logits[0], model.config.id2label
    if logits.ndim == 2:
        return expect | {"token_tags": [names[x] for x in logits[1:-1].argmax(1).tolist()]}
    shares = dict(zip(names.values(), rounded(logits.softmax(0)), strict=True))
    return expect | {"text": max(shares, key=shares.get), "probabilities": shares}


def answers(folder, rules=()):
    """It serves an export too."""
    kind = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    model = getattr(hf, kind).from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    if not model.can_generate():
        inputs = [
            *TEXTS,
            *[TEXTS[:2]] * ("Token" not in kind),
            *[TEXTS[2:0:-1]] * ("Masked" in kind),
        ]
        cases = [{"input": x, "expect": encoded(model, tokenizer, x)} for x in inputs]
        return [{"settings": {}, "cases": cases}]
    inputs = [*TEXTS, *[CHAT] * bool(tokenizer.chat_template)]
    inputs += [">>de<< the boat"] * ("Marian" in kind) + ["The <extra_id_0> left"] * ("T5" in kind)
    limit = {} if model.generation_config.max_length else {"max_new_tokens": 10}
    return [
        {
            "settings": own,
            "cases": [{"input": x, "expect": generated(model, tokenizer, x, own)} for x in inputs],
        }
        for own in [limit, *(each | {"max_new_tokens": 12} for each in rules)]
    ]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    root = Path(__file__).with_name("tiny")
    for name in sys.argv[1:] or MODELS:
        shutil.rmtree(root / name, ignore_errors=True)
        make(name, root / name)
        rules = {"t5": RULES, "bart": RULES[:1], "llama": RULES[:2]}.get(name, [])
        write_json(root / name / "answers.json", answers(root / name, rules))
