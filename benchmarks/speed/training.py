"""The contenders in training. Ours is the step that `t2t-trainer` runs by default."""

import itertools
import math
from typing import Any

import numpy as np

from benchmarks.speed.sizes import Size
from benchmarks.speed.turns import Entry
from t2t import registry, runtime


def random_model(size: Size) -> Any:
    runtime.tune_for_command()
    runtime.import_tensorflow()
    from t2t.data_generators.vocabularies import TokenVocabulary
    from t2t.dims import Dim
    from t2t.features import Feature
    from t2t.models.model import build_model

    vocabulary = TokenVocabulary([str(i) for i in range(size.vocab - TokenVocabulary.first_id)])
    features = {
        f"{role}s": Feature((Dim(role),), vocabulary=vocabulary, role=role)
        for role in ("input", "target")
    }
    hparams = registry.hparams("transformer_base").parse(
        f"num_hidden_layers={size.layers},hidden_size={size.hidden},filter_size={size.filter},"
        f"num_heads={size.heads},use_target_space_embedding=false"
    )
    return build_model("transformer", hparams, features)


def random_ids(size: Size) -> np.ndarray:
    """Inputs and targets, each [batch, length]."""
    return np.random.default_rng(0).integers(3, size.vocab, [2, size.batch, size.length])


def _check(loss: float) -> None:
    if not math.isfinite(loss):
        raise RuntimeError("The loss is not finite.")


def ours(sizes: list[int], precision: str = "auto") -> Entry:
    model, ids = random_model(Size(*sizes)), random_ids(Size(*sizes))
    from t2t.features import Padded
    from t2t.training.step import TrainStep

    model.hparams.precision = precision
    update, steps = TrainStep(model), itertools.count(1)

    def step(ids: np.ndarray = ids) -> None:
        batch = {name: Padded.from_rows(x) for name, x in zip(model.features, ids, strict=True)}
        _check(update([batch], next(steps), 1e-4).loss)

    def facts() -> dict[str, Any]:
        for pairs, length in itertools.product((1, 3, 7), (1, 5, 11)):
            step(ids[:, :pairs, :length])
        weights = sum(math.prod(each.shape) for each in model.parameters.values())
        return {"weights": weights, "note": f"{update.precision}, {update.traces} trace(s)"}

    return step, facts


def torch(sizes: list[int], dtype: str, compiles: bool) -> Entry:
    import torch

    from benchmarks.speed.torch_transformer import Transformer

    size = Size(*sizes)
    model = Transformer(*size[:5], size.length)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.997), 1e-9, fused=True)
    forward = torch.compile(model) if compiles else model
    inputs, targets = torch.from_numpy(random_ids(size))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(inputs, targets)
        loss.backward()
        optimizer.step()
        _check(loss.item())

    step()  # It may compile.
    weights = sum(each.numel() for each in model.parameters())
    return step, lambda: {"weights": weights, "note": torch.__version__}
