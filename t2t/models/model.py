"""What the trainer and the decoder need from any model."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.data_generators.vocabularies.speech_vocabularies import WhisperVocabulary
from t2t.dims import Dim
from t2t.distribute.placement import ONE_DEVICE, Parameter, Placement
from t2t.errors import UserError, unknown_name
from t2t.features import SCORED, Batch, Features, Vocabulary
from t2t.hparams import HParams, UnknownHParamError
from t2t.layers.losses import Sum
from t2t.layers.module import Context, Lora, Module, initialized_from, overrides
from t2t.models.abilities import Classifies, Embeds, Steps, Tags
from t2t.models.whisper_rules import WhisperRules
from t2t.search import loop, strategy
from t2t.search.base import Hypotheses, Search, SearchRequest
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule, rules_for, word_rules

__all__ = ["Model", "Outputs"]

# In a model that gives labels, the layers that are made for those.
HEAD = "embedding", "head", "pooler"


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a model says of one batch.

    Attributes:
        losses: Training minimises the sum of their means.
        metrics: Evaluation reports these too.
        skipped: Counts the examples that add nothing to the loss, by reason.
        images: uint8 [batch, height, width, channels]. TensorBoard gets an evaluation's first few.
    """

    losses: Mapping[str, Sum]
    metrics: Mapping[str, Sum] = dataclasses.field(default_factory=dict)
    skipped: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    images: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)


