"""Newbob, against sequences that follow from its rules."""

import pytest

from t2t import UserError
from t2t.models.basic_hparams import training_hparams
from t2t.training.rate_control import Newbob

# The relative changes are -0.25, -0.0101, -0.0025, +0.0125 and -0.333.
ERRORS = [10, 8, 7.92, 7.9, 8, 6]


def factors(settings, *histories, metric="loss"):
    hparams = training_hparams().parse(
        f"newbob_metric={metric},learning_rate_control=newbob_{settings}"
    )
    control = Newbob.create(hparams, [metric])
    return control.factors([[{} if x is None else {metric: x} for x in each] for each in histories])


@pytest.mark.parametrize(
    ("settings", "errors", "expected"),
    [
        ("relative", ERRORS, [1, 1, 1, 0.5, 0.25, 0.25]),
        ("relative,newbob_growth=2", ERRORS, [1, 2, 4, 2, 1, 2]),
        ("relative,newbob_decay=0.1,newbob_minimum=0.05", ERRORS, [1, 1, 1, 0.1, 0.05, 0.05]),
        # From 100 to 99.005 is -0.01005 of the new error, and -0.00995 of the old.
        ("relative", [100, 99.005], [1, 1]),
        ("relative,newbob_divide_by_old=true", [100, 99.005], [1, 0.5]),
        ("absolute", ERRORS, [1, 1, 1, 1, 0.5, 0.5]),
        ("absolute,newbob_threshold=-0.1", ERRORS, [1, 1, 0.5, 0.25, 0.125, 0.125]),
        ("relative,newbob_hold_epochs=3", [1] * 7, [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        # The means of the last two changes are -0.25, -0.13, -0.0063, +0.005 and -0.16.
        ("multi_epoch,newbob_window=2,newbob_interval=1", ERRORS, [1, 1, 1, 0.5, 0.25, 0.25]),
        ("multi_epoch,newbob_window=2", ERRORS, [1, 1, 1, 0.5, 0.5, 0.5]),
        ("multi_epoch", [2, *[1] * 10], [1] * 9 + [0.5] * 2),
        ("relative", [5, None, 5, 5], [1, 1, 1, 0.5]),
        ("relative", [1, 0, 0, 1], [1, 1, 0.5, 0.25]),
        ("relative,newbob_divide_by_old=true", [1, 0, 1], [1, 1, 0.5]),
        ("relative", [-1, -2, -1], [1, 1, 0.5]),
    ],
)
def test_sequences(settings, errors, expected):
    assert factors(settings, errors) == pytest.approx(expected)


def test_a_metric_that_should_rise_is_turned_round():
    assert factors("relative", [10, 20, 20.1, 15], metric="bleu") == [1, 1, 0.5, 0.25]


def test_other_dev_data_keeps_the_factor_and_is_not_compared():
    assert factors("relative", [1, 1], [9, 8, 8]) == [1, 0.5, 0.5, 0.5, 0.25]


def test_mistakes():
    hparams = training_hparams().parse("learning_rate_control=newbob_relative,newbob_metric=were")
    with pytest.raises(UserError, match="Did you mean wer"):
        Newbob.create(hparams, ["loss", "wer"])
    with pytest.raises(UserError, match="needs dev examples"):
        Newbob.create(hparams, [])
