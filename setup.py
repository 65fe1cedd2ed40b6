"""Metadata, entry points and package data."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
COMMANDS = ["avg_all", "bleu", "datagen", "decoder", "eval", "exporter", "import", "launch", "ops"]
COMMANDS += ["compare", "server", "sweep", "trainer"]
EXTRAS = {
    "audio": ["av>=14.1", "soxr>=0.5"],
    "beam": ["apache-beam>=2.60"],
    "datasets": ["datasets>=4.0"],  # Earlier ones run a repository's code.
    # TensorFlow's own packages have no nvcc. What CUDA 13's builds carries its runtime with it.
    "gpu": ["tensorflow[and-cuda]>=2.21,<2.22", "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"],
    "lexicon": ["flashlight-text>=0.0.7"],
    "metrics": ["rouge-score>=0.1.2", "scikit-learn>=1.4", "seqeval>=1.2.2"],
    "onnx": ["onnxruntime>=1.20", "tf2onnx>=1.17"],
    "plots": ["matplotlib>=3.8"],
    # Transformers asks for a tokenizers below 1.0, whose interface is another.
    "pretrained": [
        "huggingface_hub>=2.0",
        "jinja2>=3.1.6",
        "safetensors>=0.5",
        "tokenizers>=0.22,<1",
    ],
    "serve": [
        "python-multipart>=0.0.18",
        "starlette>=0.40",
        "tensorflow-text>=2.21,<2.22",
        "uvicorn>=0.30",
    ],
    "sweeps": ["optuna>=4.0"],
    "video": ["av>=14.1"],
}
TOOLS = [
    "hypothesis",
    "mypy",
    "openai",
    "pytest",
    "pytest-xdist>=3.8",
    "ruff",
    "selenium",
    "setuptools>=70.1",
]
TOOLS += ["mkdocs>=1.6,<2", "mkdocstrings[python]>=0.27"]
TOOLS += ["ipykernel", "nbclient"]  # They run the tutorial's notebook.
TOOLS += ["soundfile>=0.13"]  # The tests write their recordings with it.

setup(
    name="t2t",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "t2t/_version.py").read_text("utf-8"))[0],
    description="An experiment runner for sequence learning, on TensorFlow and gin",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",  # TensorFlow 2.21 has no later build.
    packages=find_packages(include=["t2t", "t2t.*"]),
    package_data={
        "t2t": ["py.typed", "configs/*.gin"],
        "t2t.inference.serving": ["page.html"],
        "t2t.ops": ["kernels/*/*"],
        "t2t.data_generators.corpora": ["cmudict/*"],
    },
    install_requires=[
        "absl-py>=2.1",
        "backports.tarfile>=1.2; python_full_version < '3.11.4'",
        "filelock>=3.13",
        "filetype>=1.2",
        "gin-config>=0.5,<0.6",
        "importlib_resources",  # tensorflow-datasets needs it and does not say so.
        "numpy>=1.26",
        "pillow>=10.1",
        "pooch>=1.8.2",
        "rapidfuzz>=3.9",
        "sacrebleu>=2.4,<3",
        "sentencepiece>=0.2.1,<0.3",
        "tensorboard>=2.20",
        "tensorflow>=2.21,<2.22",
        "tensorflow-datasets>=4.9.9,<5",
        "tqdm>=4.66",
        "urllib3>=2.2",
        "xopen>=2.1",
    ],
    extras_require={
        **EXTRAS,
        "dev": [*TOOLS, *(x for k in EXTRAS if k != "gpu" for x in EXTRAS[k])],
    },
    entry_points={
        "console_scripts": [
            f"t2t-{name.replace('_', '-')} = t2t.bin.t2t_{name}:main" for name in COMMANDS
        ]
    },
)
