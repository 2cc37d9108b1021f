"""The config strings that name a size instead of a scheme: `auto-4.5bit` and `auto-6GB`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal

_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_UNITS = {unit.lower(): unit for unit in _BYTES} | dict.fromkeys(("bit", "bits", "bpw"), "bit")


@dataclass(frozen=True)
class Budget:
    """A limit on the bytes of all a model's parameters."""

    amount: Decimal
    unit: str

    def bytes_for(self, parameters: int) -> int:
        return int(self.amount * parameters / 8 if self.unit == "bit" else self.amount * _BYTES[self.unit])

    def __str__(self) -> str:
        return f"auto-{self.amount:f}{self.unit}"


def parse_budget(text: object) -> Budget | None:
    """The budget that a config string names, or None if it does not start with `auto`."""
    if not isinstance(text, str) or not (name := text.strip().lower()).startswith("auto"):
        return None
    found = re.fullmatch(r"auto[-_ ]?(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})[- ]?([a-z]+)", name)
    # Read as bytes, "auto-4b" would be refused for a reason that only confuses.
    if not found or found[2] not in _UNITS or (found[2] == "b" and Decimal(found[1]) <= 32):
        raise ValueError(
            f"unknown config string {text!r:.60}. A budget is bits a parameter, as in 'auto-4.5bit', or a size, as in "
            "'auto-6GB', 'auto-5.5GiB' or 'auto-800MB'."
        )
    return Budget(Decimal(found[1]), _UNITS[found[2]])
