"""What generated data was made from, and whether that has changed since."""

import ast
import contextlib
import hashlib
import inspect
import itertools
import logging
import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from t2t import registry, storage
from t2t.data_generators import problem as problems
from t2t.data_generators.mixtures import Mixture, parts_in
from t2t.data_generators.problem import Problem, given_options, option_files
from t2t.data_generators.reading.corpus import Corpus
from t2t.errors import UserError

_log = logging.getLogger(__name__)

_MOST_HASHED = 1000


def provenance(problem: Problem, tmp_dir: Path, seed: int) -> dict[str, Any]:
    """The part of a manifest that says what went in. It fetches the problem's sources."""
    paths = problem.source_files(str(tmp_dir))
    if paths is not None:
        paths = list(dict.fromkeys(map(str, [*paths, *option_files(problem)])))
    classes = _user_classes(type(problem).__mro__[1], problem._given)
    return {
        "options": problems.option_values(problem),
        "given_options": given_options(problem),
        "seed": seed,
        "code": _hash_of_sources(classes),
        "modules": _modules_hash(classes),
        "sources": None if paths is None else [_source(Path(path)) for path in paths],
        **_media(problem),
    }


def _media(problem: Problem) -> dict[str, Any]:
    """Checksums of the media files' sizes and of their times. Empty if none of them is there."""
    sizes, times, count = hashlib.sha256(), hashlib.sha256(), 0
    for path in problem._media_files():
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            sizes.update(ascii((path, status.st_size)).encode())
            times.update(ascii(status.st_ctime_ns).encode())
            count += 1
    return {"media": {"sizes": sizes.hexdigest(), "times": times.hexdigest()}} if count else {}


def media_contents(problem: Problem) -> dict[str, str]:
    """A checksum that reads every media file. It is compared only if their times have changed."""
    digest, count = hashlib.sha256(), 0
    for path in dict.fromkeys(problem._media_files()):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path):
                digest.update(storage.sha256(Path(path)).encode())
                count += 1
    return {"media_contents": digest.hexdigest()} if count else {}


def _source(path: Path) -> dict[str, Any]:
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"The source {path} {state}.")
    return {"path": str(path.absolute()), **_stamp(path), "sha256": storage.sha256(path)}


def reads_unlisted_files(problem: Problem, current: dict[str, Any]) -> bool:
    return current["sources"] is None and bool(
        _user_classes(type(problem).__mro__[1], problem._given)
    )


def opened_sources(paths: Iterable[str]) -> list[dict[str, Any]]:
    """Past the first few files, which may be a million recordings, a size stands for a hash."""
    files = sorted(Path(path) for path in paths if os.path.isfile(path))
    listed = [{"path": str(path), **_stamp(path)} for path in files[_MOST_HASHED:]]
    return [*map(_source, files[:_MOST_HASHED]), *listed]


def _stamp(path: Path) -> dict[str, int]:
    status = path.stat()
    # Unlike the modification time, no program can set the change time back.
    return {"bytes": status.st_size, "changed_ns": status.st_ctime_ns}


def _user_classes(problem_class: type, options: Mapping[str, Any] | None = None) -> list[type]:
    """With the options of a mixture, those of its parts too."""
    if options and issubclass(problem_class, Mixture):
        kinds = problem_class, *(kind for kind, _ in parts_in(options).values())
        return [each for kind in kinds for each in _user_classes(kind)]
    if adapted := getattr(problem_class, "_adapted", None):
        return [c for c in adapted.__mro__[:-1] if not registry.is_built_in(c)]
    return [
        c for c in problem_class.__mro__ if issubclass(c, Problem) and not registry.is_built_in(c)
    ]


def _hash_of_sources(objects: Iterable[Any]) -> str:
    """Comments and layout do not count."""
    digest = hashlib.sha256()
    for each in objects:
        try:
            digest.update(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))).encode())
        except (OSError, TypeError, SyntaxError):
            continue  # It was typed at a prompt, or is an empty file.
    return digest.hexdigest()


def _modules_hash(classes: Iterable[type]) -> str:
    """Covers the user's whole package, where the classes' helpers may be."""
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    names = sorted(name for name in sys.modules if name.partition(".")[0] in packages)
    return _hash_of_sources(sys.modules[name] for name in names)


