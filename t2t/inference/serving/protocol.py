"""The JSON of TensorFlow Serving's REST protocol, for one input, `inputs`, of strings."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from t2t.errors import UserError, excerpt, unknown_name
from t2t.inference.input_reader import checked_input
from t2t.models.decoding import Output

SIGNATURES = ("serving_default", "n_best")

_KEYS = ("instances", "inputs", "signature_name", "parameters", "stream")


class Query(NamedTuple):
    inputs: list[Any]
    signature: str
    is_columnar: bool  # It came as `inputs` and not `instances`, and is answered likewise.
    parameters: dict[str, Any]
    streams: bool


def loaded(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not JSON: {str(error)[:200]}.") from None


def parse(body: bytes) -> Query:
    given = loaded(body)
    if not isinstance(given, dict) or ("instances" in given) == ("inputs" in given):
        raise UserError('The body must have "instances" or "inputs": {"instances": ["a text"]}.')
    for key in given.keys() - set(_KEYS):
        raise unknown_name("key", key, _KEYS, 'Decode hparams go in "parameters".')
    if not isinstance(parameters := given.get("parameters") or {}, dict):
        raise UserError('"parameters" must be an object, such as {"beam_size": 2}.')
    signature = given.get("signature_name") or SIGNATURES[0]
    if signature not in SIGNATURES:
        raise unknown_name("signature_name", signature, SIGNATURES)
    is_columnar = "inputs" in given
    inputs = _unnamed(given["inputs"]) if is_columnar else given["instances"]
    if not isinstance(inputs, list):
        raise UserError(f"Expected a list of inputs, but found {excerpt(inputs)}.")
    if (streams := given.get("stream", False)) is not False and (streams, len(inputs)) != (True, 1):
        raise UserError('"stream" is true or false, and a stream has one input.')
    return Query(inputs, signature, is_columnar, parameters, streams)


def _unnamed(value: Any) -> Any:
    return value["inputs"] if isinstance(value, dict) and value.keys() == {"inputs"} else value


def input_of(instance: Any) -> Any:
    match _unnamed(instance):
        case str(text):
            return text
        case {"pair": [str(), str()] as given, **others} | {
            "messages": [dict(), *_] as given,
            **others,
        } if not others:
            return checked_input(given)
        case {"b64": str(encoded), **others} if not others:
            try:
                return base64.b64decode("".join(encoded.split()), b"-_", validate=True)
            except ValueError:
                raise UserError("It is not base64.") from None
    raise UserError(f'It must be a string, or {{"inputs": a string}}, but is {excerpt(instance)}.')


def reply(
    query: Query, results: Sequence[Sequence[Output]], is_n_best: bool, are_classes: bool
) -> dict[str, Any]:
    if not is_n_best:
        best = [_shown(each[0]) if each else "" for each in results]
        return {"outputs" if query.is_columnar else "predictions": best}
    fields = {"outputs": _shown, "scores": lambda x: x.score}
    fields |= {"probabilities": lambda x: math.exp(x.score)} if are_classes else {}
    rows = [{key: [*map(f, each)] for key, f in fields.items()} for each in results]
    if query.is_columnar:
        return {"outputs": {key: [row[key] for row in rows] for key in fields}}
    return {"predictions": rows}


def _shown(output: Output) -> Any:
    is_vector = output.values is not None and output.values.ndim == 1
    return output.values.tolist() if is_vector else output.text


def status(version: int) -> dict[str, Any]:
    fine = {"error_code": "OK", "error_message": ""}
    return {
        "model_version_status": [{"version": str(version), "state": "AVAILABLE", "status": fine}]
    }


def metadata(name: str, version: int, n_best_signatures: Sequence[str]) -> dict[str, Any]:
    def tensors(rank: int, **dtypes: str) -> dict[str, Any]:
        shape = {"dim": [{"size": "-1", "name": ""}] * rank, "unknown_rank": False}
        return {k: {"dtype": v, "tensor_shape": shape, "name": f"{k}:0"} for k, v in dtypes.items()}

    signatures = {
        each: {
            "inputs": tensors(1, inputs="DT_STRING"),
            "outputs": tensors(2, outputs="DT_STRING", scores="DT_FLOAT")
            if each in n_best_signatures
            else tensors(1, outputs="DT_STRING"),
            "method_name": "tensorflow/serving/predict",
        }
        for each in SIGNATURES
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }
