"""A user directory. `--t2t_usr_dir=examples/my_project` imports this, which registers the rest."""

from . import hooks, hparams_sets, models, problems

__all__ = ["hooks", "hparams_sets", "models", "problems"]
