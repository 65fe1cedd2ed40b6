import numpy as np
import pytest

from t2t import UserError
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.models.model import checked_outputs
from t2t.search.options import DecodeOptions
from t2t.training.step import TrainStep
from tests.helpers import NO_DROPOUT, SIZES, batch_of, make_model, random_rows
from tests.models import numpy_transformer

INPUTS, TARGETS = random_rows([4, 7], seed=1), random_rows([6, 3], seed=2)
HALTING = "recurrence_type=act,act_halting_bias_init=-0.5"


def build(overrides, **options):
    overrides = f"{SIZES},num_rec_steps=2,{overrides}"
    base = "universal_transformer_tiny"
    return make_model(overrides, name="universal_transformer", base=base, **options)


@pytest.mark.parametrize(
    "overrides",
    [
        "num_inrecurrence_layers=2,step_timing_signal_type=sinusoid",
        "transformer_ffn_type=sepconv,add_position_timing_signal=false",
        f"{HALTING},add_step_timing_signal=false",
        f"{HALTING},act_type=accumulated,act_epsilon=0.2,pos=rotary",
    ],
)
def test_logits_and_ponder_time_match_numpy(overrides):
    model, times = build(overrides), []
    weights = {path: each.variable.numpy() for path, each in model.parameters.items()}
    batch = batch_of(model, INPUTS, TARGETS)
    found = model.logits(batch, Context())
    for row, (inputs, targets) in enumerate(zip(INPUTS, TARGETS, strict=True)):
        expected = numpy_transformer.logits(weights, model.hparams, inputs, targets, times)
        np.testing.assert_allclose(found[row, : len(targets)], expected, atol=1e-4)
    metrics = checked_outputs(model, batch, Context()).metrics
    if "act" in overrides:
        assert len(set(times)) > 1 and metrics["ponder_time"] == (sum(times), 20)
    else:
        assert "ponder_time" not in metrics


def test_steps_share_their_weights_and_not_their_caches():
    few, many = (build(f"num_rec_steps={n},add_step_timing_signal=false") for n in (1, 3))
    assert few.parameters.keys() == many.parameters.keys()
    assert len(many.inventory.slots) == 3 * len(few.inventory.slots) == 9


def test_a_language_model_with_halting_decodes_from_its_caches():
    model = build(HALTING, inputs=False)
    options = DecodeOptions.create("beam_size=1,min_length=5,max_length=5")
    [[output]] = Decoding(model).decode([{"targets": []}], options, [0])
    expected = model.score(batch_of(model, [], [output.ids]), Context())[0]
    assert output.score == pytest.approx(float(expected), abs=1e-4)


def test_the_ponder_cost_shortens_pondering():
    model = build(f"{NO_DROPOUT},{HALTING},act_max_steps=3,act_loss_weight=5", inputs=False)
    batch, update = batch_of(model, [], TARGETS), TrainStep(model)
    before = checked_outputs(model, batch, Context()).metrics["ponder_time"].total
    for step in range(1, 31):
        update([batch], step, 0.02)
    assert checked_outputs(model, batch, Context()).metrics["ponder_time"].total < 0.7 * before


@pytest.mark.parametrize("name", ["transformer", "universal_transformer"])
def test_position_offsets_act_only_in_training(name):
    def scores(most, training):
        overrides = f"{SIZES},{NO_DROPOUT},max_position_offset={most}"
        overrides += ",num_rec_steps=1" * (name != "transformer")
        model = make_model(overrides, name=name, base=f"{name}_tiny")
        batch = batch_of(model, INPUTS[:1], TARGETS[:1])
        return {float(model.score(batch, Context(training, batch_index=i))[0]) for i in range(10)}

    plain, moved = scores(0, True), scores(1, True)
    # Offsets of their own in the encoder and the decoder would give four values.
    assert len(moved) == 2 and plain < moved and scores(1, False) == plain


def test_xla_matches_the_plain_step():
    losses = []
    for xla in False, True:
        model = build(
            f"{NO_DROPOUT},{HALTING},act_max_steps=2,transformer_ffn_type=sepconv", inputs=False
        )
        update, batch = TrainStep(model, xla=xla), batch_of(model, [], TARGETS)
        losses.append([update([batch], step, 0.001).loss for step in (1, 2)])
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recurrence_type=gru", "Choose from: act, basic"),
        (f"{HALTING},act_type=global", "Choose from: accumulated, basic"),
        ("transformer_ffn_type=sepcon", "Did you mean sepconv"),
        ("num_rec_steps=100000", "must be below 129"),
    ],
)
def test_impossible_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        build(overrides)


def test_a_set_of_another_family_is_refused(cli, toy):
    flags = *toy.flags[:2], "--dry_run"
    message = cli.fails("trainer", *flags, "--hparams_set=universal_transformer_tiny")
    assert "Pass --model=universal_transformer" in message
    message = cli.fails("trainer", *flags, "--model=universal_transformer")
    assert "such as universal_transformer_base or universal_transformer_tiny" in message
