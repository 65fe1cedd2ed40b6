"""One stage of growth. A run that does not grow has one, the full model."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Stage:
    """It makes the updates after `start`, up to `end`.

    Attributes:
        end: None for the full model, which trains up to `train_steps`.
        overrides: The hparams in which it differs from the full model.
        copy: How it takes over the weights of the stage before.
        at_input: Whether its new layers come first in their stacks.
    """

    index: int = 0
    start: int = 0
    end: int | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    copy: str = "exact"
    at_input: bool = False

    def __str__(self) -> str:
        steps = f"from step {self.start + 1}" + (f" to {self.end}" if self.end else "")
        shown = (
            f"{len(value)} frozen" if name == "frozen_prefixes" else f"{name}={value}"
            for name, value in self.overrides.items()
        )
        copy = f"; copy mode {self.copy}{', new layers at the input' * self.at_input}"
        return (
            f"stage {self.index}, {steps}: {', '.join(shown) or 'the full model'}"
            f"{copy * bool(self.index)}"
        )
