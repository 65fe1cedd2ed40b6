import json
import shutil

import numpy as np
import pytest

import t2t
from t2t import UserError
from tests import helpers
from tests.helpers import arrays_of, assert_identical
from tests.pretrained.checkpoints import TINY

FLAGS = "--train_steps=6", "--save_checkpoints_steps=1", "--hparams=learning_rate_warmup_steps=1"
DECODING = "--decode_hparams=beam_size=1,max_length=3"


def weights_of(model):
    return {path: each.read() for path, each in model.model.parameters.items()}


def assert_is_the_mean(run, steps, decay):
    shares = [decay ** (steps[-1] - step) for step in steps]
    for path, found in arrays_of(run, steps[-1], "average/").items():
        expected = np.average([arrays_of(run, step)[path] for step in steps], 0, shares)
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "way",
    [
        "--logical_cpus=0",
        "--logical_cpus=2",
        "--logical_cpus=2 --hparams=mesh_shape=m:2,layout=d_ff:m",
    ],
)
def test_the_average_is_what_is_evaluated_and_decoded(cli, toy, tmp_path, way):
    run = f"--output_dir={tmp_path}"
    flags = *toy.flags, *FLAGS, DECODING, "--local_eval_frequency=3", *way.split()
    cli("trainer", *flags, run, "--hparams=ema_decay=0.7")
    assert_is_the_mean(tmp_path, range(1, 7), 0.7)
    assert_identical(weights_of(t2t.load(tmp_path)), arrays_of(tmp_path, 6, "average/"))
    during = helpers.metrics_of(tmp_path, "eval")[-1]["loss"]
    assert json.loads(cli("eval", run, DECODING).out)["loss"] == pytest.approx(during, rel=1e-5)


def test_it_changes_no_step_can_start_late_and_can_be_passed_over(cli, toy, tmp_path):
    plain, late = tmp_path / "plain", tmp_path / "late"
    flags = *toy.flags, *FLAGS, DECODING, "--local_eval_frequency=2"
    cli("trainer", *flags, f"--output_dir={plain}", "--train_steps=2")
    shutil.copytree(plain, late)
    cli("trainer", *flags, f"--output_dir={plain}")
    cli("trainer", *flags, f"--output_dir={late}", "--hparams=ema_decay=0.5")
    assert_identical(arrays_of(late), arrays_of(plain))
    assert_is_the_mean(late, range(3, 7), 0.5)
    model, pair = t2t.load(late), (["red"], ["rot"])
    assert model.score(*pair) != model.score(*pair, use_ema=False) == t2t.load(plain).score(*pair)
    raw = json.loads(
        cli("eval", f"--output_dir={late}", DECODING, "--decode_hparams=use_ema=false").out
    )
    assert raw["loss"] == pytest.approx(helpers.metrics_of(plain, "eval")[-1]["loss"])
    with pytest.raises(UserError, match="has no moving average"):
        t2t.load(plain).decode(["red"], use_ema=True)
    warm = f"--warm_start_from={late}", f"--output_dir={tmp_path / 'warm'}", *toy.flags[:2]
    cli("trainer", *warm, "--train_steps=0", "--local_eval_frequency=0")
    assert_identical(arrays_of(tmp_path / "warm"), arrays_of(late, 6, "average/"))


def test_under_lora_the_averaged_adapters_are_merged(tmp_path):
    hparams = {"lora_rank": 2, "ema_decay": 0.5, "learning_rate_constant": 0.1}
    given = {"pretrained": TINY / "bart", "train_steps": 3, "local_eval_frequency": 0}
    model = t2t.train(tmp_path, train=helpers.toy_pairs(20), hparams=hparams, **given)
    average, path = arrays_of(tmp_path, 3, "average/"), "encoder/layer_0/self_attention/query/"
    down, up = (x for name, x in average.items() if name.startswith(path))
    with np.load(tmp_path / "frozen.npz") as frozen:
        expected = frozen[f"weights/{path}kernel"] + 4 * down @ up
    np.testing.assert_allclose(weights_of(model)[f"{path}kernel"], expected, atol=1e-6)
