"""How long to train, and how often to report, evaluate and save. This imports no TensorFlow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from t2t import runtime
from t2t.errors import UserError


def setting(default: Any, help: str, kind: type | None = None) -> Any:
    """A field that is both a gin parameter and a flag. Numbers must not be negative."""
    return dataclasses.field(
        default=default, metadata={"help": help, "kind": kind or type(default)}
    )


@dataclasses.dataclass(frozen=True)
class TrainerOptions:
    train_steps: int = setting(
        250_000, "The step to train up to, counting earlier runs. With --pretrained: 3 epochs."
    )
    random_seed: int = setting(0, "Fixes the initial weights, the data order and dropout.")
    xla_compile: bool | None = setting(None, "Compile the step. Default: only on a GPU.", bool)
    log_step_count_steps: int = setting(100, "Steps between lines of training metrics.")
    local_eval_frequency: int = setting(1000, "Steps between evaluations. 0 turns them off.")
    eval_steps: int = setting(0, "The most batches in an evaluation. 0 means all.")
    decode_hparams: str = setting("", "How evaluation decodes, such as beam_size=1.")
    eval_metrics: str = setting("", "More metrics to report, such as chrf,ter.")
    eval_early_stopping_metric: str = setting("loss", "Picks the best checkpoint, and stops early.")
    eval_early_stopping_metric_minimize: bool | None = setting(
        None, "Whether lower is better. Default: as the metric's name implies.", bool
    )
    eval_early_stopping_metric_delta: float = setting(0.0, "The least gain that counts as one.")
    eval_early_stopping_steps: int = setting(0, "Stop after this many steps with no gain.")
    save_checkpoints_steps: int = setting(1000, "Steps between checkpoints. Evaluations save too.")
    save_checkpoints_secs: int = setting(0, "Also save this often, in seconds.")
    keep_checkpoint_max: int = setting(20, "Checkpoints kept besides the best. 0 keeps all.")
    warm_start_from: str = setting("", "A run or checkpoint that a new run starts from, as it is.")
    warm_start_mode: str = setting("auto", "What it copies: auto, exact, matching, overlap, none.")
    worker_gpu: int | None = setting(
        None, "The GPUs of this process. 0 keeps to the CPU. Default: one, if there is one.", int
    )
    logical_cpus: int = setting(0, "Make this many devices on the CPU, and train on those.")
    worker_timeout_secs: int = setting(120, "End the job if a worker is missing or silent so long.")
    watchdog_secs: int = setting(0, "End the process if a step takes this long. 0 never does.")
    hooks: Sequence[Any] = ()

    def compiles(self, has_mesh: bool) -> bool:
        """Whether XLA is wanted, once the devices are chosen."""
        if self.xla_compile and has_mesh:
            raise UserError("--xla_compile is for one device or replicas, and this run has a mesh.")
        return runtime.has_gpu() and not has_mesh if self.xla_compile is None else self.xla_compile
