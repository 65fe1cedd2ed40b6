"""A real server, in a process of its own, on loopback."""

import asyncio
import base64
import concurrent.futures
import contextlib
import http.client
import http.server
import io
import json
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from google.protobuf import json_format
from PIL import Image
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from starlette.exceptions import HTTPException
from starlette.requests import Request
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

import t2t
from t2t import UserError
from t2t.inference.runs import Run
from t2t.inference.serving import exchanges, routes
from t2t.inference.serving.batching import Batcher, FullError, Inbox
from t2t.inference.serving.service import Service
from t2t.search.options import DecodeOptions
from tests import helpers
from tests.promises.test_surface import RELEASED

PREDICT = "/v1/models/colours:predict"
MARKUP = "<img/src=x/onerror=document.title=1><b>&amp;"
SETTINGS = {"beam_size": 3, "max_input_size": 20}


class Served:
    def __init__(self, run, *flags):
        settings = ",".join(f"{name}={value}" for name, value in SETTINGS.items())
        flags = f"--output_dir={run}", "--port=0", f"--decode_hparams={settings}", *flags
        command = helpers.command("server", "--model_name=colours", *flags)
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        said = (re.search(r"Serving on http://127.0.0.1:(\d+)/", x) for x in self.process.stderr)
        self.port = int(next(filter(None, said))[1])

    def ask(self, path, body=None, method=None):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method or ("GET" if body is None else "POST"), path, data)
            return answer_of(link.getresponse())

    def send(self, data):
        link = socket.create_connection(("127.0.0.1", self.port), 60)
        link.sendall(data)
        return link


def answer_of(response):
    if isinstance(response, socket.socket):
        with response:
            response = http.client.HTTPResponse(response)
            response.begin()
    assert response.getheader("content-type") == "application/json"
    return response.status, json.load(response)


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    """It translates red as markup."""
    folder = tmp_path_factory.mktemp("served")
    pairs = [(a, b.replace("rot", MARKUP)) for a, b in helpers.toy_pairs(1500)]
    data = helpers.files_flags(folder, pairs, vocab_type="tokens")
    flags = f"--hparams={helpers.TINY}", "--train_steps=200", "--local_eval_frequency=0"
    cli("trainer", *data, *flags, "--generate_data", f"--output_dir={folder / '<i>run'}")
    return folder / "<i>run"


@pytest.fixture(scope="module")
def model(run):
    return t2t.load(run)


@pytest.fixture(scope="module")
def served(run):
    server = Served(run, "--max_body_bytes=20000", "--max_queue=100")
    with server.process:
        yield server
        server.process.kill()


def test_the_released_routes_answer(served):
    released = [fact.split()[1:] for fact in RELEASED if fact.startswith("route ")]
    for method, path in released:
        body = {"instances": ["red"]} if method == "POST" else None
        assert served.ask(path.replace("/t2t", "/colours"), body)[0] == 200
    assert len(released) == 3


def test_64_clients_each_get_the_decoders_reply(cli, run, served):
    lines = [pair[0] for pair in helpers.toy_pairs(64 * 6, "clients")]
    flags = f"--output_dir={run}", "--decode_hparams=beam_size=3"
    expected = cli("decoder", *flags, stdin="\n".join(lines).encode()).lines
    with concurrent.futures.ThreadPoolExecutor(64) as clients:
        replies = [*clients.map(lambda line: served.ask(PREDICT, {"instances": [line]}), lines)]
    assert replies == [(200, {"predictions": [text]}) for text in expected]
    assert len(set(expected)) > 100


