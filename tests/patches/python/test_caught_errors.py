import contextlib

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario
from tests.patches.python.programs import ROWS, X, caught, expressions, whole

test_kinds = expressions(
    lambda x: (caught(lambda: x.view(2, 2), RuntimeError), caught(lambda: x[5], IndexError)),
    lambda x: (caught(lambda: x.size(3), IndexError), caught(lambda: x.transpose(0, 1), IndexError)),
    lambda x: caught(lambda: torch.cat([x, x[None]]), RuntimeError),
    lambda x: caught(lambda: torch.nn.functional.linear(x, torch.ones(2, 2)), RuntimeError),
    lambda x: caught(lambda: (x + 1).quant_scale, AttributeError),
)


def project(x, weight):
    try:
        return weight @ x
    except RuntimeError:
        return weight.T @ x


@pytest.mark.parametrize("dynamic", [False, True])
def test_shape_mismatch(dynamic):
    weights = [torch.rand(shape, requires_grad=True) for shape in ((3, 2), (2, 3), (3, 4), (3, 3))]
    assert_compiles(project, *[(X, weight) for weight in weights], dynamic=dynamic)


@pytest.mark.slow
def test_inductor():
    assert_compiles(project, (X, torch.ones(3, 2)), backend="inductor")


def test_export():
    assert_exports(project, (X, torch.ones(3, 2)), (-X, torch.rand(3, 2)), strict=True)


@whole((X,), ROWS[0])
def test_the_class_is_eagers(x):
    try:
        return x.sum(dim=1)
    except RuntimeError:
        return x * 0
    except IndexError:
        return x.sum()


@pytest.mark.torch("2.7-2.16")
@whole(*ROWS, dynamic=True)
def test_the_text_is_eagers(x):
    try:
        return x + torch.ones(7, 2)
    except RuntimeError as error:
        return x + 1, error.args[0]


@whole()
def test_suppress(x):
    with contextlib.suppress(IndexError):
        x = x.squeeze(3)
    return x + 1


def test_an_attribute_that_appears_later():
    def scenario(wrap):
        def fn(x):
            try:
                gain = x.quant_scale
            except AttributeError:
                gain = 2.0
            return x * gain

        fn, x = wrap(fn), X.clone()
        first = fn(x)
        x.quant_scale = 5.0
        return first, fn(x)

    assert_scenario(scenario)


def test_an_error_that_nothing_catches_still_fails():
    with pytest.raises(RuntimeError, match="size|shape"):
        torch.compile(lambda x: x.view(2, 2), backend="eager", fullgraph=True)(X)


def test_the_failed_check_is_guarded():
    def fn(x):
        return caught(lambda: x[6] * 2, IndexError), caught(lambda: x.view(4, -1) * 2, RuntimeError), x + 1

    assert_compiles(fn, *[(torch.arange(float(size)),) for size in (3, 7, 8, 5, 4)], dynamic=True)
