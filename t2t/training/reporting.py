"""Progress on the terminal, `metrics.jsonl` and TensorBoard events."""

import collections
import contextlib
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
import tqdm

from t2t import logs, storage
from t2t.errors import UserError
from t2t.training import class_reports
from t2t.training.step import StepResult

_log = logging.getLogger(__name__)


class Reporter(contextlib.AbstractContextManager):
    """Shows a bar on a terminal. The plain lines then go only to `train.log`.

    A worker that is not the chief only logs.
    """

    def __init__(
        self, run_dir: Path, first_step: int, last_step: int, every: int, is_chief: bool = True
    ) -> None:
        self._is_chief = is_chief
        self._path = run_dir / "metrics.jsonl"
        self._events_dir = run_dir / "tensorboard"
        self._writers: dict[str, Any] = {}
        self._last_step, self._every = last_step, every
        if is_chief:
            self._forget_after(first_step)
        self._bar = logs.progress(
            total=last_step, initial=first_step, unit="step", dynamic_ncols=True, smoothing=0.02
        )
        self._counts: collections.Counter[str] = collections.Counter()
        self._window: list[StepResult] = []
        self._seconds = 0.0
        self._warned: set[str] = set()

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
        for writer in self._writers.values():
            with contextlib.suppress(tf.errors.OpError):
                writer.close()

    def _forget_after(self, step: int) -> None:
        """Drops what a killed run wrote after its last checkpoint, and any torn line."""
        kept = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
        storage.write_bytes(self._path, b"".join(kept))

    def count(self, counts: Mapping[str, int]) -> None:
        """The next line of metrics has their sums."""
        self._counts.update(counts)

    def step(
        self, step: int, result: StepResult, rate: float, seconds: float, is_last: bool
    ) -> None:
        """Each line of metrics covers the steps since the one before."""
        self._window.append(result)
        for reason in {k for k, count in result.skipped.items() if count} - self._warned:
            self._warned.add(reason)
            _log.warning(
                "Examples are skipped as %s. The metric skipped_%s counts them.", reason, reason
            )
        self._seconds += seconds
        is_due = is_last or (self._every and step % self._every == 0)
        self._bar.update()
        if not is_due and self._bar.disable:
            return
        tokens = sum(each.tokens for each in self._window)
        loss = sum(each.loss * each.tokens for each in self._window) / (tokens or 1)
        speed = tokens / self._seconds
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        if not is_due:
            return
        values = {
            "loss": loss,
            "learning_rate": rate,
            "tokens": round(tokens),
            "tokens_per_second": speed,
        }
        skipped = {
            f"skipped_{k}": sum(each.skipped[k] for each in self._window) for k in result.skipped
        }
        self._record(
            step, "train", values | {"gradient_norm": result.gradient_norm} | skipped | self._counts
        )
        self._counts.clear()
        left = tqdm.tqdm.format_interval(
            (self._last_step - step) * self._seconds / len(self._window)
        )
        _log.info(
            f"step {step}/{self._last_step}  loss {loss:.4f}  learning_rate {rate:.3g}  "
            f"{speed:,.0f} tokens/s  {left} left"
            + "".join(f"  {k} {n}" for k, n in skipped.items() if n),
            extra={"file_only": not self._bar.disable},
        )
        self._window, self._seconds = [], 0.0

    def evaluation(
        self, step: int, results: Mapping[str, Any], images: Mapping[str, tf.Tensor], started: float
    ) -> None:
        self._record(step, "eval", results, images)
        plain = {name: x for name, x in results.items() if not isinstance(x, dict)}
        shown = (f"{k} {v:.4f}" if isinstance(v, float) else f"{k} {v}" for k, v in plain.items())
        _log.info(
            "eval at step %d  %s  (%.1f s)", step, "  ".join(shown), time.monotonic() - started
        )
        class_reports.log(results, is_brief=step < self._last_step)
        if self._is_chief:
            class_reports.save(images, self._path.parent)

    def _record(
        self,
        step: int,
        split: str,
        values: Mapping[str, Any],
        images: Mapping[str, tf.Tensor] | None = None,
    ) -> None:
        if not self._is_chief:
            return
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "split": split, **values}) + "\n")
        try:
            if split not in self._writers:
                self._writers[split] = tf.summary.create_file_writer(str(self._events_dir / split))
            with self._writers[split].as_default(step):
                for name, value in values.items():
                    if isinstance(value, float):
                        tf.summary.scalar(name, value)
                for name, each in (images or {}).items():
                    tf.summary.image(name, each, max_outputs=len(each))
            self._writers[split].flush()
        except tf.errors.OpError as error:
            raise UserError(f"Cannot write to {self._events_dir}: {error.message}") from None
