"""Importing this registers every built-in model and hparam set."""

import importlib
import pkgutil

from t2t import models

for module in pkgutil.iter_modules(models.__path__, "t2t.models."):
    importlib.import_module(module.name)
