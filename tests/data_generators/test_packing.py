import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from t2t import UserError
from t2t.data_generators.writing import packing
from t2t.features import SEGMENTS, Padded
from t2t.layers.module import Context
from t2t.models.model import checked_outputs
from tests.helpers import SIZES, batch_of, make_model, random_rows, text_features


def pack(texts, length):
    return list(
        packing.packed(({"targets": x} for x in texts), text_features(inputs=False), length, "p")
    )


@hypothesis.given(st.lists(st.integers(2, 30), max_size=60), st.integers(2, 12))
def test_every_token_is_kept_and_only_long_texts_are_cut(lengths, length):
    texts, found = random_rows(lengths), []
    for row in pack(texts, length):
        ids, numbers = np.array(row["targets"]), np.array(row[SEGMENTS])
        assert len(ids) <= length and numbers[0] == 1 and set(np.diff(numbers)) <= {0, 1}
        found += [ids[numbers == number].tolist() for number in set(numbers)]
    expected = [x[start : start + length] for x in texts for start in range(0, len(x), length)]
    assert sorted(found) == sorted(expected)


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).integers(2, 40, 1000)
    assert lengths.sum() / (128 * len(pack(random_rows(lengths), 128))) > 0.97


def packed_batch(texts):
    rows = pack(texts, 9)
    assert len(rows) < len(texts)
    return {name: Padded.from_rows(row[name] for row in rows) for name in rows[0]}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("transformer", ""),
        ("transformer", "pos=rotary,attention_window=3"),
        ("transformer", "self_attention_type=dot_product_relative,max_relative_position=2"),
        ("universal_transformer", "recurrence_type=act,act_max_steps=2,act_halting_bias_init=0"),
    ],
)
def test_packed_texts_score_as_they_do_alone(name, overrides):
    model = make_model(f"{SIZES},{overrides}", inputs=False, name=name, base=f"{name}_tiny")
    texts = random_rows([4, 2, 7, 3, 5])
    packed, alone = (
        checked_outputs(model, batch, Context())
        for batch in (packed_batch(texts), batch_of(model, [], texts))
    )
    for key, value in alone.losses.items():
        np.testing.assert_allclose(packed.losses[key], value, rtol=1e-5)


def test_a_convolution_over_packed_rows_is_refused():
    with pytest.raises(UserError, match="would mix the texts"):
        make_model("ffn_layer=sepconv", inputs=False)(packed_batch(random_rows([3, 4])), Context())