class Model(Module):
    """The root module. It sees hparams and features, and never a Problem.

    Its methods are traced without AutoGraph: branch on a tensor with `tf.cond`.

    Args:
        hparams: Its settings.
        features: The fields of an example, by name.

    Attributes:
        uses_custom_ops: Set it in a subclass that does. A mesh then refuses it, and on a GPU it
            takes `--xla_compile` to compile the rest.
    """

    uses_custom_ops = False
    # These are for the built-in models.
    input_stride = 1  # Frames of the input for each position of the encoder.
    has_text_outputs = True
    has_dynamic_shapes = False  # In training, some depend on values.
    position_limit = 0  # When above 0, the longest sequence that it can take.
    frame_limit = 0  # When above 0, the most frames, of which `position_limit` then says nothing.
    skips_padding = False  # Its stepper takes prompts with -1 before them, to make them as long.
    decode_defaults: Sequence[tuple[str, Any]] = ()  # Decode hparams, by name.

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__()
        self.hparams = hparams
        self.features = dict(features)
        if "lora_rank" in hparams and hparams.lora_rank:
            labels = getattr(features.get("targets"), "vocabulary", None)
            whole = HEAD if labels and labels.eos_id is None else ()
            how = hparams.lora_alpha, tuple(hparams.lora_targets), whole
            self.inventory.lora = Lora(hparams.lora_rank, *how)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.inventory.parameters

    def vocabulary_of(self, feature: str) -> Vocabulary:
        vocabulary = self.features[feature].vocabulary if feature in self.features else None
        if vocabulary is None:
            raise UserError(
                f"{type(self).__name__} needs a feature {feature!r} with a vocabulary. "
                f"The problem has: {', '.join(self.features)}."
            )
        return vocabulary

    def vocab_dim(self, feature: str) -> Dim:
        """Returns the dim over a feature's ids. Only features with the same vocabulary share it.

        Args:
            feature: Its name, such as "targets".
        """
        vocabulary, targets = self.vocabulary_of(feature), self.features.get("targets")
        like_targets = targets and targets.vocabulary and targets.vocabulary.meaning
        name = "vocab" if vocabulary.meaning == like_targets else f"{feature}_vocab"
        return Dim(name, vocabulary.vocab_size)

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        """Returns the losses and metrics of a batch.

        Args:
            batch: A `Padded` for each feature.
            context: Says whether this is training, and gives seeds.
        """
        raise UserError(f"{type(self).__name__} returns no loss. Define its `__call__`.")

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch]: the log-probability of each example's targets.

        Args:
            batch: A `Padded` for each input, and for the targets.
            context: Gives the dtype.
        """
        if not isinstance(self, Classifies):
            raise UserError(f"{type(self).__name__} cannot score. Define its `score`.")
        labels = batch["targets"].zero_padded[:, 0]
        return tf.gather(self.classify(batch, context), labels, batch_dims=1)

    def decode(
        self, batch: Batch, request: SearchRequest, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        """Predicts targets: by a search if it has a `stepper`, or else from `classify`.

        Args:
            batch: A `Padded` for each input.
            request: Each example's `prompts`, its `limits` on length, and its `keys` for sampling.
            options: The decode hparams.
            context: Gives the dtype.

        Returns:
            `ids` of [batch, beam, time], with their `lengths` and `scores`, the best first.
        """
        if isinstance(self, Steps):
            return loop.run(search_of(self, batch, request, options, context))
        if isinstance(self, Classifies):
            return strategy.classes(self.classify(batch, context), request, options)
        raise UserError(f"{type(self).__name__} cannot decode. Define its `decode`.")

    def search_rules(self, options: DecodeOptions) -> list[Rule]:
        """Returns the rules of its searches, in order. Override it to add your own.

        Args:
            options: The decode hparams.
        """
        vocabulary = self.vocabulary_of("targets")
        words = word_rules(options, vocabulary)
        if isinstance(vocabulary, WhisperVocabulary):
            words = [WhisperRules(vocabulary, options), *words]
        return [*words, *rules_for(options, vocabulary.pad_id, vocabulary.end_ids)]


def weight_count(model: Model) -> int:
    return sum(math.prod(each.shape) for each in model.parameters.values())


def task_of(model: Model) -> str:
    return model.features["targets"].task if "targets" in model.features else ""


def is_classifier(model: Model) -> bool:
    return task_of(model) in ("single", "tags") and not is_tagger(model)


def is_tagger(model: Model) -> bool:
    return task_of(model) == "tags" and isinstance(model, Tags)


def estimates(model: Model) -> bool:
    """Whether it gives several labels at once, or a number."""
    return task_of(model) in ("multi", "regression")


def unmasks(model: Model) -> bool:
    """Whether it is an encoder that learns to fill in masked tokens."""
    return SCORED in model.features and not task_of(model) and isinstance(model, Embeds)


def is_headless(model: Model) -> bool:
    """Whether all that it gives is a vector."""
    return isinstance(model, Embeds) and ("targets" not in model.features or unmasks(model))


def one_pass_of(model: Model) -> str:
    """The method that gives all of its output, where there is nothing to search."""
    if is_headless(model):
        return "embed"
    return "tag" if is_tagger(model) else "estimate" if estimates(model) else ""


def is_searched(model: Model) -> bool:
    """Whether it decodes by its stepper, and by no `decode` of its own."""
    return isinstance(model, Steps) and not overrides(model, Model, "decode")


def has_bounded_state(model: Model) -> bool:
    """Whether a search can give its state one size for all steps, as XLA needs."""
    members = getattr(model, "members", [model])
    return all(slot.is_bounded for each in members for slot in each.inventory.slots.values())


def is_ours(model: Model) -> bool:
    return all(registry.is_built_in(type(each)) for each in getattr(model, "members", [model]))


def compiles_by_default(model: Model) -> bool:
    """Whether a GPU's training step does."""
    samples = model.hparams.values().get("training_objective") == "ocd"
    is_static = not model.has_dynamic_shapes and (not samples or has_bounded_state(model))
    return is_static and (is_ours(model) or not model.uses_custom_ops)


def search_of(
    model: Any, batch: Batch, request: SearchRequest, options: DecodeOptions, context: Context
) -> Search:
    given = model.search_rules(options), model.vocabulary_of("targets").end_ids
    stepper, forced = model.stepper(batch, context), forced_ids(model, options)
    if request.room and not model.skips_padding:  # Its prompts differ in length.
        stepper = stepper._replace(at_once=False)
    return strategy.kind_of_search(options)(stepper, request, options, *given, forced)


