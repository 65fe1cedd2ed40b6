"""Searches over a made-up model whose logits depend on the whole prefix, through the state."""

import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError
from t2t.dims import BATCH, Dim
from t2t.features import Padded
from t2t.search import loop
from t2t.search.base import SearchRequest, Stepper
from t2t.search.beam import BeamSearch
from t2t.search.greedy import GreedySearch, Sampling, draw
from t2t.search.options import DecodeOptions
from t2t.search.rules import Forbid, Rule, rules_for
from t2t.state import Slot, State, StateLayout
from tests.helpers import log_softmax

VOCAB, ROWS, EOS = 5, 101, 1
TABLE = log_softmax(1.5 * np.random.default_rng(0).normal(size=(ROWS, VOCAB)))
SLOT = Slot("hash", (Dim("one", 1), BATCH))  # The batch need not come first.


def log_probs(example, prefix):
    row = 0
    for token in [0, *prefix]:
        row = (row * 7 + token + example + 1) % ROWS
    return TABLE[row]


def in_a_graph(search):
    return tf.function(lambda: loop.run(search), autograph=False)()


def run(kind, examples, limits, prompts=None, rules=(), drive=in_a_graph, **values):
    options = DecodeOptions.create(values=values)

    def step(ids, memory, state):
        previous = ids[:, 0]
        offsets = tf.repeat(memory, tf.size(previous) // tf.size(memory)) + 1
        rows = (tf.cast(state.values["hash"][0], tf.int32) * 7 + previous + offsets) % ROWS
        state = State(state.position + 1, {"hash": tf.cast(rows, tf.float32)[None]})
        return tf.gather(TABLE.astype("f"), rows), state

    prompts = Padded.from_rows(prompts or [[]] * len(examples))
    request = SearchRequest(prompts, tf.constant(limits), tf.constant(examples))
    stepper = Stepper(step, request.keys, StateLayout([SLOT], tf.float32))
    search = kind(stepper, request, options, [*rules_for(options, 0, [EOS]), *rules], [EOS])
    found = (x.numpy() for x in drive(search))
    return [
        [(ids[:n].tolist(), score) for ids, n, score in zip(*row, strict=True) if score > -np.inf]
        for row in zip(*found, strict=True)
    ]


def total(example, prompt, tokens):
    return sum(log_probs(example, [*prompt, *tokens[:i]])[t] for i, t in enumerate(tokens))


def assert_same(found, expected):
    assert [ids for ids, _ in found] == [ids for ids, _ in expected]
    np.testing.assert_allclose([s for _, s in found], [s for _, s in expected], atol=1e-4)


@pytest.mark.parametrize(("alpha", "min_length"), [(0.0, 0), (2.0, 0), (0.6, 2)])
def test_a_wide_beam_finds_what_brute_force_does(alpha, min_length):
    examples, limits, prompts = [0, 1, 2], [4, 3, 4], [[], [3, 2], [4]]
    options = {"beam_size": 64, "alpha": alpha, "min_length": min_length}
    found = run(BeamSearch, examples, limits, prompts, return_beams=True, **options)
    best = run(BeamSearch, examples, limits, prompts, **options)
    for example, limit, prompt in zip(examples, limits, prompts, strict=True):
        lengths = range(min_length, limit)
        every = [[*x, EOS] for n in lengths for x in itertools.product([2, 3, 4], repeat=n)]
        scored = [
            (prompt + x, total(example, prompt, x) / ((5 + len(x)) / 6) ** alpha) for x in every
        ]
        scored.sort(key=lambda pair: -pair[1])
        assert_same(found[example][: len(scored)], scored)
        assert_same(best[example][:1], scored[:1])
        assert all(ids[-1] != EOS for ids, _ in found[example][len(scored) :])


def plain_beam_search(example, beam, limit, alpha):
    alive, ended = [([], 0.0)], []
    for length in range(1, limit + 1):
        grown = [([*x, t], s + log_probs(example, x)[t]) for x, s in alive for t in range(1, VOCAB)]
        grown = sorted(grown, key=lambda pair: -pair[1])[: 2 * beam]
        ended += [(x, s / ((5 + length) / 6) ** alpha) for x, s in grown if x[-1] == EOS]
        alive = [(x, s) for x, s in grown if x[-1] != EOS][:beam]
    return sorted(ended, key=lambda pair: -pair[1])[:beam]


def test_a_narrow_beam_equals_a_plain_one_that_never_stops_early():
    limits = [20 + example % 7 for example in range(30)]
    found = run(BeamSearch, list(range(30)), limits, beam_size=2, alpha=1.5, return_beams=True)
    for example, limit in enumerate(limits):
        assert_same(found[example], plain_beam_search(example, 2, limit, 1.5))


def step_by_step(search):
    progress, state = search.start()
    while progress.running.numpy().any():
        progress, state = search.step(progress, state)
    return search.result(progress)


@pytest.mark.parametrize(
    ("kind", "values"),
    [(GreedySearch, "beam_size=1"), (BeamSearch, "beam_size=3"), (Sampling, "top_k=3,beam_size=2")],
)
def test_the_step_alone_gives_what_the_loop_does(kind, values):
    values = {k: int(v) for k, v in (each.split("=") for each in values.split(","))}
    given = kind, list(range(12)), [3 + n % 5 for n in range(12)], [[], [3, 2], [4]] * 4
    found = (run(*given, drive=x, return_beams=True, **values) for x in (step_by_step, in_a_graph))
    for alone, looped in zip(*found, strict=True):
        assert_same(alone, looped)


class PrefersNew(Rule):
    """Raises each token that is not yet in the output, however unlikely it was."""

    def __call__(self, log_probs, ids, so_far):
        is_old = tf.reduce_any(ids[..., None] == so_far.ids[:, :, None, :], 3)
        return log_probs + tf.where(is_old | (ids == EOS), 0.0, 50.0)


@pytest.mark.parametrize(("kind", "beam"), [(GreedySearch, 1), (BeamSearch, 2)])
def test_a_rule_acts_before_the_best_are_taken(kind, beam):
    examples, limits = list(range(20)), [3] * 20
    for example, [(ids, score), *_] in enumerate(
        run(kind, examples, limits, rules=[PrefersNew()], beam_size=beam, alpha=0, min_length=3)
    ):
        assert sorted(ids) == [2, 3, 4]
        assert score == pytest.approx(150 + total(example, [], ids), abs=1e-3)
    for [(ids, _), *_] in run(kind, examples, limits, rules=[Forbid([1, 2, 3])], beam_size=beam):
        assert ids == [4, 4, 4]


def test_greedy_takes_the_likeliest_token_that_is_not_padding():
    limits = [1 + example % 6 for example in range(20)]
    found = run(GreedySearch, list(range(20)), limits, beam_size=1)
    for example, limit in enumerate(limits):
        tokens = []
        while len(tokens) < limit and tokens[-1:] != [EOS]:
            tokens.append(1 + int(np.argmax(log_probs(example, tokens)[1:])))
        assert_same(found[example], [(tokens, total(example, [], tokens))])


def test_samples_follow_the_model_and_not_their_companions():
    options = {"temperature": 1.0, "beam_size": 1000}
    _, together = run(Sampling, [5, 3], [9, 2], [[2, 2, 2], [4]], **options)
    assert_same(run(Sampling, [3], [2], [[4]], **options)[0], together)
    assert run(Sampling, [3], [2], [[4]], seed=1, **options)[0] != together
    for ids, count in collections.Counter(tuple(ids) for ids, _ in together).items():
        steps = [np.exp(log_probs(3, ids[:i])) for i in range(1, len(ids))]
        expected = np.prod([p[t] / p[1:].sum() for p, t in zip(steps, ids[1:], strict=True)])
        assert count / 1000 == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1e-30}, [0, 0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0, 0.5, 0, 0.25]),
        ({"top_k": 99}, [0.1, 0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.8}, [0, 0, 0.5, 0.15, 0.25]),
        ({"top_p": 1e-9}, [0, 0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 0, 1, 0, 0]),
    ],
)
def test_draws_have_the_filtered_distribution(options, weights):
    logs = tf.math.log(tf.tile([[[0.1, 0, 0.5, 0.15, 0.25]]], [1, 2000, 1]))
    ids = draw(logs, tf.range(2000.0)[None] / 2000, DecodeOptions.create(values=options))
    shares = np.bincount(ids[0], minlength=5) / 2000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=1e-3)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("", 110),
        ("extra_length=0", 10),
        ("max_length=500", 500),
        ("max_length=500,extra_length=5", 15),
        ("min_length=200", 201),
    ],
)
def test_the_output_limit_for_ten_input_tokens(text, limit):
    assert DecodeOptions.create(text).output_limit(10) == limit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("beam_sise=2", "Did you mean beam_size"),
        ("beam_size=100000", "must be below 1025"),
        ("top_p=0", "top_p must be above 0"),
        ("min_length=9,max_length=3", "exceeds max_length"),
        ("precision=int4", "Unknown decoding precision"),
    ],
)
def test_bad_options(text, message):
    with pytest.raises(UserError, match=message):
        DecodeOptions.create(text)


