"""A directory for each habit of Tensor2Tensor's users. Each generates data and trains, unedited."""

import io
import json
import sys
import tarfile
import textwrap

import pytest
import tensorflow as tf

import t2t
from t2t import registry
from t2t.compat import registration
from t2t.data_generators.reading.corpus import Corpus
from tests import helpers
from tests.compat.old_files import ids_of, write_shard, write_subwords

PAIRS = helpers.toy_pairs(30)
HEADER = f"""\
from __future__ import absolute_import, print_function
import os
import six
import tensorflow as tf
from tensor2tensor.data_generators import generator_utils, problem, text_encoder, text_problems
from tensor2tensor.data_generators import librispeech, tokenizer, translate, translate_ende
from tensor2tensor.layers import common_attention, common_hparams, common_layers, modalities
from tensor2tensor.models import lstm, transformer
from tensor2tensor.utils import beam_search, expert_utils, metrics, registry, t2t_model
import tensor2tensor.data_generators.translate_enzh as translate_enzh
PAIRS = {PAIRS}
SPLITS = [{{"split": "train", "shards": 2}}, {{"split": problem.DatasetSplit.EVAL, "shards": 1}}]
"""
PLAIN = """
@registry.register_problem
class {name}(text_problems.Text2TextProblem):
    is_generate_per_split, dataset_splits = True, SPLITS
    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        for a, b in PAIRS:
            yield {{"inputs": a, "targets": b}}
"""


@pytest.fixture
def old(cli, tmp_path):
    class Old:
        data, tmp, folder = tmp_path / "data", tmp_path / "tmp", tmp_path / "old_usr"

        def write(self, code, problem, init="from . import parts", name="old_usr"):
            self.folder = tmp_path / name
            self.folder.mkdir(exist_ok=True)
            (self.folder / "parts.py").write_text(HEADER + textwrap.dedent(code))
            if init is not None:
                (self.folder / "__init__.py").write_text(init)
            self.problem = problem
            self.flags = f"--t2t_usr_dir={self.folder}", f"--problem={problem}"
            self.flags += f"--data_dir={self.data}", f"--tmp_dir={self.tmp}"

        def generate(self, *flags):
            self.said = cli("datagen", *self.flags, *flags).err

        def texts(self, split="train"):
            """What the shards hold, in order."""
            features = Corpus(self.data, self.problem).features
            sides = [name for name in ("inputs", "targets") if name in features]
            rows = helpers.read_records(self.data, split)
            return sorted(
                tuple(features[x].vocabulary.decode(row[x]) for x in sides) for row in rows
            )

        def train(self, *flags):
            run = f"--output_dir={tmp_path / 'run'}", "--train_steps=2", "--local_eval_frequency=0"
            done = cli("trainer", *self.flags, *run, *(flags or [f"--hparams={helpers.TINY}"]))
            assert helpers.saved_steps(tmp_path / "run") == [2]
            return done.err

    for folder in Old.data, Old.tmp:
        folder.mkdir()
    return Old()


