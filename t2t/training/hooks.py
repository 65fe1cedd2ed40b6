"""Users' code in the training loop. Gin passes it in: `Experiment.hooks = [@MyHook()]`."""

from collections.abc import Mapping

from t2t.models.model import Model

__all__ = ["Hook"]


class Hook:
    """Override either method. A hook's own state is not saved in checkpoints."""

    def after_step(self, step: int, model: Model) -> None:
        """Called after each update.

        Args:
            step: The number of the update, from 1.
            model: The one in training.
        """

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the results of each evaluation.

        Args:
            step: The number of the last update.
            metrics: By name.
        """
