"""No test here reaches the network: every builder is local, or is prepared from made-up rows."""

import json

import numpy as np
import pytest
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import gcs_utils

from t2t import registry
from t2t.data_generators.tfds_problems import TfdsProblem
from tests.helpers import TINY, metrics_of, read_records, toy_pairs, user_dir

USER_CODE = """
import tensorflow_datasets as tfds
from t2t.data_generators.tfds_problems import TfdsProblem
from tests.helpers import toy_pairs

class LocalColours(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"pair": {"en": tfds.features.Text(), "de": tfds.features.Text()}}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(300), "validation": self._generate_examples(7)}

    def _generate_examples(self, count):
        for key, (en, de) in enumerate(toy_pairs(count)):
            yield key, {"pair": {"en": en, "de": de}}

class LateNames(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(num_classes=2)
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        self.info.features["label"].names = ["apple", "bee"]
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        return ((n, {"image": np.full([4, 4, 3], n, "B"), "label": n % 2}) for n in range(20))

@registry.register_problem
class FromTfds(TfdsProblem, text_problems.Text2TextProblem):
    tfds_name = "local_colours"
    tfds_fields = {"inputs": "pair/en", "targets": "pair/de"}
    tfds_splits = {"train": "train", "eval": "validation"}
    vocab_type = "bytes"
    train_shards = 2
"""
# The splits that each real builder makes.
REGISTERED = {
    "translate_ende_wmt32k": ("train", "validation", "test"),
    "translate_enfr_wmt32k": ("train", "validation", "test"),
    "summarize_cnn_dailymail32k": ("train", "validation", "test"),
    "languagemodel_lm1b32k": ("train", "test"),
    "sentiment_imdb": ("train", "test", "unsupervised"),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        yield


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    return user_dir(folder, USER_CODE), "--problem=from_tfds", f"--tmp_dir={folder}"


def test_a_local_builder_generates_and_trains(cli, local, tmp_path):
    flags = *local, "--generate_data", f"--hparams={TINY}", f"--output_dir={tmp_path}"
    cli("trainer", *flags, "--train_steps=2", "--decode_hparams=max_length=3")
    found = [
        bytes(i - 2 for i in x["targets"][:-1]) for x in read_records(tmp_path / "data", "train")
    ]
    assert sorted(found) == sorted(de.encode() for _, de in toy_pairs(300))
    assert metrics_of(tmp_path, "eval")[0]["examples"] == 7
    assert "up to date" in cli("datagen", *local, f"--data_dir={tmp_path / 'data'}").err


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("tfds_name='local_colors'", "Did you mean local_colours"),
        ("tfds_fields={'inputs': 'pair/fr'}", "Unknown TFDS field 'fr'. Choose from: de, en"),
        ("tfds_splits={'train': 'training'}", "cannot give 'training'"),
    ],
)
def test_mistakes(cli, local, tmp_path, binding, message):
    flags = *local, f"--data_dir={tmp_path}", f"--gin_param=FromTfds.{binding}"
    assert message in cli.fails("datagen", *flags)


def test_every_built_in_tfds_problem_is_listed():
    entries = registry.PROBLEMS.entries().items()
    ours = {n for n, c in entries if issubclass(c, TfdsProblem) and registry.is_built_in(c)}
    assert ours == {*REGISTERED, "image_tfds"}


@pytest.mark.parametrize("name", REGISTERED)
def test_registered_problems_fit_their_real_builders(cli, tmp_path, monkeypatch, name):
    """The real builder encodes made-up rows by its real feature spec, in place of a download."""
    problem = registry.problem(name)
    builder = problem.tfds_builder(str(tmp_path))
    rows = 10_050 if "lm1b" in name else 20

    def examples(split):
        for key in range(rows if split == "train" else 5):
            labels = "label" in builder.info.features
            row = {field: f"{field} {split} {key}" for field in builder.info.features}
            yield key, row | ({"label": key % 2} if labels else {})

    def splits(self, dl_manager):
        return {split: examples(split) for split in REGISTERED[name]}

    monkeypatch.setattr(type(builder), "_split_generators", splits)
    cli("datagen", f"--problem={name}", f"--data_dir={tmp_path}", f"--tmp_dir={tmp_path}")
    counts = json.loads((tmp_path / f"{name}.manifest.json").read_text())["splits"]
    has_dev = "validation" in REGISTERED[name]
    assert counts["train"]["examples"] + counts["eval"]["examples"] == rows + 5 * has_dev
    dev = read_records(tmp_path, "dev")
    for key, field in problem.tfds_fields.items():
        if key == "label":
            assert {x["targets_text"][0] for x in read_records(tmp_path, "test")} == {
                b"neg",
                b"pos",
            }
        else:
            source = f"{field} {'validation' if has_dev else 'train'} ".encode()
            assert dev and all(x[f"{key}_text"][0].startswith(source) for x in dev)


def test_an_image_set_is_brought_to_one_size(cli, tmp_path, monkeypatch):
    builder = registry.problem("image_tfds", tfds_name="mnist").tfds_builder(str(tmp_path))

    def splits(self, dl_manager):
        rows = [
            {"image": np.full([28, 28, 1], i % 10 * 20, "B"), "label": i % 10} for i in range(20)
        ]
        return {"train": enumerate(rows), "test": enumerate(rows[:3])}

    monkeypatch.setattr(type(builder), "_split_generators", splits)
    folders = f"--data_dir={tmp_path}", f"--tmp_dir={tmp_path}"
    cli("datagen", "--problem=image_tfds", "--gin_param=ImageTfds.tfds_name='mnist'", *folders)
    records = read_records(tmp_path, "train")
    assert len(records) == 19
    assert all(x["inputs"] == [bytes([20 * x["targets"][0]]) * 32 * 32 * 3] for x in records)


def test_classes_that_are_named_only_as_the_set_is_prepared(cli, local, tmp_path):
    late = "--problem=image_tfds", "--gin_param=ImageTfds.tfds_name='late_names'"
    cli("datagen", *local, *late, f"--data_dir={tmp_path}")
    assert json.loads(next(tmp_path.glob("vocab*")).read_text()) == ["apple", "bee"]
