"""A trained model that takes and gives text. `t2t.load` returns one."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from t2t import runtime
from t2t.errors import UserError, excerpt
from t2t.experiment import usr_dir
from t2t.features import Vocabulary
from t2t.inference import predictions
from t2t.inference.image_coding import ImageCoder
from t2t.inference.input_reader import Input, InputReader, checked_input
from t2t.inference.runs import Run, model_of
from t2t.models.abilities import Codes
from t2t.models.decoding import Output, after_prompt
from t2t.models.limits import Example, fitted
from t2t.models.model import weight_count
from t2t.search.beam import length_penalty
from t2t.search.options import DecodeOptions
from t2t.speech.transcribing import Transcriber, decoding_for

__all__ = ["Candidate", "Predictor"]

Method = TypeVar("Method", bound=Callable[..., Any])


class Candidate(NamedTuple):
    """One entry of an n-best list.

    Attributes:
        text: An output, or a label.
        score: Its log-probability, which in a beam search is over the length penalty.
    """

    text: str
    score: float

    @property
    def probability(self) -> float:
        """Of a class, whose score is the logarithm of this."""
        return math.exp(self.score)


def _with_its_weights(method: Method) -> Method:
    """Runs a method on the weights that `use_ema` asks for."""

    @functools.wraps(method)
    def call(self: "Predictor", *arguments: Any, **keywords: Any) -> Any:
        return method(self._under(keywords), *arguments, **keywords)

    return cast(Method, call)


class Predictor:
    """An open run. Its arguments are those of `t2t.load`.

    Args:
        output_dir: The run directory, or several for an ensemble.
        checkpoint_path: A checkpoint file, a step number, "best" or "newest".
        t2t_usr_dir: The user directory that registers the run's model, if it is not built in.
        rescore_with: Another run, whose scores choose among the `beam_size` candidates.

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
        run = Run.open(output_dir, checkpoint_path, t2t_usr_dir)
        self._open(run, t2t_usr_dir, rescore_with)

    @classmethod
    def of(cls, run: Run, t2t_usr_dir: Any = None, rescore_with: Any = None) -> "Predictor":
        # For a run that is open already.
        return cls.__new__(cls)._open(run, t2t_usr_dir, rescore_with)

    def _open(self, run: Run, t2t_usr_dir: Any, rescore_with: Any) -> "Predictor":
        self.model, self.step, self._run, output_dir = run.model, run.step, run, run.places[0][0]
        self._usr_dir = t2t_usr_dir and usr_dir.absolute(os.fspath(t2t_usr_dir))
        self._by_ema: dict[bool, Predictor] = {}
        self.rescorer = Predictor(rescore_with, None, t2t_usr_dir) if rescore_with else None
        for path, each in [(output_dir, self), (rescore_with, self.rescorer)] * bool(rescore_with):
            sides = [each and each.model.features.get(name) for name in ("inputs", "targets")]
            if not all(side and side.vocabulary and side.is_sequence for side in sides):
                raise UserError(
                    f"--rescore_with needs two text-to-text runs, and {path} is not one."
                )
        self.decoding = decoding_for(self.model, functools.partial(model_of, t2t_usr_dir))
        self.coder = ImageCoder(self.model) if isinstance(self.model, Codes) else None
        self._reader = None if self.coder else InputReader(self.model, self.decoding)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same checkpoints, which must still be there."""
        return _reopened, (self._run.places, self._usr_dir, self._rescored_with)

    def __repr__(self) -> str:
        weights = weight_count(self.model)
        where = " + ".join(path for path, _ in self._run.places)
        return (
            f"<t2t {type(self.model).__name__} of {where}, step {self.step}, {weights:,} weights>"
        )

    @property
    def hparams(self) -> dict[str, Any]:
        """Those that it was trained with, by name."""
        return (
            self._run.directory.hparam_values()
            if self._run.directory
            else self.model.hparams.values()
        )

    @property
    def labels(self) -> list[str]:
        """Its classes or tags, in the order of their ids. Any other model has none."""
        targets = self.target_vocabulary
        return list(getattr(targets, "tokens", ())) if targets and targets.task else []

    @property
    def vocabulary(self) -> Vocabulary | None:
        """That of its inputs, or where those are no text, of its targets."""
        return (
            getattr(self.model.features.get("inputs"), "vocabulary", None) or self.target_vocabulary
        )

    @property
    def target_vocabulary(self) -> Vocabulary | None:
        """That of its outputs."""
        return getattr(self.model.features.get("targets"), "vocabulary", None)

    @property
    def _rescored_with(self) -> list[str] | None:
        return [path for path, _ in self.rescorer._run.places] if self.rescorer else None

    def _under(self, decode_hparams: dict[str, Any]) -> "Predictor":
        """Itself, or the same checkpoint with the weights that `use_ema` asks for."""
        if "use_ema" not in decode_hparams:
            return self
        options = DecodeOptions.create(values={"use_ema": decode_hparams["use_ema"]})
        if options.use_ema not in self._by_ema:
            run = Run.reopened(self._run.places, self._usr_dir, options)
            self._by_ema[options.use_ema] = Predictor.of(run, self._usr_dir, self._rescored_with)
        return self._by_ema[options.use_ema]

    @property
    def reader(self) -> InputReader:
        if self._reader is None:
            raise UserError("An autoencoder gives one line of codes for each image, and no scores.")
        return self._reader

    @_with_its_weights
    def decode(self, inputs: Iterable[Input], **decode_hparams: Any) -> list[str]:
        """Returns an output for each input. A language model continues each.

        Args:
            inputs: Texts, or for a model of speech, images or video, paths. An encoder that is
                pretrained, or trained on such, takes pairs of texts, and a chat model lists of
                `{"role", "content"}`.
            **decode_hparams: Such as `beam_size=4`.

        Returns:
            Texts or labels. An autoencoder gives a line of codes.

        Raises:
            UserError: If any input is too long. The message has its index.
        """
        options = DecodeOptions.create(values=decode_hparams)
        if self.coder:
            return self.coder.lines(_texts("inputs", inputs), options)
        found = self._all_or_none(_inputs(inputs), options)
        return [self.formatted(each, options) for each in found]

    @_with_its_weights
    def predict(self, inputs: Iterable[Input], **decode_hparams: Any) -> list[dict[str, Any]]:
        """Returns the best output for each input, with all that is known of it.

        Args:
            inputs: As for `decode`.
            **decode_hparams: Such as `beam_size=4`.

        Returns:
            For each input, its `text` and `score`, and the `input_ids` that the model saw. A model
            that writes token by token adds `ids` and their `log_probs`, the end included. A
            classifier adds `probabilities` by label, with several labels a row also `labels`, a
            regression its `value`, and a tagger `spans` and `token_tags`. An encoder with no head
            gives a `vector` in place of a text and a score. A model of speech adds `words`, each
            with its `start` and `end` in seconds, and Whisper the `language`.
        """
        options, given = DecodeOptions.create(values=decode_hparams), _inputs(inputs)
        results = self.predictions_of(given, options, examples=self._fitting(given, options))
        self.warn()
        return results

    @_with_its_weights
    def embed(self, texts: Iterable[Input], **decode_hparams: Any) -> np.ndarray:
        """Returns a vector for each text, from an encoder of text.

        Args:
            texts: Texts, or for a pretrained encoder also pairs of them.
            **decode_hparams: Such as `precision="int8"`.

        Returns:
            float32 [texts, width].
        """
        options, given = DecodeOptions.create(values=decode_hparams), _inputs(texts)
        examples = self._checked([self.reader.source(each, options) for each in given], options)
        found = self.decoding.embed(examples, options, range(len(examples)))
        self.warn()
        width = self.model.hparams.hidden_size
        return np.array([each.values for [each] in found], np.float32).reshape(-1, width)

    @_with_its_weights
    def n_best(self, inputs: Iterable[Input], **decode_hparams: Any) -> list[list[Candidate]]:
        """Returns up to `beam_size` candidates for each input, or a classifier's every class.

        Args:
            inputs: As for `decode`.
            **decode_hparams: Such as `beam_size=4`.

        Returns:
            For each input, pairs of a text and its score, the best first.
        """
        options = DecodeOptions.create("return_beams=true", values=decode_hparams)
        found = self._all_or_none(_inputs(inputs), options)
        return [[Candidate(each.text, each.score) for each in row] for row in found]

    @_with_its_weights
    def stream(
        self, one_input: Any, sample_rate: int | None = None, **decode_hparams: Any
    ) -> Iterator[str]:
        """Yields the output in pieces, as it is found. They join to the text that `decode` gives.

        Args:
            one_input: One of those that `decode` takes, or sound as an iterable of float arrays.
            sample_rate: Of such sound. A model with an `attention_chunk` answers as it arrives, and
                any other when it has ended.
            **decode_hparams: With `beam_size=1` each token comes at once. A wider search yields
                what all its hypotheses agree on.
        """
        options = DecodeOptions.create(values=decode_hparams).seeded()
        if sample_rate is not None:
            if not isinstance(self.decoding, Transcriber):
                raise UserError("sample_rate is for a model that transcribes recordings.")
            yield from self.decoding.listen(one_input, sample_rate, options)
            return
        if self.coder or self.rescorer:
            yield from self.decode([one_input], **decode_hparams)
            return
        [example] = self._fitting(_inputs([one_input]), options)
        yield from self.decoding.stream(example, options, 0)
        self.warn()

    @_with_its_weights
    def score(
        self,
        inputs: Iterable[Input],
        targets: Iterable[str] | None = None,
        *,
        per_token: bool = False,
        **decode_hparams: Any,
    ) -> list[Any]:
        """Returns each target's total log-probability, end of sentence included.

        Args:
            inputs: As for `decode`. For a language model, prompts, or else the texts to score.
            targets: One for each input. A language model needs none.
            per_token: Gives a list for each target, with the log-probability of each token.
            **decode_hparams: Such as `precision="int8"`.

        Returns:
            Nats, or NaN where a side is too long. A pretrained language model does not predict
            the first token of a text, which then has no score.
        """
        if targets is None and self.reader.has_inputs:
            raise UserError("This model's score takes inputs and targets.")
        scored = _texts("inputs", inputs) if targets is None else _texts("targets", targets)
        sources: Sequence[Input | None] = (
            [None] * len(scored) if targets is None else _inputs(inputs)
        )
        if len(sources) != len(scored):
            raise UserError(f"There are {len(sources)} inputs but {len(scored)} targets.")
        options = DecodeOptions.create(values=decode_hparams)
        pairs = zip(range(len(scored)), sources, scored, strict=True)
        scores = self.scores_of(pairs, options, per_token)
        self.warn()
        return scores

    # The rest is for the commands. An input's key fixes its sampling, and names it in warnings.

    def outputs_of(
        self,
        texts: Sequence[Input],
        options: DecodeOptions,
        first_key: int = 0,
        show: Callable[[int, Example], None] | None = None,
        examples: Sequence[Example | None] = (),
    ) -> list[list[Output]]:
        # `show` gets each text's number, and the ids of it and of its best output.
        keys = range(first_key, first_key + len(texts))
        examples = examples or [self.reader.source_unless_blank(text, options) for text in texts]
        wanted = dataclasses.replace(options, return_beams=True) if self.rescorer else options
        found = self.decoding.decode(examples, wanted.seeded(), keys)
        if self.rescorer:
            found = self.rescorer._ranked(texts, found, fitted(self.model, options), keys)
        for key, outputs in zip(keys, found, strict=True):
            if show and outputs:
                seen, end = outputs[0].given, self.model.vocabulary_of("targets").end_ids[:1]
                show(
                    key + 1, {**seen, "targets": [*seen.get("targets", ()), *outputs[0].ids, *end]}
                )
        return found

    def predictions_of(
        self, texts: Sequence[Input], options: DecodeOptions, *others: Any, **how: Any
    ) -> list[dict[str, Any]]:
        # It takes what `outputs_of` does.
        options = dataclasses.replace(options, return_beams=self.reader.is_classifier)
        options = dataclasses.replace(options, word_times=self.reader.transcribes)
        found = self.outputs_of(texts, options, *others, **how)
        return predictions.described(self.decoding, self.reader, texts, found, options)

    def scores_of(
        self,
        pairs: Iterable[tuple[int, Input | None, str]],
        options: DecodeOptions,
        per_token: bool = False,
    ) -> list[Any]:
        # Each is a key, an input and a target. A language model may have no input.
        if options.split_sentences:
            raise UserError("split_sentences is for decoding, and not for scoring.")
        reader, keys = self.reader, []
        examples: list[Example | None] = []
        for key, source, target in pairs:
            keys.append(key)
            given = {"targets": ()} if source is None else reader.source(source, options)
            ids = reader.target(target, options, goes_on=bool(given and given.get("targets")))
            if given and given.get("targets"):
                examples.append(after_prompt(given, ids))
            else:
                examples.append(given and given | {"targets": ids})
        if not per_token:
            return self.decoding.score(examples, options, keys)
        found = self.decoding.score_tokens(examples, options, keys)
        return [[math.nan] if each is None else each for each in found]

    def formatted(self, candidates: Sequence[Output], options: DecodeOptions) -> str:
        if not (options.return_beams or options.write_beam_scores):
            return candidates[0].text if candidates else ""
        fields = []
        for each in candidates:
            number = math.exp(each.score) if self.reader.has_probabilities else each.score
            fields += [each.text.replace("\t", " "), *[f"{number:.6f}"] * options.write_beam_scores]
        return "\t".join(fields)

    def warn(self) -> int:
        # Returns how many inputs were too long to get a result.
        (self.coder or self.reader).files.warn()
        return self.decoding.warn() + (self.rescorer.warn() if self.rescorer else 0)

    def _fitting(self, texts: list[Input], options: DecodeOptions) -> list[Example | None]:
        return self._checked([self.reader.source_unless_blank(x, options) for x in texts], options)

    def _checked(self, examples: list[Any], options: DecodeOptions) -> list[Example | None]:
        if long := [i for i, each in enumerate(examples) if not self.decoding.fits(each, options)]:
            limit = self.reader.limit_in_words(options)
            way = (
                "Shorten them" if self.decoding.is_at_positions(options) else "Raise max_input_size"
            )
            raise UserError(
                f"The inputs at {excerpt(long)} are longer than {limit}. {way}, or pass "
                "truncate=True."
            )
        return examples

    def _all_or_none(self, texts: list[Input], options: DecodeOptions) -> list[list[Output]]:
        results = self.outputs_of(texts, options, examples=self._fitting(texts, options))
        self.warn()
        return results

    def _ranked(
        self, texts: Sequence[Input], found: list[list[Output]], options: DecodeOptions, keys: range
    ) -> list[list[Output]]:
        """Orders the distinct texts by this model's log-probability, over the length penalty."""
        distinct = {(i, each.text): each for i, row in enumerate(found) for each in row}
        scores = self.scores_of([(keys[i], texts[i], text) for i, text in distinct], options)
        rows: list[list[Output]] = [[] for _ in found]
        for ((index, text), output), score in zip(distinct.items(), scores, strict=True):
            score /= float(length_penalty(len(self.reader.target(text, options)), options))
            rows[index].append(output._replace(score=-math.inf if math.isnan(score) else score))
        count = options.beam_size if options.return_beams else 1
        return [sorted(row, key=lambda each: -each.score)[:count] for row in rows]


def _reopened(places: Any, t2t_usr_dir: Any, rescore_with: Any) -> Predictor:
    runtime.import_tensorflow()
    return Predictor.of(Run.reopened(places, t2t_usr_dir, None), t2t_usr_dir, rescore_with)


def _inputs(values: Any) -> list[Input]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UserError(f"inputs must be a list of strings, but is {excerpt(values)}.")
    return [checked_input(each) for each in values]


def _texts(name: str, values: Any) -> list[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    texts = list(values) if is_list else []
    if not is_list or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name} must be a list of strings, but is {excerpt(values)}.")
    return texts
