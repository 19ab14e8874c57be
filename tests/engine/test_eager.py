"""Eager code is untouched: none of the package's code runs, so no result can differ."""

import copy
import logging
import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import dynamo_polyfills
from dynamo_polyfills import catalog
from dynamo_polyfills.probing import assert_same

OURS = (str(Path(dynamo_polyfills.__file__).parent), str(catalog.folder()))


def job():
    """Uses in eager mode much of what the patches take over in a trace."""
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.LSTM(4, 4), torch.nn.TransformerEncoderLayer(4, 2, 8)])
    model[1].register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(1))
    with sdpa_kernel(SDPBackend.MATH), torch.device("cpu"):
        y = checkpoint(model[1], model[0](x)[0], use_reentrant=False)
    logging.getLogger(__name__).debug("%s", y)
    y.retain_grad()
    F.ctc_loss(y.log_softmax(2), torch.tensor([1, 2]), torch.tensor([5, 5]), torch.tensor([1, 1])).backward()
    optimizer.step()
    state = pickle.loads(pickle.dumps(copy.deepcopy(model.state_dict())))
    return y.grad, dict(state), torch.get_rng_state()


def test_an_eager_job_runs_none_of_our_code_and_gets_stocks_results(revert):
    job()  # An import may still apply a patch that was waiting for it.
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        patched = job()
    finally:
        sys.setprofile(None)
    assert __file__ in files and not [file for file in files if file.startswith(OURS)]
    revert()
    assert_same(patched, job())
