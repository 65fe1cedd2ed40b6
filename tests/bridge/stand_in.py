"""Child programs. `rasr` makes the calls that RASR makes, and computes CTC in NumPy."""

import importlib
import os
import subprocess
import sys
import time

import numpy as np

from t2t import bridge
from t2t.bridge import messages

WORDS = ["red", "green", "blue"]  # Their ids are 3, 4 and 5.


def segment(index):
    words = [0, 1, 2, 0, 1, 0][index % 3 :][: 1 + index % 2 * 3]
    alignment = np.repeat(words, 6)
    return np.eye(4)[alignment], " ".join(WORDS[word] for word in words), alignment


def ctc_edges(labels):
    """With one more state at the end, to which every edge into a final state has a twin."""
    classes = [0, *(x for label in labels for x in (label, 0))]
    edges = [(i, j) for i in range(len(classes)) for j in range(i, min(i + 3, len(classes)))]
    edges = [(i, j, classes[j]) for i, j in edges if j < i + 2 or classes[i] != classes[j]]
    edges += [(i, len(classes), x) for i, j, x in edges if j >= len(classes) - 2]
    return bridge.Edges(len(classes) + 1, *np.array(edges).T, np.zeros(len(edges)))


def ctc_loss(labels, log_posteriors):
    states, sources, targets, emissions, _ = ctc_edges(labels)
    emitted = np.exp(log_posteriors.astype(float))[:, emissions]
    alphas, betas = [np.eye(states)[0]], [np.eye(states)[-1]]
    for ahead, behind in zip(emitted, emitted[::-1], strict=True):
        alphas.append(np.bincount(targets, alphas[-1][sources] * ahead, states))
        betas.insert(0, np.bincount(sources, betas[0][targets] * behind, states))
    if not (total := alphas[-1][-1]):
        return None
    used = np.array(alphas)[:-1, sources] * emitted * np.array(betas)[1:, targets] / total
    return -np.log(total), -used @ np.eye(log_posteriors.shape[1])[emissions]


def rasr(*words):
    flags = dict(word.removeprefix("--*.").split("=", 1) for word in words)
    sys.path.insert(0, flags["pymod-path"])
    module, config = importlib.import_module(flags["pymod-name"]), flags["pymod-config"]
    assert "tensorflow" not in sys.modules
    if flags.get("trainer") == "python-trainer":
        names = module.getSegmentList(corpusName="c", segmentList=[f"c/{i}" for i in range(12)])
        module.init(inputDim=4, outputDim=3, config=config, targetMode="target-generic", debug=0)
        for index, name in enumerate(names):
            frames, text, alignment = segment(index)
            module.feedInputAndTarget(
                features=frames.T,
                weights=None,
                segmentName=name,
                orthography=f"{text} ",
                alignment=alignment,
            )
        return module.exit()
    assert flags["python-control-enabled"] == "true"

    def callback(action, name, *arguments):
        labels = [3 + WORDS.index(word) for word in segment(int(name[2:]))[1].split()]
        if action == "get_loss_and_error_signal":
            loss, gradient = ctc_loss(labels, arguments[1])
            return loss, gradient + np.exp(arguments[1])  # RASR's signal is by the logits.
        states, *edges, weights = ctc_edges(labels)
        return states, len(weights), np.concatenate(edges).astype(np.uint32), -weights + 0.25

    control = module.init(
        name="Sprint.PythonControl", reference=None, config=config, version_number=5
    )
    control.run_control_loop(callback=callback)
    return control.exit()


def misbehave(how, pid_file):
    """It starts a process of its own first, which holds the pipes too."""
    pipes = [int(x) for x in messages.parse_config(os.environ["T2T_PIPES"]).values()]
    helper = subprocess.Popen(["sleep", "100"], pass_fds=pipes)
    with open(pid_file, "w") as file:
        file.write(f"{os.getpid()} {helper.pid}")
    print("my last words", flush=True)
    sample = messages.encode("sample", {"inputs": np.ones([3, 2], "f")})
    data = {
        "garbage": b"\x80\x04pickle",
        "huge": b"t2t1" + bytes(4) + b"\xff" * 8,
        "torn": sample[:-4],
        "lying": sample.replace(b"[3, 2]", b"[9, 2]"),
        "other": messages.encode("loss", {}),
        "late": sample + messages.encode("end", {}),
    }
    os.write(pipes[0], data.get(how, b""))
    if how == "killed":
        os.kill(os.getpid(), 9)
    if how in ("dies", "late", "quits"):
        sys.exit(0 if how == "quits" else 3)
    time.sleep(100)


PROGRAMS = {
    "rasr": rasr,
    "misbehave": misbehave,
    "texts": lambda: bridge.feed({"inputs": f"in {i}", "targets": "é\n"} for i in range(3)),
    "ctc": lambda: bridge.serve(
        loss=lambda request: ctc_loss(request.labels, request.log_posteriors),
        automaton=lambda request: ctc_edges(request.labels),
    ),
    "wrong": lambda: bridge.serve(
        loss=lambda request: (1.0, request.log_posteriors.T[:1]),
        automaton=lambda request: ctc_edges([99]),
    ),
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](*sys.argv[2:])
