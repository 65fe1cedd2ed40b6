"""What `t2t-datagen --adopt` does: finds the shards, their problem and their vocabularies."""

import glob
import logging
from pathlib import Path

from t2t import registry
from t2t.data_generators.problem import Problem
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.text_problems import Text2SelfProblem, Text2TextProblem
from t2t.data_generators.writing import adoption
from t2t.errors import UserError
from t2t.experiment.configuration import Configuration
from t2t.experiment.data_jobs import data_dir_of

_log = logging.getLogger(__name__)


def adopt(config: Configuration, vocab_file: str, target_vocab_file: str) -> Corpus:
    data_dir, name = data_dir_of(config), config.problem_name
    if not data_dir.is_dir():
        raise UserError(f"--data_dir={data_dir} is not a directory.")
    given = {"vocab_file": vocab_file, "target_vocab_file": target_vocab_file}
    options = config.problem_options | {key: value for key, value in given.items() if value}
    kind, problem = registry.PROBLEMS.entries().get(name), None
    if kind and not options and not issubclass(kind, Text2TextProblem):
        problem = registry.problem(name)
    shards = adoption.find_shards(data_dir, problem._shard_prefix() if problem else name)
    if problem is None:
        if "vocab_file" not in options:
            options["vocab_file"] = _only_vocabulary(data_dir, name)
        problem = _text_problem(kind, name, options, "inputs" in adoption.stored_keys(shards))
    adoption.adopt(problem, problem._stored_features(data_dir), shards, data_dir)
    return Corpus(data_dir, name, config.reverse)


def _text_problem(kind: type | None, name: str, options: dict, has_inputs: bool) -> Problem:
    """The shards stand in for the files that a problem of users' own files would ask for."""
    is_usable = kind and issubclass(kind, Text2TextProblem) and kind.__init__ is object.__init__
    plain = Text2TextProblem if has_inputs else Text2SelfProblem
    return (kind if is_usable else plain).configured(name, options)  # type: ignore[union-attr]


def _only_vocabulary(data_dir: Path, name: str) -> str:
    for start in f"vocab.{glob.escape(name)}.", "":
        files = sorted(
            path
            for kind in ("subwords", "tokens")
            for path in data_dir.glob(f"{start}*{kind}*")
            if "t2t1" not in path.name and path.suffix != ".json"  # Those are our own copies.
        )
        if len(files) == 1:
            _log.info("Using the vocabulary %s", files[0])
            return str(files[0])
        if files:
            break
    found = f"several: {', '.join(path.name for path in files[:12])}" if files else "none"
    raise UserError(
        f"Pass --vocab_file, and --target_vocab_file if targets have their own. {data_dir} has "
        f"{found}. For the old character vocabulary, pass --vocab_file=bytes."
    )
