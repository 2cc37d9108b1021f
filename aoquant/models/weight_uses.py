"""A static analysis of which weights a module's forward pass reads as plain tensors.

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

Path = tuple[str, ...]  # a function's argument, then attributes and indices; `*` is one known only at run time

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta", "requires_grad"}


@lru_cache(maxsize=1024)
def weights_read(cls: type) -> frozenset[str]:
    """Patterns for the modules below an instance whose `.weight` its forward pass reads. `""` is the instance."""
    known: dict[FunctionType, set[Path]] = {}
    paths = (path for forward in _members(cls, "forward") for path in _reads(forward, cls, known))
    return frozenset(".".join(path[1:]) for path in paths if path[0] == "self")


def _reads(function: FunctionType, cls: type, known: dict[FunctionType, set[Path]]) -> set[Path]:
    """The modules whose weights a function reads, itself or through the methods and functions that it uses."""
    if function in known:
        return known[function]
    paths = known[function] = set()
    names = set(_names(function.__code__))
    passed_on: list[tuple[str, FunctionType, Path]] = []
    for name in sorted(names):
        for method in _members(cls, name):
            for path in list(_reads(method, cls, known)):
                if path[0] == "self":
                    paths.add(path)
                else:
                    passed_on.append((name, method, path))
        if (helper := _unwrapped(function.__globals__.get(name))) and helper.__module__ == function.__module__:
            passed_on += [(name, helper, path) for path in _reads(helper, cls, known)]
    if "weight" not in names and not passed_on:
        return paths
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        # Typed at a prompt, so there is no source: suspect every child that it names.
        paths |= {("self",), *(("self", name, *rest) for name in names for rest in ((), ("*",)))}
        return paths
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node in parents:
        match node:
            case ast.Attribute(value=owner, attr="weight", ctx=ast.Load()) if not _harmless(node, parents):
                paths.update(_paths(owner, tree, set()))
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)):
                for name, callee, (argument, *rest) in passed_on:
                    if name == called and (given := _argument(node, callee, argument)):
                        paths.update((*path, *rest) for path in _paths(given, tree, set()))
    return paths


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _unwrapped(member: object) -> FunctionType | None:
    """The function inside a property, a static method or a decorator."""
    member = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(member) if isinstance(member, FunctionType | staticmethod) else None
    return function if isinstance(function, FunctionType) else None


def _members(cls: type, name: str) -> Iterator[FunctionType]:
    """A class's method of that name, and each base class's that it goes on to."""
    for base in cls.__mro__:
        if base is not nn.Module and (function := _unwrapped(vars(base).get(name))):
            yield function
            if name not in function.__code__.co_names:
                return


def _argument(call: ast.Call, callee: FunctionType, name: str) -> ast.AST | None:
    positional = [each for each in callee.__code__.co_varnames[: callee.__code__.co_argcount] if each != "self"]
    given = dict(zip(positional, call.args, strict=False))
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), given.get(name))


def _harmless(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    match parents[node]:
        case ast.Attribute(attr=name) if name in _METADATA:
            return True
        case ast.Call(func=ast.Name(id="isinstance" | "hasattr")) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[_, weight, *_]) if (
            name in ("linear", "embedding") and weight is node
        ):
            return True
        case ast.Attribute(attr="T" | "mT") as transposed:
            product = parents[transposed]
            if isinstance(product, ast.BinOp) and isinstance(product.op, ast.MatMult) and product.right is transposed:
                return True
    return _only_in_training(node, parents) or _table_only_without_ids(node, parents)


def _table_only_without_ids(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether it is the token table under `if input_ids is None`, where Gemma 4 searches it for `inputs_embeds`."""
    if not ast.unparse(node).endswith(".embed_tokens.weight"):
        return False
    while node in parents:
        node, child = parents[node], node
        if isinstance(node, ast.If) and child in node.body and ast.unparse(node.test).endswith("input_ids is None"):
            return True
    return False


def _only_in_training(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether it is under `if self.training`, as the fused kernels of state-space models are."""
    while node in parents:
        node, child = parents[node], node
        if isinstance(node, ast.If) and child in node.body:
            both = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
            if "self.training" in map(ast.unparse, getattr(node.test, "values", []) if both else [node.test]):
                return True
    return False


def _paths(node: ast.AST, tree: ast.AST, following: set[str]) -> list[Path]:
    """What an expression may point to."""
    match node:
        case ast.Attribute(value=value, attr=name):
            return [(*path, name) for path in _paths(value, tree, following)]
        case ast.Subscript(value=value, slice=ast.Slice()):
            return _paths(value, tree, following)
        case ast.Subscript(value=value, slice=index):
            part = str(index.value) if isinstance(index, ast.Constant) else "*"
            return [(*path, part) for path in _paths(value, tree, following)]
        case ast.Name(id=name) if name not in following:
            bound = (path for statement in ast.walk(tree) for path in _bound(name, statement, tree, following | {name}))
            return [(name,), *bound]
    return []


def _bound(name: str, statement: ast.AST, tree: ast.AST, following: set[str]) -> list[Path]:
    """What a statement may bind a local variable to."""
    match statement:
        case ast.Assign(targets=[target], value=source) | ast.NamedExpr(target=target, value=source):
            if isinstance(target, ast.Name):
                return _paths(source, tree, following) if target.id == name else []
        case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
            pass
        case _:
            return []
    if not any(isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id == name for n in ast.walk(target)):
        return []
    # A loop or an unpacking: any module that the source mentions, or any member of one.
    mentioned = [path for node in ast.walk(source) for path in _paths(node, tree, following) if len(path) > 1]
    return mentioned + [(*path, "*") for path in mentioned]
