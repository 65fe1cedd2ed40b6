"""OpenAI's route for transcriptions."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from t2t.errors import UserError, choose, excerpt, unknown_name
from t2t.inference.serving import exchanges
from t2t.inference.serving.service import Input, Service
from t2t.models.one_pass import Output
from t2t.search.options import DecodeOptions
from t2t.speech import subtitles

PATH = "/v1/audio/transcriptions"
# Whether each needs the times of words.
_FORMATS = {"json": False, "text": False, "verbose_json": True, "srt": True, "vtt": True}
_GRANULARITIES = "timestamp_granularities[]"
_FIELDS = ("file", "model", "language", "response_format", "temperature", "stream", _GRANULARITIES)


async def answer(
    service: Service, name: str, request: Request, body: bytes, failure: Callable[..., Any]
) -> Response:
    with exchanges.refusing():
        if not service.reader.transcribes:
            raise UserError("This model does not transcribe recordings.")
        form, data = await _form(request, body)
        if form.get("model", name) != name:
            raise HTTPException(404, f"There is no model {excerpt(form['model'])}. This is {name}.")
        kind, options = str(form.get("response_format") or "json"), _options(service, form)
        options = dataclasses.replace(options, word_times=choose("response_format", kind, _FORMATS))
        given = await asyncio.to_thread(service.input, data, options)
    items = _items(service, given, options)
    if str(form.get("stream")).lower() == "true":
        return await exchanges.as_events(_events(items), failure)
    async with contextlib.aclosing(items):
        [output] = [each async for each in items if isinstance(each, Output)]
    if kind in ("json", "text"):
        as_text = Response(f"{output.text}\n", media_type="text/plain")
        return exchanges.as_json({"text": output.text}) if kind == "json" else as_text
    seconds = given.example.seconds  # type: ignore[attr-defined]
    cues = subtitles.cues(output.notes["words"], seconds)
    if kind != "verbose_json":
        lines = "".join(f"{line}\n" for line in subtitles.subtitles(cues, kind))
        return Response(lines, media_type="text/vtt" if kind == "vtt" else "text/plain")
    reply = {"task": options.task, "language": output.notes.get("language") or ""}
    reply |= {"duration": seconds, "text": output.text}
    reply["segments"] = [{"id": index, **each} for index, each in enumerate(cues)]
    has_words = "word" in form.getlist(_GRANULARITIES)
    return exchanges.as_json(reply | ({"words": output.notes["words"]} if has_words else {}))


async def _form(request: Request, body: bytes) -> tuple[FormData, bytes]:
    """The fields, and the file's contents."""

    async def whole() -> Any:
        yield body

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise UserError("Send multipart/form-data, with the recording as its file.")
    try:
        form = await MultiPartParser(request.headers, whole(), max_files=1, max_fields=32).parse()
    except (MultiPartException, ValueError) as error:
        raise UserError(f"The form cannot be read: {error}") from None
    if not isinstance(file := form.get("file"), UploadFile):
        raise UserError("The form has no file.")
    data = await file.read()
    await form.close()
    if data.startswith(b"\x93NUMPY"):
        raise UserError("The file must be a recording.")
    return form, data


def _options(service: Service, form: FormData) -> DecodeOptions:
    """A model that knows no languages has only its own, so the field then says nothing."""
    for name in (each for each in form if each not in _FIELDS and form[each]):
        raise unknown_name("field", name, _FIELDS)
    for name in set(map(str, form.getlist(_GRANULARITIES))) - {"word", "segment"}:
        raise unknown_name("timestamp granularity", name, ["word", "segment"])
    parameters: dict[str, Any] = {}
    if form.get("language") and service.run.model.vocabulary_of("targets").languages:
        parameters["language"] = form["language"]
    try:
        if temperature := float(str(form.get("temperature") or 0)):
            parameters["temperature"] = temperature
    except ValueError:
        raise UserError("temperature must be a number.") from None
    return service.options_for(parameters, is_n_best=False)


async def _items(
    service: Service, given: Input, options: DecodeOptions
) -> AsyncGenerator[str | Output, None]:
    """Other requests get turns between the parts of a long recording."""
    with exchanges.working(has_parameters=True):
        async with contextlib.aclosing(service.stream(given, options)) as items:
            async for each in items:
                yield each if isinstance(each, str) else each[0]


async def _events(items: Any) -> AsyncGenerator[dict[str, str], None]:
    async with contextlib.aclosing(items):
        async for each in items:
            if isinstance(each, str):
                yield {"type": "transcript.text.delta", "delta": each}
            else:
                yield {"type": "transcript.text.done", "text": each.text}
