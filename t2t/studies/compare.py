"""What `t2t-compare` does: runs side by side, and whether their outputs differ beyond chance."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t import metrics
from t2t.errors import UserError
from t2t.experiment import usr_dir
from t2t.inference.measured_files import columns_of
from t2t.inference.predictor import Predictor
from t2t.inference.runs import Run
from t2t.metrics import bootstrap
from t2t.search.options import DecodeOptions
from t2t.studies import report, summaries
from t2t.studies.summaries import Summary

_log = logging.getLogger(__name__)


def run(flags: Any) -> str:
    """Takes the flags of `t2t-compare`, and returns what it prints."""
    if flags.t2t_usr_dir:
        usr_dir.import_usr_dir(flags.t2t_usr_dir)
    runs = [summaries.of_run(x) for x in flags.output_dir] or list(map(Summary, flags.translation))
    summaries.keep_differences(runs)
    paths = [*flags.translation, *flags.reference, *[flags.source] * bool(flags.source)]
    if flags.html and Path(flags.html).resolve() in [Path(each).resolve() for each in paths]:
        raise UserError(f"--html would overwrite {flags.html}.")
    columns = columns_of(paths, flags.encoding) if paths else []
    source = columns.pop() if flags.source else ()
    outputs, references = columns[: len(flags.translation)], columns[len(flags.translation) :]
    if source and not outputs:
        outputs = [_decoded(each.run, source, flags) for each in runs]
    for each, own in zip(runs, outputs, strict=False):
        each.outputs = own
    if references:
        _measure(runs, references, flags)
    if flags.html:
        report.write(Path(flags.html).expanduser(), "Comparison", runs, source, references)
    if flags.format == "json":
        keys = "run", "settings", "metrics", "p_values"
        return json.dumps([{key: getattr(each, key) for key in keys} for each in runs])
    rows = [[_printable(cell) for cell in row] for row in summaries.table_of(runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _decoded(output_dir: str, source: Sequence[str], flags: Any) -> list[str]:
    options = DecodeOptions.create(*flags.decode_hparams, "return_beams=false")
    model = Predictor.of(Run.open(output_dir, None, flags.t2t_usr_dir, options))
    found = model.outputs_of(list(source), options)
    model.warn()
    return [each[0].text if each else "" for each in found]


def _measure(runs: Sequence[Summary], references: Sequence[Sequence[str]], flags: Any) -> None:
    """The metrics of the outputs take the place of those of the dev sets."""
    names = metrics.names_in(flags.eval_metrics) or metrics.OF_FILES
    for each in runs:
        found = metrics.measure(names, each.outputs, references, flags.tokenize)
        each.metrics = {name: found[name] for name in names}
    if "bleu_signature" in found:
        _log.info("BLEU's signature is %s", found["bleu_signature"])
    for each in runs[1:]:
        sides = runs[0].outputs, each.outputs
        each.p_values = {x: bootstrap.p_value(x, *sides, references, flags.tokenize) for x in names}


def _printable(text: str) -> str:
    """A run may come from anyone, and a terminal obeys control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
