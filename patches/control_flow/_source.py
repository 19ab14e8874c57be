"""Finds the text of a code object and compiles a rewritten twin of it."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType

from ._rewrite import PREFIX, Unconvertible, rewrite

Definition = ast.FunctionDef | ast.Lambda

_FUTURES = sum({getattr(__future__, name).compiler_flag for name in ("annotations", "barry_as_FLUFL")})


def is_converted(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(name.startswith(PREFIX) for name in code.co_names) or any(map(is_converted, inner))


def convert(code: CodeType) -> CodeType | None:
    """A twin with the same arguments, cells, file and line numbers, or None if it would be no different."""
    return _convert(code, code.co_filename)


@functools.lru_cache(maxsize=256)
def _convert(code: CodeType, filename: str) -> CodeType | None:
    """`filename` is an argument because code objects from different files can be equal."""
    text = "".join(linecache.getlines(filename))
    if not text:
        raise Unconvertible("its source is not available. Define it in a file or a notebook cell")
    for module in _units(text, code):
        for node in _definitions(module, code):
            # Compiling in place keeps closures, `super()` and private names as they were.
            if code in _functions(module, code) and _is_source_of(module, node, code):
                rewrite(node)
                return next((twin for twin in _functions(module, code) if is_converted(twin)), None)
    raise Unconvertible("its source does not match its code. If the file was edited, import it again")


def _units(text: str, code: CodeType) -> Iterator[ast.Module]:
    """What the interpreter may have compiled: the whole file, or in a notebook one statement of the cell."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except SyntaxError:
        return
    yield module
    yield from (ast.Module([statement], []) for statement in module.body)


def _definitions(module: ast.Module, code: CodeType) -> list[Definition]:
    """The definitions with this name on this line, innermost first."""
    found: list[Definition] = []
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno):
            found.append(node)
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
                found.append(node)
    return found[::-1]


def _is_source_of(module: ast.Module, node: Definition, code: CodeType) -> bool:
    """A line can hold several lambdas. The right one is the one whose change makes `code` disappear."""
    if not isinstance(node, ast.Lambda):
        return True
    body, before = node.body, _functions(module, code).count(code)
    node.body = ast.copy_location(ast.Tuple([copy.deepcopy(body)], ast.Load()), body)
    after = _functions(module, code).count(code)
    node.body = body
    return after < before


def _functions(module: ast.Module, like: CodeType) -> list[CodeType]:
    flags = like.co_flags & _FUTURES | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user saw the file's warnings when it was imported.
        found = [compile(module, like.co_filename, "exec", flags, dont_inherit=True)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [c for c in found if (c.co_name, c.co_firstlineno) == (like.co_name, like.co_firstlineno)]
