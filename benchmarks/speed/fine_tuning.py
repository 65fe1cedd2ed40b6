"""The contenders in fine-tuning a public checkpoint. Both start from its weights, and both have
its dropout, AdamW and clipping, as `t2t-trainer --pretrained` does by default."""

import itertools
from typing import Any

import numpy as np

from benchmarks.speed.turns import Entry
from t2t import registry, runtime

MODEL = "google-t5/t5-small"
# About one batch of the recipe multi30k_t5.gin.
PAIRS, LENGTH = 48, 21
_RATE = 1e-5


def _ids() -> np.ndarray:
    return np.random.default_rng(0).integers(3, 32000, [2, PAIRS, LENGTH])


def ours() -> Entry:
    runtime.tune_for_command()
    runtime.import_tensorflow()
    from t2t.features import Padded
    from t2t.layers.module import Context
    from t2t.models.model import build_model
    from t2t.pretrained.source import Pretrained
    from t2t.training.step import TrainStep

    source, hparams = Pretrained(MODEL), registry.hparams("transformer_base")
    hparams.inherit_values(source.state["hparams"])
    model = build_model("transformer", hparams, source.features)
    for path, parameter in model.parameters.items():
        parameter.write(source.read(path))
    batch = dict(zip(model.features, map(Padded.from_rows, _ids()), strict=True))
    loss = -float(np.sum(model.score(batch, Context()))) / (PAIRS * LENGTH)
    update, steps = TrainStep(model), itertools.count(1)
    facts = {"loss": loss, "note": update.precision}
    return lambda: update([batch], next(steps), _RATE), lambda: facts


def transformers(dtype: str, attention: str, compiles: bool) -> Entry:
    import torch
    import transformers

    loader: Any = transformers.AutoModelForSeq2SeqLM
    model = loader.from_pretrained(MODEL, attn_implementation=attention)
    inputs, labels = torch.from_numpy(_ids())
    with torch.no_grad():
        facts = {"loss": model(inputs, labels=labels).loss.item(), "note": transformers.__version__}
    optimizer = torch.optim.AdamW(model.train().parameters(), _RATE, weight_decay=0, fused=True)
    forward = torch.compile(model) if compiles else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    step()  # It may compile.
    return step, lambda: facts
