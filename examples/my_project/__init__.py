"""A user directory. `--t2t_usr_dir=examples/my_project` imports this, which registers the rest."""

from . import bottlenecks, hooks, hparams_sets, models, problems

__all__ = ["bottlenecks", "hooks", "hparams_sets", "models", "problems"]
