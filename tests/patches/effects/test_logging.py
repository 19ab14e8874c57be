import dataclasses
import functools
import logging
import logging.handlers
import traceback

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from dynamo_polyfills.probing import assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])
LOG = logging.getLogger("effects_tests")


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        error = record.exc_info and traceback.format_exception(*record.exc_info)
        place = record.pathname, record.lineno, record.funcName
        self.lines.append(
            (record.name, record.levelno, record.getMessage(), place, error, vars(record).get("tag"))
        )


def logs_alike(fn, levels=(logging.INFO,) * 2, inputs=(X, X * 2, X), **options):
    def scenario(wrap):
        step, collector, before = wrap(fn), Collector(), logging.root.level
        collector.addFilter(lambda record: record.name.startswith(("root", LOG.name)))
        logging.root.addHandler(collector)
        try:
            results = []
            for level, x in zip(levels, inputs, strict=False):
                logging.root.setLevel(level)
                results.append(step(x))
        finally:
            logging.root.removeHandler(collector)
            logging.root.setLevel(before)
            LOG.setLevel(logging.NOTSET)
        assert collector.lines or logging.DEBUG not in levels
        return results, collector.lines

    assert_scenario(scenario, **options)


@pytest.mark.parametrize("target", [LOG, logging, logging.LoggerAdapter(LOG, {"tag": 1})], ids=type)
def test_every_level(target):
    def fn(x):
        target.debug("entered")
        target.info("peak %.1f of %d", x.max(), x.numel())
        y = x + 1
        target.warning(f"{y} and {y.sum():.2f}")
        target.error("%(y)s", {"y": y}, extra={"tag": 2})
        target.critical(y)
        target.log(25, "rows %s", [y.shape, (y.dtype, None)])
        return y

    logs_alike(fn, (logging.INFO, logging.DEBUG, logging.ERROR))


def test_other_ways_to_reach_a_method():
    say = LOG.info

    def fn(x):
        say("bound")
        getattr(LOG, "warn" + "ing")("by name from %s", LOG.name)
        logging.getLogger("effects_tests").getChild("inner").error("looked up")
        return x + 1

    logs_alike(fn)


def test_queries_follow_the_level():
    logs_alike(
        lambda x: x * LOG.getEffectiveLevel() if LOG.isEnabledFor(logging.INFO) else x + LOG.level,
        (logging.INFO, logging.ERROR, logging.INFO),
    )


def test_level_set_during_the_call():
    def fn(x):
        LOG.setLevel(logging.DEBUG)
        LOG.debug("shown %s", x + 1)
        LOG.setLevel(logging.ERROR)
        LOG.warning("hidden")
        return x + 1

    logs_alike(fn)


def test_stack_level_names_the_caller():
    def note():
        LOG.info("helper's caller", stacklevel=2)
        LOG.info("outside the compiled call", stacklevel=3)

    def fn(x):
        note()
        return x + 1

    logs_alike(fn)


def test_exception_is_attached():
    def fn(x):
        try:
            raise ValueError("bad option")
        except ValueError as error:
            LOG.exception("falling back")
            LOG.error("because of %r", error, exc_info=True)
        return x + 1

    logs_alike(fn)


def test_exception_is_given():
    def fn(x):
        try:
            raise KeyError("bias")
        except KeyError as error:
            LOG.error("falling back", exc_info=error)
        return x + 1

    logs_alike(fn)


def test_a_traceback_through_a_call_is_left_to_eager_mode(declines):
    def check():
        raise ValueError("bad option")

    def fn(x):
        try:
            check()
        except ValueError:
            LOG.exception("falling back")
        return x + 1

    declines("whole traceback", fn, X)
    declines("stack_info", lambda x: (x + 1, LOG.error("here", stack_info=True)), X)
    logs_alike(fn, fullgraph=False)


def test_values_are_those_of_the_moment():
    @dataclasses.dataclass
    class Stats:
        count: int
        total: torch.Tensor

    def fn(x):
        y, seen = x * 2, [1]
        stats = Stats(1, y)
        LOG.info("%s %s %s", y, seen, stats)
        y.add_(1)
        seen.append(2)
        stats.count = 2
        LOG.info("%s %s %s", y, seen, stats)
        return y

    logs_alike(fn)


def test_methods_that_a_library_adds(monkeypatch):
    def advise(self, message):
        self.warning("advice: " + message)

    @functools.cache
    def warning_once(self, message):
        self.warning(message)

    monkeypatch.setattr(logging.Logger, "advise", advise, raising=False)
    monkeypatch.setattr(logging.Logger, "warning_once", warning_once, raising=False)

    def fn(x):
        LOG.advise("pad your inputs")
        for _ in range(2):
            LOG.warning_once("slow path")
        return x + 1

    def scenario(wrap):
        warning_once.cache_clear()
        step, collector = wrap(fn), Collector()
        monkeypatch.setattr(LOG, "handlers", [collector])
        return step(X), step(X), collector.lines, warning_once.cache_info()

    assert_scenario(scenario)


def test_subclass_that_calls_super():
    class Loud(logging.Logger):
        def info(self, message):
            super().info(message.upper())

    def scenario(wrap):
        logger, collector = Loud("loud"), Collector()
        logger.addHandler(collector)
        return wrap(lambda x: (logger.info("quiet"), x + 1))(X), collector.lines

    assert_scenario(scenario)


