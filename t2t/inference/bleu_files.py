"""BLEU of a file against reference files. This imports no TensorFlow."""

from collections.abc import Sequence

from t2t import metrics
from t2t.data_generators import text_files
from t2t.errors import UserError


def bleu_of_files(
    translation: str, references: Sequence[str], tokenize: str, lowercase: bool, encoding: str
) -> metrics.Bleu:
    rows = list(text_files.read_parallel((translation, *references), encoding, "--encoding"))
    if not rows:
        raise UserError(f"{translation} has no lines to score.")
    translations, *columns = zip(*rows, strict=True)
    return metrics.bleu(translations, columns, tokenize, lowercase)
