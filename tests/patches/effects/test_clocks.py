import contextlib
import datetime
import time

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

X = torch.tensor([1.0, -2.0, 3.0])


def whole(fn):
    return torch.compile(fn, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "clock", [time.time, time.perf_counter, time.monotonic_ns, datetime.datetime.now, datetime.date.today]
)
def test_read_on_every_call(clock):
    def fn(x):
        start = clock()
        return x + 1, start, clock()

    step = whole(fn)
    for _ in range(2):
        before = clock()
        _, start, stop = step(X)
        assert before <= start <= stop <= clock()


def test_interval_covers_the_work():
    moments = []

    def backend(graph, inputs):
        return lambda *args: (moments.append(time.perf_counter()), graph(*args))[1]

    def fn(x):
        x.size(0)
        start = time.perf_counter()
        return x + 1, start, time.perf_counter()

    _, start, stop = torch.compile(fn, fullgraph=True, backend=backend)(X)
    assert start <= moments[0] <= stop


def test_arithmetic_formatting_and_storing(capsys):
    spans = []

    def fn(x):
        start = time.perf_counter()
        time.sleep(0.002)
        elapsed = (time.perf_counter() - start) * 1000
        spans.append(round(elapsed, 3))
        print(f"{elapsed:.0f} ms in {datetime.datetime.now().year}, {time.strftime('%Y')}")
        return x + 1, elapsed >= 2

    assert whole(fn)(X)[1] is True
    assert spans[0] >= 2
    assert capsys.readouterr().out.endswith(" ms in {0}, {0}\n".format(datetime.date.today().year))


def test_total_is_accumulated_by_one_graph(graphs):
    class Timed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = self.last = 0.0

        def forward(self, x):
            start = time.time()
            x = x + 1
            self.last = time.time()
            self.total += self.last - start
            return x

    model = Timed()
    step = torch.compile(model, fullgraph=True, backend=graphs)
    for _ in range(10):
        step(X)
    assert model.total > 0 and len(graphs) <= 2


def test_trace_cannot_use_the_time(declines):
    declines("", lambda x: x * time.time(), X)
    declines("", lambda x: x + 1 if time.time() > 0 else x, X)
    declines("", lambda x: x + 1 if time.time() else x, X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1, time.time(), x + 2, time.time()),
        lambda x: (time.time(), x + 1, time.time(), x + 2),
        lambda x: (print(x), time.time(), x + 1, time.time()),
    ],
)
def test_an_interval_never_covers_more(fn, declines):
    declines("sections", fn, X)


def test_sizes_and_switches_are_not_work():
    def fn(x):
        with torch.no_grad():
            rows, start = x.shape[0] + 1, time.time()
            x = x * rows
            return x, time.time() - start

    assert torch.compile(fn, fullgraph=True, backend="eager", dynamic=True)(X)[1] >= 0


@pytest.mark.torch("2.5-2.8, 2.16")  # In between, stock torch refuses the call.
def test_the_device_is_waited_for_before_each_reading(monkeypatch):
    waits = []

    def wait(*device):
        waits.append(time.perf_counter())

    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_synchronize", wait, raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", wait, raising=False)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "synchronize", wait)

    def fn(x):
        torch.cuda.synchronize("cuda:0")
        start = time.perf_counter()
        x = x + 1
        torch.cuda.synchronize("cuda:0")
        return x, start, time.perf_counter()

    def without_waits(graph, inputs):
        return lambda x: (waits.append("graph"), (x + 1,))[1]

    step = torch.compile(fn, fullgraph=True, backend=without_waits)
    step(X)
    waits.clear()
    _, start, stop = step(X)
    first, graph, second = waits
    assert graph == "graph" and first <= start <= second <= stop


def test_sections_decline(declines):
    declines("sections", lambda x: (time.time(), x + 1, time.time(), x + 2, time.time()), X)


def test_aliases_and_blocks_are_not_work():
    def fn(x):
        with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
            x, start = x.to("cpu").float(), time.time()
            x, taken = x * 2, time.time() - start
        return x.detach(), taken

    result, taken = torch.compile(fn, fullgraph=True, backend="eager")(X)
    assert torch.equal(result, X * 2) and taken >= 0


def test_a_conversion_that_copies_is_work(declines):
    declines("sections", lambda x: (x.to(torch.int64), time.time(), x + 1, time.time()), X)
