"""What the problems with a class label share, whatever their inputs are."""

from collections.abc import Iterable, Sequence

from t2t.data_generators.problem import Problem, Sample
from t2t.data_generators.vocabularies import ClassLabels
from t2t.dims import Dim
from t2t.features import Feature, Vocabulary


class LabelledProblem(Problem):
    """A sample's "label", an index or a name, is its target."""

    num_classes: int = 0

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        """The name of each class, which is what the decoder prints."""
        return [str(index) for index in range(self.num_classes)]

    def eval_metrics(self) -> Sequence[str]:
        return ("log_perplexity", "accuracy")

    def _classes(self, found: Iterable[str]) -> Sequence[str]:
        """For samples that name their class: those of the run, if it knows all that were found."""
        names, inherited = set(found), self._inherited.get("targets")
        is_known = isinstance(inherited, ClassLabels) and names <= set(inherited.tokens)
        return inherited.tokens if is_known else sorted(names)  # type: ignore[union-attr]

    def _prepared(self, sample: Sample) -> Sample:
        renamed = {"targets" if key == "label" else key: x for key, x in sample.items()}
        return super()._prepared(renamed)


def label_feature(labels: Vocabulary) -> Feature:
    width = labels.vocab_size if labels.task == "multi" else 1
    return Feature((Dim("label", width),), labels.dtype, labels, "target")
