"""Effects in and around branches on tensor values."""

import contextlib
import functools
import io
import logging
import warnings

import pytest
import torch

from dynamo_polyfills.probing import assert_scenario

pytestmark = pytest.mark.torch("2.8-2.16")
X = torch.tensor([1.0, -2.0, 3.0])


def prints_alike(fn, grad=False, **options):
    def scenario(wrap):
        step, results = wrap(fn), []
        with contextlib.redirect_stdout(io.StringIO()) as out:
            for x in (X.abs(), X, -X, X * 100):
                try:
                    results.append(y := step(x := x.clone().requires_grad_(grad)))
                except ValueError as error:
                    results.append(str(error))
                else:
                    results.append(grad and torch.autograd.grad(y.sum(), x))
        return results, out.getvalue()

    assert_scenario(scenario, **options)


def test_nan_is_reported_and_replaced():
    def fn(x):
        loss = x.log().mean()
        if torch.isnan(loss):
            print("skipping a bad batch")
            loss = torch.zeros(())
        return loss

    prints_alike(fn)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_values_from_nested_arms(grad):
    def fn(x):
        print("start", x.shape)
        if x.sum() > 0:
            x = x @ torch.eye(3) * 2
            print("doubled", x, f"{x.max().item():.1f}")
            if x.max() > 10:
                print("large", x.argmax())
        else:
            print("negative", x.min())
        print("end")
        return x + 1

    prints_alike(fn, grad)


def test_logs_and_warnings_only_on_their_path():
    def scenario(wrap):
        logger, lines = logging.Logger("branch"), []
        logger.addFilter(lambda record: lines.append((record.getMessage(), record.lineno, record.funcName)))
        once = functools.cache(lambda: logger.error("once"))

        def fn(x):
            if x.min() < 0:
                logger.info("lowest %.1f", x.min())
                warnings.warn("clamped", BytesWarning, stacklevel=1)
                once()
                x = x.clamp(min=0)
            return x

        step = wrap(fn)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [(step(x), len(lines)) for x in (X.abs(), X, -X)]
        return results, lines, [w.lineno for w in caught if w.category is BytesWarning]

    assert_scenario(scenario)


def test_effects_before_a_raise_happen():
    def fn(x):
        print("checking", y := x * 2)
        if y.min() < 0:
            print("lowest", y.min(), f"of {y.numel()}")
            raise ValueError("negative: " + str(y.min()))
        print("passed")
        return y

    prints_alike(fn)


def test_loop_prints_once_for_each_turn():
    def fn(x):
        while x.sum() < 100:
            print("again")
            x = x.abs() * 2
        return x

    prints_alike(fn)


def test_retried_export_sees_outside_lists_as_they_were():
    calls = []

    class Model(torch.nn.Module):
        def forward(self, x):
            calls.append("called")
            return x + len(calls) if x.sum() > 0 else -x

    assert torch.export.export(Model(), (X,), strict=False).module()(X).equal(X + 1)
    assert calls == ["called"]
