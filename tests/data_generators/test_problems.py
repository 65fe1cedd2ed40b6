import gzip
import json

import pytest

import t2t
from t2t import registry
from tests.helpers import ROOT, TINY, metrics_of, read_records, user_dir

USER_PROBLEMS = """
import random

class Toy:
    vocab_type = "tokens"
    dataset_splits = [{"split": "train", "shards": 9}, {"split": "eval", "shards": 1}]

@registry.register_problem
class Counting(Toy, text_problems.Text2SelfProblem):
    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        for _ in range(500):
            yield {"targets": " ".join("abcdefgh"[random.randrange(6):]), "source": "made up"}

@registry.register_problem
class HasCat(Toy, text_problems.Text2ClassProblem):
    def class_labels(self, data_dir):
        return ["no cat", "cat"]

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        for index in range(500):
            words = random.choices(["cat", "dog", "cow", "hen"], k=3)
            label = int("cat" in words)
            label = label if index % 3 else self.class_labels("")[label]
            yield {"inputs": " ".join(words), "label": label}

@registry.register_problem
class WithFrames(Toy, text_problems.Text2TextProblem):
    third = {}

    @property
    def approx_vocab_size(self):
        return 50

    def features(self, training_samples):
        return {
            **super().features(training_samples),
            "frames": Feature([Dim("frame"), Dim("channel", 2)], "float32"),
            "speaker": Feature([]),
        }

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        for n in range(1, 21):
            sample = {"inputs": f"w{n}", "targets": "x", "frames": np.zeros([n, 2]), "speaker": n}
            yield {**sample, **(self.third if n == 3 else {})}

@registry.register_problem
@gin.configurable
class Decorated(Toy, text_problems.Text2SelfProblem):
    def __init__(self, word="default"):
        self.word = word

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        yield {"targets": self.word}
"""


@pytest.fixture(scope="module")
def usr(tmp_path_factory):
    return user_dir(tmp_path_factory.mktemp("problems"), USER_PROBLEMS)


def train(cli, folder, *flags):
    return cli("trainer", *flags, f"--hparams={TINY}", "--generate_data", f"--output_dir={folder}")


def test_a_language_model_learns_and_continues_prompts(cli, usr, tmp_path):
    err = train(cli, tmp_path, usr, "--problem=counting", "--train_steps=80").err
    assert "not features, and are not saved: source" in err
    assert [len(read_records(tmp_path / "data", split)) for split in ("train", "dev")] == [450, 50]
    model = t2t.load(tmp_path)
    prompts = ["c d e", "f", "a b c d e f g"]
    for options in {"beam_size": 1}, {"beam_size": 3}, {"batch_size": 1}:
        assert model.decode(prompts, **options) == [" f g h", " g h", " h"]
    good, bad = model.score(["e f g h", "h g f e"])
    assert good > bad + 5
    scored = cli("decoder", f"--output_dir={tmp_path}", "--score_file=-", stdin=b"e f g h\n")
    assert float(scored.out) == pytest.approx(good, abs=1e-4)
    assert "_rev needs" in cli.fails(
        "datagen", usr, "--problem=counting_rev", f"--data_dir={tmp_path}/data"
    )


def test_a_classifier_learns_and_prints_its_labels(cli, usr, tmp_path):
    train(cli, tmp_path, usr, "--problem=has_cat", "--train_steps=80")
    assert {x["targets"][0] for x in read_records(tmp_path / "data", "train")} == {0, 1}
    assert metrics_of(tmp_path, "eval")[-1]["accuracy"] == 1
    model = t2t.load(tmp_path)
    assert model.decode(["hen cat dog", "hen cow dog"]) == ["cat", "no cat"]
    [candidates] = model.n_best(["cow cow cow"], beam_size=4)
    assert [text for text, _ in candidates] == ["no cat", "cat"]
    assert sum(2.718282**score for _, score in candidates) == pytest.approx(1, abs=1e-4)


def test_rev_trains_on_the_same_shards_the_other_way(cli, toy, tmp_path):
    flags = "--problem=text2text_files_rev", "--train_steps=150", f"--output_dir={tmp_path}"
    cli("trainer", *toy.flags, *flags)
    assert t2t.load(tmp_path).decode(["grün", "weiß"]) == ["green", "white"]
    assert json.loads(cli("eval", f"--output_dir={tmp_path}").out)["bleu"] > 5


