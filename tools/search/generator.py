"""Makes up small programs in which a few features meet inside branches and loops on tensor values.

A program's globals are those of `SETUP`. In a template, `{n}` is a variable that may be assigned or written
to, `{s}` one that is read, `{v}` an expression and `{t}` a test on data. Every tensor has three elements.
"""

from __future__ import annotations

import dataclasses
import random
import re
import textwrap

SETUP = """\
import logging
import torch
from torch.utils.checkpoint import checkpoint

class Box:
    gain = 1.5

def steps():
    for step in range(1, 40):
        yield step * 0.25

def smooth(t):
    return (t * weight).tanh()

def gated(t):
    return t.sin() if t[1] > 0 else t * 2

weight = torch.nn.Parameter(torch.tensor([0.5, -1.5, 2.0]), requires_grad=GRAD)
spare = torch.nn.Parameter(torch.tensor([1.25, 0.75, -0.5]), requires_grad=GRAD)
norm = torch.nn.BatchNorm1d(3, momentum=0.5, eps=0.1).requires_grad_(GRAD)
total, average = torch.tensor([0.1, -0.2, 0.3]), torch.tensor([-0.3, 0.2, 0.1])
generator = torch.Generator().manual_seed(1)
box, notes, log = Box(), [], logging.getLogger("generated")
box.last = torch.ones(3)
"""


@dataclasses.dataclass(frozen=True)
class Feature:
    statements: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    start: str = ""
    end: str = ""
    """Makes the feature's state show in the result."""
    rare: tuple[str, ...] = ()
    """Statements that are declined in most places."""


# fmt: off
_BASE = Feature(
    statements=("{n} = {v}", "{n} = {v}", "{n} = {v}", "k += 1", "a, b = b, a"),
    values=("{s} + {s}", "{s} * 0.5", "-{s}", "{s}.cumsum(0)", "{s} * {s}.sin()", "{s} + k", "{s}.flip(0)",
            "torch.ones(3)"),
    tests=("{s}.sum() > 0", "{s}[0] > 0", "({s} < 0).any()", "{s}.max().item() > 1", "{s}.sum().item() <= 0",
           "{s}[1] > {s}[2]", "{s}[0] > 0 and {s}[2] > 0.4", "not {s}[1] > 0 or k == 1",
           "{s}.isfinite().all()"),
)
FEATURES = {
    "writes": Feature(
        statements=("{n} += {s} * 2", "{n}[0] = 1.5", "{n}.mul_(-0.5)", "{n}.data.add_(1)",
                    "total.add_({s}.detach())", "total[1:] = {s}.detach()[:2] * 2", "total.data.mul_(-2)",
                    "torch.neg({s}.detach(), out=average)"),
        values=("{s} + total",),
        tests=("total.sum() > 0.5",),
    ),
    "foreach": Feature(
        statements=("torch._foreach_mul_([total, average], -1.5)", "torch._foreach_add_([{n}], 1)",
                    "torch._foreach_lerp_([average], [{s}.detach()], 0.5)",
                    "a, b = torch._foreach_neg([a, b])"),
        values=("{s} * average",),
        tests=("average[0] > 0",),
    ),
    "buffers": Feature(
        statements=("{n} = norm(torch.stack([{s}, {s} * 2 + 1]))[0]", "norm(torch.stack([{s}, y + 1]))"),
        values=("{s} + norm.running_mean",),
        tests=("norm.running_mean[0] > 0.25", "norm.num_batches_tracked > 1"),
    ),
    "parameters": Feature(
        statements=("with torch.no_grad():\n    weight.mul_(-0.9)", "spare.data.add_(0.5)",
                    "with torch.no_grad():\n    spare.clamp_(-0.25, 1)\n{n} = {s} * spare"),
        values=("{s} * weight", "{s} + spare"),
        tests=("weight[0] > 0",),
    ),
    "hooks": Feature(
        statements=("{n} = {s} * weight", "{n} = {s} * spare.exp()"),
        values=("{s} * weight", "{s} + spare", "{s}.abs().sqrt() * spare"),
    ),
    "aliases": Feature(
        statements=("{n} = {s}", "state['t'] = {v}", "{n} = state['t'] * 2", "{n}[:2].add_(1)"),
        values=("{s}", "{s}.view(3)", "{s}[:]", "{s}.detach()", "{s}[:1].expand(3)", "{s}.contiguous()"),
        start="state = dict(t=y * 3)",
        end=" + state['t']",
    ),
    "attributes": Feature(
        statements=("box.last = {s}.detach() * 2", "box.gain = 2.0"),
        values=("{s} * box.gain", "{s} + box.last"),
    ),
    "draws": Feature(
        statements=("{n} = {s} + torch.rand(3, generator=generator)", "{n} = {s} * torch.rand(3)",
                    "average.uniform_(-1, 1)", "{n} = torch.nn.functional.dropout({s}, 0.5)"),
        values=("{s} + torch.randn(3, generator=generator)", "{s} - torch.rand_like(y)"),
        tests=("torch.rand(()) > 0.5",),
    ),
    "iterators": Feature(
        statements=("for step in iter([0.5, 2.0]):\n    {n} = {s} * step", "{n} = {s} * next(steps())"),
        start="scales = dict(slow=steps(), fast=iter(range(2, 40)))",
        end=" * next(scales['slow']) + next(scales['fast'])",
        rare=("{n} = {s} + next(scales['slow'])", "{n} = {s} * next(scales['fast'])"),
    ),
    "effects": Feature(
        statements=("print('here', k)", "print(f'{({s} > 0).sum().item()} positive')",
                    "log.warning('at %d', k)", "log.warning('%s', ({s} > 0).sum())"),
        rare=("notes.append(k)", "notes.append({s}.detach() * 2)"),
    ),
    "raises": Feature(
        statements=("if {t}:\n    raise ValueError(f'at {k}')", "if {t}:\n    raise ValueError('bad')"),
        rare=("try:\n    if {t}:\n        raise ValueError('caught')\nexcept ValueError:\n    k += 2",
              "try:\n    if {t}:\n        raise ValueError('late')\nfinally:\n    total.add_(1)"),
    ),
    "values": Feature(
        statements=("extra = None if {t} else {v}", "extra = {v}",
                    "{n} = {s} if extra is None else extra * 5"),
        start="extra = None",
        end=" + (1 if extra is None else extra * 5)",
    ),
    "checkpoints": Feature(
        statements=("{n} = checkpoint(smooth, {s}, use_reentrant=False)",
                    "{n} = checkpoint(gated, {s} * 2, use_reentrant=False)"),
    ),
    "identity": Feature(
        statements=("{n} = {s}", "{n} = {s}.detach()", "{n} = torch.stack([{s}, {s}], 1)[:, 0]",
                    "{n} = {s} if {t} else weight", "a = x", "b = y"),
        end=" + (3 if {i} else 0)",
    ),
}
_QUESTIONS = ("a is x", "a is not b", "b is y", "x is b", "{n}.requires_grad", "{n}.is_contiguous()",
              "isinstance({n}, torch.nn.Parameter)")
