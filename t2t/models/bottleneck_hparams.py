"""The hparams of bottlenecks, and the bottleneck that they choose."""

import inspect

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.hparams import Group, HParam, HParams
from t2t.layers import bottlenecks, codebooks  # noqa: F401
from t2t.layers.module import Module


class BottleneckHParams(Group, effect="weights", needs="bottleneck_kind"):
    """Bottlenecks."""

    bottleneck_kind = HParam("vq_ema")
    """A registered bottleneck."""
    num_compress_steps = HParam(2, minimum=0, below=7)
    """How often the input is halved before the bottleneck."""
    z_size = HParam(8, minimum=1, below=17)
    """Bits in a code."""
    code_size = HParam(16, minimum=1)
    """The width to which vectors are projected for the codebook."""
    beta = HParam(0.25, minimum=0, effect="loss")
    """Scales the commitment loss, or for `gumbel_softmax` the divergence of code use from
    uniform."""
    decay = HParam(0.99, minimum=0, below=1, effect="training")
    """Of a codebook's moving averages."""
    dead_code_threshold = HParam(0.03, minimum=0, below=1, effect="training")
    """An entry whose average use falls below this part of an even share restarts at a vector of
    the batch. 0 turns that off."""
    num_samples = HParam(10, minimum=1, below=1025, effect="training")
    """The entries that `soft_em` draws for each vector."""
    num_blocks = HParam(2, minimum=1)
    """The slices of `dvq`. They must divide `z_size` and `code_size`."""
    noise_dev = HParam(0.5, minimum=0, effect="training")
    """The deviation of the noise that `semhash` trains with."""
    temperature_warmup_steps = HParam(2000, minimum=1, effect="training")
    """The temperature of `gumbel_softmax` falls from 2 to 0.5 over these."""


def make_bottleneck(parent: Module, hidden: Dim, hparams: HParams) -> bottlenecks.Bottleneck:
    """Gives the class the hparams that it names, and with `**options`, those of its base too."""
    kind = registry.BOTTLENECKS[hparams.bottleneck_kind.replace("-", "_")]
    if not (isinstance(kind, type) and issubclass(kind, bottlenecks.Bottleneck)):
        raise UserError(f"The bottleneck {hparams.bottleneck_kind!r} must subclass Bottleneck.")
    options = {}
    for cls in kind.__mro__:
        arguments = inspect.signature(cls).parameters.values()
        for each in arguments:
            if each.kind is each.KEYWORD_ONLY and (
                each.name in hparams or each.default is each.empty
            ):
                options[each.name] = hparams.read_as_user(each.name)
        if not any(each.kind is each.VAR_KEYWORD for each in arguments):
            break
    return kind(parent, "bottleneck", hidden, **options)
