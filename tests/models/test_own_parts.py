"""A user's part takes the place of ours, and no kernel passes over it."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf

import t2t
from t2t import UserError, registry
from t2t.data_generators.vocabularies import TokenVocabulary
from t2t.dims import Dim
from t2t.features import Feature, Padded
from t2t.layers.attention import Scores
from t2t.layers.dense import Dense
from t2t.layers.embedding import Embedding
from t2t.layers.feed_forward import FeedForward
from t2t.layers.module import Context
from t2t.layers.norm import LayerNorm
from t2t.layers.positions import AttentionPositions
from t2t.models.decoding import Decoding
from t2t.models.transformer import Transformer
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule
from tests import helpers
from tests.helpers import ROOT, batch_of, log_softmax, make_model, random_rows

INPUTS, TARGETS = random_rows([3, 7, 5], seed=1), random_rows([6, 2, 4], seed=2)


class Sharp(Scores):
    def weights(self, logits):
        return tf.nn.softmax(2 * logits)


class SharpPositions(AttentionPositions):
    def adjust_logits(self, logits, queries):
        return 2 * logits


def twice(base, method="__call__"):
    def doubled(self, *given):
        return 2 * getattr(base, method)(self, *given)

    return type(f"Twice{base.__name__}", (base,), {method: doubled})


def with_parts(name, **parts):
    def block_options(self, stack):
        return dataclasses.replace(Transformer.block_options(self, stack), **parts)

    registry.register_model(name)(type("Swapped", (Transformer,), {"block_options": block_options}))
    return make_model(name=name, noise=0)


def with_class(pick, kind):
    model = make_model("shared_embedding_and_softmax_weights=false", noise=0)
    pick(model).__class__ = kind
    return model


HIDDEN, INNER = Dim("hidden_size", 32), Dim("filter_size", 48)
# A model with a part that doubles something, and the weights whose doubling does the same.
SWAPS = {
    "scores": (lambda: with_parts("sharp", scores=Sharp), "query/kernel"),
    "positions": (
        lambda: with_parts("near", positions=SharpPositions),
        "self_attention/query/kernel",
    ),
    "norm": (
        lambda: with_parts("loud", norm=functools.partial(twice(LayerNorm), dim=HIDDEN)),
        "norm/scale",
    ),
    "feed-forward": (
        lambda: with_parts(
            "strong", feed_forward=lambda x, name, _: twice(FeedForward)(x, name, HIDDEN, INNER)
        ),
        "narrow/kernel",
    ),
    "a fused projection": (
        lambda: with_class(lambda x: x.decoder.blocks[0].self_attention.value, twice(Dense)),
        "decoder/layer_0/self_attention/value/kernel",
    ),
    "a projection with a ReLU": (
        lambda: with_class(lambda x: x.encoder.blocks[0].feed_forward.widen, twice(Dense)),
        "encoder/layer_0/feed_forward/widen/kernel",
    ),
    "the output layer": (
        lambda: with_class(lambda x: x.head, twice(Embedding, "logits")),
        "head/table",
    ),
}


def results(model):
    options = DecodeOptions.create("beam_size=2,max_length=5")
    found = Decoding(model).decode([{"inputs": x} for x in INPUTS], options, range(3))
    scores = model.score(batch_of(model, INPUTS, TARGETS), Context())
    return [*scores.numpy(), *(best.score for [best] in found)]


@pytest.mark.parametrize("part", SWAPS)
def test_a_part_of_ones_own_acts_in_the_full_pass_and_in_the_search(part):
    make, ending = SWAPS[part]
    swapped = make()
    plain = make_model(noise=0, values=swapped.hparams.values())
    before = plain.score(batch_of(plain, INPUTS, TARGETS), Context())
    for path, parameter in plain.parameters.items():
        parameter.write(parameter.read() * (2 if path.endswith(ending) else 1))
    found = results(swapped)
    np.testing.assert_allclose(found, results(plain), atol=1e-4)
    assert np.abs(found[:3] - before).max() > 0.01


def test_positions_and_rules_of_ones_own():
    class NoFives(Rule):
        def __call__(self, log_probs, ids, so_far):
            return tf.where(
                (ids == 5) | (ids == 1), log_probs - 1000, log_probs + 1000.0 * tf.one_hot(7, 12)
            )

    @registry.register_model
    class Placeless(Transformer):
        def add_positions(self, x, start, context):
            return x

        def search_rules(self, options):
            return [*super().search_rules(options), NoFives()]

    own, plain = make_model(name="placeless"), make_model("pos=none")
    scores = (each.score(batch_of(each, INPUTS, TARGETS), Context()) for each in (own, plain))
    np.testing.assert_array_equal(*scores)
    [[found]] = Decoding(own).decode(
        [{"inputs": INPUTS[0]}], DecodeOptions.create("max_length=3"), [0]
    )
    assert found.ids == [7, 7, 7]


def test_the_example_trains_and_decodes_with_a_cache(cli, toy, tmp_path):
    folder = ROOT / "examples/my_attention"
    flags = f"--t2t_usr_dir={folder}", "--model=my_transformer", f"--output_dir={tmp_path}"
    cli("trainer", *toy.flags, *flags, "--train_steps=300", "--local_eval_frequency=0")
    model = t2t.load(tmp_path, t2t_usr_dir=folder)
    assert model.decode(["red blue", "green"]) == ["rot blau", "grün"]
    assert any("cache" in path for path in model.model.inventory.slots)
    assert helpers.arrays_of(tmp_path)["decoder/layer_0/cross_attention/scores/log_sharpness"].any()
    assert len((folder / "__init__.py").read_text().splitlines()) < 40


class Odd(TokenVocabulary):
    """As in a public checkpoint: id 0 is a word, and there are a start and two ends."""

    pad_id, start_id, eos_id, end_ids = 3, 9, 4, (4, 6)


def test_the_special_ids_are_the_vocabularys():
    words = [f"w{i}" for i in range(3, 12)]
    features = {"targets": Feature((Dim("time"),), vocabulary=Odd(words), role="target")}
    model, plain = make_model("pos=none", features=features), make_model("pos=none", inputs=False)
    first = model.logits({"targets": Padded.from_rows([[5]])}, Context())[0, 0]
    x, _ = plain.body(
        plain.target_embedding(tf.constant([[9]])), None, t2t.state.State.start(), Context()
    )
    np.testing.assert_allclose(first, plain.head.logits(x[0])[0], atol=1e-5)

    options = DecodeOptions.create("temperature=9,beam_size=60,return_beams=true,max_length=6")
    [outputs] = Decoding(model).decode([{"targets": []}], options, [0])
    seen = {id for each in outputs for id in each.ids}
    assert {0, 1} <= seen and not seen & {3, 4, 6}
    ends = set()
    for each in (x for x in outputs if not x.is_cut):
        logits = model.logits({"targets": Padded.from_rows([[*each.ids, 4]])}, Context())
        log_probs = log_softmax(logits[0])
        last = each.score - log_probs[range(len(each.ids)), each.ids].sum()
        ends.add(int(np.abs(log_probs[-1] - last).argmin()))
    assert ends == {4, 6}


def test_a_feature_says_what_it_is():
    dims = Dim("time"), Dim("channels", 5)
    features = helpers.text_features() | {
        "inputs": Feature(dims, "float32", role="input", kind="numbers")
    }
    with pytest.raises(UserError, match="'inputs' with a vocabulary"):
        make_model(features=features)
    with pytest.raises(UserError, match="Choose from: frames, numbers"):
        Feature(dims, "float32", kind="video")
