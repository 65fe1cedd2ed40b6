import numpy as np
import pytest

from t2t import UserError
from t2t.features import Padded
from t2t.layers.module import Context
from t2t.layers.positions import add_timing_signal
from tests.helpers import NO_DROPOUT, batch_of, label_features, log_softmax, make_model, random_rows

INPUTS = random_rows([4, 7], seed=1)


@pytest.mark.parametrize(
    ("kind", "pool"), [("mean", lambda x: x.mean(0)), ("last", lambda x: x[-1])]
)
def test_the_head_reads_the_pooled_encoder(kind, pool):
    model = make_model(
        f"class_pooling={kind}", name="transformer_encoder", features=label_features(3)
    )
    found = model.classify(batch_of(model, INPUTS, [[0], [2]]), Context())
    for row, ids in enumerate(INPUTS):
        x = add_timing_signal(model._embed_inputs.table(np.array([ids])))
        encoded = model.encoder(Padded(x, np.array([len(ids)])), Context()).values[0].numpy()
        expected = log_softmax(model.head.table.numpy() @ pool(encoded))
        np.testing.assert_allclose(found[row], expected, atol=1e-5)


def test_a_sentence_is_the_sum_of_its_words_scaled_by_their_places():
    model = make_model(name="transformer_encoder", features=label_features(words=4))
    table, places = (
        model.parameters[path].variable.numpy()
        for path in ("input_embedding/table", "inputs/places")
    )
    # What follows a sentence's end is padding, whatever it holds.
    story = Padded.from_rows([[[5, 6, 7, 1], [8, 1, 9, 9]]])
    expected = [
        (table[ids] * 32**0.5 * places[: len(ids)]).sum(0) for ids in ([5, 6, 7, 1], [8, 1])
    ]
    np.testing.assert_allclose(model._embed_inputs(story, Context()).values[0], expected, atol=1e-5)


def test_symbol_dropout_zeroes_whole_inputs_in_training():
    model = make_model(f"{NO_DROPOUT},symbol_dropout=0.25")
    ids = Padded.from_rows(random_rows([1000]))
    whole, dropped = (model._embed_inputs(ids, Context(x)).values[0].numpy() for x in (False, True))
    is_kept = dropped.any(1)
    assert whole.any(1).all() and 700 < is_kept.sum() < 800
    np.testing.assert_array_equal(dropped[is_kept], whole[is_kept])


def test_sequences_as_targets_are_refused():
    with pytest.raises(UserError, match="one class label as the target"):
        make_model(name="transformer_encoder")
