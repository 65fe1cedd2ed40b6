"""The losses of an encoder that scores classes for each frame, chosen by `sequence_loss`."""

from collections.abc import Callable

import tensorflow as tf

from t2t import ops
from t2t.bridge.server import Server
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import ALIGNMENT, ALIGNMENT_WEIGHTS, NAME, Batch, Padded
from t2t.hparams import Group, HParam, added
from t2t.layers import served, topologies
from t2t.layers.dense import Dense
from t2t.layers.losses import Sum
from t2t.layers.module import Context
from t2t.layers.topologies import without_end
from t2t.layers.transducer import Transducer
from t2t.models.encoding import alphabet, transcript_loss
from t2t.models.model import Model, Outputs
from t2t.ops.libraries import require

_Maker = Callable[[Model, topologies.Alphabet], topologies.Topology]
_TOPOLOGIES: dict[str, _Maker] = {
    "ctc": lambda model, vocab: topologies.Ctc(model, "ctc", vocab),
    "full_sum": lambda model, vocab: topologies.Hmm(model, "hmm", vocab, model.hparams.hmm_states),
    "viterbi": lambda model, vocab: topologies.Hmm(model, "hmm", vocab, model.hparams.hmm_states),
    "framewise": lambda model, vocab: topologies.Hmm(model, "hmm", vocab, 1),
    "segmental": lambda model, vocab: topologies.Segments(
        model, "segments", vocab, model.hparams.max_segment_length
    ),
    "transducer": lambda model, vocab: Transducer(
        model, "transducer", vocab, model.hparams.joint_size, model.hparams.predictor_labels
    ),
}
_SERVED = {"none": "", "loss": "loss", "automaton": "automaton"}


class SequenceLossHParams(Group, effect="weights", needs="sequence_loss"):
    """CTC and the other sequence losses."""

    sequence_loss = HParam("ctc", choices=_TOPOLOGIES, before="ctc")
    """How a transcript is laid over the encoder's outputs."""
    upsample_inputs = HParam(2, minimum=1)
    """The outputs for each position of the encoder."""
    hmm_states = HParam(3, minimum=1, below=33)
    """The states in a row for each token, under `full_sum` and `viterbi`."""
    max_segment_length = HParam(32, minimum=1, below=1025)
    """The most outputs that a token or a silence spans, under `segmental`."""
    joint_size = added(256, minimum=1, effect="size")
    """The width of the predictor and the joint network, under `transducer`."""
    predictor_labels = added(2, minimum=1, below=17)
    """The last labels that its predictor sees."""
    label_prior_scale = HParam(0.0, minimum=0, effect="loss", before=0.0)
    """Training and searches divide each posterior by its running mean to this power."""
    served = HParam("none", choices=_SERVED, effect="loss", before="none", lasts=False)
    """What the program of `--server_command` gives."""
    num_frame_classes = HParam(0, minimum=0, below=2**20, before=0)
    """When above 0, the classes are another program's, and the model gives scores and no text."""


