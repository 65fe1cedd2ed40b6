"""The public models that are timed: as our runs, and in each peer's own format."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed import turns

T5_SMALL, FLAN = "google-t5/t5-small", "google/flan-t5-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_CONVERTERS = {T5_SMALL: "to_ct2", FLAN: "to_ct2", SMOL: "to_gguf", BERT: "to_onnx"}


def prepared(name: str, models: Path) -> tuple[str, str]:
    """The folders of our run and of the peer's model. Those that are there already are kept."""
    run, theirs = (models / name.partition("/")[2] / each for each in ("run", "peer"))
    if not run.exists():
        flags = f"--pretrained={name}", f"--output_dir={run}"
        subprocess.run([sys.executable, "-m", "t2t.bin.t2t_import", *flags], check=True)
    if not theirs.exists():
        (partial := theirs.with_suffix(".partial")).mkdir(exist_ok=True)
        turns.once(f"public:{_CONVERTERS[name]}", [name, str(partial)])
        partial.rename(theirs)
    return str(run), str(theirs)


def tokenizer(folder: str) -> Any:
    """A peer's, without the memory and the time that importing Transformers takes."""
    import tokenizers

    found = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    found.no_padding()
    return found


def _save_tokenizer(name: str, folder: str) -> None:
    import transformers

    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def to_ct2(name: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(folder, quantization="int8", force=True)
    _save_tokenizer(name, folder)


def to_onnx(name: str, folder: str) -> None:
    """Fused by onnxruntime's own optimiser, and then quantised in three of its ways."""
    import torch
    import transformers
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers import optimizer

    given = {"attn_implementation": "eager"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **given)
    names, ids = ["input_ids", "attention_mask"], torch.ones([2, 8], dtype=torch.int64)
    axes = {each: {0: "batch", 1: "time"} for each in names}
    path = f"{folder}/float32.onnx"
    torch.onnx.export(model, (ids, ids), path, input_names=names, dynamic_axes=axes, dynamo=False)
    optimizer.optimize_model(path, "bert", 12, 768).save_model_to_file(path)
    ways: dict[str, dict[str, Any]] = {
        "signed": {"weight_type": QuantType.QInt8},
        "7 bits by channel": {"per_channel": True, "reduce_range": True},
        "unsigned": {"weight_type": QuantType.QUInt8},
    }
    for way, how in ways.items():
        quantize_dynamic(
            path, f"{folder}/{way}.onnx", extra_options={"DefaultTensorType": 1}, **how
        )
    Path(path).unlink()
    _save_tokenizer(name, folder)


def to_gguf(name: str, folder: str) -> None:
    """A Llama in Q8_0."""
    import gguf
    import transformers

    _save_tokenizer(name, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, writer = model.config, gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    pieces = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([" ".join(each) for each in pieces["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    names, kind = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for path, weights in model.named_parameters():
        array, own = weights.detach().numpy(), names.get_name(path, [".weight"])
        if "q_proj" in path or "k_proj" in path:  # It turns neighbouring channels, and not halves.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(own, array)
        else:
            writer.add_tensor(own, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
