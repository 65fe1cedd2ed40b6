"""The hparams of bottlenecks, and the bottleneck that they choose."""

import inspect

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.hparams import HParams
from t2t.layers import bottlenecks, codebooks  # noqa: F401
from t2t.layers.module import Module


def add_bottleneck_hparams(hparams: HParams) -> None:
    hparams.add_hparam("bottleneck_kind", "vq_ema")
    hparams.add_hparam("z_size", 8, minimum=1, below=17)
    hparams.add_hparam("code_size", 16, minimum=1)
    hparams.add_hparam("beta", 0.25, minimum=0)
    hparams.add_hparam("decay", 0.99, minimum=0, below=1)
    hparams.add_hparam("dead_code_threshold", 0.03, minimum=0, below=1)
    hparams.add_hparam("num_samples", 10, minimum=1, below=1025)
    hparams.add_hparam("num_blocks", 2, minimum=1)
    hparams.add_hparam("noise_dev", 0.5, minimum=0)
    hparams.add_hparam("temperature_warmup_steps", 2000, minimum=1)
    hparams.add_hparam("num_compress_steps", 2, minimum=0, below=7)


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
                options[each.name] = getattr(hparams, each.name)
        if not any(each.kind is each.VAR_KEYWORD for each in arguments):
            break
    return kind(parent, "bottleneck", hidden, **options)
