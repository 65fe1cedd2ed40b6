"""Makes the tiny random checkpoints in `tiny_speech/`, and records what Transformers says of them.

Run it where torch and transformers are installed. It needs no t2t.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf

TARGET = "the old ferry"
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe"]
SPECIAL += ["startofprev", "nospeech", "notimestamps"]
WAV2VEC2 = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WAV2VEC2 |= {"intermediate_size": 24, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
KINDS = {
    "wav2vec2": {"num_conv_pos_embeddings": 6},
    "wav2vec2_stable": {"num_conv_pos_embeddings": 5, "do_stable_layer_norm": True}
    | {"feat_extract_norm": "layer", "conv_bias": True},
}


def sound(count):
    """Glides that swell and fade. The tests make the same."""
    time = np.arange(count) / 16000
    return (np.sin(3000 * time + 900 * np.sin(3 * time)) * np.sin(7 * time) ** 4 / 2).astype("f")


def randomized(model):
    torch.manual_seed(0)
    for key, value in model.state_dict().items():
        is_scale = value.ndim == 1 and key.endswith("weight")
        value.normal_(float(is_scale), 0.2 if value.ndim == 1 else 0.35)
    return model.eval()


def whisper(folder):
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train_from_iterator([TARGET] * 2, 262, show_progress=False)
    first = learned.get_vocab_size()
    learned.add_special_tokens([f"<|{each}|>" for each in SPECIAL])
    ids = {name: first + index for index, name in enumerate(SPECIAL)}
    ends = {f"{x}_token_id": ids["endoftext"] for x in ("eos", "bos", "pad")}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    config = hf.WhisperConfig(
        vocab_size=first + len(SPECIAL) + 1501,
        d_model=8,
        num_mel_bins=20,
        max_target_positions=24,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        **{f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in sizes.items()},
        **ends,
    )
    model = randomized(hf.WhisperForConditionalGeneration(config))
    # A trained model never writes these, and a random one must be kept from them.
    model.get_output_embeddings().weight.data[ids["notimestamps"] :] *= 0.2
    model.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{x}|>": ids[x] for x in ("en", "de")},
        task_to_id={x: ids[x] for x in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_initial_timestamp_index=50,
        suppress_tokens=[5, 9, *range(first + 1, ids["notimestamps"])],
        begin_suppress_tokens=[220, ids["endoftext"]],
        alignment_heads=[[0, 1]],
        **ends,
    )
    extractor = hf.WhisperFeatureExtractor(20)
    for each in model, extractor:
        each.save_pretrained(folder)
    learned.save(str(folder / "tokenizer.json"), pretty=False)
    for count, settings in (
        (20_001, {"language": None, "task": "transcribe"}),
        (480_000, {"language": "de", "task": "translate"}),
    ):
        frames = extractor(sound(count), sampling_rate=16000, return_tensors="pt").input_features
        written = model.generate(frames, max_new_tokens=8, **settings)[0].tolist()
        heard = SPECIAL[int(model.detect_language(frames)) - first]
        prompt = ["startoftranscript", settings["language"] or heard, settings["task"], SPECIAL[-1]]
        target = [*learned.encode(f" {TARGET}").ids, first]
        read = torch.tensor([[*map(ids.get, prompt), *target[:-1]]])
        logits = model(frames, decoder_input_ids=read).logits[0, 3:]
        score = float(logits.log_softmax(1)[range(len(target)), target].sum())
        expect = {"ids": written, "language": prompt[1]}
        yield {"samples": count, "settings": settings, "expect": expect, "score": score}


def wav2vec2(folder):
    ids = {x: i for i, x in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|DEFHLORTY'"])}
    config = hf.Wav2Vec2Config(vocab_size=len(ids), **WAV2VEC2, **KINDS[folder.name])
    model = randomized(hf.Wav2Vec2ForCTC(config))
    model.lm_head.bias.data[1:4] = -40  # As in a trained one.
    extractor = hf.Wav2Vec2FeatureExtractor()
    for each in model, extractor:
        each.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(ids))
    tokenizer = hf.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    for count in 20_001, 9_999:
        samples = extractor(sound(count), sampling_rate=16000, return_tensors="pt").input_values
        found = model(samples, labels=torch.tensor([tokenizer(TARGET.upper()).input_ids]))
        expect = {"text": tokenizer.decode(found.logits[0].argmax(1))}
        yield {"samples": count, "settings": {}, "expect": expect, "score": -float(found.loss)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in "whisper", *KINDS:
        folder = Path(__file__).with_name("tiny_speech") / name
        shutil.rmtree(folder, ignore_errors=True)
        cases = list((whisper if name == "whisper" else wav2vec2)(folder))
        (folder / "answers.json").write_text(json.dumps(cases) + "\n")
