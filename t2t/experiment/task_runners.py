"""Runs the tasks of one data generation: in local processes, or on Apache Beam."""

import dataclasses
import logging
import multiprocessing
import multiprocessing.connection
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from t2t import logs, runtime
from t2t.errors import UserError, import_extra

# Tasks in the threads of one process would share gin and the global random generators.
_ONE_AT_A_TIME = threading.Lock()


@dataclasses.dataclass(frozen=True)
class PartWriter:
    """Does one task in any process. It holds settings, since a Problem may not be importable."""

    gin_files: Sequence[str]
    gin_params: Sequence[str]
    flags: Mapping[str, Any]
    seed: int | None
    count: int

    def __call__(self, index: int) -> None:
        runtime.start(worker_gpu=0)
        from t2t.experiment import data_jobs
        from t2t.experiment.configuration import Configuration

        with _ONE_AT_A_TIME:
            config = Configuration(self.gin_files, self.gin_params, self.flags)
            data_jobs.tasks_of(config, self.seed, self.count).write_part(index)


def run_in_processes(writer: PartWriter, indices: Sequence[int]) -> None:
    """One process for each. The first to fail ends the rest."""
    context = multiprocessing.get_context("spawn")
    running = {}
    try:
        for index in indices:
            process = context.Process(target=_in_process, args=(writer, index), daemon=True)
            process.start()
            running[process.sentinel] = index, process
        while running:
            index, process = running.pop(multiprocessing.connection.wait(list(running))[0])  # type: ignore[arg-type]
            process.join()
            if process.exitcode:
                raise UserError(
                    f"Task {index} ended with status {process.exitcode}. The same command does "
                    "only the tasks that are left."
                )
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _in_process(writer: PartWriter, index: int) -> None:
    with logs.to_console(logging.ERROR):
        try:
            writer(index)
        except (UserError, OSError) as error:
            sys.exit(f"Task {index}: {error}")


def require_beam() -> Any:
    return import_extra("apache_beam", "beam")


def run_on_beam(writer: PartWriter, indices: Sequence[int], options: str) -> None:
    beam = require_beam()
    from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    try:
        parsed = PipelineOptions(shlex.split(options))
        # Beam's default local runner downloads a program, and this one does not.
        runner = None if parsed.view_as(StandardOptions).runner else FnApiRunner()
        pipeline = beam.Pipeline(runner, parsed)
    except ValueError as error:
        raise UserError(f"In --beam_options: {error}") from None
    with pipeline:
        pipeline | beam.Create(list(indices)) | beam.Map(writer)