def strict_beam_search(example, beam, limit, power, early_stopping):
    """Transformers' rules. It goes on for the sake of all of the beam."""
    alive, ended = [([], 0.0)], []
    for length in range(1, limit + 1):
        grown = [([*x, t], s + log_probs(example, x)[t]) for x, s in alive for t in range(1, VOCAB)]
        grown = sorted(grown, key=lambda pair: -pair[1])[: 2 * beam]
        ended += [(x, s / length**power) for x, s in grown[:beam] if EOS in x or length == limit]
        ended = sorted(ended, key=lambda pair: -pair[1])[:beam]
        alive = [(x, s) for x, s in grown if x[-1] != EOS][:beam]
        reach = limit if early_stopping == "never" and power > 0 else length
        is_beaten = alive[0][1] / reach**power <= ended[-1][1] if ended else False
        if len(ended) == beam and (early_stopping == "true" or is_beaten):
            break
    return ended


@pytest.mark.parametrize(
    ("power", "early_stopping"),
    [(-1, "never"), (0, "false"), (0.5, "true"), (1, "false"), (2, "never")],
)
def test_stopping_once_the_best_is_certain_changes_no_result(power, early_stopping):
    examples, given = [*range(40)], {"length_penalty": power, "early_stopping": early_stopping}
    best, every = (
        run(BeamSearch, examples, [9] * 40, beam_size=3, return_beams=x, **given)
        for x in (False, True)
    )
    for example in examples:
        expected = strict_beam_search(example, 3, 9, power, early_stopping)
        assert_same(every[example], expected)
        assert_same(best[example][:1], expected[:1])
    assert power or best != every  # With no penalty it does stop sooner.