def test_properties_hparam_sets_metrics_and_tensorflow_1(old, tmp_path):
    old.write(
        """
        tf.logging.set_verbosity(tf.logging.INFO)

        @registry.register_problem
        class PoetryLinesOld(text_problems.Text2TextProblem):
            @property
            def approx_vocab_size(self): return 2**9
            @property
            def is_generate_per_split(self): return False
            @property
            def dataset_splits(self): return SPLITS
            @property
            def max_samples_for_vocab(self): return 5
            @property
            def target_space_id(self): return problem.SpaceID.EN_TOK

            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                from tensor2tensor.data_generators.text_encoder import EOS
                path = os.path.join(tmp_dir, "pairs")
                with tf.gfile.Open(path, "w") as file:
                    file.write("".join("%s|%s\\n" % pair for pair in PAIRS))
                tf.logging.info("Reading %s", EOS)
                for line in tf.gfile.GFile(path):
                    a, b = line.strip().split("|")
                    yield {"inputs": a, "targets": b, "weight": [0.5], "note": "extra"}

            def example_reading_spec(self):
                fields, decoders = super(PoetryLinesOld, self).example_reading_spec()
                fields["targets"] = tf.VarLenFeature(tf.int64)
                fields["weight"] = tf.FixedLenFeature([1], tf.float32)
                return fields, decoders

            def eval_metrics(self):
                m = metrics.Metrics
                return [m.ACC, m.ACC_PER_SEQ, m.ACC_TOP5, m.APPROX_BLEU, m.NEG_LOG_PERPLEXITY]

        def _smaller():
            hparams = transformer.transformer_base_v2()
            hparams.num_hidden_layers, hparams.hidden_size, hparams.filter_size = 1, 16, 16
            return hparams

        @registry.register_hparams("poetry_old")
        def anything():
            hparams = _smaller()
            hparams.symbol_modality_num_shards = 1
            hparams.summarize_vars = True
            hparams.dropout *= 2
            hparams.set_hparam("num_heads", 2)
            hparams.add_hparam("mine", None)
            return hparams

        @registry.register_ranged_hparams
        def poetry_range(rhp): rhp.set_float("learning_rate", 0.05, 0.25)
        """,
        "poetry_lines_old",
    )
    old.generate()
    assert "Reading <EOS>" in old.said and "acc_top5" in old.said and "not saved: note" in old.said
    assert sorted(old.texts() + old.texts("dev")) == sorted(PAIRS)
    assert helpers.read_records(old.data, "dev")[0]["weight"] == [0.5]
    wanted = ["accuracy", "accuracy_per_sequence", "bleu", "log_perplexity"]
    assert Corpus(old.data, old.problem).manifest["metrics"] == wanted
    said = old.train("--hparams_set=poetry_old")
    assert said.count("num_shards has no effect") == said.count("vars has no effect") == 1
    assert json.loads((tmp_path / "run/hparams.json").read_text())["num_heads"] == 2
    assert len(t2t.load(tmp_path / "run").decode(["red"], max_length=2)) == 1
    assert "tensor2tensor" not in sys.modules and not hasattr(tf, "gfile")


def archive_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, lines in files.items():
            info, text = tarfile.TarInfo(name), "\n".join(lines).encode()
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text))
    return data.getvalue()


def test_source_data_files_from_anywhere_under_a_built_in_problem(old, server, tmp_path):
    def files(number):
        part = PAIRS[6 * number :][:6]
        return {f"{number}/{x}": [pair[i] for pair in part] for i, x in enumerate(("en", "de"))}

    (old.tmp / "0").mkdir()
    for name, lines in files(0).items():
        (old.tmp / name).write_text("\n".join(lines))
    (tmp_path / "local.tgz").write_bytes(archive_of(files(1)))
    (old.tmp / "there.tgz").write_bytes(archive_of(files(2)))
    sgm = {
        f"{k}.sgm": ["<doc>", *(f'<seg id="1">{x}</seg>' for x in v)] for k, v in files(4).items()
    }
    server.body = archive_of(files(3) | sgm)
    urls = "", str(tmp_path / "local.tgz"), f"{server.url}/there.tgz", f"{server.url}/new.tgz"
    old.write(
        f"""
        @registry.register_problem
        class TranslateMine(translate_ende.TranslateEndeWmt8k):
            dataset_splits = SPLITS
            def source_data_files(self, dataset_split):
                if dataset_split != problem.DatasetSplit.TRAIN:
                    return [["{urls[3]}", ("4/en.sgm", "4/de.sgm")]]
                return [[url, ("%d/en" % i, "%d/de" % i)] for i, url in enumerate({urls})]
        """,
        "translate_mine",
    )
    old.generate()
    assert (old.texts(), old.texts("dev")) == (sorted(PAIRS[:24]), sorted(PAIRS[24:]))
    assert (
        server.requests == ["/new.tgz"]
        and (old.data / "vocab.translate_mine.8192.subwords").exists()
    )
    old.train()


def test_two_vocabularies_with_compile_data(old):
    for index, name in enumerate(("a.en", "a.zh")):
        (old.tmp / name).write_text("\n".join(pair[index] for pair in PAIRS))
    old.write(
        """
        @registry.register_problem("two_sides")
        class TwoSides(translate_enzh.TranslateEnzhWmt32k):
            dataset_splits = SPLITS
            def generate_encoded_samples(self, data_dir, tmp_dir, dataset_split):
                source, target = [
                    generator_utils.get_or_generate_vocab(
                        data_dir, tmp_dir, name, 300, [["", [file]]], file_byte_budget=1e8)
                    for name, file in [
                        (self.source_vocab_name, "a.en"), (self.target_vocab_name, "a.zh")]
                ]
                path = translate.compile_data(tmp_dir, [["", ("a.en", "a.zh")]], "joined")
                samples = text_problems.text2text_txt_iterator(path + ".lang1", path + ".lang2")
                return text_problems.text2text_generate_encoded(samples, source, target)
        """,
        "two_sides",
    )
    old.generate()
    features = Corpus(old.data, old.problem).features
    assert features["inputs"].vocabulary.fingerprint != features["targets"].vocabulary.fingerprint
    assert old.texts() == sorted(PAIRS)
    old.train()


