"""The Transformer's sets for a mesh, under Mesh TensorFlow's names (Shazeer et al., 2018)."""

from t2t import registry
from t2t.hparams import HParams
from t2t.models import transformer

__all__ = ["mtf_transformer_base", "mtf_transformer_tiny"]


@registry.register_model
class MtfTransformer(transformer.Transformer):
    """The Transformer. Only its hparam sets differ, by a mesh_shape and a layout."""


def _on_mesh(hparams: HParams, mesh_shape: str) -> HParams:
    hparams.mesh_shape = mesh_shape
    hparams.layout = "batch:batch;vocab:model;d_ff:model;heads:model"
    hparams.length_bucket_step = 1.5  # A mesh compiles the step once for each bucket.
    return hparams


@registry.register_hparams
def mtf_transformer_base() -> HParams:
    """transformer_base, split over 8 devices."""
    return _on_mesh(transformer.transformer_base(), "model:8")


@registry.register_hparams
def mtf_transformer_tiny() -> HParams:
    """transformer_tiny, on a mesh of 2 by 2."""
    return _on_mesh(transformer.transformer_tiny(), "batch:2;model:2")
