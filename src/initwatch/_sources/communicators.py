"""Whether an MPI communicator spans the world, by where its value comes from in the same file. Pure.

Asking the object itself would mean reading another thread's locals and calling MPI from our thread, and
both can harm the job. So every assignment, argument and return value that could reach the expression is
followed, whatever the order. It is the world only if all of them lead to `COMM_WORLD`.
"""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from .._model.evidence import Communicator
from .loops import called_name

_MAKES_A_SUBSET = re.compile(
    r"Split\w*|Create(_group|_cart|_graph|_intercomm)?|Sub|Spawn|Get_parent|\.COMM_SELF"
)
_UNTRACED, _WORLD = ast.Name(""), ast.Attribute(ast.Name(""), "COMM_WORLD")
_WITHOUT_MPI = {
    *sys.stdlib_module_names,
    "numpy",
    "torch",
    "jax",
}  # They have a `reduce` or `gather` of their own.


def _key(node: ast.expr) -> str:
    """`comm` for a variable, `.comm` for any attribute of that name, and `comm()` for a function's result."""
    if isinstance(node, ast.Call):
        return f"{called_name(node)}()"
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple):
        values = value.elts if isinstance(value, ast.Tuple) else [_UNTRACED] * len(target.elts)
        for pair in zip(target.elts, values, strict=False):
            yield from _assigned(*pair)
    else:
        yield _key(target), value


def _localise(file: ast.Module, expression: ast.Module, line: int) -> None:
    """Gives each function's variables names of their own, as in `comm@12`. `expression` stands on `line`."""
    functions = [node for node in ast.walk(file) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    for function in reversed(functions):  # Inner ones first. An outer one then no longer finds their names.
        nodes = list(ast.walk(function))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own -= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        if function.lineno <= line <= (function.end_lineno or 0):
            nodes += ast.walk(expression)
        for node in nodes:
            field = "arg" if isinstance(node, ast.arg) else "id"
            if (name := getattr(node, field, "")) in own and "@" not in name:
                setattr(node, field, f"{name}@{function.lineno}")


def _passed(function: ast.FunctionDef, calls: list[ast.Call]) -> Iterator[tuple[str, ast.expr]]:
    names = [
        parameter.arg for parameter in function.args.args if not parameter.arg.startswith(("self@", "cls@"))
    ]
    for name in names + [parameter.arg for parameter in function.args.kwonlyargs]:
        for call in calls or [ast.Call(_UNTRACED, [], [])]:
            given = {f"{keyword.arg}@{function.lineno}": keyword.value for keyword in call.keywords}
            given.update(zip(names, call.args, strict=False))
            yield name, given.get(name, _UNTRACED)


def _imported(alias: ast.alias) -> tuple[str, ast.expr]:
    return alias.asname or alias.name, _WORLD if alias.name == "COMM_WORLD" else _UNTRACED


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    calls = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls[called_name(node)].append(node)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from (pair for target in node.targets for pair in _assigned(target, node.value))
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            yield from _assigned(node.target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            yield from _assigned(node.target, _UNTRACED)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            yield from _assigned(node.optional_vars, node.context_expr)
        elif isinstance(node, ast.ImportFrom):
            yield from map(_imported, node.names)
        elif isinstance(node, ast.FunctionDef):
            yield from _passed(node, calls[node.name])
            returns = (
                inner.value for inner in ast.walk(node) if isinstance(inner, ast.Return) and inner.value
            )
            yield from ((f"{node.name}()", value) for value in returns)


def _is_of_another_library(expression: ast.Module, file: ast.Module) -> bool:
    """As in `np.add.reduce`."""
    imports = (alias for node in ast.walk(file) if isinstance(node, ast.Import) for alias in node.names)
    libraries = {
        alias.asname or package
        for alias in imports
        if (package := alias.name.partition(".")[0]) in _WITHOUT_MPI
    }
    return ast.unparse(expression).partition(".")[0] in libraries


def trace(expression: ast.Module, file: ast.Module, line: int) -> Communicator:
    """`expression` stands on that line of the file. Both trees are changed."""
    _localise(file, expression, line)
    if _is_of_another_library(expression, file):
        return "none"
    values = defaultdict(list)
    for key, value in _bindings(file):
        values[key].append(value)
    pending = [statement.value for statement in expression.body if isinstance(statement, ast.Expr)]
    followed: set[str] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.IfExp | ast.BoolOp):
            pending += [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values
        elif isinstance(node, ast.Call) and called_name(node) in ("Dup", "Clone"):
            pending.append(getattr(node.func, "value", _UNTRACED))
        elif not isinstance(node, ast.Constant) and (key := _key(node)) not in followed:
            followed.add(key)
            pending += values[key] if key else []
    origins = {key for key in followed if not key or not values[key]}
    if any(_MAKES_A_SUBSET.fullmatch(key.removesuffix("()")) for key in origins):
        return "subset"
    return "world" if origins and origins <= {".COMM_WORLD", "COMM_WORLD"} else "unknown"
