import sys
import threading

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def whole(fn, backend="aot_eager"):
    return torch.compile(fn, fullgraph=True, backend=backend)


def test_reentrant_and_repeated():
    again, plain = threading.RLock(), threading.Lock()

    def fn(x):
        again.acquire()
        try:
            with again, plain:
                x = x + plain.locked()
            with plain:
                return x * 2
        finally:
            again.release()

    assert_compiles(fn, (X,), (-X,))
    assert not plain.locked() and not again._is_owned()


def test_held_over_the_graph_and_the_writes():
    lock, seen = threading.Lock(), []

    class Box:
        value = None

    def backend(graph, inputs):
        return lambda *args: (seen.append(lock.locked()), graph(*args))[1]

    def fn(x):
        with lock:
            box.value = x + 1

    class Dying:
        def __del__(self):
            seen.append(lock.locked())

    box, step = Box(), whole(fn, backend)
    step(X)
    box.value = Dying()
    step(X)
    assert seen == [True] * 3 and not lock.locked()


def test_a_waiting_call_sees_what_the_holder_wrote():
    lock, settings, results = threading.Lock(), {"op": "add"}, []

    def fn(x, *rest, gain=2, **more):
        with lock:
            return x + gain + rest[0] + more["shift"] if settings["op"] == "add" else x * gain

    step = whole(fn)
    step(X, 1, shift=1)
    caller = threading.Thread(target=lambda: results.append(step(X, 1, shift=1)))
    with lock:
        caller.start()
        while caller.is_alive() and sys._current_frames()[caller.ident].f_code.co_name != "_take_all":
            caller.join(0.01)
        assert not results
        settings["op"] = "mul"
    caller.join()
    assert results[0].equal(X * 2)


def test_released_when_the_graph_raises():
    lock = threading.Lock()

    def fn(x, index):
        with lock:
            return x[index]

    with pytest.raises(IndexError) as caught:
        whole(fn)(X, torch.tensor([7]))
    assert caught.traceback and not lock.locked()


def test_graph_break_under_the_lock():
    lock, seen = threading.Lock(), []
    look = torch._dynamo.disable(lambda: seen.append(lock.locked()))

    def fn(x):
        with lock:
            x = x + 1
            look()
        lock.acquire()
        x = x * 2
        look()
        lock.release()
        look()
        return x

    assert torch.compile(fn, backend="eager")(X).equal((X + 1) * 2)
    assert seen == [True, True, False]


def test_hooks_installed_once_under_a_lock():
    lock = threading.Lock()

    def scenario(wrap):
        layers, seen = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU()), []

        def fn(x):
            if not getattr(layers, "hooked", False):
                with lock:
                    for layer in layers:
                        layer.register_forward_hook(lambda module, args, out: seen.append(out))
                    layers.hooked = True
            return layers(x)

        step = wrap(fn)
        return step(X), step(-X), layers(X), seen

    assert_scenario(scenario)


def test_trying_declines(declines):
    lock = threading.Lock()
    declines("time limit", lambda x: x + lock.acquire(blocking=False), X)


def test_other_kinds_in_a_block():
    condition, semaphore = threading.Condition(), threading.BoundedSemaphore()

    def fn(x):
        with condition, semaphore:
            return x + 1

    assert_compiles(fn, (X,), (-X,))
    assert semaphore.acquire(blocking=False) and not condition._is_owned()
