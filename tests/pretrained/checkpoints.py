"""The tiny checkpoints that `record.py` made, and ways to change a copy of one."""

import json
import shutil
from pathlib import Path

import safetensors.numpy

TINY = Path(__file__).with_name("tiny")
TINY_SPEECH = TINY.with_name("tiny_speech")
_OURS = {"num_beams": "beam_size", "max_new_tokens": "max_length", "min_new_tokens": "min_length"}


def decode_hparams(settings):
    """Transformers' settings in our words. Its min_length counts the decoder's start."""
    own = {_OURS.get(k, k): x for k, x in settings.items() if k != "do_sample"}
    return own | ({"min_length": max(own["min_length"] - 1, 0)} if "min_length" in settings else {})


def changed(name, folder, weights=None, **files):
    """A copy. Each keyword is a JSON file and its new keys, and `weights` edits a dict of them."""
    copy = Path(shutil.copytree(next(TINY.parent.glob(f"tiny*/{name}")), folder / name))
    for stem, values in files.items():
        path = copy / f"{stem}.json"
        before = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(before | values if isinstance(values, dict) else values))
    if weights:
        tensors = safetensors.numpy.load_file(copy / "model.safetensors")
        weights(tensors)
        safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    return copy