def test_tokens_and_an_lstm_with_no_init_file(old, server):
    server.body = "\n".join(["<pad>", "<EOS>", *helpers.COLOURS, "OOV"]).encode()
    old.write(
        f"""
        from helper_of_mine import SIZE

        @registry.register_problem()
        class OldTokens(text_problems.Text2TextProblem):
            vocab_type, vocab_filename = text_problems.VocabType.TOKEN, "words.txt"
            oov_token, dataset_splits, is_generate_per_split = "OOV", SPLITS, True

            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                path = generator_utils.maybe_download(tmp_dir, "words", "{server.url}/words")
                tf.gfile.Copy(path, os.path.join(data_dir, self.vocab_filename), overwrite=True)
                return [{{"inputs": "red mauve", "targets": "blue"}}]

        @registry.register_hparams
        def old_lstm():
            return lstm.lstm_attention().override_from_dict({{"hidden_size": SIZE}})
        """,
        "old_tokens",
        init=None,
    )
    (old.folder / "helper_of_mine.py").write_text("SIZE = 16")
    old.generate()
    assert helpers.read_records(old.data, "train") == [{"inputs": [2, 10, 1], "targets": [4, 1]}]
    old.train("--model=lstm_seq2seq_attention", "--hparams_set=old_lstm")


def test_a_language_model_of_characters_that_imports_itself_by_a_taken_name(old):
    old.write(
        """
        @registry.register_problem
        class Old_Verse(text_problems.Text2SelfProblem):
            vocab_type, dataset_splits = text_problems.VocabType.CHARACTER, SPLITS
            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                return [{"targets": u"aé"}] * 3
        """,
        "old__verse",
        init="import t2t.parts\nfrom t2t import parts\nassert parts is t2t.parts",
        name="t2t",
    )
    old.generate()
    assert helpers.read_records(old.data, "train")[0] == {"targets": [99, 197, 171, 1]}
    old.train()


def test_a_classifier_with_an_existing_vocabulary(old):
    write_subwords(old.data / "vocab.old_classes.64.subwords")
    old.write(
        """
        @registry.register_problem
        class OldClasses(text_problems.Text2ClassProblem):
            approx_vocab_size, num_classes, dataset_splits = 64, 2, SPLITS
            def class_labels(self, data_dir): return ["short", "long"]
            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                return [{"inputs": "red blue", "label": 1}] * 3
        """,
        "old_classes",
    )
    old.generate()
    assert helpers.read_records(old.data, "train")[0] == {
        "inputs": ids_of("red blue"),
        "targets": [1],
    }
    assert old.texts("dev") == [("red blue", "long")]
    old.train("--model=transformer_encoder", f"--hparams={helpers.TINY}")


def test_a_problem_that_writes_its_own_files(old):
    old.write(
        """
        @registry.register_problem
        class OldCopy(problem.Problem):
            def __init__(self, was_reversed=False, was_copy=False):
                super(OldCopy, self).__init__(was_reversed, was_copy)
                self.encoder = text_encoder.TokenTextEncoder(None, vocab_list=["x", "y"])

            def generate_data(self, data_dir, tmp_dir, task_id=-1):
                paths = self.training_filepaths(data_dir, 3, shuffled=False)
                paths += self.dev_filepaths(data_dir, 1, shuffled=False)
                ids = self.encoder.encode("y x") + [text_encoder.EOS_ID]
                generator_utils.generate_files([{"inputs": ids, "targets": [9, 1]}] * 8, paths)
                generator_utils.shuffle_dataset(paths)

            def feature_encoders(self, data_dir):
                return {"inputs": self.encoder, "targets": text_encoder.TextEncoder()}

            def hparams(self, defaults, unused_model_hparams):
                defaults.modality = dict.fromkeys(self._encoders, modalities.ModalityType.SYMBOL)
                defaults.vocab_size = {"inputs": self._encoders["inputs"].vocab_size, "targets": 12}
        """,
        "old_copy",
    )
    old.generate()
    assert (old.texts(), old.texts("dev")) == ([("y x", "7")] * 6, [("y x", "7")] * 2)
    old.train()


