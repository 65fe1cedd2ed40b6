"""The workers' line to each other, in small processes with no TensorFlow."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from t2t import UserError
from t2t.distribute.cluster import Cluster
from t2t.distribute.launch import _free_addresses

PROGRAM = """
import logging, sys, time
from t2t.distribute.cluster import Cluster
from t2t.distribute.workers import Workers
logging.basicConfig()
with Workers(Cluster.from_environment(), float(sys.argv[1])) as workers:
    print(workers.gather(workers.index * 10), flush=True)
    exec(sys.stdin.readline())
"""


@pytest.fixture
def start():
    processes, addresses = [], _free_addresses(3)

    def start(index, timeout=3, addresses=addresses):
        environment = os.environ | {"TF_CONFIG": Cluster(addresses, index).to_json()}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        arguments = [sys.executable, "-c", PROGRAM, str(timeout)]
        processes.append(subprocess.Popen(arguments, env=environment, text=True, **pipes))
        return processes[-1]

    start.addresses = addresses
    yield start
    for process in processes:
        process.kill()
        process.communicate()


def joined(start):
    workers = [start(index) for index in range(3)]
    assert [each.stdout.readline() for each in workers] == ["[0, 10, 20]\n"] * 3
    return workers


def assert_ends(process, status, message):
    assert process.wait(30) == status and message in process.stderr.read()


def test_a_worker_that_exits_on_its_own_is_named(start):
    workers = joined(start)
    for process, line in zip(
        workers, ["workers.gather()", "sys.exit(3)", "workers.gather()"], strict=True
    ):
        print(line, file=process.stdin, flush=True)
    assert_ends(workers[2], 1, f"worker 1 ({start.addresses[1]}) failed: SystemExit(3)")


def test_connecting_has_a_time_limit(start):
    workers = joined(start)
    hang = "import t2t.distribute.workers as t; t._LEAST_CONNECTING_SECONDS = 0; "
    hang += "waiting = workers.connecting(); waiting.__enter__(); time.sleep(100)"
    print(hang, file=workers[1].stdin, flush=True)
    assert_ends(workers[0], 75, "TensorFlow did not connect the workers within 3 s")


def test_a_slow_worker_is_waited_for(start):
    workers = joined(start)
    for process, line in zip(workers, ["", "", "time.sleep(4)"], strict=True):
        print(line, file=process.stdin, flush=True)
    assert [each.communicate(timeout=30) for each in workers] == [("", "")] * 3
    assert [each.returncode for each in workers] == [0, 0, 0]


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize(
    ("number", "fate"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "sent nothing")]
)
def test_all_the_others_name_a_lost_worker(start, lost, number, fate):
    workers = joined(start)
    workers.pop(lost).send_signal(number)
    for process in workers:
        assert_ends(process, 75, f"worker {lost} ({start.addresses[lost]}) {fate}")


def test_all_hear_of_one_workers_error(start):
    workers = joined(start)
    print("raise ValueError('no such shard')", file=workers[1].stdin, flush=True)
    for process in workers[::2]:
        assert_ends(process, 1, f"worker 1 ({start.addresses[1]}) failed: no such shard")


def test_a_missing_chief_is_named(start):
    assert_ends(start(1, timeout=1), 75, f"worker 0 ({start.addresses[0]}) did not answer")


def test_strangers_are_sent_away(start):
    chief, first = start(0, timeout=30), start(1, timeout=30)
    assert_ends(start(1, 30, (start.addresses[0], "127.0.0.1:1")), 1, "has another TF_CONFIG")
    with contextlib.closing(socket.create_connection(Cluster(start.addresses).chief)) as probe:
        probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    last = start(2, timeout=30)
    assert [each.stdout.readline() for each in (chief, first, last)] == ["[0, 10, 20]\n"] * 3


def test_the_watchdog_works_while_native_code_holds_the_interpreter():
    program = """
import ctypes
from t2t.training.watchdog import Watchdog
with Watchdog(0.2) as watchdog:
    watchdog.expect("a step")
    ctypes.PyDLL(None).sleep(60)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=30
    )
    assert done.returncode == 1 and "Timeout" in done.stderr and "line 6" in done.stderr


@pytest.mark.parametrize(
    ("cluster", "task", "message"),
    [
        ({"worker": ["a:1"], "ps": ["b:1"]}, ["worker", 0], "and no ps"),
        ({"worker": ["a:1", "a:1"]}, ["worker", 0], "host:port of its own"),
        ({"worker": ["a"]}, ["worker", 0], "host:port of its own"),
        ({"worker": ["a:1"]}, ["worker", 1], "has no worker 1"),
        (["a:1"], ["worker", 0], "it must be like"),
    ],
)
def test_a_bad_tf_config(monkeypatch, cluster, task, message):
    config = {"cluster": cluster, "task": dict(zip(["type", "index"], task, strict=True))}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(UserError, match=message):
        Cluster.from_environment()
