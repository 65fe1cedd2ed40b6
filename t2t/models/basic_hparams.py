"""The hparams that the trainer and T2TModel read. Every set starts from these."""

from t2t import registry
from t2t.data_generators.reading.corpus import IS_NOISE
from t2t.hparams import Group, HParam, HParams, added
from t2t.models.encoding import IS_SCALED, EncoderHParams

__all__ = ["basic_params1"]


class Sizes(Group, effect="size"):
    """Sizes, and what else several families have."""

    hidden_size = HParam(64, minimum=1)
    """The width of the model. Each direction of an LSTM encoder has half."""
    num_hidden_layers = HParam(6, minimum=1)
    """The layers in each stack."""
    filter_size = HParam(2048, minimum=1)
    """The width within a feed-forward layer."""
    num_heads = HParam(8, minimum=1, effect="weights")
    """The heads of attention. Unless `head_size` is set, they must divide `hidden_size`."""
    dropout = HParam(0.1, minimum=0, below=1, effect="training")
    """On what goes into and comes out of each LSTM, or before a ResNet's output layer."""
    batch_norm_momentum = HParam(0.99, minimum=0, below=1, effect="training", needs="norm_type")
    """The share of batch norm's averages that each batch keeps."""


class Embeddings(Group, effect="weights"):
    """Embeddings."""

    shared_embedding_and_softmax_weights = HParam(False)
    """Targets and the output layer share a table, and so do inputs with the same vocabulary."""
    shared_embedding = HParam(False)
    """Inputs and targets with the same vocabulary share a table in any case."""
    multiply_embedding_mode = added("sqrt_depth", choices=IS_SCALED)
    """Whether an embedding is multiplied by the root of its width."""
    logits_bias = added(False, effect="size")
    """The output layer has a bias for each id or class."""


class Batches(Group, effect="training"):
    """Batches.

    An example's length is that of its longest sequence. The trainer counts what it leaves out or
    cuts.
    """

    batch_size = HParam(4096, minimum=1)
    """Tokens or frames on each side, with padding, on all devices together."""
    use_fixed_batch_size = HParam(False)
    """`batch_size` counts examples."""
    max_length = HParam(256, minimum=0)
    """Training leaves out longer examples. 0 means `batch_size`."""
    min_length = HParam(0, minimum=0)
    """Training leaves out shorter examples."""
    max_dropped_share = HParam(0.02, minimum=0, before=1.0, since=2, lasts=False)
    """It is an error if a larger share is too long, or if in an epoch the model skips more than
    this, and more than ten."""
    cut_class_inputs = HParam(True, before=False, since=2, lasts=False)
    """A classifier cuts a text at `max_length`, in training and decoding, and leaves none out."""
    max_input_seq_length = HParam(0, minimum=0, effect="loss")
    """When above 0, longer inputs are cut to this, in training and decoding."""
    max_target_seq_length = HParam(0, minimum=0, effect="loss")
    """When above 0, longer targets are cut to this. Each keeps its end of sentence."""
    min_length_bucket = HParam(8, minimum=1)
    """The length of the first bucket. A batch comes from one bucket."""
    length_bucket_step = HParam(1.1, minimum=1)
    """The ratio between the lengths of buckets."""
    batch_shuffle_size = HParam(512, minimum=1)
    """How many batches are shuffled among each other."""


class Reading(Group, effect="training"):
    """Mixtures, and transforms while reading."""

    mixture_weights = added([], minimum=0, item=0.0, lasts=False)
    """How often each part of a mixture is drawn, in examples and in the parts' order: `[9,1]`."""
    mixture_temperature = added(1.0, minimum=0.01, lasts=False)
    """With no weights, a part is drawn by its size to the power of 1 over this."""
    subword_dropout = added(0.0, minimum=0, below=1, lasts=False)
    """In training, the chance of each merge of subwords to be left out."""
    noise = added("none", choices=IS_NOISE, effect="loss", lasts=False)
    """Makes inputs and targets of plain text, to pretrain as T5 or as BERT does."""
    noise_density = added(0.15, minimum=1e-4, below=1, effect="loss", needs="noise")
    """The share of tokens that it hides."""
    noise_span_length = added(3.0, minimum=1, effect="loss", needs="noise")
    """The mean length of a corrupted span."""