def test_dynamic_sizes_are_not_fixed(graphs):
    def fn(x):
        LOG.info("rows %d", x.shape[0])
        LOG.info("shape %s", x.shape)
        return x + 1

    logs_alike(fn, [logging.INFO] * 3, [torch.ones(n) for n in (3, 4, 5)], dynamic=True, backend=graphs)
    assert len(graphs) == 1


def test_disabled_call_leaves_the_graph_and_guards_alone(graphs):
    class Layer(torch.nn.Module):
        def __init__(self, index):
            super().__init__()
            self.log, self.name = logging.Logger(f"layer{index}", logging.INFO), f"layer{index}"

        def forward(self, x):
            self.log.debug("%s got %s", self.name, x)
            return x + 1

    for index in range(3):
        torch.compile(Layer(index), fullgraph=True, backend=graphs)(X)
    (graph,) = graphs
    assert sum(node.op.startswith("call") for node in graph.graph.nodes) == 1


def test_gradients_and_the_printed_autograd_state():
    def scenario(wrap):
        weight, collector, logger = torch.nn.Parameter(X.clone()), Collector(), logging.Logger("grad")
        logger.addHandler(collector)

        def fn(x):
            y = x * weight
            logger.info("%s %s %s", y, weight, x)
            return y.sum()

        wrap(fn)(X).backward()
        return weight.grad, collector.lines

    assert_scenario(scenario)


def test_checkpoint_declines_unless_the_level_disables_the_call(declines):
    logger = logging.Logger("checkpointed", logging.INFO)

    def block(level, x):
        logger.log(level, "in the block")
        return x.sin()

    def fn(x, level):
        return checkpoint(functools.partial(block, level), x, use_reentrant=False)

    assert_scenario(lambda wrap: wrap(fn)(X, logging.DEBUG))
    declines("inside a subgraph|HigherOrder", fn, X, logging.INFO)


def test_handler_and_frame_sharing_a_list_stay_in_order(declines):
    def build():
        events, logger = [], logging.Logger("shared")
        logger.addFilter(lambda record: events.append("logged"))

        def fn(x):
            events.append("before")
            logger.info("middle")
            events.append("after")
            return x + 1

        return fn, events

    declines("also uses", build()[0], X)
    assert_scenario(lambda wrap: [(wrap(fn)(X), events) for fn, events in [build()]], fullgraph=False)


def test_graph_break_between_calls():
    def fn(x):
        LOG.info("before %s", x + 1)
        torch._dynamo.graph_break()
        LOG.info("after %s", x + 2)
        return x + 3

    logs_alike(fn, fullgraph=False)


def test_export_holds_no_effect():
    class Model(torch.nn.Module):
        def forward(self, x):
            LOG.warning("exported %s", x)
            return x + 1

    if torch.__version__ < "2.6":
        pytest.skip("stock export fails on a logger's result")
    program = torch.export.export(Model(), (X,), strict=True)
    assert sum(node.op == "call_function" for node in program.graph.nodes) == 1


@settings(max_examples=6)
@given(st.lists(st.sampled_from(["log", "update", "rebind", "debug"]), min_size=1, max_size=6))
def test_any_interleaving_with_updates(steps):
    torch._dynamo.reset()

    def fn(x):
        y = x.clone()
        for step in steps:
            if step == "update":
                y.mul_(2)
            elif step == "rebind":
                y = y + 1
            else:
                LOG.log(logging.INFO if step == "log" else logging.DEBUG, "%s", y[1:])
        return y

    logs_alike(fn)


@pytest.mark.slow
def test_inductor():
    def fn(x):
        y = x * 2
        LOG.info("%s", y)
        return y.add_(1)

    logs_alike(fn, backend="inductor")


@pytest.mark.gpu
def test_cuda_graphs_stay_whole():
    def fn(x):
        y = x * 2
        LOG.info("%s", y)
        return (y + 1).sum()

    def scenario(wrap):
        step, kept = wrap(fn), logging.handlers.BufferingHandler(100)
        LOG.addHandler(kept), LOG.setLevel(logging.INFO)
        try:
            results = [step(X.cuda() * k).item() for k in range(5)]
        finally:
            LOG.removeHandler(kept), LOG.setLevel(logging.NOTSET)
        return results, [record.getMessage() for record in kept.buffer]

    assert_scenario(scenario, backend="inductor", mode="reduce-overhead")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.torch("2.8-2.16")
def test_only_the_handled_exception_gets_its_traceback():
    def another(x):
        try:
            raise ValueError("bad option")
        except ValueError:
            LOG.error("falling back", exc_info=KeyError("never raised"))
        return x + 1

    def with_a_cause(x):
        error = ValueError("bad option")
        error.__cause__ = KeyError("bias")
        try:
            raise error
        except ValueError:
            LOG.exception("falling back")
        return x + 1

    logs_alike(another, fullgraph=False)
    logs_alike(with_a_cause, fullgraph=False)


def test_a_helper_logs_its_callers_exception():
    def report():
        LOG.exception("falling back")

    def fn(x):
        try:
            raise ValueError("bad option")
        except ValueError:
            report()
        return x + 1

    logs_alike(fn)
