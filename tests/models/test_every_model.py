"""What every model must do. A new model is enrolled by a line in CASES."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from t2t import registry
from t2t.experiment.usr_dir import import_usr_dir
from t2t.features import Padded
from t2t.layers.module import Context
from t2t.models.ctc import CtcModel
from t2t.models.decoding import Decoding
from t2t.search.options import DecodeOptions
from t2t.training import checkpoints
from t2t.training.step import TrainStep
from tests.helpers import ROOT, assert_identical, batch_of, log_softmax, make_model, random_rows
from tests.ops.references import collapse

CASES = {
    "transformer": {"overrides": "num_hidden_layers=2"},
    "transformer/language model": {
        "inputs": False,
        "overrides": "pos=rotary,norm_type=rms,ffn_layer=swiglu,num_kv_heads=2",
    },
    "transformer/relative, post-norm": {
        "overrides": "pos=none,self_attention_type=dot_product_relative,max_relative_position=2,"
        "layer_preprocess_sequence=none,layer_postprocess_sequence=dan,num_kv_heads=1,"
        "ffn_layer=dense_gelu_dense,shared_embedding_and_softmax_weights=false"
    },
    **{
        name: {"base": f"{name}_tiny", "overrides": "hidden_size=24,num_hidden_layers=2"}
        for name in ("lstm_seq2seq", "lstm_seq2seq_attention", "lstm_2d")
    },
    **{
        name: {
            "base": f"{name}_tiny",
            "overrides": "hidden_size=24,num_hidden_layers=1,upsample_inputs=3",
        }
        for name in ("lstm_ctc", "transformer_ctc")
    },
    "conv_attention": {"base": "conv_attention_small"},
}
INPUTS, TARGETS = random_rows([3, 7, 1, 5], seed=1), random_rows([6, 2, 4, 1], seed=2)


@pytest.fixture(scope="module", params=CASES)
def build(request):
    import_usr_dir(ROOT / "examples/my_project")
    return functools.partial(make_model, name=request.param.split("/")[0], **CASES[request.param])


@pytest.fixture(scope="module")
def model(build):
    return build()


@pytest.fixture(scope="module")
def decode(model):
    """A language model is prompted with the inputs."""
    decoding, is_ctc = Decoding(model), isinstance(model, CtcModel)

    def decode(inputs, **values):
        examples = [
            {"inputs": x} if "inputs" in model.features else {"targets": x[:-1]} for x in inputs
        ]
        options = DecodeOptions.create("" if is_ctc else "max_length=6", values=values)
        return decoding.decode(examples, options, [sum(row) for row in inputs])

    return decode


def full_pass(model, source, output):
    """The log-probabilities at each position of an output, and its ids with any end of sentence."""
    prompt = [] if model.has_inputs else source[:-1]
    ids = [*output, 1][:6]
    logits = model.logits(batch_of(model, [source], [prompt + ids]), Context())
    return log_softmax(logits[0, len(prompt) :]), ids


def weights_of(model):
    return dict(checkpoints.arrays_of(model.parameters, ""))


def test_every_built_in_model_is_enrolled():
    built_in = {
        name for name, cls in registry.MODELS.entries().items() if registry.is_built_in(cls)
    }
    assert built_in and built_in <= {case.split("/")[0] for case in CASES}


def needs_steps(model):
    if isinstance(model, CtcModel):
        pytest.skip("a CTC model predicts all its targets at once")


def test_beam_size_1_is_greedy_on_the_full_pass(model, decode):
    if isinstance(model, CtcModel):
        for source, [output] in zip(INPUTS, decode(INPUTS, beam_size=1), strict=True):
            logits = model.frame_logits(batch_of(model, [source], [[]]), Context())
            assert tuple(output.ids) == collapse(logits.values[0].numpy().argmax(1), 0, True)
        return
    for source, [output] in zip(INPUTS, decode(INPUTS, beam_size=1), strict=True):
        log_probs, ids = full_pass(model, source, output.ids)
        assert (1 + log_probs[:, 1:].argmax(1)).tolist() == ids
        assert output.score == pytest.approx(log_probs[range(len(ids)), ids].sum(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 2], ids=["beam", "sampling"])
def test_cached_scores_equal_rescoring(model, decode, temperature):
    if temperature:
        needs_steps(model)
    found = decode(INPUTS, beam_size=3, return_beams=True, temperature=temperature)
    for source, outputs in zip(INPUTS, found, strict=True):
        assert len(outputs) == 3
        for output in outputs:
            if isinstance(model, CtcModel):
                expected = float(
                    model.score(batch_of(model, [source], [[*output.ids, 1]]), Context())[0]
                )
            else:
                log_probs, ids = full_pass(model, source, output.ids)
                penalty = 1 if temperature else ((5 + len(ids)) / 6) ** 0.6
                expected = log_probs[range(len(ids)), ids].sum() / penalty
            assert output.score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 2], ids=["beam", "sampling"])
def test_other_rows_change_nothing(model, decode, temperature):
    if temperature:
        needs_steps(model)
    options = {"beam_size": 3, "return_beams": True, "temperature": temperature}
    for source, together in zip(INPUTS, decode(INPUTS, **options), strict=True):
        [alone] = decode([source], **options)
        assert [x.ids for x in alone] == [x.ids for x in together]
        np.testing.assert_allclose([x.score for x in alone], [x.score for x in together], atol=1e-4)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_garbage_in_the_padding_changes_nothing(model, static_shapes):
    def garbled(x):
        values = tf.pad(tf.where(x.mask, x.values, 10**6), [[0, 2], [0, 3]], constant_values=-5)
        return Padded(values, tf.pad(x.lengths, [[0, 2]]))

    clean = batch_of(model, INPUTS, TARGETS)
    expected = model(clean, Context())
    found = model(
        {name: garbled(x) for name, x in clean.items()}, Context(static_shapes=static_shapes)
    )
    for name, value in {**expected.losses, **expected.metrics}.items():
        np.testing.assert_allclose({**found.losses, **found.metrics}[name], value, rtol=1e-5)


def test_later_targets_do_not_change_earlier_logits(model):
    needs_steps(model)
    first, second = (
        model.logits(batch_of(model, INPUTS[:1], [ids]), Context())[0].numpy()
        for ids in ([4, 5, 6, 7, 8], [4, 5, 9, 3, 2])
    )
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-3


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
def test_every_trainable_variable_gets_a_finite_gradient(model, dtype):
    with tf.GradientTape() as tape:
        outputs = model(batch_of(model, INPUTS, TARGETS), Context(training=True, dtype=dtype))
        loss = sum(total / count for total, count in outputs.losses.values())
    variables = {path: each.variable for path, each in model.parameters.items()}
    for path, gradient in tape.gradient(loss, variables).items():
        assert 0 < tf.norm(tf.convert_to_tensor(gradient)) < np.inf, path


def test_a_tiny_task_is_learned(build):
    model = build()
    targets = [[*row[::-1][1:], 1] if "inputs" in model.features else INPUTS[1] for row in INPUTS]
    batch, update = batch_of(model, INPUTS, targets), TrainStep(model)
    for step in range(1, 151):
        update([batch], step, 0.01)
    assert model(batch, Context()).metrics["accuracy_per_sequence"] == (4, 4)


def test_saving_and_restoring_keeps_the_outputs(build, model, tmp_path):
    state = {"step": 1, **checkpoints.describe_model("any", model)}
    arrays = checkpoints.arrays_of(model.parameters, checkpoints.WEIGHTS)
    path = checkpoints.Checkpoints(tmp_path).save(state, arrays)
    other, batch = build(), batch_of(model, INPUTS, TARGETS)
    for parameter in other.parameters.values():
        parameter.variable.assign(parameter.variable + 1)
    checkpoints.Checkpoint(path).restore(other.parameters)
    np.testing.assert_array_equal(other.score(batch, Context()), model.score(batch, Context()))


def test_prediction_changes_no_variable(model, decode):
    before = weights_of(model)
    decode(INPUTS, beam_size=1)
    model(batch_of(model, INPUTS, TARGETS), Context())
    assert_identical(weights_of(model), before)
