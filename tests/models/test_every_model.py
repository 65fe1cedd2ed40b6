"""What every model must do. A new model is enrolled by a line in CASES."""

import functools
import os
import re

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from t2t import UserError, registry
from t2t.distribute import devices
from t2t.distribute.layouts import Layout
from t2t.distribute.placement import ONE_DEVICE
from t2t.distribute.workers import Workers
from t2t.experiment.usr_dir import import_usr_dir
from t2t.features import Padded
from t2t.inference.export import versions
from t2t.inference.runs import Run
from t2t.layers.module import Context
from t2t.models.abilities import Classifies, Codes, ScoresFrames, Steps
from t2t.models.decoding import Decoding
from t2t.models.model import checked_outputs, has_bounded_state, is_ours, is_searched
from t2t.models.prediction import predict
from t2t.models.transformer_ae import TransformerAE
from t2t.search.base import SearchRequest
from t2t.search.options import DecodeOptions
from t2t.training import checkpoints
from t2t.training.step import TrainStep
from tests import helpers
from tests.helpers import (
    ROOT,
    SIZES,
    assert_identical,
    batch_of,
    log_softmax,
    make_model,
    random_rows,
)
from tests.models import latent_reference
from tests.ops.references import collapse

CASES = {
    "transformer": {"overrides": "num_hidden_layers=2"},
    "transformer/language model": {
        "inputs": False,
        "overrides": "pos=rotary,norm_type=rms,ffn_layer=swiglu,num_kv_heads=2,attention_window=3",
    },
    "transformer/as public ones are": {
        "overrides": "pos=emb,max_positions=256,self_attention_type=bucketed,head_size=6,"
        "num_position_buckets=4,max_relative_position=3,scale_queries=false,query_key_norm=true,"
        "attention_bias=true,ffn_layer=geglu,ffn_bias=false,embedding_norm=true,logits_bias=true,"
        "multiply_embedding_mode=none"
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
    "universal_transformer": {
        "base": "adaptive_universal_transformer_tiny",
        "overrides": f"{SIZES},act_max_steps=2,act_halting_bias_init=0,"
        "transformer_ffn_type=sepconv",
    },
    "mtf_transformer": {
        "base": "mtf_transformer_tiny",
        "inputs": False,
        "overrides": f"{SIZES},ffn_layer=moe,moe_num_experts=3,moe_overhead_train=2",
    },
    "transformer_encoder": {
        "features": helpers.label_features(),
        "overrides": "ffn_layer=dense_gelu_dense,class_pooling=first,head_activation=tanh,"
        "num_token_types=2,logits_bias=true",
    },
    "universal_transformer_encoder": {
        "base": "universal_transformer_tiny",
        "overrides": f"{SIZES},num_rec_steps=2,class_pooling=last,step_timing_signal_type=sinusoid",
        "features": helpers.label_features(),
    },
    "transformer_ae": {
        "base": "transformer_ae_tiny",
        "overrides": f"{SIZES},num_prior_layers=1,num_compress_steps=1,z_size=3,bottleneck_kind=vq",
    },
    "autoencoder_vq": {
        "base": "autoencoder_vq_small",
        "overrides": "num_hidden_layers=1,z_size=4",
        "features": helpers.image_features(),
    },
    "lstm_ctc/speech, chunks, an HMM": {
        "base": "lstm_ctc_speech",
        "overrides": "hidden_size=24,num_hidden_layers=1,subsample_inputs=2,chunk_size=8,"
        "chunk_step=5,sequence_loss=full_sum,hmm_states=2,label_prior_scale=0.2,"
        "specaugment_channel_masks=0",
        "features": helpers.speech_features(),
    },
    "transformer_ctc/a causal Conformer under a transducer": {
        "base": "conformer_transducer_speech",
        "overrides": "hidden_size=24,filter_size=24,num_hidden_layers=1,subsample_inputs=2,"
        "attention_chunk=3,conv_kernel_size=3,joint_size=16,specaugment_channel_masks=0",
        "features": helpers.speech_features(),
    },
    "transformer/speech, auxiliary losses": {
        "overrides": "frontend=conv_mel,ctc_loss_weight=0.3,contrastive_loss_weight=0.1,"
        "encoder_block=conformer,conv_kernel_size=3,num_encoder_layers=1",
        "features": helpers.speech_features(),
    },
    "resnet": {
        "base": "resnet_3d_tiny",
        "overrides": "layer_sizes=[1,1],filter_sizes=[8,4,4],block_fn=bottleneck,stem_size=3,"
        "stem_stride=1,crop_height=5,crop_padding=0,mirror=false,optimizer=adam",
        "features": helpers.picture_features(3, 6, 7, 3),
    },
    "my_transformer": {"overrides": "num_kv_heads=2"},
    "conv_attention": {"base": "conv_attention_small"},
}
INPUTS, TARGETS = random_rows([3, 7, 1, 5], seed=1), random_rows([6, 2, 4, 1], seed=2)


@pytest.fixture(scope="module", params=CASES)
def build(request):
    import_usr_dir(ROOT / "examples/my_project")
    import_usr_dir(ROOT / "examples/my_attention")
    return functools.partial(make_model, name=request.param.split("/")[0], **CASES[request.param])


@pytest.fixture(scope="module")
def model(build):
    return build()


@pytest.fixture(scope="module")
def decode(model):
    """A language model is prompted with the inputs."""
    decoding, is_ctc = Decoding(model), isinstance(model, ScoresFrames)

    def decode(inputs, **values):
        needs_text(model)
        examples = [
            {"inputs": helpers.input_of(model, x)}
            if "inputs" in model.features
            else {"targets": x[:-1]}
            for x in inputs
        ]
        options = DecodeOptions.create("" if is_ctc else "max_length=6", values=values)
        return decoding.decode(examples, options, [sum(row) for row in inputs])

    return decode


def full_pass(model, source, output):
    """The log-probabilities at each position of an output, and its ids with any end of sentence."""
    if isinstance(model, Classifies):
        return model.classify(batch_of(model, [source], []), Context()).numpy(), output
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


def needs_text(model):
    if isinstance(model, Codes):
        pytest.skip("an autoencoder has no search")


def needs_sampling(model):
    if isinstance(model, ScoresFrames):
        pytest.skip("it does not sample")


def is_hmm(model):
    return isinstance(model, ScoresFrames) and model.hparams.sequence_loss == "full_sum"


def is_transducer(model):
    return model.hparams.values().get("sequence_loss") == "transducer"


def outputs_of(model, batch):
    """What a model says of each example."""
    if isinstance(model, Codes):
        return model.images(model.codes(batch["inputs"], Context()), Context()).numpy()
    return model.score(batch, Context()).numpy()


def test_beam_size_1_is_greedy_on_the_full_pass(model, decode):
    if is_hmm(model) or is_transducer(model):
        pytest.skip("test_topologies.py and test_transducer.py compare its search with brute force")
    if isinstance(model, ScoresFrames):
        for source, [output] in zip(INPUTS, decode(INPUTS, beam_size=1), strict=True):
            logits = model.frame_logits(batch_of(model, [source], [[]]), Context())
            assert tuple(output.ids) == collapse(logits.values[0].numpy().argmax(1), 0, True)
        return
    for source, [output] in zip(INPUTS, decode(INPUTS, beam_size=1, alpha=0), strict=True):
        if isinstance(model, TransformerAE):
            codes, last = latent_reference.greedy_codes(model, source, most=3)
            ids, score = latent_reference.decoded(model, source, codes, last, limit=6)
            assert output[:2] == (ids, pytest.approx(score, abs=1e-4))
            continue
        log_probs, ids = full_pass(model, source, output.ids)
        first = int(model.features["targets"].is_sequence)  # Id 0 is padding, or a label.
        assert (first + log_probs[:, first:].argmax(1)).tolist() == ids
        assert output.score == pytest.approx(log_probs[range(len(ids)), ids].sum(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 2], ids=["beam", "sampling"])
def test_cached_scores_equal_rescoring(model, decode, temperature):
    if temperature:
        needs_sampling(model)
    if isinstance(model, TransformerAE):
        pytest.skip("its scores depend on codes; test_transformer_ae.py tries all of those")
    found = decode(INPUTS, beam_size=3, return_beams=True, temperature=temperature)
    for source, outputs in zip(INPUTS, found, strict=True):
        assert len(outputs) == (1 if is_hmm(model) else 3)
        for output in outputs:
            if isinstance(model, ScoresFrames):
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
        needs_sampling(model)
    if isinstance(model, Codes):
        alone = [outputs_of(model, batch_of(model, [row], []))[0] for row in INPUTS]
        together = outputs_of(model, batch_of(model, INPUTS, []))
        np.testing.assert_allclose(together.astype(int), alone, atol=1)
        return
    options = {"beam_size": 3, "return_beams": True, "temperature": temperature}
    for source, together in zip(INPUTS, decode(INPUTS, **options), strict=True):
        [alone] = decode([source], **options)
        assert [x.ids for x in alone] == [x.ids for x in together]
        np.testing.assert_allclose([x.score for x in alone], [x.score for x in together], atol=1e-4)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_garbage_in_the_padding_changes_nothing(model, static_shapes):
    def garbled(x, feature):
        """Two more rows, and three more positions where lengths vary."""
        more = [[0, 2], [0, 3 * feature.is_sequence]] + [[0, 0]] * (len(feature.dims) - 1)
        values = x.values
        if feature.is_sequence:
            mask = x.mask[..., None] if feature.is_frames else x.mask
            values = tf.where(mask, values, np.nan if feature.is_frames else 10**6)
        filler = 251 if feature.dtype == "uint8" else -5
        return Padded(tf.pad(values, more, constant_values=filler), tf.pad(x.lengths, [[0, 2]]))

    def sums(batch, context):
        outputs = checked_outputs(model, batch, context)
        return {
            **outputs.losses,
            **outputs.metrics,
            **{f"{path} codes": n for path, n in context.notes.code_counts},
        }

    clean = batch_of(model, INPUTS, TARGETS)
    dirty = {name: garbled(x, model.features[name]) for name, x in clean.items()}
    found = sums(dirty, Context(static_shapes=static_shapes))
    for name, value in sums(clean, Context()).items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, err_msg=name)


