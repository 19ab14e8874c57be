"""Generated programs against eager. A number stands for the same program in every run."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import io
import linecache
import logging
import random
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import generator, runner, verdicts
from .generator import Program
from .verdicts import Call, Verdict

INPUTS = [
    ([1.0, 2.0, 3.0], [0.5, -1.0, 0.25]),
    ([-1.0, -2.0, -3.0], [2.0, 1.0, 0.5]),
    ([-0.5, 2.0, 0.25], [-4.0, -1.0, 1.0]),
    ([0.75, float("nan"), -1.5], [1.5, 0.0, -2.0]),  # Last, as it spreads to the state.
]
_STATE = ("weight", "spare", "norm", "total", "average", "box", "notes")
_NOT_ON_DATA = re.compile(r" is |requires_grad|is_contiguous|isinstance")


def numbered(number: int) -> Program:
    """The first program from this seed that eager mode can run, and whose calls take different paths."""
    choices = random.Random(number)
    while True:
        program = generator.draw(choices)
        paths, calls = _paths(program)
        if len(set(paths)) > 1 and all(type(call.error) in (type(None), ValueError) for call in calls):
            return program


def check(program: Program, backend: str | None = None) -> Verdict:
    backend = backend or program.backend
    compiled = functools.partial(torch.compile, fullgraph=True, backend=backend)
    verdict = verdicts.judge(list(_calls(program)), _calls(program, compiled))
    if verdict.outcome not in verdicts.FAILURES:
        return verdict
    return verdicts.unless_stock(verdict, lambda: _on_stock(program, backend))


def _calls(program: Program, prepare: Callable[[Any], Any] = lambda fn: fn, **more: Any) -> Iterator[Call]:
    """Call the program on each input. Its globals are new, and last from call to call."""
    text, hooked = io.StringIO(), dict[str, list[Any]]()
    with _module(program, more) as scope:
        scope["log"].handlers, scope["log"].propagate = [logging.StreamHandler(text)], False
        parameters = {name: scope[name] for name in ("weight", "spare")}
        for name in parameters if program.grad and "hooks" in program.features else ():
            seen = hooked[name] = []
            scope[name].register_hook(lambda grad, seen=seen: seen.append(grad if grad is None else grad * 1))
            scope[name].register_post_accumulate_grad_hook(lambda _, seen=seen: seen.append("accumulated"))
        parameters.update(scope["norm"].named_parameters())
        run = prepare(scope["program"])
        for number, (first, second) in enumerate(INPUTS):
            x, y = torch.tensor(first), torch.tensor(second, requires_grad=program.grad)
            error, result = None, (None, None)
            torch.manual_seed(number)
            with contextlib.redirect_stdout(text):
                try:
                    result = run(x, y)
                    verdicts.backward([result[0], x])
                except Exception as raised:
                    error = raised
            seen = verdicts.snapshot(
                result=result, x=x, y=y, **{name: scope[name] for name in _STATE},
                is_input=[result[0] is x, result[0] is y],
                requires_grad=[getattr(t, "requires_grad", None) for t in (result[0], x)],
                gradients={name: t.grad for name, t in {"y": y, **parameters}.items()},
                hooked=hooked, text=text.getvalue(),
                generator=scope["generator"].get_state(), random=torch.get_rng_state(),
            )  # fmt: skip
            yield Call(error, seen)
            for calls in (scope["notes"], *hooked.values()):
                calls.clear()
            for parameter in parameters.values():
                parameter.grad = None


@contextlib.contextmanager
def _module(program: Program, more: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The globals of a module with the program, whose source the patches can find."""
    source = f"{generator.SETUP}\n{program.source}"
    module = types.ModuleType(f"generated_{abs(hash(source))}")
    file = f"<{module.__name__}>"
    vars(module).update(more, GRAD=program.grad)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, file, "exec"), vars(module))
        yield vars(module)
    finally:
        linecache.cache.pop(file, None)
        sys.modules.pop(module.__name__, None)


def _rewritten(program: Program, template: str) -> Program:
    """Put each test on data and each loop count into `template`, and leave out what stock cannot trace."""

    def replaced(test: ast.expr) -> ast.expr:
        text = ast.unparse(test)
        return test if _NOT_ON_DATA.search(text) else ast.parse(template.format(text), mode="eval").body

    tree = ast.parse(re.sub(r"(print|log\.warning)\(.*", "pass", program.source))
    for node in list(ast.walk(tree)):
        if isinstance(node, (ast.If, ast.IfExp, ast.While)):
            node.test = replaced(node.test)
        elif isinstance(node, ast.For) and ast.unparse(node.iter).startswith("range"):
            node.iter.args[0] = replaced(node.iter.args[0])
    return dataclasses.replace(program, source=ast.unparse(tree) + "\n")


def _paths(program: Program) -> tuple[list[tuple[int, ...]], list[Call]]:
    """What each test gives in each eager call, and those calls."""
    answers: list[int] = []
    paths, calls = [], []
    noted = _rewritten(program, "note({})")
    for call in _calls(noted, note=lambda answer: answers.append(int(answer)) or answers[-1]):
        calls.append(call)
        paths.append(tuple(answers))
        answers.clear()
    return paths, calls


def _on_stock(program: Program, backend: str) -> Verdict:
    """Each call is compiled with its branches resolved. A raise or a generator may break the graph."""
    paths, _ = _paths(program)
    resolved = _rewritten(program, "next(answers)")
    source = resolved.source.replace("(x, y):\n", "(x, y, path):\n    answers = iter(path)\n", 1)
    resolved = dataclasses.replace(resolved, source=source)

    def along_the_paths(wrap: Callable[[Any], Any]) -> Iterator[Call]:
        remaining = iter(paths)
        return _calls(resolved, lambda fn: lambda x, y: wrap(fn)(x, y, next(remaining)))

    def compiled(fn: Any) -> Any:
        torch._dynamo.reset()
        return torch.compile(fn, backend=backend)

    return verdicts.judge(list(along_the_paths(lambda fn: fn)), along_the_paths(compiled))


def main(arguments: list[str] | None = None) -> int:
    parser = runner.parser(f"{__doc__} A name reads `hooks+raises grad aot_eager`. The range is 0:3000.")
    options = parser.parse_args(arguments)
    items = []
    index, shards = options.shard
    options.shard = (1, 1)  # Another shard's programs need not be made.
    for number in (options.range or range(3000))[index - 1 :: shards]:
        program = numbered(number)
        mode = "grad" if program.grad else "plain"
        name = f"{'+'.join(program.features)} {mode} {options.backend or program.backend}"
        if re.search(options.match, name):
            job = functools.partial(check, program, options.backend)
            items.append(runner.Item(number, name, (*program.features, f"({mode})"), job, program.source))
    return runner.run(items, options)


if __name__ == "__main__":
    sys.exit(main())
