import datetime
import time

import pytest
import torch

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
        x = x.double()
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


def test_sections_decline(declines):
    declines("sections", lambda x: (time.time(), x + 1, time.time(), x + 2, time.time()), X)
