"""Which weights a module's code uses as plain tensors, found by reading that code.

A quantized weight can be multiplied by, and little else. Mamba's `self.dt_proj.weight @ x` would fail on the first
forward pass, long after the float weight is gone. Running the model to find out needs inputs that we do not have.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

from torch import nn

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta", "requires_grad"}
_HARMLESS_CALLS = {"isinstance", "hasattr", "linear"}


@lru_cache(maxsize=1024)
def weights_read(cls: type[nn.Module]) -> frozenset[str]:
    """Patterns for the modules below an instance whose `.weight` its forward pass reads. `""` is the instance."""
    paths: set[str] = set()
    for function in _forward_functions(cls):
        names = set(_names(function.__code__))
        if "weight" not in names:
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError):
            # Typed at a prompt, so there is no source: suspect every child that it names.
            paths |= {"", *names, *(f"{name}.*" for name in names)}
        else:
            paths.update(_reads(tree))
    return frozenset(paths)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _forward_functions(cls: type[nn.Module]) -> Iterator[FunctionType]:
    """`forward`, and the methods and properties that it reaches."""
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        name = waiting.pop()
        for base in cls.__mro__:
            member = vars(base).get(name)
            member = member.fget if isinstance(member, property) else member
            if base is nn.Module or not isinstance(member, FunctionType):
                continue
            if isinstance(function := inspect.unwrap(member), FunctionType):
                yield function
                names = set(_names(function.__code__))
                waiting += names - seen
                seen |= names
                if name not in names:  # it does not go on to the base class's method
                    break


def _reads(tree: ast.AST) -> Iterator[str]:
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node in parents:
        is_weight = isinstance(node, ast.Attribute) and node.attr == "weight" and isinstance(node.ctx, ast.Load)
        if is_weight and isinstance(node, ast.Attribute) and not _harmless(node, parents):
            yield from (".".join(path) for path in _paths(node.value, tree, set()))


def _harmless(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    match parents[node]:
        case ast.Attribute(attr=name) if name in _METADATA:
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _HARMLESS_CALLS
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
    return False


def _paths(node: ast.AST, tree: ast.AST, following: set[str]) -> list[tuple[str, ...]]:
    """Where below `self` an expression may point, with `*` for a part that is known only at run time."""
    match node:
        case ast.Name(id="self"):
            return [()]
        case ast.Attribute(value=value, attr=name):
            return [(*path, name) for path in _paths(value, tree, following)]
        case ast.Subscript(value=value, slice=index):
            part = str(index.value) if isinstance(index, ast.Constant) else "*"
            return [(*path, part) for path in _paths(value, tree, following)]
        case ast.Name(id=name) if name not in following:
            return [path for statement in ast.walk(tree) for path in _bound(name, statement, tree, following | {name})]
    return []


def _bound(name: str, statement: ast.AST, tree: ast.AST, following: set[str]) -> list[tuple[str, ...]]:
    """What a statement may bind a local variable to."""
    match statement:
        case ast.Assign(targets=[target], value=source) | ast.NamedExpr(target=target, value=source):
            if isinstance(target, ast.Name):
                return _paths(source, tree, following) if target.id == name else []
        case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
            pass
        case _:
            return []
    if not any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(target)):
        return []
    # A loop or an unpacking: any module that the source mentions, or any member of one.
    mentioned = [path for node in ast.walk(source) for path in _paths(node, tree, following) if path]
    return mentioned + [(*path, "*") for path in mentioned]