def test_the_forms_of_the_protocol(served, model):
    texts = ["blue green", " ", "white\u2003red"]
    expected, coded = model.decode(texts, **SETTINGS), base64.b64encode(texts[2].encode()).decode()
    rows = [texts[0], {"inputs": texts[1]}, {"inputs": {"b64": coded}}]
    path = "/v1/models/colours/versions/200:predict"
    assert served.ask(path, {"instances": rows}) == (200, {"predictions": expected})
    assert served.ask(PREDICT, {"inputs": {"inputs": texts}}) == (200, {"outputs": expected})
    assert served.ask(PREDICT, {"instances": []}) == (200, {"predictions": []})
    _, reply = served.ask(PREDICT, {"signature_name": "n_best", "instances": texts})
    for found, candidates in zip(
        reply["predictions"], model.n_best(texts, **SETTINGS), strict=True
    ):
        assert found["outputs"] == [each.text for each in candidates]
        assert found["scores"] == pytest.approx([each.score for each in candidates], abs=1e-4)

    [state] = served.ask("/v1/models/colours")[1]["model_version_status"]
    assert (state["version"], state["state"]) == ("200", "AVAILABLE")
    described = served.ask("/v1/models/colours/metadata")[1]["metadata"]["signature_def"]
    signature = json_format.ParseDict(described["signature_def"]["n_best"], SignatureDef())
    assert [*signature.inputs] == ["inputs"] and len(
        signature.outputs["scores"].tensor_shape.dim
    ) == 2


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (PREDICT, b"{", 400, "not JSON"),
        (PREDICT, b"\xff", 400, "not JSON"),
        (PREDICT, b"[" * 10000, 400, "not JSON"),
        (PREDICT, ["red"], 400, '"instances"'),
        (PREDICT, {"instances": "red"}, 400, "a list"),
        (PREDICT, {"instances": ["red", 3]}, 400, "Input 1: It must be a string"),
        (PREDICT, {"instances": ["\ud800"]}, 400, "lone surrogate"),
        (PREDICT, {"instances": [{"b64": "/w=="}]}, 400, "not UTF-8"),
        (PREDICT, {"instances": [{"b64": "é"}]}, 400, "not base64"),
        (PREDICT, {"instances": ["red"], "signature_name": ["x"]}, 400, "signature_name"),
        (PREDICT, {"instances": ["red " * 20]}, 413, "at most 19 words"),
        (PREDICT, {"instances": ["red"], "beam_size": 2}, 400, "Unknown key 'beam_size'"),
        (PREDICT, {"instances": ["red"], "parameters": [2]}, 400, "must be an object"),
        (PREDICT, {"instances": ["red"], "parameters": {"beam": 2}}, 400, "mean beam_size"),
        (PREDICT, {"instances": ["red"], "parameters": {"beam_size": 17}}, 400, "at most 16"),
        (PREDICT, {"instances": ["red"], "parameters": {"alpha": "x"}}, 400, "must be a number"),
        (PREDICT, {"instances": ["red"], "parameters": {"max_input_size": 99}}, 400, "Unknown"),
        (PREDICT, {"instances": ["r" * 2000]}, 413, "at most 19 words"),
        (PREDICT, {"instances": ["red"] * 101}, 413, "at most 100"),
        (PREDICT, b" " * 20001, 413, "--max_body_bytes"),
        (PREDICT, [b" " * 7000] * 3, 413, "--max_body_bytes"),
        (PREDICT, None, 405, "POST"),
        ("/v1/models/other:predict", {"instances": []}, 404, "This is colours"),
        ("/v1/models/colours/versions/1", None, 404, "version 200"),
        ("/v1/models/colours:classify", b"{}", 404, ":predict"),
        ("/docs", None, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_json_and_the_server_lives_on(served, path, body, status, message):
    in_chunks = isinstance(body, list) and isinstance(body[0], bytes)
    found, reply = served.ask(path, iter(body) if in_chunks else body)
    assert found == status and message in reply["error"]
    assert served.ask(PREDICT, {"instances": ["blue"]})[0] == 200


def test_parameters_act_and_the_reply_names_what_was_unknown_or_cut(served, model):
    texts, sampling = ["blue green white"] * 8, {"temperature": 3.0, "beam_size": 1}

    def ask(texts, **parameters):
        return served.ask(PREDICT, {"instances": texts, "parameters": parameters})[1]

    seeded = ask(texts, **sampling, seed=5)["predictions"]
    assert seeded == model.decode(texts, **sampling, seed=5)
    assert ask(texts, **sampling) != ask(texts, **sampling)
    assert ask(["blue", "pink", "blue " * 30], truncate=True, max_length=3, beam_size=1)[
        "warnings"
    ] == [
        "Input 1: The model does not know 'pink'.",
        "Input 2: Only its start was read.",
        "Input 2: The output reached the length limit, and is cut off.",
    ]


def request_of(texts):
    body = json.dumps({"instances": texts})
    return (
        f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )


def test_what_is_not_http_and_clients_that_leave(served):
    assert answer_of(served.send(b"hello\r\n\r\n"))[0] == 400
    for cut in -3, None:
        served.send(request_of(["blue"])[:cut]).close()
    assert served.ask(PREDICT, {"instances": ["blue"]})[0] == 200


def test_excess_requests_get_503(served, model):
    texts = ["blue green white black grey"] * 100
    answers = [*map(answer_of, [served.send(request_of(texts)) for _ in range(30)])]
    good = {"predictions": model.decode(texts, **SETTINGS)}
    assert {status for status, _ in answers} == {200, 503}
    assert all(
        reply == good if status == 200 else "full" in reply["error"] for status, reply in answers
    )


class Page:
    def __init__(self, browser, port):
        self.browser = browser
        browser.get(f"http://127.0.0.1:{port}/")

    def shown(self, selector):
        return [each.text for each in self.browser.find_elements("css selector", selector)]

    def type(self, text):
        field = self.browser.find_element("id", "text")
        self.browser.execute_script("arguments[0].value = arguments[1]", field, text)
        field.send_keys(Keys.ENTER)

    def answered(self):
        WebDriverWait(self.browser, 30).until(lambda _: self.shown("#status") != ["Decoding…"])
        return self

    def send(self, text):
        self.type(text)
        return self.answered()

    def contrast(self, selector):
        """Against white, as WCAG defines it."""
        element = self.browser.find_element("css selector", selector)
        rgb = np.array(re.findall(r"\d+", element.value_of_css_property("color"))[:3], float) / 255
        return 1.05 / (((rgb + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05)


def test_the_page_shows_the_n_best_and_markup_as_text(browser, served, model):
    page = Page(browser, served.port)
    shown = page.shown
    assert shown("h1") == ["colours <i>run_200"] and "turns a text into" in shown("#does")[0]
    assert browser.find_element("id", "text").get_attribute("autocapitalize") == "none"
    page.send(text := "red red <b>new")
    [candidates] = model.n_best([text], **SETTINGS)
    assert shown("td.output") == [each.text for each in candidates] and MARKUP in candidates[0].text
    assert [*map(float, shown("td.score"))] == pytest.approx(
        [x.score for x in candidates], abs=1e-3
    )
    assert "does not know '<b>new'" in shown("[role=status]")[0]
    assert not shown("img, b, i") and browser.title == "colours"
    assert not browser.get_log("browser") and page.contrast("td.score") > 4.5
    page.send("blue\n\ngreen")
    assert shown("caption") == ["blue", "green"]
    assert shown("tr:first-child .output") == model.decode(["blue", "green"], **SETTINGS)
    for text in "red " * 30, "r" * 2000, "r" * 30_000:
        assert page.send(text).shown("[role=alert]") == [
            "It is too long. This model takes at most 19 words."
        ]
    assert not shown("td") and page.contrast("#error") > 4.5


def test_the_page_shows_text_as_it_is_made(browser, served, model):
    page = Page(browser, served.port)
    browser.execute_script(
        "window.seen = []; new MutationObserver(() => seen.push(window.live?.textContent))"
        ".observe(document.getElementById('results'), {childList: true})"
    )
    [best, *_] = page.send("red green blue black white").shown("td.output")
    seen = [each for each in browser.execute_script("return seen") if each]
    assert seen and all(map(best.startswith, seen)) and not page.shown("#live, img")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.port, 60)) as link:
        body = {"instances": ["green blue"], "stream": True, "parameters": {"beam_size": 1}}
        link.request("POST", PREDICT, json.dumps(body))
        events = [json.loads(x[len("data: ") :]) for x in link.getresponse() if x.strip()]
    assert events == [{"text": "grün"}, {"text": " blau"}, {"predictions": ["grün blau"]}]


class Proxy(http.server.BaseHTTPRequestHandler):
    """Passes requests on to the server, unless it is told that that has stopped or hangs."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.is_awake.wait()
        if self.server.has_stopped:
            return self.send_error(502)
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.behind)
        ) as link:
            link.request(self.command, self.path, body or None)
            reply = link.getresponse()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.getheader("Content-Type"))
            self.end_headers()
            self.wfile.write(reply.read())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


def test_the_page_behind_a_proxy_whose_server_hangs_and_stops(browser, served):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.behind, proxy.is_awake, proxy.has_stopped = served.port, threading.Event(), False
        proxy.is_awake.set()
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        page = Page(browser, proxy.server_port)
        assert page.send("blue").shown("td.output")[0] == "blau"
        proxy.is_awake.clear()
        page.type("green")
        assert not page.shown("td") and page.shown("[role=status]") == ["Decoding…"]
        proxy.has_stopped = True
        proxy.is_awake.set()
        assert "not answering (status 502)" in page.answered().shown("[role=alert]")[0]
        proxy.shutdown()


def test_the_page_takes_a_file_and_shows_each_classs_probability(browser, tmp_path):
    run = helpers.ROOT / "tests/experiment/released/images/run"
    picture = next(run.parent.glob("**/*.png"))
    [classes] = t2t.load(run).n_best([str(picture)])
    server = Served(run)
    with server.process:
        try:
            page = Page(browser, server.port)
            (tmp_path / "note.txt").write_text("no picture")
            for path in tmp_path / "note.txt", picture:
                browser.find_element("id", "file").send_keys(str(path))
                browser.find_element("css selector", "button").click()
                assert ("Cannot read" in page.answered().shown("#error")[0]) == (path != picture)
        finally:
            server.process.kill()
    assert page.shown("td") == [x for c in classes for x in (c.text, f"{c.probability:.1%}")]


def test_a_port_that_is_taken(cli, served):
    assert "already in use" in cli.fails("server", "--output_dir=x", f"--port={served.port}")


def test_sigterm_finishes_open_requests(served, model):
    """It ends the server, so it comes after all that use it."""
    texts = [pair[0] for pair in helpers.toy_pairs(50, "last")]
    whole, halting = served.send(request_of(texts)), served.send(request_of(texts)[:-5])
    assert served.ask("/v1/models/colours")[0] == 200  # So it has read the two before.
    served.process.send_signal(signal.SIGTERM)
    expected = 200, {"predictions": model.decode(texts, **SETTINGS)}
    assert answer_of(whole) == expected
    with pytest.raises(subprocess.TimeoutExpired):
        served.process.wait(0.5)
    halting.sendall(request_of(texts)[-5:])
    assert answer_of(halting) == expected
    assert served.process.wait(60) == 0
    assert "Traceback" not in served.process.stderr.read()


def test_several_threads_of_a_batcher_each_take_a_batch():
    meeting, sizes = threading.Barrier(2, timeout=60), []

    def work(kind, items):
        sizes.append(len(items))
        meeting.wait()  # Only two at once can pass.
        return [-each for each in items]

    batcher = Batcher(work, enough=2, capacity=9, threads=2)
    jobs = [batcher.submit(0, [i, i + 1]) for i in range(4)]
    assert [each.result() for each in jobs] == [[-i, -i - 1] for i in range(4)]
    batcher.close()
    assert sizes == [2] * 4


def test_the_batcher_joins_jobs_bounds_its_queue_and_keeps_faults_apart():
    calls, started, gate = [], threading.Event(), threading.Event()

    def work(kind, items):
        calls.append((kind, items))
        started.set()
        gate.wait()
        return [kind / item for item in items]

    batcher = Batcher(work, enough=1, capacity=5)
    first = batcher.submit(1, [1])
    started.wait()
    jobs = [batcher.submit(*each) for each in ((6, [2, 3]), (8, [4]), (6, [0]), (6, [6]))]
    with pytest.raises(FullError):
        batcher.submit(6, [1])
    gate.set()
    batcher.close()
    assert calls[1] == (6, [2, 3, 0, 6])
    assert isinstance(jobs.pop(2).exception(), ZeroDivisionError)
    assert [job.result() for job in (first, *jobs)] == [[1], [3, 2], [2], [1]]


def test_results_that_end_together_wake_the_loop_once(monkeypatch):
    async def run():
        inbox, futures, loop = Inbox(), [Future() for _ in range(4)], asyncio.get_running_loop()
        wakings, wake = [], loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda f: wakings.append(wake(f)))
        tasks = [asyncio.create_task(inbox.result(each)) for each in futures]
        await asyncio.sleep(0)
        futures[0].set_result([1])
        futures[1].set_result([2])
        futures[2].set_exception(KeyError())
        tasks[1].cancel()  # Its client leaves as the result is on its way.
        tasks[3].cancel()
        first, *others = await asyncio.gather(*tasks, return_exceptions=True)
        assert first == [1] and len(wakings) == 1 and futures[3].cancelled()
        assert [*map(type, others)] == [asyncio.CancelledError, KeyError, asyncio.CancelledError]

    asyncio.run(run())


@pytest.mark.parametrize(("size", "arrives"), [(10, False), (2**20, True)])
def test_a_body_has_more_time_for_what_has_arrived(size, arrives, monkeypatch):
    monkeypatch.setattr(exchanges, "_BODY_SECONDS", 0.05)
    pauses = [0.2, 0]

    async def receive():
        if pause := pauses.pop():
            await asyncio.sleep(pause)
        return {"type": "http.request", "body": bytes(size), "more_body": bool(pauses)}

    reading = exchanges.body_of(Request({"type": "http", "headers": []}, receive), 2**21, "")
    if arrives:
        assert asyncio.run(reading) == bytes(2 * size)
    else:
        with pytest.raises(HTTPException, match="did not arrive"):
            asyncio.run(reading)


def test_a_model_of_media_takes_a_files_contents_and_never_a_path(tmp_path):
    model = helpers.make_model(
        "layer_sizes=[1],filter_sizes=[4,4],crop_height=0,crop_width=0,crop_padding=0",
        name="resnet",
        base="resnet_tiny",
        features=helpers.picture_features(6, 7, 3),
    )
    path, options = tmp_path / "a.png", DecodeOptions.create("return_beams=true")
    Image.fromarray(pixels := np.random.default_rng(0).integers(0, 256, [6, 7, 3], np.uint8)).save(
        path
    )
    np.save(array := io.BytesIO(), pixels)
    with Service(Run(model, 1, "any_1"), [], 4) as service:
        inputs = [service.input(data, options) for data in (path.read_bytes(), array.getvalue())]
        found = [
            [(x.text, x.score) for x in row]
            for row in asyncio.run(service.results(inputs, options))
        ]
        assert found == helpers.candidates(model, [str(path)] * 2, options)
        for given, message in (str(path), "Send its contents"), (b"text", "the image: it is not"):
            with pytest.raises(UserError, match=message):
                service.input(given, options)


def test_a_request_whose_client_has_gone_is_not_decoded(monkeypatch):
    decoded, gate = [], threading.Event()
    monkeypatch.setattr(
        Service, "_decode", lambda _, kind, x: (gate.wait() and decoded.extend(x)) or x
    )
    scope = {"type": "http", "method": "POST", "path": PREDICT, "headers": [], "query_string": b""}
    messages = [{"type": "http.request", "body": b'{"instances": ["w3"]}'}]

    async def receive():
        await asyncio.sleep(0.01)
        return messages.pop() if messages else {"type": "http.disconnect"}

    with Service(Run(helpers.make_model(), 1, "any_1"), ["beam_size=1"], 4) as service:
        first = service.batcher.submit("another kind", ["first"])
        app = routes.make_app(service, "colours", 1000)
        asyncio.run(app(scope, receive, lambda message: asyncio.sleep(0)))
        has_room = service.batcher.has_room(4)
        gate.set()
    assert has_room and decoded == first.result() == ["first"]
