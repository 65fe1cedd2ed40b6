import itertools

import numpy as np
import pytest

from t2t import UserError
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.search.options import DecodeOptions
from tests.helpers import SIZES, batch_of, label_features, make_model, random_rows
from tests.models import latent_reference

SOURCES = random_rows([3, 6], seed=1)


def build(overrides="", **options):
    sizes = f"{SIZES},num_prior_layers=1,num_compress_steps=1,z_size=1,{overrides}"
    return make_model(sizes, name="transformer_ae", base="transformer_ae_tiny", **options)


@pytest.fixture(scope="module")
def model():
    return build()


def every_code_sequence(most):
    return [list(x) for n in range(1, most + 1) for x in itertools.product([0, 1], repeat=n)]


@pytest.mark.parametrize("temperature", [0, 2], ids=["beam", "sampling"])
def test_each_candidate_is_what_some_codes_give(model, temperature):
    options = DecodeOptions.create(
        f"beam_size=6,return_beams=true,max_length=4,temperature={temperature}"
    )
    found = Decoding(model).decode([{"inputs": x} for x in SOURCES], options, range(2))
    for source, outputs in zip(SOURCES, found, strict=True):
        possible = []
        endings = [(codes, 1) for codes in every_code_sequence(2)]
        if temperature:  # A sample may run into the limit.
            endings += [(codes, last) for codes, _ in endings[2:] for last in (2, 3)]
        for codes, last in endings:
            ids, score = latent_reference.decoded(model, source, codes, last, limit=4)
            penalty = ((5 + min(len(ids) + 1, 4)) / 6) ** 0.6
            possible.append((ids, pytest.approx(score / penalty, abs=1e-4)))
        assert all(output[:2] in possible for output in outputs)
        assert [x.score for x in outputs] == sorted((x.score for x in outputs), reverse=True)
        if temperature:
            assert len(outputs) == 6
        else:  # The beam is wide enough for all. A text comes once, with its best score.
            best = {tuple(ids): x for ids, x in sorted(possible, key=lambda each: each[1].expected)}
            assert {tuple(each.ids): each.score for each in outputs} == best


def test_the_score_is_one_term_of_the_sum_over_codes(model):
    """So it is a lower bound, and the reported perplexity an upper one."""
    source, target = SOURCES[0], [5, 7, 1]
    terms = []
    for codes in itertools.product([0, 1], repeat=2):
        prior = latent_reference.prior_log_probs(model, source, list(codes))
        tokens = latent_reference.token_log_probs(model, source, list(codes))
        terms.append(prior[range(3), [*np.add(codes, 2), 1]].sum() + tokens[range(3), target].sum())
    batch = batch_of(model, [source], [target])
    score = float(model.score(batch, Context())[0])
    assert min(abs(score - term) for term in terms) < 1e-4
    metrics = model(batch, Context()).metrics
    np.testing.assert_allclose(metrics["log_perplexity"], [-score, 3], atol=1e-4)
    assert not {"accuracy", "accuracy_per_sequence"} & metrics.keys()


def test_shown_tokens_are_not_predicted():
    model = build("unmasked_percentage=0.5")
    batch = batch_of(model, SOURCES * 10, random_rows([20] * 20))
    counts = [model(batch, Context(x)).losses["reconstruction"].count for x in (False, True)]
    assert counts[0] == 400 and 160 < counts[1] < 240


def test_refusals(model):
    with pytest.raises(UserError, match="cannot keep to a min_length"):
        Decoding(model).decode([{"inputs": [1]}], DecodeOptions.create("min_length=2"), [0])
    with pytest.raises(UserError, match="not class labels"):
        build(features=label_features())
    with pytest.raises(UserError, match="needs a feature 'inputs'"):
        build(inputs=False)
