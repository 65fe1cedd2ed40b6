import numpy as np
import pytest

from t2t import runtime
from t2t.hparams import HParams
from t2t.training.step import TrainStep, precision_of
from tests.helpers import NO_DROPOUT, batch_of, make_model, random_rows

# With these, one step at rate 1 subtracts exactly the gradient.
PLAIN = f"{NO_DROPOUT},optimizer=momentum,optimizer_momentum_momentum=0"
INPUTS, TARGETS = random_rows([3, 7, 2, 5], seed=1), random_rows([9, 2, 4, 1], seed=2)


def flat(model):
    return np.concatenate([each.variable.numpy().ravel() for each in model.parameters.values()])


def gradient(overrides="", parts=(slice(None),), steps=1, **options):
    model = make_model(f"{PLAIN},{overrides}")
    before, update = flat(model), TrainStep(model, **options)
    batches = [batch_of(model, INPUTS[part], TARGETS[part]) for part in parts]
    results = [update(batches, step, 1.0 if step == steps else 0.0) for step in range(1, steps + 1)]
    return before - flat(model), results[-1]


@pytest.fixture(scope="module")
def whole():
    return gradient()


@pytest.mark.parametrize("xla", [False, True])
def test_accumulated_uneven_batches_equal_one_batch(whole, xla):
    parts = slice(0, 1), slice(1, 4)
    found, result = gradient("optimizer_multistep_accumulate_steps=2", parts, steps=2, xla=xla)
    np.testing.assert_allclose(found, whole[0], atol=1e-5)
    np.testing.assert_allclose(result[:3], whole[1][:3], rtol=1e-5)


def test_clipping_scales_the_whole_gradient(whole):
    unclipped, result = whole
    assert result.gradient_norm == pytest.approx(np.linalg.norm(unclipped), rel=1e-4)
    clipped, _ = gradient("clip_grad_norm=0.25")
    np.testing.assert_allclose(clipped, unclipped * 0.25 / result.gradient_norm, atol=1e-6)


def test_bfloat16_gradients_point_the_same_way(whole):
    rough, _ = gradient("precision=bfloat16")
    assert 0 < np.linalg.norm(rough - whole[0]) < 0.1 * np.linalg.norm(whole[0])


@pytest.mark.parametrize("more", ["", ",recompute_activations=true"])
def test_with_ops_int16_gradients_are_far_closer_than_that(whole, more, monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    rough, _ = gradient("precision=int16" + more)
    assert 1e-5 < np.linalg.norm(rough - whole[0]) / np.linalg.norm(whole[0]) < 2e-3


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("sse2", "float32"),
        ("avx2", "int16"),
        ("avx2 avx512f", "float32"),
        ("avx2 avx512f avx512_bf16", "bfloat16"),
    ],
)
def test_auto_takes_the_fastest_precision(flags, name, monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(runtime, "processor", lambda: flags)
    monkeypatch.setattr(runtime, "cpu_has_bfloat16", runtime.cpu_has_bfloat16.__wrapped__)
    assert precision_of(HParams(precision="auto"), has_kernels=True) == name


def test_one_trace_serves_every_shape_and_a_batch_of_padding_stays_finite():
    model = make_model()
    update = TrainStep(model)
    for rows in 1, 2, 4:
        update([batch_of(model, INPUTS[:rows], TARGETS[:rows])], rows, 0.01)
    padding = {
        k: x._replace(lengths=0 * x.lengths) for k, x in batch_of(model, INPUTS, TARGETS).items()
    }
    assert update([padding], 5, 0.01) == (0, 0, 0, {})
    assert np.isfinite(flat(model)).all()
    assert update.traces == 1
