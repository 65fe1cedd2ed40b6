"""OpenAI's routes, through its own client, on loopback."""

import contextlib
import threading
import time

import numpy as np
import openai
import pytest
import uvicorn

import t2t
from t2t.inference.runs import Run
from t2t.inference.serving import listening, routes
from t2t.inference.serving.service import Service

CHAT = [{"role": "user", "content": "When is the ferry?"}]
LONG = {"max_tokens": 8, "extra_body": {"min_length": 8}}
OURS = {"max_length": 8, "min_length": 8}


@contextlib.contextmanager
def client_of(run):
    with (
        Service(Run.open(run, None, None), [], 16) as service,
        listening.bound("127.0.0.1", 0) as socket,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        app = routes.make_app(service, "tiny", 2**16)
        server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_config=None))
        socket.listen()
        url = f"http://127.0.0.1:{socket.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=[[socket]])).start()
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                client.service = service
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(imported):
    with client_of(imported("llama")) as client:
        yield client


@pytest.fixture(scope="module")
def model(imported):
    return t2t.load(imported("llama"))


def test_completions(client, model):
    assert [each.id for each in client.models.list()] == ["tiny"]
    first, second = model.predict(["tea", "the old boat"], **OURS)
    prompts = [first["input_ids"], "the old boat"]
    found = client.completions.create(model="tiny", prompt=prompts, logprobs=0, **LONG)
    for choice, expected in zip(found.choices, (first, second), strict=True):
        assert (choice.text, choice.finish_reason) == (expected["text"], "length")
        assert choice.logprobs.token_logprobs == pytest.approx(expected["log_probs"], abs=1e-4)
    read = len(first["input_ids"] + second["input_ids"])
    assert (found.usage.prompt_tokens, found.usage.total_tokens) == (read, read + 16)
    stop = next(x for x in second["text"][1:] if x not in (second["text"][0], "\ufffd"))
    [cut] = client.completions.create(model="tiny", prompt=prompts[1], stop=stop, **LONG).choices
    assert (cut.text, cut.finish_reason) == (second["text"].partition(stop)[0], "stop")


def test_an_echo_scores_the_prompt(client, model):
    text, how = "the tea in 東京", {"echo": True, "logprobs": 1, "max_tokens": 0}
    [choice] = client.completions.create(model="tiny", prompt=text, **how).choices
    assert choice.text == "".join(choice.logprobs.tokens) == text
    first, *rest = choice.logprobs.token_logprobs
    [expected] = model.score([text], per_token=True)
    assert first is None and rest == pytest.approx(expected[:-1], abs=1e-4)


def test_a_chat_whole_and_as_a_stream(client, model):
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    asked = {"model": "tiny", "messages": parts, "temperature": 1.5, "seed": 7, "n": 2, **LONG}
    whole = client.chat.completions.create(**asked, logprobs=True, frequency_penalty=0)
    expected = model.decode([CHAT, CHAT], temperature=1.5, seed=7, **OURS)
    assert [x.message.content for x in whole.choices] == expected and len(set(expected)) == 2
    assert len(whole.choices[0].logprobs.content) == 8 and whole.object == "chat.completion"
    more = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked, **more)
    assert (last.choices, last.usage) == ([], whole.usage)
    for index, text in enumerate(expected):
        own = [x.choices[0] for x in chunks if x.choices[0].index == index]
        assert "".join(x.delta.content for x in own) == text and len(own) > 2
        assert own[0].delta.role == "assistant"
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["length"]


def test_a_stream_whose_client_leaves_is_dropped(client):
    with client.completions.create(model="tiny", prompt="tea", stream=True, **LONG) as stream:
        next(stream)
    for _ in range(200):
        time.sleep(0.01 * client.service._streams)
    assert client.service._streams == 0


@pytest.mark.parametrize(
    ("given", "status", "param", "message"),
    [
        ({"model": "gpt"}, 404, "model", "There is no model 'gpt'"),
        ({"presence_penalty": 1}, 400, "presence_penalty", "does not support"),
        ({"max_tokens": 0}, 400, "max_tokens", "must be from 1 to"),
        ({"max_tokens": 5000}, 400, None, "at most 1,024"),
        ({"n": 17}, 400, "messages", "at most 16 inputs"),
        ({"temperature": "hot"}, 400, None, "must be a number"),
        ({"extra_body": {"temprature": 1}}, 400, "temprature", "Did you mean temperature"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages", "Unknown role"),
        ({"messages": CHAT * 20, "stream": True}, 400, "messages", "200 positions"),
    ],
)
def test_errors(client, given, status, param, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        client.chat.completions.create(**{"model": "tiny", "messages": CHAT} | given)
    assert (caught.value.status_code, caught.value.param) == (status, param)


def test_embeddings_and_routes_that_a_model_cannot_serve(client, imported):
    texts, run = ["tea", "the old boat", ""], imported("xlm_roberta")
    with pytest.raises(openai.BadRequestError, match="can turn a text into a vector"):
        client.embeddings.create(model="tiny", input=texts)
    with client_of(run) as other:
        for how in {}, {"encoding_format": "float"}:  # The client's default is base64.
            found = other.embeddings.create(model="tiny", input=texts, **how).data
            np.testing.assert_allclose(
                [x.embedding for x in found], t2t.load(run).embed(texts), atol=1e-5
            )
        with pytest.raises(openai.BadRequestError, match="models that write text"):
            other.completions.create(model="tiny", prompt="tea")


def test_a_translator_completes_and_does_not_chat(trained):
    with client_of(trained) as client:
        stream = client.completions.create(model="tiny", prompt="red blue", stream=True)
        assert "".join(each.choices[0].text for each in stream) == "rot blau"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="tiny", messages=CHAT)