class Training(Group, effect="training"):
    """The training step."""

    label_smoothing = HParam(0.1, minimum=0, below=1, effect="loss")
    """The share of the target's probability that goes to the other ids."""
    class_weights = added([], effect="loss", lasts=False, is_text=True)
    """Weighs labels in the loss, as in `[spam:5,ham:0.5]`. `[balanced]` goes by their rarity."""
    ema_decay = added(0.0, minimum=0, below=1, effect="loss")
    """When above 0, evaluation and decoding use a moving average of the weights with this decay."""
    training_objective = HParam("likelihood", effect="loss")
    """Or `ocd`, for optimal completion distillation."""
    symbol_dropout = HParam(0.0, minimum=0, below=1, before=0.0)
    """The share of input tokens that embed to zero in training."""
    target_symbol_dropout = added(0.0, minimum=0, below=1)
    """The same for the earlier targets that a decoder reads. Each is still predicted."""
    max_position_offset = HParam(0, minimum=0, below=2**20, before=0, needs="pos")
    """In training, each batch's sinusoids start at a random position up to this."""
    clip_grad_norm = HParam(2.0, minimum=0)
    """The greatest norm of the whole gradient. 0 is no limit."""
    weight_decay = HParam(0.0, minimum=0)
    """Of matrices only. AdamW decouples it, and the others add it to the gradient, LARS after
    measuring that."""
    frozen_prefixes = HParam([], lasts=False)
    """Paths that do not train, such as `[embedding,encoder/layer_0]`. `--dry_run` lists all."""
    optimizer_multistep_accumulate_steps = HParam(0, minimum=0)
    """Batches in one update. Steps and schedules count updates."""
    precision = HParam("auto")
    """`float32`, `bfloat16`, or `int16`, in which our CPU kernels round only the sides of matrix
    products. `auto` takes the fastest on the device."""
    recompute_activations = HParam(False, before=False)
    """Keeps only each block's input, and runs the block again in the backward pass. The gradients
    are the same."""
    mesh_shape = HParam("", lasts=False)
    """The axes of a grid of devices, such as `batch:2;model:2`."""
    layout = HParam("", needs="mesh_shape", lasts=False)
    """Which dim is split over which axis, such as `batch:batch;heads:model`."""


class LoraHParams(Group, effect="size", needs="lora_rank"):
    """LoRA.

    It freezes the weights of a warm start, and trains a change of low rank to some matrices. A
    classifier's head trains in full.
    """

    lora_rank = added(0, minimum=0, below=1025)
    """When above 0, the rank of each change."""
    lora_alpha = added(8.0, minimum=1e-6)
    """A change is multiplied by this over the rank."""
    lora_targets = added(["query", "value"])
    """The last names in the paths of the layers to change. The Transformer also has `key`,
    `output`, `widen`, `gate` and `narrow`."""


class Optimizers(Group, effect="training", needs="optimizer"):
    """Optimizers."""

    optimizer = HParam("adam")
    """Or `adamw`, `adafactor`, `momentum`, `lars`; `row_adam`: Adam with one second moment for
    each row of an embedding; or `muon`: orthogonal updates for layers' matrices, and AdamW with the
    same rate and decay for the rest."""
    optimizer_adam_beta1 = HParam(0.9, minimum=0, below=1)
    """The decay of the first moment."""
    optimizer_adam_beta2 = HParam(0.997, minimum=0, below=1)
    """The decay of the second moment."""
    optimizer_adam_epsilon = HParam(1e-6, minimum=1e-30)
    """Added to the root of the second moment, before its bias is corrected."""
    optimizer_momentum_momentum = HParam(0.9, minimum=0, below=1)
    """The decay of the velocity, in LARS too."""
    optimizer_momentum_nesterov = HParam(False)
    """Takes Nesterov's form of the update."""
    optimizer_lars_trust = HParam(0.001, minimum=0)
    """LARS multiplies each tensor's rate by this over `‖g‖/‖w‖ + weight_decay + offset`, or by 1
    where `‖w‖` is 0."""
    optimizer_lars_offset = HParam(1e-9, minimum=0)
    """That offset."""
    optimizer_adafactor_beta1 = HParam(0.0, minimum=0, below=1)
    """The decay of the first moment. At 0 none is kept."""
    optimizer_adafactor_memory_exponent = HParam(0.8, minimum=0)
    """At update t, the second moment decays by `1 - t ** -exponent`."""
    optimizer_adafactor_clipping_threshold = HParam(1.0, minimum=0)
    """The greatest root mean square of a tensor's update. 0 is no limit."""
    optimizer_adafactor_factored = HParam(True)
    """Keeps a matrix's second moment as the means of its rows and columns."""
    optimizer_adafactor_multiply_by_parameter_scale = HParam(True)
    """Makes the rate relative to each tensor's size, so it wants about 0.01."""


