"""A trained model that takes and gives text. `t2t.load` returns one."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from t2t.errors import UserError, excerpt
from t2t.inference.image_coding import ImageCoder
from t2t.inference.runs import Run
from t2t.inference.text_model import Candidate, TextModel
from t2t.models.autoencoder import AutoencoderVq
from t2t.search.options import DecodeOptions

__all__ = ["Candidate", "Predictor"]


def open_run(
    output_dir: Any, checkpoint_path: Any, t2t_usr_dir: Any, rescore_with: Any
) -> tuple[TextModel | ImageCoder, int]:
    """The model of a run, and the step of its checkpoint."""
    model, step, *_ = Run.open(output_dir, checkpoint_path, t2t_usr_dir)
    if not rescore_with:
        return ImageCoder(model) if isinstance(model, AutoencoderVq) else TextModel(model), step
    rescorer = Run.open(rescore_with, None, t2t_usr_dir).model
    for path, each in (output_dir, model), (rescore_with, rescorer):
        sides = [each.features.get(name) for name in ("inputs", "targets")]
        if not all(side and side.vocabulary and side.is_sequence for side in sides):
            raise UserError(f"--rescore_with needs two text-to-text runs, and {path} is not one.")
    return TextModel(model, TextModel(rescorer)), step


def text_model(model: TextModel | ImageCoder) -> TextModel:
    if isinstance(model, ImageCoder):
        raise UserError("An autoencoder gives one line of codes for each image, and no scores.")
    return model


def formatted(model: TextModel, candidates: Sequence[Candidate], options: DecodeOptions) -> str:
    """The text; or with `return_beams` or `write_beam_scores`, fields with tabs between them."""
    if not (options.return_beams or options.write_beam_scores):
        return candidates[0].text if candidates else ""
    fields = []
    for each in candidates:
        number = each.probability if model.is_classifier else each.score
        fields += [each.text.replace("\t", " "), *[f"{number:.6f}"] * options.write_beam_scores]
    return "\t".join(fields)


class Predictor:
    """Keyword arguments of its methods are decode hparams, such as `beam_size=4`.

    Attributes:
        step: The step of the checkpoint that it holds. It never changes to another. In an
            ensemble it is the first run's.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        checkpoint_path: str | os.PathLike[str] | None = None,
        t2t_usr_dir: str | os.PathLike[str] | None = None,
        rescore_with: str | os.PathLike[str] | None = None,
    ) -> None:
        self._model, self.step = open_run(output_dir, checkpoint_path, t2t_usr_dir, rescore_with)

    @property
    def _text_model(self) -> TextModel:
        return text_model(self._model)

    def decode(self, inputs: Iterable[str], **decode_hparams: Any) -> list[str]:
        """Returns an output for each input. A language model continues each.

        A model of speech, images or video takes paths. An autoencoder gives a line of codes.
        """
        options = DecodeOptions.create(values=decode_hparams)
        if isinstance(self._model, ImageCoder):
            return self._model.lines(_texts("inputs", inputs), options)
        return [formatted(self._model, each, options) for each in self._n_best(inputs, options)]

    def n_best(self, inputs: Iterable[str], **decode_hparams: Any) -> list[list[Candidate]]:
        """Returns up to `beam_size` pairs (text, score) for each input, the best first.

        A classifier gives every class, and each pair has its `probability`.
        """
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
            sources, scored, DecodeOptions.create(values=decode_hparams), range(len(sources))
        )
        self._text_model.warn()
        return scores

    def _n_best(self, inputs: Iterable[str], options: DecodeOptions) -> list[list[Candidate]]:
        results = self._text_model.n_best(_texts("inputs", inputs), options, refuses=True)
        self._text_model.warn()
        return results


def _texts(name: str, values: Any) -> list[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    texts = list(values) if is_list else []
    if not is_list or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name} must be a list of strings, but is {excerpt(values)}.")
    return texts
