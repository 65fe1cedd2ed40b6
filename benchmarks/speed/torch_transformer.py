"""Our default Transformer in PyTorch: pre-norm, tied embeddings, dropout 0.1, smoothing 0.1."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DROPOUT = 0.1


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(hidden, 1e-6)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key_value = nn.Linear(hidden, 2 * hidden, bias=False)
        self.output = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor | None) -> Tensor:
        normed = self.norm(x)
        parts = (
            self.query(normed),
            *self.key_value(normed if memory is None else memory).chunk(2, -1),
        )
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, DROPOUT, self.causal
        )
        return x + functional.dropout(self.output(mixed.transpose(1, 2).flatten(2)), DROPOUT)


class Block(nn.Module):
    def __init__(self, hidden: int, inner: int, heads: int, is_decoder: bool) -> None:
        super().__init__()
        self.own = Attention(hidden, heads, causal=is_decoder)
        self.cross = Attention(hidden, heads) if is_decoder else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden, 1e-6),
            nn.Linear(hidden, inner),
            nn.ReLU(inplace=True),
            nn.Dropout(DROPOUT),
            nn.Linear(inner, hidden),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor) -> Tensor:
        if self.cross is None:
            x = self.own(x, None, mask)
        else:
            x = self.cross(self.own(x, None, None), memory, mask)
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(
        self, layers: int, hidden: int, inner: int, heads: int, vocab: int, length: int
    ) -> None:
        super().__init__()
        self.scale = hidden**0.5
        self.table = nn.Parameter(torch.randn(vocab, hidden) / self.scale)
        self.encoder = nn.ModuleList(Block(hidden, inner, heads, False) for _ in range(layers))
        self.decoder = nn.ModuleList(Block(hidden, inner, heads, True) for _ in range(layers))
        self.encoder_norm, self.decoder_norm = (
            nn.LayerNorm(hidden, 1e-6),
            nn.LayerNorm(hidden, 1e-6),
        )
        angles = torch.arange(length)[:, None] * torch.logspace(0, -4, hidden // 2)
        self.register_buffer("signal", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        mask = (inputs != 0)[:, None, None, :]
        memory = functional.embedding(inputs, self.table) * self.scale
        memory = functional.dropout(memory + self.signal, DROPOUT)
        for block in self.encoder:
            memory = block(memory, None, mask)
        memory = self.encoder_norm(memory)
        x = functional.pad(functional.embedding(targets[:, :-1], self.table), (0, 0, 1, 0))
        x = functional.dropout(x * self.scale + self.signal, DROPOUT)
        for block in self.decoder:
            x = block(x, memory, mask)
        logits = functional.linear(self.decoder_norm(x), self.table).flatten(0, 1)
        return functional.cross_entropy(
            logits, targets.flatten(), ignore_index=0, label_smoothing=0.1
        )
