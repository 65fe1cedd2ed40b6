"""Whisper's prompts, its segments, and its own way through a long recording."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from t2t.data_generators import audio
from t2t.data_generators.media_files.spool import Spool
from t2t.data_generators.vocabularies.speech_vocabularies import WhisperVocabulary
from t2t.features import Feature
from t2t.models.one_pass import Output
from t2t.search.options import DecodeOptions
from t2t.speech import levels, words
from t2t.speech.recordings import settings_of

_TICK_SECONDS, _TICK_FRAMES = 0.02, 2
_MOST_DOUBLED = 4  # Words.
# A join is within speech if the sound after it has this share of the power of the window's loudest.
_WITHIN_SPEECH = 1e-3

Decode = Callable[[np.ndarray, np.ndarray, DecodeOptions], Output]


def without_prompt(vocabulary: WhisperVocabulary, output: Output, options: DecodeOptions) -> Output:
    """The prompt moves to what the output was given, and its language and segments to the notes."""
    count = len(vocabulary.prompt(times=options.timestamps))
    prompt, ids = output.ids[:count], output.ids[count:]
    codes = (code for code, index in vocabulary.languages.items() if index in prompt)
    notes: dict = {"language": next(codes, "en")}
    if options.timestamps:
        notes["segments"] = _segments(vocabulary, ids)
    given = {"inputs": output.given["inputs"], "targets": prompt}
    return output._replace(ids=ids, given=given, notes=notes)


def _segments(vocabulary: WhisperVocabulary, ids: Sequence[int]) -> list[words.Word]:
    found: list[words.Word] = []
    now, is_open = 0.0, False
    for are_times, group in itertools.groupby(ids, lambda each: each > vocabulary.no_times):
        if are_times:
            times = [round((each - vocabulary.no_times - 1) * _TICK_SECONDS, 2) for each in group]
            if is_open:
                found[-1]["end"] = times[0]
            now = times[-1]
        else:
            found.append(
                {"start": now, "end": audio.WHISPER_SECONDS, "text": vocabulary.decode(group)}
            )
        is_open = not are_times
    return found


def windows(
    whole: Spool,
    feature: Feature,
    vocabulary: WhisperVocabulary,
    decode: Decode,
    options: DecodeOptions,
) -> Iterator[tuple[float, Output]]:
    """The start and the output of each. One starts where the last whole segment before it ended.

    `decode` takes frames and the powers of their sound.
    """
    settings, [bins] = settings_of(feature), feature.frame_shape
    hop, margin, total = settings.hop, settings.window // 2, len(whole) // settings.hop
    size = audio.WHISPER_SECONDS * settings.sample_rate // hop

    def logs(start: int) -> np.ndarray:
        first, end = start * hop - margin, min(start + size, total) * hop + margin
        lacking = max(-first, 0), max(end - len(whole), 0)
        samples = np.pad(whole[max(first, 0) : end], lacking, "reflect")
        return audio.whisper_logs(samples, settings, bins)[:-1]

    peak = max(logs(start).max() for start in range(0, total, size))
    options, start, before = dataclasses.replace(options, timestamps=True), 0, list[str]()
    while start < total:
        frames = audio.whisper_scaled(logs(start), peak).astype(np.float32)
        powers = levels.powers_of(whole[start * hop : (start + size) * hop], whole.rate)
        output = decode(np.pad(frames, [(0, size - len(frames)), (0, 0)]), powers, options)
        output, ticks = _closed(vocabulary, output)
        if powers[:3].mean() > _WITHIN_SPEECH * powers.max():
            output = _without_repeat(before, output)
        if output.text:
            before = output.text.split()[-_MOST_DOUBLED:]
            options = dataclasses.replace(options, language=output.notes["language"])
        yield start * hop / whole.rate, output
        start += ticks * _TICK_FRAMES or size


def _closed(vocabulary: WhisperVocabulary, output: Output) -> tuple[Output, int]:
    """Without a segment that the window's end cut off, and where the one before ended, or 0."""
    are_times = [each > vocabulary.no_times for each in output.ids]
    pairs = [i for i, both in enumerate(itertools.pairwise(are_times)) if all(both)]
    if not pairs or are_times[-2:] == [False, True]:
        return output, 0
    ids = output.ids[: pairs[-1] + 1]
    text, notes = vocabulary.decode(ids), output.notes | {"segments": _segments(vocabulary, ids)}
    if "words" in notes:
        lost = len(re.sub(r"\s", "", output.text)) - len(re.sub(r"\s", "", text))
        while lost > 0 and notes["words"]:
            lost -= len(notes["words"].pop()["word"])
        notes["log_probs"] = notes["log_probs"][: len(ids)]
    kept = output._replace(ids=ids, text=text, notes=notes, end=(), is_cut=False)
    return kept, ids[-1] - vocabulary.no_times - 1


def _without_repeat(before: list[str], output: Output) -> Output:
    """A segment that closes too early leaves its last words to be heard again."""
    own = output.text.split()
    old, new = ([re.sub(r"\W", "", x).casefold() for x in each] for each in (before, own))
    if not (count := max(n for n in range(len(old) + 1) if old[len(old) - n :] == new[:n])):
        return output
    notes = output.notes | {k: output.notes[k][count:] for k in output.notes.keys() & {"words"}}
    segments, left = [], count
    for each in notes["segments"]:
        kept, left = each["text"].split()[left:], max(left - len(each["text"].split()), 0)
        segments += [each | {"text": " ".join(kept)}] * bool(kept)
    return output._replace(text=" ".join(own[count:]), notes=notes | {"segments": segments})
