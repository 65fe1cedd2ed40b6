"""Stands in for `tensor2tensor.data_generators.generator_utils`."""

import contextlib
import gzip
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import storage
from t2t.compat.text_encoder import StrPath, SubwordTextEncoder
from t2t.data_generators import download, text_files
from t2t.errors import UserError, excerpt

__all__ = [
    *("generate_dataset_and_shuffle", "generate_files", "get_or_generate_txt_vocab"),
    *("get_or_generate_vocab", "get_or_generate_vocab_inner", "gunzip_file", "maybe_download"),
    *("shuffle_dataset", "to_example"),
]

_log = logging.getLogger(__name__)

_URL_STARTS = ("http://", "https://", "ftp://")


def maybe_download(directory: StrPath, filename: str, uri: str) -> str:
    """`uri` may be a local file. There is no checksum to check."""
    path = Path(directory, filename)
    if not path.exists():
        if not uri.startswith(_URL_STARTS) and not os.path.isfile(uri):
            raise UserError(f"There is no file {path}, and {uri!r} is neither a URL nor a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(path) as file:
            download.fetch(
                uri if uri.startswith(_URL_STARTS) else Path(uri).resolve().as_uri(), file, path
            )
    return str(path)


def gunzip_file(gz_path: StrPath, new_path: StrPath) -> None:
    if not os.path.exists(new_path):
        with gzip.open(gz_path) as source, storage.replacing(Path(new_path)) as file:
            shutil.copyfileobj(source, file)


def source_file(tmp_dir: StrPath, url: str, name: str) -> Path:
    """A file in `tmp_dir`, or else in the archive at `url`, which may itself be in `tmp_dir`."""
    if (path := Path(tmp_dir, name)).is_file():
        return path
    if not url:
        raise UserError(f"There is no file {path}, and no URL to get it from.")
    archive = os.path.basename(url.partition("?")[0])
    if not os.path.isfile(url) or archive == name:
        url = maybe_download(tmp_dir, archive, url)
    if path.is_file():
        return path
    if not (path := download.extract(url, Path(tmp_dir, f"{archive}.unpacked")) / name).is_file():
        raise UserError(f"Neither {tmp_dir} nor the archive {url} has a file {name}.")
    return path


def get_or_generate_vocab_inner(
    data_dir: StrPath | None,
    vocab_filename: str | None,
    vocab_size: int,
    generator: Iterable[str],
    max_subtoken_length: Any = None,
    reserved_tokens: Sequence[str] | None = None,
) -> SubwordTextEncoder:
    path = Path(data_dir, vocab_filename) if data_dir and vocab_filename else None
    if path and path.exists():
        _log.info("Using the vocabulary %s", path, extra={"once": True})
        return SubwordTextEncoder(path)
    encoder = SubwordTextEncoder.build_from_generator(generator, vocab_size, None, reserved_tokens)
    if path:
        _log.info("Built a new vocabulary, with SentencePiece, as %s", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        encoder.store_to_file(path)
    return encoder


def generate_lines_for_vocab(tmp_dir: StrPath, sources: Iterable[Any]) -> Iterator[str]:
    for url, names in sources:
        for name in names:
            yield from map(str.strip, text_files.read_lines(source_file(tmp_dir, url, name)))


def get_or_generate_vocab(
    data_dir: StrPath,
    tmp_dir: StrPath,
    vocab_filename: str,
    vocab_size: int,
    sources: Iterable[Any],
    file_byte_budget: Any = None,
    max_subtoken_length: Any = None,
) -> SubwordTextEncoder:
    """All of each file counts, since building takes the same memory at any size."""
    lines = generate_lines_for_vocab(tmp_dir, sources)
    return get_or_generate_vocab_inner(data_dir, vocab_filename, vocab_size, lines)


def get_or_generate_txt_vocab(
    data_dir: StrPath, vocab_filename: str, vocab_size: int, filepatterns: Iterable[str]
) -> SubwordTextEncoder:
    paths = (path for pattern in filepatterns for path in sorted(tf.io.gfile.glob(pattern)))
    lines = (line.strip() for path in paths for line in text_files.read_lines(path))
    return get_or_generate_vocab_inner(data_dir, vocab_filename, vocab_size, lines)


def to_example(dictionary: Mapping[str, Any]) -> tf.train.Example:
    example = tf.train.Example()
    for name, values in dictionary.items():
        field, array = example.features.feature[name], np.asarray(values)
        if array.dtype.kind in "biu":
            field.int64_list.value.extend(array.astype(np.int64).ravel())
        elif array.dtype.kind == "f":
            field.float_list.value.extend(array.ravel())
        elif array.dtype.kind in "SU":
            field.bytes_list.value.extend(map(tf.compat.as_bytes, array.ravel().tolist()))
        else:
            raise UserError(f"{name} must be a list of numbers or strings, not {excerpt(values)}.")
    return example


def generate_files(
    generator: Iterable[Mapping[str, Any] | None],
    output_filenames: Sequence[str],
    max_cases: int | None = None,
    cycle_every_n: int = 1,
) -> None:
    cases = itertools.islice((case for case in generator if case is not None), max_cases or None)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tf.io.TFRecordWriter(name)) for name in output_filenames]
        for index, case in enumerate(cases):
            writer = writers[index // cycle_every_n % len(writers)]
            writer.write(to_example(case).SerializeToString())


def shuffle_dataset(filenames: Sequence[str], extra_fn: Any = None) -> None:
    """t2t shuffles as it writes its own shards from these files, so none is shuffled here."""
    if extra_fn is not None:
        raise UserError("shuffle_dataset(extra_fn=...) is not supported.")


def generate_dataset_and_shuffle(
    train_gen: Iterable[Any],
    train_paths: Sequence[str],
    dev_gen: Iterable[Any],
    dev_paths: Sequence[str],
    shuffle: bool = True,
) -> None:
    generate_files(train_gen, train_paths)
    generate_files(dev_gen, dev_paths)
