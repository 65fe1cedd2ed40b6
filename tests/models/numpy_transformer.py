"""The Transformer for one example, written from the papers, with loops over heads and positions."""

import math

import numpy as np


def logits(weights, hp, inputs, targets):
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
            for j in range(i + 1 if causal else len(source)):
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

    def feed_forward(x, path):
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

    def stack(x, name, depth, memory=None):
        if hp.pos == "timing":
            angles = np.outer(range(len(x)), np.geomspace(1, 1e-4, size // 2))
            x = x + np.hstack([np.sin(angles), np.cos(angles)])
        for path in (f"{name}/layer_{i}" for i in range(depth or hp.num_hidden_layers)):
            x = residual(x, f"{path}/self_attention", attention, causal=name == "decoder")
            if memory is not None:
                x = residual(x, f"{path}/cross_attention", attention, memory=memory)
            x = residual(x, f"{path}/feed_forward", feed_forward)
        return norm(x, f"{name}/norm") if pre_norm else x

    table, memory = w["embedding/table"], None
    if inputs is not None:
        x = w.get("input_embedding/table", table)[inputs] * math.sqrt(size) + w["input_bias"]
        memory = stack(x, "encoder", hp.num_encoder_layers)
    x = np.vstack([np.zeros(size), table[targets[:-1]] * math.sqrt(size)])
    return stack(x, "decoder", hp.num_decoder_layers, memory) @ w.get("head/table", table).T
