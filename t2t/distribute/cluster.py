"""The workers of a job, as `TF_CONFIG` lists them. This imports no TensorFlow."""

import dataclasses
import json
import os
import re

from t2t.errors import UserError, excerpt

# The exit status after a failure that a restart may mend, as EX_TEMPFAIL in sysexits.h.
RESTART_STATUS = 75

_ADDRESS = re.compile(r"\[?([^\s,\[\]]+?)\]?:([1-9][0-9]{0,4})")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Every worker's `host:port`, the chief first, and the place of this one."""

    addresses: tuple[str, ...] = ("",)
    index: int = 0

    @classmethod
    def from_environment(cls) -> "Cluster":
        text = os.environ.get("TF_CONFIG", "").strip()
        try:
            config = json.loads(text or "{}")
            return cls._from_config(config["cluster"], config["task"]) if config else cls()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error if isinstance(error, UserError) else f"it must be like {_EXAMPLE}"
            raise UserError(f"Cannot use TF_CONFIG={excerpt(text, 200)}: {cause}.") from None

    @classmethod
    def _from_config(cls, jobs: dict[str, list[str]], task: dict) -> "Cluster":
        if others := sorted(jobs.keys() - {"chief", "worker"}):
            raise UserError(f"there are only a chief and workers, and no {others[0]}")
        addresses = (*jobs.get("chief", []), *jobs.get("worker", []))
        for address in addresses:
            match = _ADDRESS.fullmatch(address)
            if not match or int(match[2]) >= 2**16 or addresses.count(address) > 1:
                raise UserError(f"each task needs a host:port of its own, unlike {address!r}")
        own, index = jobs.get(task["type"], []), int(task["index"])
        if not 0 <= index < len(own):
            raise UserError(f"the cluster has no {task['type']} {index}")
        return cls(addresses, addresses.index(own[index]))

    def to_json(self) -> str:
        task = {"type": "worker", "index": self.index}
        return json.dumps({"cluster": {"worker": self.addresses}, "task": task})

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def chief(self) -> tuple[str, int]:
        """Its host and port."""
        match = _ADDRESS.fullmatch(self.addresses[0])
        assert match
        return match[1], int(match[2])

    def name(self, index: int) -> str:
        return f"worker {index} ({self.addresses[index]})"
