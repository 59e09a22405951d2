"""Sampling and masked attention on a device."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import DeviceMismatchWarning, Sparse
from tests.helpers import ring, scattered

each_graph = pytest.mark.parametrize(
    "graph", [ring(200), ring(200) + scattered(200, 200, 0.03)], ids=["ring", "scattered"]
)


@each_graph
def test_samplers_draw_on_the_device(devices, graph):
    W, rows = Sparse(graph).to(devices[1]), torch.tensor([7, 0, 199, 8])
    block, nodes = W.sample_adj(rows, 2)
    subgraph, entries = W.saint_subgraph(rows.to(devices[1]))
    walks, drawn = W.random_walk(rows, 4), W.sample(3)
    assert {each.device for each in (block, nodes, subgraph, entries, walks, drawn)} == {W.device}
    block, nodes, walks = block.to_dense().cpu(), nodes.cpu(), walks.cpu()
    assert_close(block, graph[rows][:, nodes] * (block != 0))
    assert_close(block.count_nonzero(1), graph[rows].count_nonzero(1).clamp(max=2))
    assert_close(subgraph.to_dense().cpu(), graph[rows][:, rows])
    assert graph[walks[:, :-1], walks[:, 1:]].all() and graph.gather(1, drawn.cpu()).all()


@each_graph
def test_attention_gives_the_numbers_of_the_cpu(devices, graph):
    qkv, mask = torch.randn(3, 2, 3, 200, 8, requires_grad=True), Sparse(graph != 0)
    expected = F.scaled_dot_product_attention(*qkv, graph != 0)
    actual = F.scaled_dot_product_attention(*qkv.to(devices[1]), mask.to(devices[1]))
    assert_close(actual.cpu(), expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), qkv) for y in (actual, expected)))
    with pytest.warns(DeviceMismatchWarning):
        assert_close(F.scaled_dot_product_attention(*qkv.to(devices[1]), mask), actual)