def test_later_targets_do_not_change_earlier_logits(model):
    if not isinstance(model, Steps):
        pytest.skip("it predicts all its targets at once")
    first, second = (
        model.logits(batch_of(model, INPUTS[:1], [ids]), Context())[0].numpy()
        for ids in ([4, 5, 6, 7, 8], [4, 5, 9, 3, 2])
    )
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-3


def gradients_of(model, batch, dtype, training=False):
    with tf.GradientTape() as tape:
        outputs = checked_outputs(model, batch, Context(training=training, dtype=dtype))
        loss = sum(total / count for total, count in outputs.losses.values())
    variables = {k: x.variable for k, x in model.parameters.items() if x.variable.trainable}
    found = tape.gradient(loss, variables, unconnected_gradients="zero")
    return {path: tf.convert_to_tensor(each) for path, each in found.items()}


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
def test_every_trainable_variable_gets_a_finite_gradient(model, dtype):
    for path, each in gradients_of(model, batch_of(model, INPUTS, TARGETS), dtype, True).items():
        assert 0 < tf.norm(each) < np.inf, path


@pytest.mark.parametrize("twins", "01", ids=["kernels", "twins"])
def test_bfloat16_gives_the_gradients_of_float32_on_a_large_batch(model, twins, monkeypatch):
    """Rows repeat, so that each gradient is a sum of thousands of terms that lean one way."""
    monkeypatch.setenv("T2T_OPS_TWINS", twins)
    inputs = random_rows([12] * 32, seed=3) * 8
    batch = batch_of(model, inputs, [[2, 3, 2, 4, *row[-4:]] for row in inputs])
    exact, halved = (gradients_of(model, batch, each) for each in (tf.float32, tf.bfloat16))
    floor = 0.001 * max(map(tf.norm, exact.values()))
    errors = {k: float(tf.norm(halved[k] - x) / (tf.norm(x) + floor)) for k, x in exact.items()}
    # Rounding sends a few of an autoencoder's patches to another code. The example's cosines are
    # multiplied by ten, and their rounding with them, which gives 0.04 to 0.07 at any batch size.
    most = 0.25 if isinstance(model, Codes) else 0.06 if is_ours(model) else 0.1
    assert max(errors.values()) < most, errors


