"""Layer selection: each weight's scheme, from the model's structure and the caller's patterns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import nn

from aoquant.models.structure import HEAD, TABLE, Site, require_whole, sites
from aoquant.quantize.patterns import Names

Recipe = TypeVar("Recipe")  # a `Scheme`, or whatever else the caller quantizes with
Patterns = str | Iterable[str] | None


@dataclass
class Choice(Generic[Recipe]):
    """The decision for one weight: a scheme, or a reason to stay float."""

    site: Site
    scheme: Recipe | None
    reason: str | None = None
    unable: bool = False  # it stays float because it is unsupported, not by choice

    def give_up(self, reason: str) -> None:
        self.scheme, self.reason, self.unable = None, reason, True


def select(
    model: nn.Module,
    schemes: Recipe | Mapping[str, Recipe | None],
    *,
    exclude: Patterns = None,
    include: Patterns = None,
) -> list[Choice[Recipe]]:
    """A choice for each of the model's matrices, in order. It changes nothing and reads no values."""
    require_whole(model, "quantized")  # a slice would get other scales than the whole
    found = {site.name: site for site in sites(model)}
    names = Names(name for name, _ in model.named_parameters(remove_duplicate=False))
    excluded = {name: pattern for pattern in listed(exclude) for name in names.matching(pattern, "exclude")}
    included: set[str] = set()
    for pattern in listed(include):
        matched = _quantizable(names.matching(pattern, "include"), found, f"include pattern {pattern!r}")
        # A table has to be named: a pattern that also takes in ordinary layers is not asking for it.
        broad = not all(found[name].skip_reason for name in matched)
        included |= {name for name in matched if not (broad and found[name].skip_reason == TABLE)}
    mapping = schemes if isinstance(schemes, Mapping) else {"*": schemes}
    keys = _assign(mapping, names, found, included)
    # A table takes the head that is tied to it along, since the pair saves memory only as one tensor.
    for name in [name for name in included if found[name].skip_reason == TABLE and name in keys]:
        for other in found[name].shared:
            if other.skip_reason in (HEAD, TABLE) and other.name not in included and keys.get(other.name, "*") == "*":
                keys[other.name] = keys[name]
                included.add(other.name)

    choices: dict[str, Choice[Recipe]] = {}
    for name, site in found.items():
        # A module that the model holds under two names answers to both.
        aliases = [name, *(other.name for other in site.shared if other.module is site.module)]
        key = next((keys[alias] for alias in aliases if keys.get(alias, "*") != "*"), keys.get(name))
        excluder = next((excluded[alias] for alias in aliases if alias in excluded), None)
        reason: str | None
        if excluder is not None:
            reason = f"excluded by {excluder!r}"
        elif site.skip_reason and included.isdisjoint(aliases):
            reason = site.skip_reason
        elif site.unsupported_reason:
            reason = site.unsupported_reason
        elif key is None:
            reason = "no pattern of the mapping matches it"
        else:
            reason = "the mapping gives it no scheme" if mapping[key] is None else None
        scheme = None if reason or key is None else mapping[key]
        choices[name] = Choice(site, scheme, reason, unable=reason is not None and reason == site.unsupported_reason)
    _resolve_ties(choices, included)
    return list(choices.values())


def require_some(choices: list[Choice[Recipe]]) -> None:
    """Refuse a selection that would leave the whole model float."""
    if any(choice.scheme is not None for choice in choices):
        return
    reasons = Counter(choice.reason for choice in choices)
    detail = "; ".join(f"{count} × {reason}" for reason, count in reasons.most_common(6))
    raise ValueError(
        f"nothing to quantize: every matrix stays float ({detail}). include= overrides a default skip."
        if choices
        else "nothing to quantize: the model has no linear layer and no experts."
    )


def listed(patterns: Patterns) -> list[str]:
    if patterns is None:
        return []
    return list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]


def _quantizable(matched: set[str], found: dict[str, Site], what: str) -> set[str]:
    """Those of the matched parameters that can be quantized, which must be some."""
    if possible := {name for name in matched if name in found and not found[name].unsupported_reason}:
        return possible
    name = min(matched, key=lambda name: (name not in found, name))
    reason = found[name].unsupported_reason if name in found else "it is not a matrix"
    raise ValueError(f"{what} matches nothing that can be quantized. {name}: {reason}.")


def _assign(
    mapping: Mapping[str, Recipe | None], names: Names, found: dict[str, Site], included: set[str]
) -> dict[str, str]:
    """Each parameter's key: its own name, or else the first pattern that matches, or else `*`."""
    keys: dict[str, str] = {}
    for key in sorted(mapping, key=lambda key: (key == "*", key not in found and f"{key}.weight" not in found)):
        matched = set(found) if key == "*" else {key} if key in found else names.matching(key, "mapping")
        if key != "*" and mapping[key] is not None:
            matched = _quantizable(matched, found, f"mapping pattern {key!r}")
            # "lm_head" can only mean the head, but "mlp" is not asking for the router inside it.
            if all(found[name].skip_reason for name in matched):
                included |= matched
        free = [name for name in matched if name not in keys]
        if not free and key != "*" and any(mapping[keys[name]] != mapping[key] for name in matched):
            raise ValueError(
                f"mapping pattern {key!r} has no effect, because {keys[min(matched)]!r} takes its weights first. "
                "Put the narrower pattern first."
            )
        keys |= dict.fromkeys(free, key)
    return keys


def _resolve_ties(choices: dict[str, Choice[Recipe]], included: set[str]) -> None:
    """A tied tensor is quantized at all its sites or in none, since a second copy would add memory."""
    staying = {name for name, choice in choices.items() if choice.scheme is None}
    for name, choice in choices.items():
        for other in choice.site.shared:
            if choice.scheme is None:
                break
            theirs = choices[other.name].scheme
            may_untie = name in included and other.module is not choice.site.module and choice.site.skip_reason != TABLE
            if other.name in staying and not may_untie:
                choice.scheme, choice.reason = None, f"tied to {other.name}, which stays float"
            elif theirs is not None and theirs != choice.scheme:
                raise ValueError(
                    f"{name} and {other.name} are one tensor, but the mapping gives them {choice.scheme} and {theirs}. "
                    "Give both the same scheme."
                )