def test_added_features_are_written_and_trained_through(cli, usr, tmp_path):
    smaller = "--gin_param=WithFrames.approx_vocab_size=5"
    err = train(cli, tmp_path, usr, "--problem=with_frames", "--train_steps=1", smaller).err
    assert "vocabulary of 5" in err and "frames: extra, float32 [frame, channel=2]" in err
    for record in read_records(tmp_path / "data", "train"):
        assert record["frames"] == [0.0] * 2 * record["speaker"][0]


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ({"inputs": 7}, "'inputs' must be text"),
        ({"frames": [[1, 2, 3]]}, "frames must have shape [None, 2], but has [1, 3]"),
        ({"frames": [[1, 2], [3]]}, "not a rectangular array"),
        ({"frames": [[1, 1e99]]}, "too large for float32"),
        ({"speaker": 1.5}, "speaker must be int64"),
        ({"speaker": None}, "speaker must be int64"),
    ],
)
def test_each_sample_is_checked(cli, usr, tmp_path, third, message):
    flags = usr, "--problem=with_frames", f"--data_dir={tmp_path}"
    found = cli.fails("datagen", *flags, f"--gin_param=WithFrames.third={third}")
    assert message in found and "sample 3" in found


def test_a_problem_that_the_user_made_configurable(cli, usr, tmp_path):
    train(
        cli,
        tmp_path,
        usr,
        "--problem=decorated",
        "--train_steps=1",
        "--gin_param=Decorated.word='hi'",
    )
    assert json.loads((tmp_path / "vocab.targets.tokens.json").read_text()) == ["hi"]
    assert "Decorated.word = 'hi'" in (tmp_path / "config.gin").read_text()


def test_editing_a_problem_outdates_its_data_but_a_comment_does_not(cli, tmp_path):
    code = """
        @registry.register_problem
        class Edited(text_problems.Text2SelfProblem):
            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                yield {"targets": "before"}
        """
    flags = user_dir(tmp_path, code), "--problem=edited", f"--data_dir={tmp_path / 'data'}"
    cli("datagen", *flags)
    user_dir(tmp_path, code.replace('"}', '"}  # A comment.'))
    cli("datagen", *flags, "--describe")
    user_dir(tmp_path, code.replace("before", "after"))
    assert "the code of Edited has changed" in cli.fails("datagen", *flags, "--describe")


def test_g2p_keeps_first_pronunciations_and_splits_by_word():
    problem = registry.problem("g2p_cmudict")
    splits = [
        {x["inputs"]: x["targets"] for x in problem.generate_samples("", "", split)}
        for split in ("train", "eval", "test")
    ]
    first = {}
    with gzip.open(
        ROOT / "t2t/data_generators/corpora/cmudict/cmudict-en-us.dict.gz", "rt"
    ) as file:
        for word, *phonemes in map(str.split, file):
            first.setdefault(word.split("(")[0], " ".join(phonemes))
    assert [len(split) for split in splits] == [117_154, 2_531, 6_367]
    assert splits[0] | splits[1] | splits[2] == first and len(first) == sum(map(len, splits))


@pytest.mark.parametrize(("suffix", "tokenize"), [("", "auto"), ("_tok", "none")])
def test_multi30k(cli, shared, tmp_path, suffix, tokenize):
    name = f"translate_ende_multi30k{suffix}"
    cli("datagen", f"--problem={name}", f"--data_dir={tmp_path}", f"--tmp_dir={shared / 'data'}")
    manifest = json.loads((tmp_path / f"{name}.manifest.json").read_text())
    assert [split["examples"] for split in manifest["splits"].values()] == [29_000, 1_014, 1_000]
    assert manifest["bleu_tokenize"] == tokenize
    source = (ROOT / "t2t/data_generators/corpora/multi30k.py").read_text()
    assert [each["sha256"] in source for each in manifest["sources"]] == [True] * 6


def test_a_stream_that_changes_between_splits_is_refused(cli, tmp_path):
    code = """
        @registry.register_problem
        class Reshuffled(text_problems.Text2SelfProblem):
            _generator = np.random.default_rng(0)

            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                return ({"targets": str(n)} for n in self._generator.permutation(200))
        """
    flags = user_dir(tmp_path, code), "--problem=reshuffled", f"--data_dir={tmp_path / 'data'}"
    assert "its splits would overlap" in cli.fails("datagen", *flags)


def test_helpers_count_as_code_and_options_are_saved_as_given(cli, tmp_path):
    code = """
        def clean(text):
            return text.lower()

        @registry.register_problem
        class WithHelper(text_problems.Text2SelfProblem):
            def __init__(self, word):
                self.word = word + "!"

            def source_files(self, tmp_dir):
                return []

            def generate_samples(self, data_dir, tmp_dir, dataset_split):
                yield {"targets": clean(self.word)}
        """
    flags = user_dir(tmp_path, code), "--problem=with_helper", f"--data_dir={tmp_path / 'data'}"
    cli("datagen", *flags, "--gin_param=WithHelper.word='a'")
    assert "up to date" in cli("datagen", *flags).err
    user_dir(tmp_path, code.replace("lower", "casefold"))
    described = cli("datagen", *flags, "--describe")
    assert "Code beside WithHelper has changed" in described.err
    assert "option word = 'a'" in described.lines
    assert "the code beside it has changed" in cli("datagen", *flags).err