class SequenceLoss:
    """Turns logits of [batch, frames, classes] into scores, and those into a loss.

    Attributes:
        topology: None where the classes are another program's, and stand for no text.
        server: The program that gives a served loss.
    """

    server: Server | None = None

    def __init__(self, model: Model) -> None:
        hparams = model.hparams
        self._model, self._kind = model, hparams.sequence_loss
        make = choose("sequence_loss", self._kind, _TOPOLOGIES)
        self._served = choose("value of served", hparams.served, _SERVED)
        model.has_dynamic_shapes |= bool(self._served) or self._kind == "transducer"
        self._check()
        self.topology = None
        if hparams.num_frame_classes:
            self.classes = Dim("frame_classes", hparams.num_frame_classes)
        else:
            self.topology = make(model, alphabet(model))
            self.classes = self.topology.classes
        self._prior = self._ctc = None
        if self._kind == "transducer" and "ctc_loss_weight" in hparams and hparams.ctc_loss_weight:
            self._ctc = topologies.Ctc(model, "ctc", alphabet(model))
            self._ctc_head = Dense(self._ctc, "head", self.classes, self._ctc.classes)
        if self._kind not in ("segmental", "transducer") and (scale := hparams.label_prior_scale):
            self._prior = topologies.Prior(model, "prior", self.classes, scale)

    def _check(self) -> None:
        features, is_framewise = self._model.features, self._kind == "framewise"
        if self._served and self._kind in ("framewise", "segmental", "transducer"):
            raise UserError(f"served={self._served} does not go with sequence_loss={self._kind}.")
        if self._model.hparams.num_frame_classes and not (self._served or is_framewise):
            raise UserError("num_frame_classes needs sequence_loss=framewise, or a served loss.")
        if is_framewise and ALIGNMENT not in features:
            raise UserError(
                f"sequence_loss=framewise needs the feature {ALIGNMENT!r}, and the problem has: "
                f"{', '.join(features)}."
            )
        if "targets" in features and not features["targets"].is_sequence:
            raise UserError(
                f"{type(self._model).__name__} needs sequences as targets, not class labels."
            )

    def log_probs(self, logits: Padded) -> Padded:
        normalized = self.topology.normalized if self.topology else tf.nn.log_softmax
        return Padded(normalized(logits.values), logits.lengths)

    def scores(self, log_probs: Padded, context: Context) -> Padded:
        """What training and searches use."""
        if self._prior is None:
            return log_probs
        return Padded(self._prior(log_probs, context), log_probs.lengths)

    def at_input_rate(self, outputs: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        """For each frame of the input, the output that covers it."""
        model = self._model
        covering = tf.range(frames) * model.hparams.upsample_inputs // model.input_stride
        return tf.gather(outputs, tf.minimum(covering, tf.shape(outputs)[1] - 1), axis=1)

    def __call__(self, log_probs: Padded, scores: Padded, batch: Batch) -> Outputs:
        if self._kind == "framewise":
            return self._framewise(log_probs, batch)
        if "targets" in batch:
            targets = batch["targets"]
            labels = without_end(targets, self._model.vocabulary_of("targets").eos_id)
        else:  # There are no labels, and the loss is a mean over frames.
            targets = Padded(tf.zeros(tf.shape(scores.mask), tf.int64), scores.lengths)
            labels = Padded(targets.values, 0 * scores.lengths)
        loss, skipped = transcript_loss(self._log_total(scores, labels, batch), targets)
        losses = {self._kind: loss}
        if self._ctc:
            logits = Padded(self._ctc_head(scores.zero_padded) + self._ctc.bias, scores.lengths)
            (total, count), _ = transcript_loss(self._ctc.log_total(logits, labels), targets)
            losses["ctc"] = Sum(self._model.hparams.ctc_loss_weight * total, count)
        return Outputs(losses, skipped={"unalignable": skipped})

    def _log_total(self, scores: Padded, labels: Padded, batch: Batch) -> tf.Tensor:
        if self._served:
            if (server := self.server) is None:
                raise UserError(f"served={self._served} needs a program. Pass --server_command.")
            names = batch[NAME].values if NAME in batch else tf.cast(labels.values[:, :0], tf.uint8)
            if self._served == "loss":
                return served.served_log_total(server, names, scores, labels)
            automaton = served.served_automaton(server, names, scores, labels)
            run = ops.viterbi if self._kind == "viterbi" else ops.forward_backward
            return run(*scores, automaton)[0]
        assert self.topology
        if self._kind == "viterbi":
            return self.topology.align(scores, labels).score
        log_total = self.topology.log_total(scores, labels)
        if self._kind == "ctc" and self._prior:  # The kernel normalises each frame again.
            sums = Padded(tf.reduce_logsumexp(scores.values, 2), scores.lengths)
            log_total += tf.reduce_sum(sums.zero_padded, 1)
        return log_total

    def _framewise(self, log_probs: Padded, batch: Batch) -> Outputs:
        given = batch[ALIGNMENT]
        given = given._replace(lengths=tf.minimum(given.lengths, batch["inputs"].lengths))
        classes, weights = given.zero_padded, tf.ones(tf.shape(given.values))
        if ALIGNMENT_WEIGHTS in batch:
            weights = batch[ALIGNMENT_WEIGHTS].values
        if classes.shape.rank == 2:
            classes, weights = (
                classes[..., None],
                tf.reshape(weights, [*tf.unstack(tf.shape(classes)), 1]),
            )
        weights = Padded(weights, given.lengths).zero_padded
        is_known = (classes >= 0) & (classes < self.classes.size)
        if self.topology:
            is_known &= (classes != self.topology.end) | (weights == 0)
        require(
            is_known & (weights >= 0),
            "An alignment has a negative weight, or a class that the model lacks. For classes "
            "that are not the vocabulary's ids, set num_frame_classes. There are",
            self.classes.size,
        )
        frames = self.at_input_rate(log_probs.values, tf.shape(classes)[1])
        chosen = tf.gather(frames, tf.where(is_known, classes, 0), batch_dims=2)
        is_best = tf.cast(classes == tf.argmax(frames, 2)[..., None], tf.float32)
        count = tf.reduce_sum(weights)
        return Outputs(
            {"framewise": Sum(-tf.reduce_sum(chosen * weights), count)},
            {"frame_accuracy": Sum(tf.reduce_sum(is_best * weights), count)},
        )
