"""Users' own sentences with a tag for each word, with no Python."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t import registry
from t2t.data_generators.own_files.file_problems import FilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.records import LONGEST_TEXT, FinalIds
from t2t.data_generators.tables import tag_files
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.data_generators.text_problems import Samples, text_feature
from t2t.data_generators.vocabularies import ClassLabels, words
from t2t.errors import UserError, excerpt
from t2t.features import SCORED, Feature, Features, normalized

_log = logging.getLogger(__name__)

_MOST_TAGS = 10_000


@registry.register_problem("text2tags_files")
class Text2TagsFiles(FilesProblem):
    """Your own tagged sentences: CoNLL, or JSON Lines with `tokens` and `tags`.

    Attributes:
        columns: The word's and the tag's: two positions from 0, or two names.
        delimiter: By default a tab where most lines have one, and otherwise any whitespace.
    """

    columns: Sequence[Any] | None = None
    delimiter: str | None = None

    _text_keys = ()  # A text is normalised as it is cut into words.

    @classmethod
    def _usual_model(cls, options: Mapping[str, Any]) -> str:
        return "transformer_encoder"

    def _table_options(self) -> TableOptions:
        return TableOptions(self.columns, self.delimiter, None, self.encoding, self._owner)

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        """A token with spaces in it is several words."""
        for each in tag_files.read(TableFile(Path(paths[0]), self._table_options())):
            pairs = zip(each.words, each.tags, strict=True)
            tags = [_inside(tag) if i else tag for x, tag in pairs for i in range(len(x.split()))]
            text = " ".join(" ".join(each.words).split())
            yield {"inputs": text, "words": text, "targets": tags}

    @functools.cached_property
    def _tags(self) -> Sequence[str]:
        """Those of the run, if it knows all of these. A span's later tokens need its I- tag."""
        found: set[str] = set()
        for sample in self._read("train"):
            if len(found := found | {*sample["targets"]}) > _MOST_TAGS:
                break
        found |= set(map(_inside, found))
        inherited = self._inherited.get("targets")
        if isinstance(inherited, ClassLabels) and found <= set(inherited.tokens):
            return inherited.tokens
        if not 2 <= len(found) <= _MOST_TAGS:
            raise UserError(
                f"{self.train[-1]} has the tags {excerpt(sorted(found)[:3])}, and there must be "
                f"from 2 to {_MOST_TAGS:,}. {type(self).__name__}.columns names their column."
            )
        _log.info("%d tags: %s", len(found), excerpt(sorted(found), 200))
        return sorted(found)

    def features(self, training_samples: Samples) -> Features:
        def in_words() -> Iterator[Sample]:
            for text in (normalized(x["inputs"], self._normal_form) for x in training_samples()):
                yield {"inputs": " ".join(text[start:end] for start, end in words.places(text))}

        inputs = text_feature("inputs", self._vocabulary(in_words, ["inputs"]))
        targets = Feature(inputs.dims, vocabulary=ClassLabels(self._tags), role="target")
        return {"inputs": inputs, "targets": targets, SCORED: Feature(inputs.dims)}

    def eval_metrics(self) -> Sequence[str]:
        has_spans = all(tag == "O" or tag[:2] in ("B-", "I-") for tag in self._tags)
        return ("log_perplexity", "accuracy", "accuracy_per_sequence", *["span_f1"] * has_spans)

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterator[Sample]:
        """Each token of a word is tagged, since decoding may cut a text into other words."""
        labels: Any = features["targets"].vocabulary
        for sample in samples:
            if not (text := sample["words"]) or len(text) > LONGEST_TEXT:
                yield {"inputs": text, "targets": [], SCORED: []}  # It is counted, and left out.
                continue
            ids, found = words.encode(text, sample["inputs"].removesuffix(text), features["inputs"])
            marks, targets, tags = words.marks(text, len(ids), found), FinalIds([0] * len(ids)), []
            for word, owner in zip(found, words.owners(text, found), strict=True):
                for token in word.tokens:
                    tag = sample["targets"][owner]
                    tags += [tag] * (marks[token] == 1)
                    [targets[token]] = labels.encode(tag if marks[token] == 1 else _inside(tag))
            targets.text = " ".join(tags)
            yield {"inputs": FinalIds(ids), "targets": targets, SCORED: marks}


def _inside(tag: str) -> str:
    return f"I-{tag[2:]}" if tag.startswith("B-") else tag
