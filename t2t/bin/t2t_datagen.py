"""Generates a problem's vocabularies and shards."""

import logging

from t2t import registry, runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError
from t2t.experiment import task_runners


def _add_flags(command: Command) -> None:
    command.add_settings(
        ["problem", "data_dir", "tmp_dir", "t2t_usr_dir", "warm_start_from", "pretrained"]
    )
    command.add("random_seed", 0, "Fixes the shuffle. Default: the data's own, or a fixed one.")
    command.add("describe", False, "Print features, counts and examples; generate only if missing.")
    command.add("num_concurrent_processes", 0, "Share the work among this many local processes.")
    command.add("num_tasks", 0, "The number of tasks, for --task_id or --beam.")
    command.add("task_id", 0, "Do this one task, from 0. The last to end writes the shards.")
    command.add("beam", False, "Run the tasks on Apache Beam.")
    command.add("beam_options", "", "Its pipeline options, such as '--direct_num_workers=4'.")
    command.add("adopt", False, "Check shards that Tensor2Tensor wrote, so that they can be used.")
    command.add("vocab_file", "", "Their vocabulary. Default: the problem's, or the only one.")
    command.add("target_vocab_file", "", "That of their targets, where those have their own.")


@entry_point("t2t-datagen", __doc__, _add_flags)
def main(flags: Command) -> None:
    is_one_task, uses_beam = flags.is_given("task_id"), flags.beam or bool(flags.beam_options)
    modes = is_one_task, uses_beam, flags.num_concurrent_processes, flags.describe, flags.adopt
    if sum(map(bool, modes)) > 1:
        raise UserError(
            "Pass only one of --task_id, --beam, --num_concurrent_processes, --describe, --adopt."
        )
    if (flags.vocab_file or flags.target_vocab_file) and not flags.adopt:
        raise UserError("--vocab_file is for --adopt. To generate, set the problem's vocab_file.")
    if bool(is_one_task or uses_beam) != bool(flags.num_tasks):
        raise UserError("--num_tasks goes with --task_id or --beam, and each of those needs it.")
    if is_one_task and flags.task_id >= flags.num_tasks:
        raise UserError(f"--task_id must be from 0 to {flags.num_tasks - 1}.")
    if uses_beam:
        task_runners.require_beam()
    runtime.start(worker_gpu=0)
    from t2t.data_generators.reading.corpus import Corpus
    from t2t.experiment import data_jobs, old_data
    from t2t.experiment.configuration import Configuration

    config = Configuration(flags.gin_file, flags.gin_param, flags.given_settings(), flags.adopt)
    seed = flags.random_seed if flags.is_given("random_seed") else None
    if flags.registry_help:
        print(registry.help_text())
        return
    config.warn_of_unused_bindings(only_problems=True)
    if flags.describe:
        print("\n".join(data_jobs.describe_data(config, seed)))
        return
    count = flags.num_tasks or flags.num_concurrent_processes
    writer = task_runners.PartWriter(
        flags.gin_file, flags.gin_param, flags.given_settings(), seed, count
    )

    def write_parts(indices: list[int]) -> None:
        if is_one_task:
            tasks.write_part(flags.task_id)
        elif uses_beam:
            task_runners.run_on_beam(writer, indices, flags.beam_options)
        else:
            task_runners.run_in_processes(writer, indices)

    corpus: Corpus | None
    if flags.adopt:
        corpus = old_data.adopt(config, flags.vocab_file, flags.target_vocab_file)
    elif count:
        tasks = data_jobs.tasks_of(config, seed, count)
        corpus = data_jobs.generate_in_tasks(config, tasks, write_parts)
    else:
        corpus = data_jobs.generate_data(config, seed)
    if corpus:
        logging.getLogger("t2t").info("\n".join(corpus.summary()))
