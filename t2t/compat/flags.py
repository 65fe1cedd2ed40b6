"""The flags and decode hparams of Tensor2Tensor 1.x that our commands do not have."""

from t2t.compat.settings import OldSetting, fixed, ignored, off
from t2t.hparams import split_assignments

_SWITCHES = """alsologtostderr autotune_maximize cloud_mlengine dbgprofile decode_in_memory
    disable_ffmpeg disable_grappler_optimizations enable_graph_rewriter
    eval_early_stopping_metric_minimize eval_run_autoregressive eval_use_test_set
    export_saved_model generate_data gpu_automatic_mixed_precision keep_timestamp
    log_device_placement logtostderr only_list optionally_use_dist_strat profile
    registry_help sync tfdbg use_guarantee_const_getter use_tpu use_tpu_estimator
    wiki_revision_introduce_errors xla_compile"""
SWITCHES = frozenset(_SWITCHES.split())  # These take no value.

_EVERYWHERE = ignored("logtostderr alsologtostderr", "Logs go to standard error.") | ignored(
    """disable_ffmpeg parsing_path timit_paths wiki_revision_data_prefix
    wiki_revision_introduce_errors wiki_revision_max_equal_to_diff_ratio
    wiki_revision_max_examples_per_shard wiki_revision_max_page_size_exp
    wiki_revision_num_dev_shards wiki_revision_num_train_shards
    wiki_revision_percent_identical_examples wiki_revision_revision_skip_factor
    wiki_revision_vocab_file"""
)

_DATAGEN = {
    **_EVERYWHERE,
    **ignored("env_problem_batch_size env_problem_max_env_steps"),
    **off("exclude_problems", "--problem names one problem."),
    **off("max_cases", "End generate_samples early instead."),
    **off("num_shards", "Set the problem's dataset_splits."),
    **off("only_list", "--registry_help lists the problems."),
    **fixed({"task_id_start": -1, "task_id_end": -1}, "Use --task_id with --num_tasks."),
}

_WITH_A_MODEL = {
    **_EVERYWHERE,
    **ignored(
        """autotune_max_trials autotune_maximize autotune_objective autotune_parallel_trials
        cloud_mlengine_master_type cloud_tpu_name enable_graph_rewriter eval_timeout_mins
        export_saved_model_api_version iterations_per_loop job-dir log_device_placement
        optionally_use_dist_strat ps_job std_server_protocol sync tpu_infeed_sleep_secs
        tpu_job_name tpu_num_shards use_guarantee_const_getter use_tpu_estimator worker_job
        worker_gpu_memory_fraction xla_jit_level"""
    ),
    **ignored("eval_throttle_seconds", "--local_eval_frequency sets when to evaluate."),
    **ignored("eval_run_autoregressive", "bleu, wer and cer always come from real decoding."),
    **ignored("gpu_automatic_mixed_precision", "The hparam precision chooses bfloat16."),
    **ignored("gpu_order", "CUDA_VISIBLE_DEVICES orders the GPUs."),
    **ignored("inter_op_parallelism_threads", "Set TF_NUM_INTEROP_THREADS."),
    **ignored("intra_op_parallelism_threads", "Set TF_NUM_INTRAOP_THREADS."),
    **off("cloud_mlengine hparams_range tfdbg use_tpu"),
    **off("dbgprofile", "t2t-trainer --profile traces some steps."),
    **off("decode_reference", "t2t-bleu compares a file with its reference."),
    **off("export_saved_model", "Run t2t-exporter."),
    **off("master ps_gpu ps_replicas worker_id", "t2t-launch or TF_CONFIG starts workers."),
    **fixed({"worker_replicas": 1}, "t2t-launch or TF_CONFIG starts workers."),
}

_TRAINER = {
    **_WITH_A_MODEL,
    **off("decode_from_file decode_to_file", "Run t2t-decoder."),
    **off("eval_use_test_set", "Run t2t-eval --eval_use_test_set."),
    **fixed({"keep_checkpoint_every_n_hours": 10000}, "--keep_checkpoint_max=0 keeps them all."),
    **fixed(
        {"schedule": ("continuous_train_and_eval", "train_and_evaluate", "train")},
        "Run t2t-eval to evaluate, and t2t-decoder to decode.",
    ),
}

_WITH_A_RUN = {
    **_WITH_A_MODEL,
    **ignored("data_dir hparams hparams_set model problem", "The run directory says it."),
    **ignored(
        """decode_in_memory disable_grappler_optimizations eval_early_stopping_metric
        eval_early_stopping_metric_delta eval_early_stopping_metric_minimize
        eval_early_stopping_steps eval_steps eval_use_test_set generate_data keep_checkpoint_max
        keep_checkpoint_every_n_hours local_eval_frequency log_step_count_steps
        save_checkpoints_secs schedule tmp_dir train_steps warm_start_from xla_compile"""
    ),
    **ignored("random_seed", "The decode hparam seed fixes sampling."),
    **off("keep_timestamp profile"),
    **off("registry_help", "Give it to t2t-trainer."),
    **fixed({"decode_shards": 1}, "Split the input file instead."),
}

BY_COMMAND: dict[str, dict[str, OldSetting]] = {
    "t2t-datagen": _DATAGEN,
    "t2t-trainer": _TRAINER,
    "t2t-decoder": _WITH_A_RUN,
    "t2t-exporter": _WITH_A_RUN | ignored("worker_gpu"),
}

_DECODE_HPARAMS = {
    **ignored(
        """border_percent decode_in_memory decode_timeout_mins frames_per_second log_results
        max_display_decodes max_display_outputs mlperf_decode_step mlperf_success mlperf_threshold
        summaries_log_dir vgg_ckpt_path"""
    ),
    **off(
        """block_size eos_penalty export_extra_infer_outputs guess_and_check_top_k identity_output
        insertion_parallel shard_google_format shard_id shards_start_offset skip_eos_postprocess"""
    ),
    **off("decode_reference", "t2t-bleu compares a file with its reference."),
    **off("decode_to_file", "Pass the flag --decode_to_file."),
    **off("display_decoded_images save_images", "--picture_dir saves images."),
    **off("force_decode_length min_length_ratio", "The decode hparam min_length is in tokens."),
    **fixed({"delimiter": ("\n", "\\n"), "guess_and_check_epsilon": -1}),
    **fixed({"multiproblem_task_id": -1, "num_decodes": 1, "num_samples": -1, "shards": 1}),
}


def without_old_decode_hparams(text: str) -> str:
    kept = []
    for name, value in split_assignments(text):
        if name in _DECODE_HPARAMS:
            _DECODE_HPARAMS[name].check(f"The decode hparam {name}", value)
        elif (name, value) != ("max_input_size", "-1"):  # That was the default.
            kept.append(f"{name}={value}")
    return ",".join(kept)