def test_a_problem_with_no_generator(cli, old):
    write_subwords(old.data / "vocab.elsewhere.64.subwords")
    examples = [{"inputs": ids_of(a), "targets": ids_of(b)} for a, b in PAIRS]
    write_shard(old.data / "elsewhere-train-00000-of-00001", examples)
    old.write(
        """
        @registry.register_problem
        class OnlyNames(text_problems.Text2TextProblem):
            approx_vocab_size = 64
            def dataset_filename(self): return "elsewhere"
        """,
        "only_names",
    )
    assert "--adopt --problem=only_names" in cli.fails("datagen", *old.flags)
    old.generate("--adopt")
    assert old.texts() == sorted(PAIRS)
    old.train()


def test_a_name_that_is_now_built_in_stays_the_users(old, monkeypatch):
    monkeypatch.setattr(registry.PROBLEMS, "_entries", registry.PROBLEMS.entries())
    old.write(PLAIN.format(name="TranslateEndeMulti30k"), "translate_ende_multi30k")
    old.generate()
    assert "is yours" in old.said and old.texts() == sorted(PAIRS)


def test_what_cannot_carry_over_loads_and_is_refused_when_chosen(cli, old):
    old.write(
        PLAIN.format(name="StillFine")
        + """
@registry.register_model
class OldNet(t2t_model.T2TModel):
    def body(self, features):
        with tf.variable_scope("net"):
            return common_layers.dense(features["inputs"], 8)

@registry.register_hparams
def other_model():
    hparams = transformer.transformer_tiny()
    hparams.proximity_bias = True

@registry.register_hparams
def other_loss():
    common_hparams.basic_params1().loss["targets"] = modalities.ctc_symbol_loss

@registry.register_problem
class OldSpeech(librispeech.Librispeech): pass

@registry.register_problem
class OldPreprocessing(StillFine):
    def preprocess_example(self, example, mode, hparams): return example

class Shouting(text_encoder.ByteTextEncoder):
    def encode(self, s): return super().encode(s.upper())

@registry.register_problem
class OldEncoder(StillFine):
    def feature_encoders(self, data_dir): return {"inputs": Shouting(), "targets": Shouting()}
""",
        "still_fine",
    )
    old.generate()
    for flag, message in (
        ("--model=old_net", "tf.variable_scope, and needs porting"),
        ("--hparams_set=other_model", "proximity_bias is True"),
        ("--hparams_set=other_loss", "The hparam loss"),
        ("--problem=old_speech", "nothing like tensor2tensor.data_generators.librispeech.Libri"),
        ("--problem=old_preprocessing", "defines preprocess_example"),
        ("--problem=old_encoder", "cannot hold the encoder Shouting"),
    ):
        assert message in cli.fails("trainer", *old.flags, flag, "--dry_run", "--generate_data")


SET = """
from tensor2tensor.layers import common_hparams
from tensor2tensor.utils import registry

@registry.register_hparams
def {}():
    hparams = common_hparams.basic_params1()
    hparams.num_hidden_layers -= {}
    return hparams
"""


@pytest.mark.parametrize("fewer", [1, 2])
def test_two_scripts_may_register_one_set_if_they_agree(cli, tmp_path, fewer):
    for script, count in ("decode_it", 1), ("train_it", fewer):
        (tmp_path / f"{script}.py").write_text(SET.format(f"twice_{fewer}", count))
    found = cli.attempt("trainer", f"--t2t_usr_dir={tmp_path}", "--registry_help")
    assert registry.hparams(f"twice_{fewer}").num_hidden_layers == 3 and found.status == fewer - 1
    assert all(f"/{x}_it.py:5)" in found.err for x in ("train", "decode")) == (fewer == 2)


def test_basic_params1_has_every_old_name(shared):
    old = json.loads((shared / "t2t1/hparams_sets.json").read_text())["sets"]["basic_params1"]
    ours = registration.basic_params1()
    assert [name for name in old if not hasattr(ours, name)] == []
