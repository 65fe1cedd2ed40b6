import json
import math

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, registry
from t2t.dims import Dim
from t2t.layers.module import Module, normal, zeros
from t2t.training.optimizers import make_optimizer
from t2t.training.schedules import learning_rate

RATE = 0.05


def adam(w, gradients, l2=0.0, decoupled=0.0):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = g + l2 * w
        m, v = 0.9 * m + 0.1 * g, 0.997 * v + 0.003 * g * g
        step = math.sqrt(1 - 0.997**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-6)
        w = w - RATE * (step + decoupled * w)
    return w


def momentum(w, gradients, nesterov=False):
    v = 0
    for g in gradients:
        v = 0.9 * v + g
        w = w - RATE * (g + 0.9 * v if nesterov else v)
    return w


def row_adam(w, gradients):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        squares = (g * g).mean(1, keepdims=True) if w.ndim == 2 else g * g
        m, v = 0.9 * m + 0.1 * g, 0.997 * v + 0.003 * squares
        w = w - RATE * math.sqrt(1 - 0.997**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-6)
    return w


def lars(w, gradients):
    v, decay = 0, 0.3 * (w.ndim > 1)
    for g in gradients:
        size = np.linalg.norm(w)
        scale = 0.5 / (np.linalg.norm(g) / size + decay + 0.2) if size else 1
        v = 0.9 * v + scale * (g + decay * w)
        w = w - RATE * v
    return w


def orthogonal(x):
    """The iteration acts on each singular value by itself."""
    left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def muon(w, gradients):
    if w.shape != (4, 3):
        return adam(w, gradients, decoupled=0.3 * (w.ndim > 1))
    m = 0
    for g in gradients:
        m = 0.95 * m + g
        w = w - RATE * (0.2 * math.sqrt(4) * orthogonal(g + 0.95 * m) + 0.3 * w)
    return w


def adafactor(w, gradients, factored=True, beta1=0.0):
    """Algorithms 4 and 5 of the paper."""
    rows = columns = v = m = 0
    for t, g in enumerate(gradients, 1):
        decay = 1 - t**-0.8
        if factored and w.ndim == 2:
            rows = decay * rows + (1 - decay) * (g * g).sum(1)
            columns = decay * columns + (1 - decay) * (g * g).sum(0)
            v = np.outer(rows, columns) / rows.sum()
        else:
            v = decay * v + (1 - decay) * g * g
        update = g / np.sqrt(v)
        update /= max(1, np.sqrt((update**2).mean()))
        m = beta1 * m + (1 - beta1) * RATE * max(1e-3, np.sqrt((w**2).mean())) * update
        w = w - m
    return w


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        ("optimizer=adam", adam),
        ("optimizer=Adam,weight_decay=0.3", lambda w, g: adam(w, g, l2=0.3 * (w.ndim > 1))),
        (
            "optimizer=adam_w,weight_decay=0.3",
            lambda w, g: adam(w, g, decoupled=0.3 * (w.ndim > 1)),
        ),
        ("optimizer=momentum", momentum),
        ("optimizer=momentum,optimizer_momentum_nesterov=1", lambda w, g: momentum(w, g, True)),
        ("optimizer=row_adam", row_adam),
        ("optimizer=muon,weight_decay=0.3", muon),
        (
            "optimizer=lars,weight_decay=0.3,optimizer_lars_trust=0.5,optimizer_lars_offset=0.2",
            lars,
        ),
        ("optimizer=Adafactor", adafactor),
        (
            "optimizer=adafactor,optimizer_adafactor_factored=0,optimizer_adafactor_beta1=0.5",
            lambda w, g: adafactor(w, g, False, 0.5),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_five_steps_match_numpy(overrides, reference):
    root, dims = Module(), [Dim("in", 3), Dim("out", 4)]
    variables = {
        "table": root.param("table", dims, normal(1)),
        "bias": root.param("bias", dims[1:], normal(1)),
        **({"kernel": root.param("kernel", dims[::-1], normal(1))} if "muon" in overrides else {}),
        **({"zero": root.param("zero", dims[1:], zeros)} if "lars" in overrides else {}),
    }
    optimizer = make_optimizer(
        registry.hparams("basic_1").parse(overrides), root.inventory.parameters
    )
    generator = np.random.default_rng(0)
    gradients = {
        k: [generator.normal(0, t, v.shape) for t in range(1, 6)] for k, v in variables.items()
    }
    expected = {k: reference(v.numpy().astype(float), gradients[k]) for k, v in variables.items()}
    apply = tf.function(optimizer.apply, autograph=False)
    for t in range(5):
        apply(
            {k: tf.constant(g[t], tf.float32) for k, g in gradients.items()},
            tf.constant(RATE),
            tf.constant(t + 1),
        )
    for name, variable in variables.items():
        np.testing.assert_allclose(variable, expected[name], atol=2e-5)
    assert all(set(slot.dims) <= set(dims) for slot in optimizer.slots.values())


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("constant*linear_warmup", {1: 0.2, 5: 1, 10: 2, 99: 2}),
        ("rsqrt_decay*rsqrt_hidden_size", {1: 1 / 8 / 10**0.5, 100: 1 / 80}),
        ("rsqrt_normalized_decay", {3: 1, 40: 0.5}),
        ("linear_decay", {1: 1, 60: 1, 90: 0.25, 100: 0, 200: 0}),
        ("linear_decay,learning_rate_minimum=0.5", {70: 0.75, 100: 0.5}),
        ("cosdecay", {10: 1, 20: 0.5, 40: 0, 80: 0}),
        ("exp_decay,learning_rate_decay_rate=0.25", {5: 1, 30: 0.5, 90: 1 / 16}),
        (
            "exp_decay,learning_rate_decay_rate=0.25,learning_rate_decay_staircase=1",
            {49: 1, 50: 0.25},
        ),
        ("legacy", {99: 1 / 80}),
    ],
)
def test_schedules(overrides, rates):
    common = "learning_rate_constant=2,learning_rate_warmup_steps=10,learning_rate_decay_steps=40"
    hparams = registry.hparams("basic_1").parse(f"{common},learning_rate_schedule={overrides}")
    assert {step: learning_rate(hparams, step, 100) for step in rates} == pytest.approx(rates)


def test_the_legacy_schedule_matches_tensor2tensor(shared):
    known = json.loads((shared / "t2t1/hparams_sets.json").read_text())["learning_rates"]
    hparams = registry.hparams("transformer_base").parse("learning_rate_schedule=legacy")
    for step, rate in known["transformer_base_v2"].items():
        assert learning_rate(hparams, int(step), 0) == pytest.approx(rate, rel=1e-5)


def test_unknown_names():
    hparams = registry.hparams("basic_1").parse(
        "optimizer=adan,learning_rate_schedule=constant*warmup"
    )
    with pytest.raises(UserError, match="Did you mean adam"):
        make_optimizer(hparams, {})
    with pytest.raises(UserError, match="Did you mean linear_warmup"):
        learning_rate(hparams, 1, 1)
