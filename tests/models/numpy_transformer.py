"""The Transformer for one example, written from the papers, with loops over heads and positions."""

import math

import numpy as np


def logits(weights, hp, inputs, targets, ponder_times=None):
    """With halting, each position's number of steps is appended to `ponder_times`."""
    w = {path: np.asarray(value, np.float64) for path, value in weights.items()}
    size, head = hp.hidden_size, hp.hidden_size // hp.num_heads
    pre_norm = hp.layer_preprocess_sequence == "n"

    def norm(x, path):
        if hp.norm_type == "rms":
            return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * w[f"{path}/scale"]
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * w[f"{path}/scale"] + w[f"{path}/bias"]

    def dense(x, path):
        return x @ w[f"{path}/kernel"] + w.get(f"{path}/bias", 0)

    def rotated(vector, position):
        turn = np.exp(1j * position * 10000 ** (-2 * np.arange(head // 2) / head))
        pairs = (vector[: head // 2] + 1j * vector[head // 2 :]) * turn
        return np.concatenate([pairs.real, pairs.imag])

    def attention(x, path, memory=None, causal=False):
        source = x if memory is None else memory
        queries = dense(x, f"{path}/query").reshape(len(x), -1, head)
        keys, values = (
            dense(source, f"{path}/{n}").reshape(len(source), -1, head) for n in ("key", "value")
        )
        output = np.zeros_like(queries)
        for i, h in np.ndindex(*queries.shape[:2]):
            group, scores, mixed = h // (hp.num_heads // keys.shape[1]), [], []
            first = max(i + 1 - hp.attention_window, 0) if causal and hp.attention_window else 0
            for j in range(first, i + 1 if causal else len(source)):
                q, k, v = queries[i, h], keys[j, group], values[j, group]
                if memory is None and hp.pos == "rotary":
                    q, k = rotated(q, i), rotated(k, j)
                if memory is None and (most := hp.max_relative_position):
                    row = np.clip(j - i, -most, most) + most
                    k, v = (
                        k + w[f"{path}/positions/keys"][row],
                        v + w[f"{path}/positions/values"][row],
                    )
                scores.append(math.exp(q @ k / math.sqrt(head)))
                mixed.append(v)
            output[i, h] = np.average(mixed, 0, scores)
        return dense(output.reshape(len(x), size), f"{path}/output")

    def filtered(x, path, causal):
        kernel = w[f"{path}/kernel"]
        start = len(kernel) - 1 if causal else len(kernel) // 2
        y = np.zeros_like(x)
        for i, tap in np.ndindex(len(x), len(kernel)):
            y[i] += kernel[tap] * x[i + tap - start] if 0 <= i + tap - start < len(x) else 0
        return y

    def feed_forward(x, path):
        if f"{path}/first_filter/kernel" in w:
            causal = path.startswith("decoder")
            y = np.maximum(dense(filtered(x, f"{path}/first_filter", causal), f"{path}/widen"), 0)
            return dense(filtered(y, f"{path}/second_filter", causal), f"{path}/narrow")
        y = dense(x, f"{path}/widen")
        if hp.ffn_layer == "swiglu":
            y = y / (1 + np.exp(-y)) * dense(x, f"{path}/gate")
        elif hp.ffn_layer == "dense_gelu_dense":
            y = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
        else:
            y = np.maximum(y, 0)
        return dense(y, f"{path}/narrow")

    def residual(x, path, layer, **options):
        if pre_norm:
            return x + layer(norm(x, f"{path}_norm"), path, **options)
        return norm(x + layer(x, path, **options), f"{path}_norm")

    def sinusoids(positions):
        angles = np.outer(positions, np.geomspace(1, 1e-4, size // 2))
        return np.hstack([np.sin(angles), np.cos(angles)])

    def blocks(x, name, depth, memory):
        for path in (f"{name}/layer_{i}" for i in range(depth)):
            x = residual(x, f"{path}/self_attention", attention, causal=name == "decoder")
            if memory is not None:
                x = residual(x, f"{path}/cross_attention", attention, memory=memory)
            x = residual(x, f"{path}/feed_forward", feed_forward)
        return x

    def recurrent(x, name, memory):
        halts, path = hp.recurrence_type == "act", f"{name}/recurrence"
        before, after = [], []
        for step in range(hp.act_max_steps if halts else hp.num_rec_steps):
            x = x + sinusoids(range(len(x))) * hp.add_position_timing_signal
            if hp.add_step_timing_signal and hp.step_timing_signal_type == "learned":
                x = x + w[f"{path}/step_signal/vectors"][step] * math.sqrt(size)
            elif hp.add_step_timing_signal:
                x = x + sinusoids([step])
            before.append(x)
            after.append(x := blocks(x, name, hp.num_inrecurrence_layers, memory))
        if not halts:
            return x
        output = np.zeros_like(x)
        for i in range(len(x)):
            total = 0
            for steps, (state, new) in enumerate(zip(before, after, strict=True), 1):  # noqa: B007
                logit = state[i] @ w[f"{path}/halting/unit/kernel"] + w[f"{path}/halting/bias"]
                p = 1 / (1 + math.exp(-logit[0]))
                is_last = total + p > 1 - hp.act_epsilon
                weight = 1 - total if is_last else p
                kept = 1 if hp.act_type == "accumulated" else 1 - weight
                output[i], total = weight * new[i] + kept * output[i], total + p
                if is_last:
                    break
            ponder_times.append(steps)
        return output

    def stack(x, name, depth, memory=None):
        if hp.pos == "timing":
            x = x + sinusoids(range(len(x)))
        if "recurrence_type" in hp:
            x = recurrent(x, name, memory)
        else:
            x = blocks(x, name, depth or hp.num_hidden_layers, memory)
        return norm(x, f"{name}/norm") if pre_norm else x

    table, memory = w["embedding/table"], None
    if inputs is not None:
        x = w.get("input_embedding/table", table)[inputs] * math.sqrt(size) + w["input_bias"]
        memory = stack(x, "encoder", hp.num_encoder_layers)
    x = np.vstack([np.zeros(size), table[targets[:-1]] * math.sqrt(size)])
    return stack(x, "decoder", hp.num_decoder_layers, memory) @ w.get("head/table", table).T