class LearningRate(Group, effect="training", needs="learning_rate_schedule"):
    """The learning rate."""

    learning_rate_schedule = HParam("constant*linear_warmup")
    """A product of factors."""
    learning_rate_constant = HParam(1e-3, minimum=0)
    """The factor `constant`."""
    learning_rate = HParam(0.1, minimum=0)
    """Scales the factor `legacy`, and no other."""
    learning_rate_warmup_steps = HParam(100, minimum=0)
    """The length of the warm-up."""
    learning_rate_decay_steps = HParam(5000, minimum=1)
    """The length of `linear_decay` and `cosdecay`, and the period of `exp_decay`."""
    learning_rate_decay_rate = HParam(1.0, minimum=0)
    """What `exp_decay` multiplies the rate by in each period."""
    learning_rate_decay_staircase = HParam(False)
    """`exp_decay` acts only at the end of each period."""
    learning_rate_minimum = HParam(0.0, minimum=0)
    """The least rate."""


class Newbob(Group, effect="training", needs="learning_rate_control"):
    """Newbob.

    It lowers the rate when the dev set stops improving. Each evaluation ends an epoch.
    """

    learning_rate_control = HParam("constant", before="constant")
    """Or `newbob_relative`, `newbob_absolute` or `newbob_multi_epoch`."""
    newbob_metric = HParam("loss")
    """The metric that it watches."""
    newbob_threshold = HParam(-0.01)
    """The factor decays when the error's change is above this."""
    newbob_decay = HParam(0.5, minimum=0)
    """What the factor is multiplied by when it decays."""
    newbob_growth = HParam(1.0, minimum=0)
    """What the factor is multiplied by when it does not."""
    newbob_minimum = HParam(0.0, minimum=0)
    """The least factor. `learning_rate_minimum` bounds the rate itself."""
    newbob_window = HParam(5, minimum=1)
    """The epochs that `newbob_multi_epoch` averages over."""
    newbob_interval = HParam(0, minimum=0)
    """`newbob_multi_epoch` acts every so many epochs. 0 means the window."""
    newbob_hold_epochs = HParam(1, minimum=1)
    """The fewest epochs at each factor."""
    newbob_divide_by_old = HParam(False)
    """A relative change is over the old error, and not the new."""


def training_hparams() -> HParams:
    """Those that say how to train, and not what."""
    return HParams().include_built_in(
        Batches, Reading, Training, LoraHParams, Optimizers, LearningRate, Newbob
    )


@registry.register_hparams("basic_1")
def basic_params1() -> HParams:
    """What every model needs: batching, Adam, a schedule and embeddings."""
    return training_hparams().include_built_in(Sizes.hidden_size, Embeddings, EncoderHParams)


def batch_frames(hparams: HParams) -> HParams:
    """Batches of a minute of speech, with utterances of up to 36 seconds."""
    hparams.batch_size = 6000
    hparams.max_length = 3600
    hparams.min_length_bucket = 32
    hparams.length_bucket_step = 1.2
    hparams.batch_shuffle_size = 64
    return hparams
