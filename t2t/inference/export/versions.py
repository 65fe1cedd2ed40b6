"""What `t2t-exporter` does: adds a numbered version to an export directory."""

import logging
from pathlib import Path

from t2t import storage
from t2t._version import __version__
from t2t.data_generators import schema
from t2t.experiment import run_dir
from t2t.inference.export import onnx, saved_model
from t2t.inference.runs import Run
from t2t.models.limits import fitted
from t2t.ops import libraries
from t2t.pretrained.export import files_of
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

_WRITERS = {"saved_model": saved_model.write, "onnx": onnx.write}


def export(run: Run, options: DecodeOptions, kind: str, export_dir: Path) -> Path:
    """A version appears whole or not at all, since TensorFlow Serving takes the highest at once."""
    options = fitted(run.model, options)
    export_dir.mkdir(parents=True, exist_ok=True)
    busy = f"Another exporter is writing to {export_dir}."
    with storage.locked(export_dir / ".lock", busy):
        taken = [int(x.name) for x in export_dir.iterdir() if x.name.isascii() and x.name.isdigit()]
        path = export_dir / str(max(taken, default=0) + 1)
        with storage.staged(path) as folder:
            if kind == "huggingface":
                _write_for_transformers(run, folder)
            else:
                _write_graph(run, options, kind, folder)
    _log.info("Exported %s", run.model_id)
    return path


def _write_graph(run: Run, options: DecodeOptions, kind: str, folder: Path) -> None:
    with libraries.twins():
        facts = _WRITERS[kind](run.model, options, run.model_id, folder)
    (extra := folder / "assets.extra").mkdir(exist_ok=True)
    features = {k: v for k, v in run.model.features.items() if v.role != "extra"}
    description = {
        "model_id": run.model_id,
        "t2t_version": __version__,
        **facts,
        "decode_hparams": options.values(),
        "features": schema.save(features, extra, "vocab"),
    }
    storage.write_json(extra / "t2t.json", description)


def _write_for_transformers(run: Run, folder: Path) -> None:
    name = run.directory.names["model"] if run.directory else ""
    public = run_dir.public_files(run.directory.path) if run.directory else {}
    run_dir.write_files(folder, files_of(name, run.model, public))
    for form in {each.normal_form for each in run.model.features.values()} - {""}:
        _log.warning("Transformers does not know that its texts are to be in %s.", form)
    prefixes = (x.prefix_of(part) for x in run.model.features.values() for part in x.parts or [""])
    for prefix in filter(None, prefixes):
        _log.warning(
            "Transformers does not know the input_prefix. Put %r before each input.", prefix
        )