# fmt: on


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    features: tuple[str, ...]
    grad: bool
    backend: str


def draw(choices: random.Random) -> Program:
    """Few features for each program make it likely that those few meet."""
    names = tuple(sorted(choices.sample(list(FEATURES), choices.choice([2, 2, 3]))))
    needs_gradients = {"hooks", "checkpoints", "parameters"} & set(names)
    grad = choices.random() < (0.9 if "hooks" in names else 0.4 if needs_gradients else 0.12)
    backend = "aot_eager" if grad or choices.random() < 0.25 else "eager"
    # The backward pass of a nest takes long to compile.
    depth = 2 if choices.random() < (0.1 if grad else 0.4) else 1
    while True:
        writer = _Writer(choices, [FEATURES[name] for name in names])
        body = writer.body(depth)
        if writer.used.issuperset(writer.features):
            return Program(f"def program(x, y):\n{_indented(body)}\n", names, grad, backend)


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


@dataclasses.dataclass
class _Writer:
    choices: random.Random
    features: list[Feature]
    used: set[Feature] = dataclasses.field(default_factory=set)

    def body(self, depth: int) -> str:
        lines = ["a, b, k = x * 2, y + 1, 0", *(feature.start for feature in self.features if feature.start)]
        lines += [self.statement() for _ in range(self.choices.choice([0, 1]))]
        lines.append(self.compound(depth, in_loop=False))
        lines += [self.statement() for _ in range(self.choices.choice([0, 1, 1]))]
        if self.choices.random() < 0.2:
            lines.append(self.compound(1, in_loop=False))
        lines.append(self.fill(f"return a + b * 3{''.join(feature.end for feature in self.features)}, k"))
        return "\n".join(lines)

    def compound(self, depth: int, in_loop: bool) -> str:
        kind = self.choices.choices(["if", "else", "elif", "while", "for", "fixed"], [9, 5, 1, 2, 1, 1])[0]
        if kind in ("if", "else", "elif"):
            heads = ["if {t}:", *["elif {t}:"] * (kind == "elif"), *["else:"] * (kind != "if")]
            return "\n".join(f"{self.fill(head)}\n{self.block(depth - 1, in_loop)}" for head in heads)
        head = {
            "while": "while k < 3 and ({t}):\n    k += 1",
            "for": "for _ in range(({s} > 0).sum()):",
            "fixed": "for _ in range(2):\n    if {t}:\n        break",
        }[kind]
        return f"{self.fill(head)}\n{self.block(depth - 1, True)}"

    def block(self, depth: int, in_loop: bool) -> str:
        lines = [self.statement() for _ in range(self.choices.choice([1, 1, 2]))]
        if depth and self.choices.random() < 0.7:
            lines.insert(self.choices.randint(0, len(lines)), self.compound(depth, in_loop))
        elif self.choices.random() < 0.12:
            jump = self.choices.choice(["return {v}, k", *["break", "continue"] * in_loop])
            lines.insert(self.choices.randint(0, len(lines)), self.fill(f"if {{t}}:\n    {jump}"))
        return _indented("\n".join(lines))

    def statement(self) -> str:
        rare = [template for feature in self.features for template in feature.rare]
        if rare and self.choices.random() < 0.15:
            return self.fill(self.choices.choice(rare))
        return self.pick("statements", 0.75)

    def pick(self, part: str, share: float) -> str:
        """`share` of the picks come from the program's features."""
        offers = [feature for feature in self.features if getattr(feature, part)]
        feature = self.choices.choice(offers) if offers and self.choices.random() < share else _BASE
        self.used.add(feature)
        return self.fill(self.choices.choice(getattr(feature, part)))

    def fill(self, template: str) -> str:
        makers = {
            "n": lambda: self.choices.choice("aabbx"),
            "s": lambda: self.choices.choice("abxy"),
            "v": lambda: self.pick("values", 0.5),
            "t": lambda: self.pick("tests", 0.3),
            "i": lambda: self.fill(self.choices.choice(_QUESTIONS)),
        }
        return re.sub(r"\{([nsvti])\}", lambda found: makers[found[1]](), template)