def test_the_kernels_match_their_twins(model, monkeypatch):
    def results():
        batch = batch_of(model, INPUTS, TARGETS)
        with tf.GradientTape() as tape:
            losses = checked_outputs(model, batch, Context()).losses
            loss = sum(total / count for total, count in losses.values())
        gradients = tape.gradient(loss, model.trainable_variables, unconnected_gradients="zero")
        found = [loss, *map(tf.convert_to_tensor, gradients)]
        if isinstance(model, Codes):
            return found
        each, options = tf.constant([4, 2, 3, 4]), DecodeOptions.create("beam_size=2")
        request = SearchRequest(Padded.from_rows([[]] * 4), each, each)
        return [*found, *predict(model, options, model.decode, batch, request, options)]

    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    expected = results()
    monkeypatch.delenv("T2T_OPS_TWINS")
    for x, y in zip(results(), expected, strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)


# The mesh's layout, and whether XLA compiles. Replicas are cut around their sums, and so try more.
WAYS = {"xla on replicas": ("", True), "mesh": ("batch:batch;vocab:model", False)}
if os.environ.get("T2T_TEST_EVERY_WAY"):
    WAYS |= {"xla": (None, True), "replicas": ("", False)}


def one_update(build, model, placement, xla):
    """The loss, and the weights after a plain step of gradient descent with nothing random."""
    is_random = re.compile("dropout|spec.*masks|unmasked|jitter|_noise|contrastive_l|crop_height")
    calm = {name: 0 for name in model.hparams.values() if is_random.search(name)}
    calm |= {"num_hidden_layers": 1} if "num_hidden_layers" in model.hparams else {}
    model = build(placement=placement, noise=0, values=calm | {"optimizer": "momentum"})
    loss = TrainStep(model, xla=xla)([batch_of(model, INPUTS, TARGETS)], 1, 0.1).loss
    return {"loss": loss} | {path: each.read() for path, each in model.parameters.items()}


