"""Calibration methods, which choose a weight's codes and scales: RTN, AWQ, GPTQ, and both together."""

from __future__ import annotations

METHODS = ("rtn", "awq", "gptq", "best")


def parse_method(method: str | None) -> str:
    name = "rtn" if method is None else str(method).strip().lower()
    if name not in METHODS:
        both = " 'best' does what both 'awq' and 'gptq' do." * ("awq" in name and "gptq" in name)
        raise ValueError(f"unknown method {method!r:.60}.{both} The methods are: {', '.join(METHODS)}.")
    return name
