"""A trained model that takes and gives text. `t2t.load` returns one."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from t2t.errors import UserError, excerpt
from t2t.experiment.run_dir import RunDir
from t2t.features import Vocabulary
from t2t.models.decoding import Decoding, Example
from t2t.search.options import DecodeOptions

__all__ = ["Candidate", "Predictor"]


class Candidate(NamedTuple):
    text: str
    score: float


class TextModel:
    """Text to ids and back, around one checkpoint. Its warnings wait for `decoding.warn`."""

    def __init__(self, output_dir: Any, checkpoint_path: Any, t2t_usr_dir: Any) -> None:
        self.model, checkpoint = RunDir(output_dir).load_model(checkpoint_path, t2t_usr_dir)
        self.step = checkpoint.step
        self.decoding = Decoding(self.model)
        inputs = [name for name, each in self.model.features.items() if each.role == "input"]
        if inputs not in ([], ["inputs"]):
            raise UserError(f"A line of text cannot give all of these inputs: {', '.join(inputs)}.")
        self._inputs = self._vocabulary("inputs") if inputs else None
        self._targets = self._vocabulary("targets")
        self.has_inputs = bool(inputs)

    def _vocabulary(self, name: str) -> Vocabulary:
        feature = self.model.features.get(name)
        if feature is None or feature.vocabulary is None:
            raise UserError(f"This run cannot decode text: it has no {name} with a vocabulary.")
        return feature.vocabulary

    def _source(self, text: str) -> Example:
        if self._inputs is None:
            return {"targets": self._targets.encode(text)}
        return {"inputs": self._inputs.encode_with_eos(text.strip())}

    def n_best(
        self, texts: Sequence[str], options: DecodeOptions, first_key: int = 0
    ) -> list[list[Candidate]]:
        # No model has seen a blank input, so whatever it said for one would be made up.
        rows = [i for i, text in enumerate(texts) if text.strip() or not self.has_inputs]
        examples = [self._source(texts[row]) for row in rows]
        found = self.decoding.decode(examples, options, [first_key + row for row in rows])
        results: list[list[Candidate]] = [[] for _ in texts]
        for row, example, outputs in zip(rows, examples, found, strict=True):
            # Decoded with its prompt, a continuation keeps the space that it starts with.
            prompt = list(example.get("targets", ()))
            start = len(self._targets.decode(prompt))
            results[row] = [
                Candidate(self._targets.decode(prompt + ids)[start:], score)
                for ids, score in outputs
            ]
        return results

    def score(
        self, inputs: Sequence[str], targets: Sequence[str], options: DecodeOptions
    ) -> list[float]:
        """A language model ignores `inputs`."""
        examples = [{"targets": self._targets.encode_with_eos(each.strip())} for each in targets]
        if self.has_inputs:
            examples = [{**self._source(x), **y} for x, y in zip(inputs, examples, strict=True)]  # type: ignore[dict-item]
        return self.decoding.score(examples, options)


def formatted(candidates: Sequence[Candidate], options: DecodeOptions) -> str:
    """The text; or with `return_beams` or `write_beam_scores`, fields with tabs between them."""
    if not (options.return_beams or options.write_beam_scores):
        return candidates[0].text if candidates else ""
    fields = []
    for text, score in candidates:
        fields += [
            text.replace("\t", " "),
            *([f"{score:.6f}"] if options.write_beam_scores else []),
        ]
    return "\t".join(fields)


class Predictor:
    """Keyword arguments of its methods are decode hparams, such as `beam_size=4`.

    Attributes:
        step: The step of the checkpoint that it holds. It never changes to another.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        checkpoint_path: str | os.PathLike[str] | None = None,
        t2t_usr_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._text_model = TextModel(output_dir, checkpoint_path, t2t_usr_dir)
        self.step: int = self._text_model.step

    def decode(self, inputs: Iterable[str], **decode_hparams: Any) -> list[str]:
        """Returns an output for each input. A language model continues each."""
        options = DecodeOptions.create(values=decode_hparams)
        return [formatted(each, options) for each in self._n_best(inputs, options)]

    def n_best(self, inputs: Iterable[str], **decode_hparams: Any) -> list[list[Candidate]]:
        """Returns up to `beam_size` pairs (text, score) for each input, the best first."""
        return self._n_best(
            inputs, DecodeOptions.create("return_beams=true", values=decode_hparams)
        )

    def score(
        self, inputs: Iterable[str], targets: Iterable[str] | None = None, **decode_hparams: Any
    ) -> list[float]:
        """Returns each target's total log-probability. A language model takes one list of texts."""
        if (targets is not None) != self._text_model.has_inputs:
            wanted = "inputs and targets" if targets is None else "one list, being a language model"
            raise UserError(f"This model's score takes {wanted}.")
        sources = _texts("inputs", inputs)
        scored = sources if targets is None else _texts("targets", targets)
        if len(sources) != len(scored):
            raise UserError(f"There are {len(sources)} inputs but {len(scored)} targets.")
        scores = self._text_model.score(
            sources, scored, DecodeOptions.create(values=decode_hparams)
        )
        self._text_model.decoding.warn()
        return scores

    def _n_best(self, inputs: Iterable[str], options: DecodeOptions) -> list[list[Candidate]]:
        results = self._text_model.n_best(_texts("inputs", inputs), options)
        self._text_model.decoding.warn()
        return results


def _texts(name: str, values: Any) -> list[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    texts = list(values) if is_list else []
    if not is_list or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name} must be a list of strings, but is {excerpt(values)}.")
    return texts
