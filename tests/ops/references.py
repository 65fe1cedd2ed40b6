"""Short, slow and plain forms of the ops, in float64."""

import itertools

import numpy as np
import tensorflow as tf


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def spoiled(values, lengths, filler=np.nan):
    """Fills the padding with something that would show if it were read."""
    values = np.array(values)
    for row, length in zip(values, lengths, strict=True):
        row[length:] = filler
    return values


def gradients(function, *arrays):
    tensors = [tf.constant(array) for array in arrays]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    return [tf.convert_to_tensor(each).numpy() for each in tape.gradient(result, tensors)]


def finite_differences(function, *arrays):
    """Of a float64 function's sum, by central differences."""
    arrays, results = [np.array(array, np.float64) for array in arrays], []
    for array in arrays:
        results.append(np.zeros_like(array))
        for index in np.ndindex(array.shape):
            original, sides = array[index], []
            for step in 1e-5, -1e-5:
                array[index] = original + step
                sides.append(np.sum(function(*arrays)))
            array[index], results[-1][index] = original, (sides[0] - sides[1]) / 2e-5
    return results


def collapse(path, blank, label_loop):
    merged = [symbol for symbol, _ in itertools.groupby(path)] if label_loop else path
    return tuple(symbol for symbol in merged if symbol != blank)


def ctc_by_brute_force(log_probs, blank=0, label_loop=True):
    """The log-probability of every label sequence, from every path."""
    totals = {}
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        labels, score = collapse(path, blank, label_loop), log_probs[range(len(path)), path].sum()
        totals[labels] = np.logaddexp(totals.get(labels, -np.inf), score)
    return totals


def ctc_by_recurrence(log_probs, labels):
    """The loss and its gradient by logits, with blank 0."""

    def sweep(emitted, states):
        may_skip = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
        alpha = np.r_[0.0, np.full(len(states) - 1, -np.inf)]
        for frame in emitted:
            shifted = np.r_[-np.inf, -np.inf, alpha]
            skipping = np.where(may_skip, shifted[:-2], -np.inf)
            alpha = np.logaddexp(np.logaddexp(alpha, shifted[1:-1]), skipping) + frame
            yield alpha

    states = np.zeros(2 * len(labels) + 1, int)
    states[1::2] = labels
    emitted = log_probs[:, states]
    alphas = np.array(list(sweep(emitted, states)))
    betas = np.array(list(sweep(emitted[::-1, ::-1], states[::-1])))[::-1, ::-1]
    total = np.logaddexp.reduce(alphas[-1, -2:])
    posteriors = np.exp(alphas + betas - emitted - total) @ np.eye(log_probs.shape[1])[states]
    return -total, np.exp(log_probs) - posteriors


def levenshtein_row(a, b):
    row = np.arange(len(b) + 1)
    for symbol in a:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (np.array(b) != symbol))]
        row = np.minimum.accumulate(row - np.arange(len(row))) + np.arange(len(row))
    return row


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(x, lengths, kernel, recurrent, bias, hidden, cell, reverse):
    outputs, hidden, cell = np.zeros([*x.shape[:2], len(recurrent)]), 1.0 * hidden, 1.0 * cell
    for b, length in enumerate(lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            i, f, g, o = np.split(x[b, t] @ kernel + hidden[b] @ recurrent + bias, 4)
            cell[b] = sigmoid(f) * cell[b] + sigmoid(i) * np.tanh(g)
            outputs[b, t] = hidden[b] = sigmoid(o) * np.tanh(cell[b])
    return outputs, hidden, cell


def lstm_2d(x, heights, widths, kernel, hidden_above, cells_above):
    units = len(kernel) // 2
    # Row 0 is the row above, and column 0 the zeros on the left.
    y, c = np.zeros([2, len(x), x.shape[1] + 1, x.shape[2] + 1, units])
    for b, (height, width) in enumerate(zip(heights, widths, strict=True)):
        y[b, 0, 1 : width + 1], c[b, 0, 1 : width + 1] = (
            hidden_above[b, :width],
            cells_above[b, :width],
        )
        for r, k in np.ndindex(height, width):
            i, f, g, o, mix = np.split(
                x[b, r, k] + np.r_[y[b, r, k + 1], y[b, r + 1, k]] @ kernel, 5
            )
            before = sigmoid(mix) * c[b, r, k + 1] + (1 - sigmoid(mix)) * c[b, r + 1, k]
            c[b, r + 1, k + 1] = sigmoid(i) * np.tanh(g) + sigmoid(f) * before
            y[b, r + 1, k + 1] = sigmoid(o) * np.tanh(c[b, r + 1, k + 1])
    return y[:, 1:, 1:], y[range(len(x)), heights, 1:], c[range(len(x)), heights, 1:]
