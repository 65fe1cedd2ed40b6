"""Every kernel, called directly with inputs that are right, or wrong in one way.

It must answer or refuse. docs/ops.md says how to run this under AddressSanitizer.
"""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from t2t.ops.libraries import kernels

# Each input has a type and dims. Integers are lengths up to a dim (<=X), or indices into it (<X).
AUTOMATON = "B<=T BE<S BE<S BE<C f:BE B<=E B<S f:BS"
ROW = "i:BR BN<C B<=N"
OPS = {
    "ctc/t2t_ctc_loss": "f:BTC BU<C B<=T B<=U",
    "ctc/t2t_ctc_beam_search": "f:BTC B<=T",
    "automata/t2t_forward_backward": f"f:BTC {AUTOMATON}",
    "automata/t2t_viterbi": f"f:BTC {AUTOMATON}",
    "automata/t2t_segmental_forward_backward": f"f:BTUC {AUTOMATON}",
    "edit_distance/t2t_edit_distance": "BT<C B<=T BW<C B<=W",
    "edit_distance/t2t_edit_distance_rows": f"{ROW} BT<C B<=T",
    "edit_distance/t2t_edit_distance_reduce": f"{ROW} BU<C b:BU",
    "lstm/t2t_lstm_cell": "f:BG f:BH",
    "lstm/t2t_lstm_cell_grad": "f:BG f:BH f:BH f:BH",
    "lstm/t2t_lstm": "f:BTG f:HG B<=T f:BH f:BH",
    "lstm/t2t_lstm_grad": "f:BTG f:HG B<=T f:BTH f:BH f:BTH f:BH f:BH",
    "lstm/t2t_lstm_grid": "f:BTUF f:KF B<=T B<=U f:BUH f:BUH",
    "lstm/t2t_lstm_grid_grad": "f:BTUF f:KF B<=T B<=U f:BTUH f:BUH f:BTUH f:BTUH",
}
ODD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, -6e8]
ODD_INTEGERS = [-1, 7, 5000, 2**31 - 1, 2**31, -(2**31), 2**32, 2**63 - 1, -(2**63)]


def attributes(op, generator):
    flip = [True, False][generator.integers(2)]
    ctc = {"blank": int(generator.choice([-1, -1, -1, 0, 9, -(2**40)])), "label_loop": flip}
    return {
        "t2t_ctc_loss": {**ctc, "skip_infeasible": bool(generator.integers(4))},
        "t2t_ctc_beam_search": {**ctc, "beam_size": int(generator.choice([0, 1, 3, 50, 2**40]))},
        "t2t_edit_distance_rows": {"keep_all": flip},
        "t2t_edit_distance_reduce": {"minimum": flip},
        "t2t_lstm": {"reverse": flip},
        "t2t_lstm_grad": {"reverse": flip},
    }.get(op, {})


def make_inputs(signature, generator, fault):
    sizes = {
        letter: int(generator.choice([0, 1, 2, 3, 5, 9, 17], p=[0.04, *[0.16] * 6]))
        for letter in "BTCUESNH"
    }
    sizes |= {"G": 4 * sizes["H"], "F": 5 * sizes["H"], "K": 2 * sizes["H"], "R": sizes["N"] + 1}
    sizes["W"] = int(generator.integers(300))
    inputs = []
    for word in signature.split():
        kind, _, dims = word.rpartition(":")
        dims, _, bound = dims.partition("<")
        shape = [sizes[letter] for letter in dims]
        if kind:
            inputs.append(
                (3 * generator.normal(size=shape)).astype({"f": "f", "i": "i", "b": bool}[kind])
            )
        else:
            # Indices leave out the last class, which is often the blank.
            high = sizes[bound[-1]] + (1 if bound[0] == "=" else -1)
            inputs.append(generator.integers(0, max(high, 1), shape))
    index = generator.integers(len(inputs))
    victim = inputs[index]
    if fault == "values" and victim.size:
        odd = np.array(ODD_FLOATS if victim.dtype.kind == "f" else ODD_INTEGERS).astype(
            victim.dtype
        )
        victim.flat[generator.integers(victim.size, size=3)] = generator.choice(odd, 3)
    elif fault == "size":
        shape = list(victim.shape)
        shape[generator.integers(len(shape))] = generator.integers(7)
        inputs[index] = np.resize(victim, shape)
    elif fault == "rank":
        inputs[index] = [victim[None], victim.ravel(), victim.sum().astype(victim.dtype)][
            generator.integers(3)
        ]
    elif fault == "huge":
        inputs[index] = tf.zeros(
            [0, *[2**40] * min(victim.ndim - 1, 1), *victim.shape[2:]], victim.dtype
        )
    return inputs


@pytest.mark.parametrize("name", OPS)
def test_a_kernel_answers_or_refuses(name):
    library, op = name.split("/")
    function, outcomes = getattr(kernels(library), op), set()

    @settings(max_examples=250)
    @given(
        st.integers(0, 2**32), st.sampled_from(["none", "values", "values", "size", "rank", "huge"])
    )
    def check(seed, fault):
        generator = np.random.default_rng(seed)
        inputs, options = make_inputs(OPS[name], generator, fault), attributes(op, generator)
        try:
            results = tf.nest.flatten(function(*inputs, **options))
        except tf.errors.InvalidArgumentError:
            outcomes.add("refused")
            return
        outcomes.add("answered")
        # Memory that was never written, or read out of bounds, would not repeat.
        for first, second in zip(
            results, tf.nest.flatten(function(*inputs, **options)), strict=True
        ):
            np.testing.assert_array_equal(first, second)
            assert fault != "none" or not np.isnan(first).any()

    check()
    assert outcomes == {"answered", "refused"}
