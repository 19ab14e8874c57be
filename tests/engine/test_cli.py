import json
import logging

import pytest
import torch

import dynamo_polyfills
from dynamo_polyfills import catalog, cli
from dynamo_polyfills.cli import check
from dynamo_polyfills.cli.isolation import Outcome


def test_status_lists_every_patch(capsys):
    assert cli.main(["status"]) == 0
    table = capsys.readouterr().out
    assert all(patch_id in table for patch_id in catalog.ids()) and "applied" in table


@pytest.mark.parametrize(
    "argv, cause",
    [
        (["check", "sdpa.parms"], "'sdpa.params'"),
        (["check", "--jobs", "0"], "positive"),
        (["explain"], "name a script"),
    ],
)
def test_bad_arguments_name_the_cause(capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert cause in capsys.readouterr().err


def test_check_runs_the_real_probe(python):
    done = python(None, "-m", "dynamo_polyfills", "check", "--json", "sdpa.params")
    (result,) = json.loads(done.stdout)["patches"]
    assert (result["stock"]["result"], result["patched"]["result"]) == ("fails", "passes")
    assert "[1/1] sdpa.params: patched" in done.stderr


def test_check_fails_when_an_applied_patch_does_not_hold(monkeypatch, capsys):
    monkeypatch.setattr(check, "run_probe", lambda patch_id, patched: Outcome("fails", "[bold]x[/oops]"))
    assert cli.main(["check", "sdpa.params"]) == 1
    assert "sdpa.params: [bold]x[/oops]" in capsys.readouterr().out


EXPLAINED = """\
import sys, torch

@torch.compile(backend="eager")
def fn(x):
    x = x + torch.cuda.device_count()
    torch._dynamo.graph_break()
    return x + 1

fn(torch.ones(1))
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def test_explain_passes_output_and_status_through(python, tmp_path):
    (tmp_path / "job.py").write_text(EXPLAINED)
    command = (None, "-m", "dynamo_polyfills", "explain")
    done = python(*command, "job.py", "--json", "a b", status=3)
    assert done.stdout == "__main__ ['--json', 'a b']\n"
    assert "job.py:5  backends.queries" in done.stderr and "job.py:6" in done.stderr

    done = python(*command, "--json", "--output", "report.json", "-m", "job", "-x", status=3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.stdout == "__main__ ['-x']\n"
    assert [(f["patch"], f["line"]) for f in report["fired"]] == [("backends.queries", 5)]
    assert [b["line"] for b in report["graph_breaks"]] == [6]


def test_explain_refuses_a_missing_script(python):
    assert (
        "no script 'nope.py'" in python(None, "-m", "dynamo_polyfills", "explain", "nope.py", status=2).stderr
    )


@pytest.mark.parametrize("fullgraph", [False, True])
def test_explain_one_function(caplog, fullgraph):
    def fn(x):
        x = x + torch.cuda.device_count()
        torch._dynamo.graph_break()
        return x + 1

    with caplog.at_level(logging.DEBUG, "dynamo_polyfills"):
        found = dynamo_polyfills.explain(fn, torch.ones(1), fullgraph=fullgraph)
    first = fn.__code__.co_firstlineno
    assert [(f.patch, f.file, f.line) for f in found.fired] == [("backends.queries", __file__, first + 1)]
    assert [b.line for b in found.graph_breaks] == [first + 2] and found.graph_breaks[0].advice in str(found)
    assert f"backends.queries fired at {__file__}:{first + 1}" in caplog.text
