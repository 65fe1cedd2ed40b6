"""Importing this registers every built-in problem."""

import importlib
import pkgutil

from t2t.data_generators import (  # noqa: F401
    corpora,
    mixtures,
    own_files,
    program_problems,
    tfds_problems,
)

for package in corpora, own_files:
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
