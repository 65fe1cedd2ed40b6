"""The step and the search under XLA: their results, memory, compilations and waits."""

import os
import re
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import t2t
from t2t import graph_cache
from t2t.backend import compiled
from t2t.dims import Dim
from t2t.distribute import devices, replicas
from t2t.distribute.workers import Workers
from t2t.layers.dropout import dropout
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.ops import compiling, toolchain
from t2t.search.options import DecodeOptions
from t2t.training import step
from t2t.training.step import TrainStep
from tests import helpers
from tests.helpers import NO_DROPOUT, batch_of, make_model, metrics_of, random_rows

INPUTS, TARGETS = random_rows([3, 9, 1, 5], seed=1), random_rows([7, 2, 4, 1], seed=2)
QUIET = "--local_eval_frequency=0"


def updated(overrides, xla, **options):
    model = make_model(f"optimizer=momentum,{overrides}", **{"noise": 0, **options})
    loss = TrainStep(model, xla=xla)([batch_of(model, INPUTS, TARGETS)], 1, 0.1).loss
    return {"loss": loss} | {path: each.read() for path, each in model.parameters.items()}


def assert_close(found, expected, tolerance=2e-5):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=tolerance, err_msg=name)


def test_attention_and_the_loss_in_blocks_give_the_plain_update(monkeypatch):
    monkeypatch.setattr(compiled, "BLOCK", 300)  # Two or three queries, or 25 tokens.
    overrides = (
        f"{NO_DROPOUT},self_attention_type=bucketed,num_position_buckets=4,max_relative_position=3,"
        "num_kv_heads=2,attention_window=4,logits_bias=true,recompute_activations=true"
    )
    assert_close(updated(overrides, True), updated(overrides, False))


