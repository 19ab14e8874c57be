import numpy as np
import pytest
import torch

from dynamo_polyfills.probing import assert_scenario

X = torch.arange(4.0)
pytestmark = pytest.mark.torch("2.6-2.16")


def drops_layers(x):
    for gain in (2, 3, 5):
        if np.random.uniform(0, 1) < 0.5:
            continue
        x = x * gain
    return x + 1


def mixes_up(x):
    share = np.random.beta(0.4, 0.4)
    return share * x + (1 - share) * x[torch.from_numpy(np.random.permutation(len(x)))]


def picks_from_an_array(x):
    return x[torch.from_numpy(np.random.choice(np.arange(1, 4), 2, replace=False))] * np.random.gamma(2)


def draws_after_a_branch(x):
    x = x + 1 if x.sum() > 0 else x - 1
    return x + torch.from_numpy(np.random.rand(*x.shape))


def seeds(x):
    np.random.seed(3)
    return x + np.random.poisson(4)


@pytest.mark.parametrize(
    "program", [drops_layers, mixes_up, picks_from_an_array, draws_after_a_branch, seeds]
)
def test_numbers_and_final_states_are_eagers(program):
    def scenario(wrap):
        step = wrap(program)
        np.random.seed(0)
        torch.manual_seed(0)
        return [step(X) for _ in range(4)], np.random.rand(), torch.rand(1)

    assert_scenario(scenario)


def test_a_draw_on_one_path_is_declined(revert):
    revert("values")
    with pytest.raises(
        torch._dynamo.exc.TorchDynamoException, match="np.random.rand cannot be traced inside"
    ):
        torch.compile(lambda x: x * np.random.rand() if x.sum() > 0 else x + 1, fullgraph=True)(X)
