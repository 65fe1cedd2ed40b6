import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from t2t.inference import pictures
from t2t.layers.module import Context
from t2t.models.model import checked_outputs
from tests.helpers import SIZES, batch_of, label_features, make_model


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved, in order."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k))
    )
    return saved


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_the_decoder_draws_each_attention(cli, trained, tmp_path, figures, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_LINES", 1)
    flags = f"--output_dir={trained}", f"--picture_dir={tmp_path}"
    result = cli("decoder", *flags, stdin=b"\nred blue grey\nred\n")
    assert result.lines == ["", "rot blau grau", "rot"] and "Only the first 1 lines" in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"000002.{stack}.layer_0.{kind}_attention.png"
        for stack, kind in [("decoder", "cross"), ("decoder", "self"), ("encoder", "self")]
    ]
    assert all(Image.open(path).format == "PNG" for path in tmp_path.iterdir())
    cross = figures[-1].axes
    assert len(cross) == 4 and labels(cross[0].xaxis) == ["red", "blue", "grey", "<EOS>"]
    assert labels(cross[0].yaxis) == ["rot", "blau", "grau", "<EOS>"]
    np.testing.assert_allclose(cross[0].images[0].get_array().sum(1), 1, atol=1e-5)
    assert "Choose another --picture_dir" in cli.fails("decoder", *flags, stdin=b"red\n")


def test_halting_times_are_drawn_and_text_stays_text(tmp_path, figures):
    features = label_features(words=3)
    features["inputs"].vocabulary.tokens[:2] = [r"$\nosuch$", "猫"]
    model = make_model(
        f"{SIZES},num_heads=1,act_max_steps=3,act_halting_bias_init=0",
        name="universal_transformer_encoder",
        base="adaptive_universal_transformer_tiny",
        features=features,
    )
    story = [[3, 1, 0], [4, 5, 1], [6, 1, 0]]
    pictures.Painter(model, tmp_path).draw(7, {"inputs": story, "targets": [0]})
    attention, [halting] = (figure.axes for figure in figures)
    assert len(attention) == 3 and labels(halting.yaxis) == [r"$\nosuch$", "猫 w5", "w6"]
    time = checked_outputs(model, batch_of(model, [story], [[0]]), Context()).metrics["ponder_time"]
    assert sum(bar.get_width() for bar in halting.patches) == time.total
    assert (tmp_path / "000007.encoder.recurrence.halting.png").exists()


def test_a_missing_extra_is_named(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    message = cli.fails("decoder", f"--output_dir={trained}", f"--picture_dir={tmp_path}")
    assert "pip install '.[plots]'" in message
