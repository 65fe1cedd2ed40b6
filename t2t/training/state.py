"""Where a run stands: all that a checkpoint holds beside its arrays and its model's description."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from t2t.data_generators.reading.streams import Position


@dataclasses.dataclass
class TrainingState:
    """Each field is a key of a checkpoint's `state`. One that an older run lacks has its default.

    Attributes:
        data: Under "train", the checksum of the training data. Under "eval", that of the dev data,
            and the two settings that say how much of it is decoded, and how.
        stage: The index, the start and the overrides of its stage of growth.
        history: The evaluations that count, each with its step.
        past: Those of earlier stages or other dev data, each with the index of its stage.
        former_bests: The best steps under other dev data, or another measure.
        data_since: The step after which the training data was what it is now.
        made_by: t2t's version, and the folder of the user's code.
    """

    random_seed: int
    data: dict[str, Any]
    step: int = 0
    position: Position = dataclasses.field(default_factory=Position)
    stage: dict[str, Any] = dataclasses.field(default_factory=lambda: {"index": 0, "start": 0})
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    past: list[tuple[int, Any]] = dataclasses.field(default_factory=list)
    best_step: int | None = None
    former_bests: list[int] = dataclasses.field(default_factory=list)
    stopped_early: bool = False
    data_since: int = 0
    made_by: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> Self:
        values = {x.name: saved[x.name] for x in dataclasses.fields(cls) if x.name in saved}
        values["position"] = Position(*saved["position"])
        return cls(**values)

    @property
    def progress(self) -> tuple[int, int]:
        """A new checkpoint is needed only once this has changed."""
        return self.step, len(self.history)