@pytest.fixture(scope="module")
def on_one_device(build, model):
    return functools.cache(lambda: one_update(build, model, ONE_DEVICE, False))


@pytest.mark.parametrize("way", WAYS)
def test_xla_replicas_and_a_mesh_match_one_device(build, model, on_one_device, way):
    layout, xla = WAYS[way]
    if model.uses_custom_ops and way == "mesh":
        pytest.skip("it needs our ops")
    mesh = Layout.parse("batch:2;model:2", layout) if layout else None
    if mesh and isinstance(model, Codes):  # It has no vocabulary.
        mesh = Layout.parse("batch:4", "batch:batch")
    placement = (
        ONE_DEVICE
        if layout is None
        else devices.start(Workers(), mesh, devices.choose(2, 4, bool(mesh)))
    )
    if mesh and any(re.search("^filter$|_filter/kernel", path) for path in model.parameters):
        with pytest.raises(UserError, match=r"DTensor cannot run.*(Depthwise|ReverseSequence)"):
            one_update(build, model, placement, xla)
        return
    found = one_update(build, model, placement, xla)
    for path, value in on_one_device().items():
        # XLA has a generator of its own, so a codebook starts from other vectors there.
        if not (xla and "bottleneck/table" in path):
            np.testing.assert_allclose(found[path], value, atol=2e-4, err_msg=path)


def test_the_search_under_xla_matches_the_plain_one(model, decode):
    if not (is_searched(model) and has_bounded_state(model)):
        with pytest.raises(UserError, match="xla_compile is for"):
            decode(INPUTS, xla_compile=True)
        return
    options = {"beam_size": 3, "return_beams": True, "min_length": 2}
    found = decode(INPUTS, xla_compile=True, **options)
    for ours, plain in zip(found, decode(INPUTS, **options), strict=True):
        assert [x.ids for x in ours] == [x.ids for x in plain]
        np.testing.assert_allclose([x.score for x in ours], [x.score for x in plain], atol=1e-4)


def test_a_tiny_task_is_learned(build):
    model = build()
    targets = [[*row[::-1][1:], 1] if "inputs" in model.features else INPUTS[1] for row in INPUTS]
    batch, update = batch_of(model, INPUTS, targets), TrainStep(model)
    # At the higher rate, codes change faster than their prior can follow.
    rate = 0.003 if isinstance(model, TransformerAE) else 0.01
    for step in range(1, 161):  # At the full rate to the end, the last masks would decide it.
        update([batch], step, rate * min(1, (170 - step) / 50))
    metrics = model(batch, Context()).metrics
    if isinstance(model, Codes):
        assert metrics["psnr"].total / 4 > 25  # Plain grey scores 10.8 on such noise.
    elif isinstance(model, TransformerAE):
        found = Decoding(model).decode(
            [{"inputs": row} for row in INPUTS], DecodeOptions.create("beam_size=1"), range(4)
        )
        assert [[*output.ids, 1] for [output] in found] == targets
    else:
        assert metrics["accuracy_per_sequence"] == (4, 4)


