"""The public interface as plain data: signatures, attributes of results, command-line flags and the server's routes."""

import argparse
import dataclasses
import inspect
import types
from contextlib import suppress
from unittest import mock

from fastapi.openapi.utils import get_openapi

import aoquant
from aoquant import cli
from aoquant.serve import bodies
from aoquant.serve.app import create_app

REQUIRED = "required"


def describe(results):
    """Each part of the interface, with its members and what a caller relies on in each.

    `results` are instances of the classes that public functions return.
    """
    found = {"aoquant": dict.fromkeys(aoquant.__all__, "exported")}
    for value in [*(getattr(aoquant, name) for name in aoquant.__all__), *map(type, results)]:
        found |= _class(value) if isinstance(value, type) else {f"{value.__name__}()": signature(value)}
    found |= {f"aoquant {command}": _flags(_parser(command)) for command in cli.COMMANDS}
    found["the flags of add_arguments"] = _flags(aoquant.add_arguments(argparse.ArgumentParser()))
    return found | _server()


def differences(old, new):
    """What a program that was written against `old` could no longer do with `new`."""
    found = []
    for part, members in old.items():
        now = new.get(part, {})
        found += [f"{part}: {n} was {v!r}, and is {now.get(n)!r}" for n, v in members.items() if now.get(n) != v]
        found += [f"{part}: {n} is new and required" for n, v in now.items() if n not in members and REQUIRED in v]
    return found


def signature(function):
    found = {}
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            found[each.kind.description] = "taken"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            found[f"{each.name} by position"] = str(index)
        if each.kind is not each.POSITIONAL_ONLY:
            found[each.name] = REQUIRED if each.default is each.empty else f"defaults to {each.default!r}"
    return found


def _class(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("aoquant")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name == "_repr_html_"}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    methods = {name for name in names if inspect.isroutine(getattr(cls, name, None))}
    found = {cls.__name__: {name: "method" if name in methods else "attribute" for name in sorted(names)}}
    if cls.__name__ in aoquant.__all__:
        found[f"{cls.__name__}()"] = signature(cls)
    return found | {f"{cls.__name__}.{name}()": signature(getattr(cls, name)) for name in sorted(methods)}


def _parser(command):
    """The parser of a subcommand, taken from `main` as it is about to parse."""
    patch = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with patch as parse, suppress(SystemExit):
        cli.main([command])
    return parse.call_args.args[0]._subparsers._group_actions[0].choices[command]


def _flags(parser):
    found, positionals = {}, [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"argument {positionals.index(action)}"]:
            found[name] = REQUIRED if action.required else f"defaults to {action.default!r}"
            found[f"{name} values"] = "one" if action.nargs is None else str(action.nargs)
            found |= {f"{name} {choice}": "a choice" for choice in action.choices or ()}
    return found


def _server():
    app = create_app(types.SimpleNamespace(max_length=8), "name", api_key=None, max_request_bytes=1)
    paths = get_openapi(title="aoquant", version="1", routes=app.routes)["paths"]
    found = {"routes": {f"{method.upper()} {path}": "served" for path in paths for method in paths[path]}}
    for body in (bodies.Chat, bodies.Message, bodies.StreamOptions, bodies.Completion, bodies.Embeddings):
        fields = body.model_fields.items()
        found[f"the JSON of {body.__name__}"] = {n: REQUIRED if f.is_required() else "optional" for n, f in fields}
    return found