@pytest.mark.skipif(not toolchain.find_cxx(), reason="needs a C++ compiler")
def test_dropout_has_the_masks_of_the_kernels_in_any_blocks(monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    monkeypatch.setattr(compiled, "BLOCK", 300)
    found = updated("attention_dropout=0.3", True)
    assert_close(found, updated("attention_dropout=0.3", False))
    assert abs(found["loss"] - updated("attention_dropout=0", False)["loss"]) > 1e-3


def test_no_tensor_of_a_long_step_holds_all_the_scores_or_logits():
    model = make_model("precision=bfloat16", vocab_size=2048)
    update, batch = TrainStep(model), batch_of(model, *[random_rows([2048] * 32, 2048)] * 2)
    update.xla = True
    function = tf.function(
        lambda *x: compiling.call(update.whole_step, x), jit_compile=True, autograph=False
    )
    text = function.experimental_get_compiler_ir(batch, tf.constant(1), tf.constant(0.1))("hlo")
    sizes = {np.prod([int(n) for n in x.split(",")]) for x in re.findall(r"\[([\d,]+)\]\{", text)}
    assert compiled.BLOCK // 2 < max(sizes) <= 1.1 * compiled.BLOCK < 32 * 2048 * 2048
    assert len(text) < 3e6  # So it holds no mask as a constant either.


def test_a_table_s_gradient_has_the_same_bits_in_any_order():
    generator, table = np.random.default_rng(0), tf.zeros([5, 3])
    ids = generator.integers(0, 4, 4000)
    upstream = (generator.normal(size=[4000, 3]) * 10.0 ** -ids[:, None]).astype("f")

    def gradient(order, upstream=upstream):
        with tf.GradientTape() as tape:
            tape.watch(table)
            rows = compiled.OnGpu().rows(table, ids[order])
        return tape.gradient(rows, table, tf.constant(upstream[order])).numpy()

    found, order = gradient(np.arange(4000)), generator.permutation(4000)
    np.testing.assert_array_equal(gradient(order), found)
    exact = [upstream[ids == row].sum(0, np.float64) for row in range(5)]
    np.testing.assert_allclose(found, exact, rtol=1e-6)
    assert np.isnan(
        gradient(order, np.where(ids[:, None] == 2, np.float32("nan"), upstream))[2]
    ).all()
    assert not gradient(order, 0 * upstream).any()


def test_replicas_sum_in_buckets_between_three_compiled_parts(monkeypatch):
    monkeypatch.setattr(step, "BUCKET", 5000)
    sizes, compiles = [], []
    called, total = compiling._called, replicas.Replicas.total
    monkeypatch.setattr(compiling, "_called", lambda *x: compiles.append(x[0].kind) or called(*x))

    def counted(self, x):
        sizes.extend([] if compiling.can_leave_xla() else [x.shape.num_elements()])
        return total(self, x)

    monkeypatch.setattr(replicas.Replicas, "total", counted)
    two = devices.start(Workers(), None, devices.choose(2, 4, False))
    found = updated(NO_DROPOUT, True, placement=two)
    assert_close(found, updated(NO_DROPOUT, False))
    weights = sum(np.size(x) for x in found.values())  # The loss is summed with them.
    assert compiles == [compiling._COMPILED] * 6 and sum(sizes) == 2 * (weights + 1)
    assert len(sizes) == 2 * (2 + weights // 5000) and max(sizes) < 7000


def test_sampling_in_a_step_is_compiled_too():
    """With one token far ahead, both generators draw the same samples."""
    found = []
    for xla in False, True:
        model = make_model(f"{NO_DROPOUT},training_objective=ocd,logits_bias=true")
        model.head.biases[0].assign(30.0 * np.eye(12, dtype="f")[5])
        found.append(TrainStep(model, xla=xla)([batch_of(model, INPUTS, TARGETS)], 1, 0.1)[:3])
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.parametrize(
    ("inputs", "given"),
    [
        (True, "temperature=1.5,top_p=0.9,beam_size=2,return_beams=true,seed=3,first_id=4"),
        (
            True,
            "beam_size=2,length_penalty=1,no_repeat_ngram_size=2,banned_ids=[3 4],force_end=true",
        ),
        (False, "beam_size=1,repetition_penalty=1.5,precision=int8"),
    ],
)
def test_each_search_and_rule_gives_the_plain_outputs(inputs, given, monkeypatch):
    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    decoding = Decoding(make_model(inputs=inputs))
    examples = [{"inputs": x} if inputs else {"targets": x[:-1]} for x in INPUTS]
    found, plain = (
        decoding.decode(
            examples, DecodeOptions.create(given, "min_length=6,max_length=9", x), range(4)
        )
        for x in ("xla_compile=true", "")
    )
    assert [[x.ids for x in row] for row in found] == [[x.ids for x in row] for row in plain]
    *others, worst = sorted(abs(x[0].score - y[0].score) for x, y in zip(found, plain, strict=True))
    # In int8, a last bit can tip a value to the next whole number, in about one row of a hundred.
    # Not rounding at all would move every score by about 0.02.
    assert max(others) < 1e-4 and worst < (0.01 if "int8" in given else 1e-4)


def test_the_search_writes_its_cache_in_place(monkeypatch):
    names, called = [], compiling._Namer.__call__
    monkeypatch.setattr(
        compiling._Namer, "__call__", lambda *x: names.append(called(*x)) or names[-1]
    )
    Decoding(make_model("num_hidden_layers=2")).prepare(DecodeOptions.create("xla_compile=true"))
    types = [node.op for name in names for node in context.get_function_def(name).node_def]
    assert types.count("XlaDynamicUpdateSlice") == 4 and "Where" not in types


def test_the_host_waits_only_to_log_and_to_save(cli, toy, tmp_path, monkeypatch):
    waits, numpy = [], type(tf.constant(0))._numpy_internal
    start, results = TrainStep.start, TrainStep.results

    def started(self, *given):
        with monkeypatch.context() as patch:  # Every way to a tensor's value leads through this.
            patch.setattr(type(tf.constant(0)), "_numpy", lambda x: waits.append(0) or numpy(x))
            return start(self, *given)

    monkeypatch.setattr(TrainStep, "start", started)
    monkeypatch.setattr(TrainStep, "results", lambda *x: waits.append(len(x[1])) or results(*x))
    accumulates = "--hparams=optimizer_multistep_accumulate_steps=2"
    flags = *toy.flags, accumulates, QUIET, "--xla_compile", "--save_checkpoints_steps=70"
    cli("trainer", *flags, f"--output_dir={tmp_path}/run", "--train_steps=110")
    assert waits == [50, 20, 30, 10]
    assert [line["step"] for line in metrics_of(tmp_path / "run", "train")] == [100, 110]

    rates = iter([0.01] * 5 + [np.inf] * 99)  # The trainer tries one before it starts.
    monkeypatch.setattr("t2t.training.schedules.learning_rate", lambda *_: next(rates))
    message = cli.fails("trainer", *flags, f"--output_dir={tmp_path}/run", "--train_steps=200")
    assert "loss is NaN or infinite at step 116" in message and "ckpt-110.npz" in message
    assert helpers.saved_steps(tmp_path / "run") == [70, 110]


def test_each_shape_is_compiled_once_and_a_resumed_run_compiles_nothing(toy, tmp_path):
    cache, dumps = tmp_path / "the cache", tmp_path / "dumps"
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={dumps} --xla_dump_hlo_as_text"
    environment = os.environ | {"T2T_GRAPH_CACHE": str(cache), "XLA_FLAGS": flags}

    def train(steps):
        """The message, and the programs that XLA has optimised."""
        sizes = "--hparams=min_length_bucket=4,length_bucket_step=2", f"--train_steps={steps}"
        given = *toy.flags, *sizes, QUIET, "--xla_compile", f"--output_dir={tmp_path}/run"
        done = subprocess.run(
            helpers.command("trainer", *given), env=environment, capture_output=True, text=True
        )
        found = [path.unlink() for path in dumps.glob("*t2t_*after_optimizations.txt")]
        return done.stderr.splitlines()[-1], len(found)

    assert train(20)[1] == len(list(cache.glob("*/*.pb"))) == 2
    message, count = train(40)
    assert message.startswith("Done.") and count == 0


def test_a_damaged_cache_is_emptied_and_a_large_one_trimmed(tmp_path, monkeypatch):
    monkeypatch.setenv("T2T_GRAPH_CACHE", str(tmp_path))
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_min_cluster_size=5")
    monkeypatch.setattr(graph_cache, "MOST_BYTES", 25)
    folders = set()
    for processor in "one", "another", "another":
        graph_cache.turn_on(processor)
        [folder] = re.findall(
            "^--tf_xla_min_cluster_size=5 [^ ]*='(.*)'$", os.environ["TF_XLA_FLAGS"]
        )
        folders.add(folder)
    assert len(folders) == 2
    for age in range(3):
        (path := tmp_path / folder / f"{age}.pb").write_bytes(bytes(10))
        os.utime(path, (100 - age, 100 - age))
    graph_cache.turn_on("one")
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["0.pb", "1.pb"]
    with pytest.raises(t2t.UserError, match="was damaged"), graph_cache.mended():
        tf.io.decode_compressed(b"cut short", "ZLIB")
    assert not list(tmp_path.glob("*/*"))


def test_lines_of_many_lengths_are_decoded_in_few_shapes(trained, monkeypatch):
    shapes, flatten = set(), tf.nest.flatten
    model, texts = t2t.load(trained), [" ".join(["red", "blue"] * n) for n in range(1, 16)]
    expected = model.decode(texts, max_length=20)

    def noted(nest, *rest, **options):
        found = flatten(nest, *rest, **options)
        if found and isinstance(found[-1], np.int32):
            shapes.add((found[-1], *(np.shape(each) for each in found)))
        return found

    monkeypatch.setattr(tf.nest, "flatten", noted)
    assert model.decode(texts, max_length=20, batch_size=6, xla_compile=True) == expected
    assert len(shapes) == 1


def test_compiled_replicas_draw_masks_of_their_own_and_keep_their_weights_alike():
    two = devices.start(Workers(), None, devices.choose(2, 4, False))
    weights = two.parameter("weights", [Dim("width", 64)], lambda: np.zeros(64, "f"), True).variable

    def step(x):
        kept = dropout(x, 0.5, Context(training=True, placement=two))[0]
        weights.assign_add(two.total(kept), read_value=False)
        return kept

    first = two.compile(step, [tf.TensorSpec([None, 64])], xla=True)(tf.ones([2, 64]))
    np.testing.assert_array_equal(*weights.values)
    assert set((weights.values[1] - first).numpy()) == {0, 2} and 2 in weights.numpy()