def forced_ids(model: Model, options: DecodeOptions) -> list[int]:
    """What each output must start with."""
    vocabulary, text = model.vocabulary_of("targets"), options.target_prefix
    if text and isinstance(vocabulary, WhisperVocabulary):
        if vocabulary.languages and not options.language:
            raise UserError("With target_prefix, Whisper needs the decode hparam language.")
        return [*vocabulary.prompt(options.language, options.task), *vocabulary.encode(text)]
    if text:
        is_prompted = "inputs" not in model.features
        return vocabulary.encode_rest(text) if is_prompted else vocabulary.encode_start(text)
    if options.first_id >= vocabulary.vocab_size:
        raise UserError(f"first_id must be below {vocabulary.vocab_size:,}.")
    return [options.first_id] if options.first_id >= 0 else []


def sets_with(hparam: str) -> list[str]:
    """The shipped hparam sets that have it."""
    shipped = (name for name, x in registry.HPARAMS.entries().items() if registry.is_built_in(x))
    return [name for name in shipped if hparam in registry.hparams(name)]


def build_model(
    name: str,
    hparams: HParams,
    features: Features,
    seed: int = 0,
    placement: Placement = ONE_DEVICE,
) -> Model:
    """Makes a registered model, and checks that a checkpoint will hold all of it."""
    try:
        with initialized_from(seed, placement):
            model = registry.model(name)(hparams, features)
    except UnknownHParamError as error:
        if sets := sets_with(str(error.name)):
            error.args = (
                f"The model {name} needs the hparam {error.name}. Pass an --hparams_set that has "
                f"it, such as {' or '.join(sets[-2:])}.",
            )
        raise
    if not isinstance(model, Model):
        raise UserError(f"The model {name!r} must be a subclass of T2TModel or Model.")
    is_by_token = task_of(model) == "tags" and SCORED in features
    if (estimates(model) or is_by_token) and not isinstance(model, Embeds):
        raise UserError(
            f"Tags, several labels and numbers need --model=transformer_encoder, and not {name}."
        )
    model.inventory.is_closed = True
    if lora := model.inventory.lora:
        layers = {x.split("/")[-2] for x in model.parameters if x.endswith("/kernel")}
        for target in (x for x in lora.targets or [""] if x not in layers):
            raise unknown_name("layer in lora_targets", target, layers)
    refuse_foreign_variables(model, model.variables)
    return model


def refuse_foreign_variables(model: Model, variables: tuple[tf.Variable, ...]) -> None:
    own = {id(parameter.variable) for parameter in model.parameters.values()}
    # A replica works on its own copy of each.
    own |= {
        id(x) for each in model.parameters.values() for x in getattr(each.variable, "values", ())
    }
    if foreign := [variable.name for variable in variables if id(variable) not in own]:
        raise UserError(
            f"{type(model).__name__} has variables that would be neither trained nor saved: "
            f"{', '.join(foreign)}. Make each with `self.param`, in a layer whose parent is the "
            "model."
        )


def checked_outputs(model: Model, batch: Batch, context: Context) -> Outputs:
    """Calls the model. Returns its totals and counts, and its layers', as float32 scalars."""
    outputs = model(batch, context)
    who = type(model).__name__
    if not isinstance(outputs, Outputs) or not outputs.losses:
        raise UserError(f"{who} returns no loss. Return Outputs({{'name': Sum(total, count)}}).")

    def checked(own: Mapping[str, Sum], noted: Iterable[tuple[str, Any, Any]]) -> dict[str, Sum]:
        sums: dict[str, Sum] = {}
        for name, value in [*own.items(), *((each[0], each[1:]) for each in noted)]:
            is_pair = isinstance(value, tuple) and len(value) == 2
            if not is_pair or any(tf.convert_to_tensor(part).shape.rank for part in value):
                raise UserError(f"{who} must give {name!r} as Sum(total, count), of two scalars.")
            parts = [tf.cast(part, tf.float32) for part in value]
            sums[name] = Sum(*(map(tf.add, sums[name], parts) if name in sums else parts))
        return sums

    return Outputs(
        checked(outputs.losses, context.notes.losses),
        checked(outputs.metrics, context.notes.metrics),
        {name: tf.cast(count, tf.float32) for name, count in outputs.skipped.items()},
        outputs.images,
    )