def test_saving_and_restoring_keeps_the_outputs(build, model, tmp_path):
    state = {"step": 1, **checkpoints.describe_model("any", model)}
    arrays = checkpoints.arrays_of(model.parameters, checkpoints.WEIGHTS)
    path = checkpoints.Checkpoints(tmp_path).save(state, arrays)
    other, batch = build(), batch_of(model, INPUTS, TARGETS)
    for parameter in other.parameters.values():
        parameter.variable.assign(parameter.variable + 1)
    checkpoints.Checkpoint(path).restore(other.parameters)
    np.testing.assert_array_equal(outputs_of(other, batch), outputs_of(model, batch))


def test_exporting_and_loading_keeps_the_outputs(model, decode, tmp_path):
    is_ctc, has_inputs = isinstance(model, ScoresFrames), "inputs" in model.features
    options = DecodeOptions.create(
        "beam_size=3,return_beams=true", "" if is_ctc else "max_length=6"
    )
    path = versions.export(Run(model, 1, "any_1"), options, "saved_model", tmp_path)
    assert bool([*path.glob("assets.extra/*.so")]) == is_ctc
    served = tf.saved_model.load(str(path)).signatures["serving_default"]
    feature = model.features["inputs" if has_inputs else "targets"]
    if feature.vocabulary:
        given = {"inputs": tf.constant([feature.vocabulary.decode(row) for row in INPUTS])}
    else:
        values, lengths = batch_of(model, INPUTS, TARGETS)["inputs"]
        given = {"inputs": values} | ({"inputs_lengths": lengths} if feature.is_sequence else {})
    found = served(**given)
    if isinstance(model, Codes):
        expected = model.codes(Padded(values, lengths), Context())
        return np.testing.assert_array_equal(found["codes"], expected)
    text = model.features["targets"].vocabulary.decode
    for row, outputs in enumerate(decode(INPUTS, beam_size=3, return_beams=True)):
        if has_inputs and INPUTS[row] == [1] and feature.vocabulary:
            assert found["outputs"][row].numpy().tolist() == [b""] * 3  # It is a blank line.
            continue
        texts = [each.decode().strip() for each in found["outputs"][row].numpy()]
        assert texts[: len(outputs)] == [text(each.ids) for each in outputs]
        scores = [each.score for each in outputs] + [-np.inf] * (3 - len(outputs))
        np.testing.assert_allclose(found["scores"][row], scores, atol=1e-4)


def test_onnxruntime_matches_with_padding(model, tmp_path):
    export = functools.partial(
        versions.export, Run(model, 1, "any_1"), DecodeOptions.create(), "onnx", tmp_path
    )
    if not isinstance(model, ScoresFrames | Classifies):
        with pytest.raises(UserError, match="classifiers and CTC encoders"):
            export()
        return
    if is_transducer(model):
        with pytest.raises(UserError, match="no scores of their own"):
            export()
        return
    session = onnxruntime.InferenceSession(export() / "model.onnx")
    inputs = map(np.array, batch_of(model, INPUTS, TARGETS)["inputs"])
    found = session.run(
        None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=False))
    )
    for row, source in enumerate(INPUTS):
        if isinstance(model, ScoresFrames):
            logits = model.frame_logits(batch_of(model, [source], [[]]), Context())
            expected = model.loss.log_probs(logits).values[0]
            assert found[1][row] == len(expected)
            np.testing.assert_allclose(found[0][row, : len(expected)], expected, rtol=0, atol=1e-4)
        else:
            expected = full_pass(model, source, [0])[0][0]
            np.testing.assert_allclose(found[0][row], expected, rtol=0, atol=1e-4)


def test_prediction_changes_no_variable(model, decode):
    before = weights_of(model)
    batch, context = batch_of(model, INPUTS, TARGETS), Context()
    if not isinstance(model, Codes):
        decode(INPUTS, beam_size=1)
    outputs_of(model, batch)
    model(batch, context)
    assert not context.notes.updates
    assert_identical(weights_of(model), before)