def reason_to_regenerate(corpus: Corpus, current: dict[str, Any]) -> str | None:
    """None only where the shards are known to be what generating them again would give."""
    saved = corpus.manifest
    if current["sources"] is None:
        return "the problem does not list its source_files"
    # A release that changes the default of an option leaves data fresh.
    own = [vars(each) for each in _user_classes(registry.PROBLEMS[corpus.problem])]
    given = {*saved["given_options"], *current["given_options"], *itertools.chain(*own)}
    options = {name: value for name, value in current["options"].items() if name in given}
    if changed := _changed_options(_saved_options(corpus), options):
        return changed
    hashes = [[each["sha256"] for each in x["sources"] or []] for x in (saved, current)]
    is_touched = saved.get("media") != current.get("media")
    if hashes[0] != hashes[1] or (is_touched and _changed_media(corpus) != ["times only"]):
        return "the source files have changed"
    parts = {"seed": "the seed", "code": "the problem's code", "modules": "the code beside it"}
    return next((f"{parts[k]} has changed" for k in parts if saved[k] != current[k]), None)


def check_fresh(corpus: Corpus, options: Mapping[str, Any]) -> None:
    """Refuses data whose code or sources have changed, or that contradicts `options`."""
    saved, reason = corpus.manifest, None
    if saved.get("adopted"):
        if changed := _changed_options(saved["options"], dict(options)):
            raise UserError(f"The data in {corpus.data_dir} is adopted, and fixed: {changed}.")
        return
    if options:
        problem = registry.problem(corpus.problem, **{**saved["given_options"], **options})
        reason = _changed_options(_saved_options(corpus), given_options(problem))
    problem_class = registry.PROBLEMS[corpus.problem]
    classes = _user_classes(problem_class, saved["given_options"])
    if saved["code"] != _hash_of_sources(classes):
        reason = reason or f"the code of {problem_class.__name__} has changed"
    if not reason and (source := changed_source(corpus)):
        reason = f"{source} has changed"
    if not reason and (source := _new_source(corpus)):
        reason = f"{source} is new"
    changed_media = _changed_media(corpus)
    if {"sizes", "contents"} & set(changed_media):
        reason = reason or "its media files have changed"
    if reason:
        raise UserError(
            f"The data in {corpus.data_dir} is out of date: {reason}. {corpus.remedy} with the "
            "problem's options, or give the trainer --generate_data."
        )
    if changed_media == ["times"]:
        message = "Media files were touched since their data was generated. If that matters: %s."
        _log.warning(message, corpus.remedy)
    if saved["modules"] != _modules_hash(classes):
        message = "Code beside %s has changed since its data was generated. If that matters: %s."
        _log.warning(message, problem_class.__name__, corpus.remedy)


def _new_source(corpus: Corpus) -> Path | None:
    """A file that a pattern has come to match."""
    known = {each["path"] for each in corpus.manifest["sources"] or []}
    with contextlib.suppress(UserError):
        if known:
            problem = registry.problem(corpus.problem, **corpus.manifest["given_options"])
            parts = problem.parts.values() if isinstance(problem, Mixture) else ()
            files = (
                x for each in (problem, *(x.problem for x in parts)) for x in option_files(each)
            )
            return next((Path(x) for x in files if x not in known and os.path.isfile(x)), None)
    return None


def _changed_media(corpus: Corpus) -> list[str]:
    """What differs in them. Nothing does if the files are gone.

    "times" leaves open whether their contents do, since format 1 may lack that checksum.
    """
    manifest = corpus.manifest
    with contextlib.suppress(UserError, OSError):
        if saved := manifest.get("media"):
            problem = registry.problem(corpus.problem, **manifest["given_options"])
            changed = [k for k, v in _media(problem).get("media", {}).items() if v != saved[k]]
            if changed == ["times"] and "media_contents" in manifest:
                is_same = media_contents(problem).items() <= manifest.items()
                return ["times only" if is_same else "contents"]
            return changed
    return []


def changed_source(corpus: Corpus) -> Path | None:
    """A source that is still there, with other contents. One may be gone: data is often copied."""
    for source in corpus.manifest["sources"] or corpus.manifest.get("opened", []):
        path = Path(source["path"])
        if path.is_file() and not (stamp := _stamp(path)).items() <= source.items():
            is_resized = stamp["bytes"] != source["bytes"]
            if is_resized or ("sha256" in source and storage.sha256(path) != source["sha256"]):
                return path
    return None


def _saved_options(corpus: Corpus) -> dict[str, Any]:
    """An option that the data does not know was added since, and stood at its default."""
    return problems.default_options(registry.PROBLEMS[corpus.problem]) | corpus.manifest["options"]


def _changed_options(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    changes = [
        f"{name} was {saved.get(name)!r} and is now {value!r}"
        for name, value in current.items()
        if saved.get(name) != value or (name == "parts" and _order(saved[name]) != _order(value))
    ]
    return "; ".join(changes) or None


def _order(parts: Any) -> Any:
    """A mixture's weights go by it."""
    return list(parts) if isinstance(parts, dict) else None
