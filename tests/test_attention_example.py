"""`examples/attention.py` learns, and is the model that it is compared with."""

import importlib
import re

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import DATA, ROOT, needs_data, run_python

pytest.importorskip("tqdm")

EXAMPLE = ROOT / "examples" / "attention.py"


def accuracies(*arguments):
    output = run_python(EXAMPLE, "--seeds", 1, *arguments)
    return [float(found) for found in re.findall(r"test accuracy ([\d.]+)%", output)]


def test_learns_the_built_in_graph():
    assert accuracies("--epochs", 100)[0] > 85


def test_has_the_outputs_and_gradients_of_pyg(monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = importlib.import_module("attention")
    graph, results = example.built_in_graph(), []
    for model, edges in example.contestants(graph, compare=True).values():
        logits = model.eval()(graph.features, edges)
        torch.nn.functional.cross_entropy(logits, graph.labels).backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        results.append((logits, gradients))
    assert_close(*results)


@needs_data
@pytest.mark.slow
def test_is_within_two_points_of_pyg_on_cora():
    pytest.importorskip("torch_geometric")
    ours, theirs = accuracies(DATA / "cora.npz", "--compare", "--epochs", 100)
    assert ours > 77 and abs(ours - theirs) < 2
