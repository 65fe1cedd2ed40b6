import json

import pytest

from t2t import registry
from t2t.compat import flags as old_flags
from t2t.compat import hparams as old_hparams
from t2t.compat import hparams_sets
from t2t.search.options import DecodeOptions
from t2t.training.schedules import learning_rate
from tests.helpers import SIZES


def recorded(shared, name):
    return json.loads((shared / f"t2t1/{name}.json").read_text())


@pytest.mark.parametrize("name", ["datagen", "trainer", "decoder"])
def test_every_old_flag_is_ours_or_is_accepted_at_its_default(cli, shared, name):
    ours, table = cli(name, "--help").out, old_flags.BY_COMMAND[f"t2t-{name}"]
    for flag, facts in recorded(shared, "flags")[f"t2t-{name}"].items():
        assert (flag in table) != any(f"  --{flag}{end}" in ours for end in "=\n"), flag
        if flag in table:
            assert table[flag].allows(facts["default"]), flag
            assert (flag in old_flags.SWITCHES) == (facts["type"] == "bool"), flag


def test_the_old_defaults_of_decoding_are_ours(shared):
    defaults = recorded(shared, "flags")["decode_hparams"]
    text = ",".join(f"{name}={json.dumps(value)}" for name, value in defaults.items())
    found = DecodeOptions.create(old_flags.without_old_decode_hparams(text))
    assert found.values() == DecodeOptions.create().values()


@pytest.mark.parametrize("name", ["base_v1", "base_v2", "base_v3", "big_single_gpu", "tpu"])
def test_the_old_transformer_sets(shared, name):
    sets, hparams = recorded(shared, "hparams_sets"), getattr(hparams_sets, f"transformer_{name}")()
    for key, value in sets["sets"][f"transformer_{name}"].items():
        if key in hparams:
            assert hparams.values()[key] == old_hparams.in_our_terms(key, value), key
        else:
            assert old_hparams.KNOWN[key].allows(value), key
    for step, rate in sets["learning_rates"].get(f"transformer_{name}", {}).items():
        assert learning_rate(hparams, int(step), 10**6) == pytest.approx(rate, 1e-5)
    assert registry.hparams(f"transformer_{name}").values() == hparams.values()


def test_an_old_training_command(cli, toy):
    flags = *toy.flags[:2], "--dry_run", "--hparams_set=transformer_base_v1", f"--hparams={SIZES}"
    old = "--schedule=train", "--worker_replicas", "1", "--nouse_tpu", "--eval_throttle_seconds=60"
    done = cli("trainer", *flags, *old, "--hparams=symbol_modality_num_shards=1,num_heads=2")
    for name in "schedule", "worker_replicas", "use_tpu", "throttle_seconds", "num_shards":
        assert f"{name} has no effect" in done.err
    assert "hparams.num_heads = 2" in done.out
    for flag, message in (
        ("--use_tpu", "--use_tpu is True"),
        ("--worker_replicas=3", "t2t-launch"),
        ("--schedule=continuous_eval", "t2t-eval"),
        ("--hparams=proximity_bias=True", "proximity_bias is 'True'"),
        ("--hparams=learning_rate_decay_scheme=cosine", "only noam"),
        ("--use_tpus", "Unknown flag '--use_tpus'. See --help"),
    ):
        assert message in cli.fails("trainer", *flags, flag)


def test_an_old_decoding_command(cli, trained):
    run, lines = f"--output_dir={trained}", b"red blue\n"
    old = (
        "--problem=anything",
        "--model=transformer",
        "--hparams_set=transformer_base",
        "--data_dir=x",
    )
    settings = "--decode_hparams=beam_size=2,log_results=False,max_input_size=-1"
    done = cli(
        "decoder", run, *old, settings, f"--checkpoint_path={trained}/model.ckpt-200", stdin=lines
    )
    plain = cli(
        "decoder", run, "--decode_hparams=beam_size=2", "--checkpoint_path=200", stdin=lines
    )
    assert done.out == plain.out and "ckpt-200" in done.err and done.err.count("no effect") == 5
    assert "num_samples is '5'" in cli.fails("decoder", run, "--decode_hparams=num_samples=5")
    assert "temperature" in cli.fails("decoder", run, "--hparams=sampling_method=random")
    assert "--decode_shards" in cli.fails("decoder", run, "--decode_shards=2")
