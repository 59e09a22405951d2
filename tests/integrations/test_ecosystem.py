import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import SparseParameter
from tests.helpers import Layer, assert_holds, masked, ring, scattered

LAYERS = {
    "GCN": lambda pyg: pyg.GCNConv(4, 3),
    "GCN unnormalized": lambda pyg: pyg.GCNConv(4, 3, normalize=False),
    "SAGE": lambda pyg: pyg.SAGEConv(4, 3),
    "SAGE max": lambda pyg: pyg.SAGEConv(4, 3, aggr="max"),
    "GIN": lambda pyg: pyg.GINConv(nn.Linear(4, 3)),
    "GAT": lambda pyg: pyg.GATConv(4, 3, heads=2),
    "GAT with edges": lambda pyg: pyg.GATConv(4, 3, edge_dim=1, add_self_loops=False),
    "GraphConv": lambda pyg: pyg.GraphConv(4, 3),
    "APPNP": lambda pyg: pyg.APPNP(3, 0.1),
    "SGConv": lambda pyg: pyg.SGConv(4, 3, K=2),
}


@pytest.mark.parametrize("adjacency", [ring().abs(), scattered(6, 6).abs()], ids=["ring", "other"])
@pytest.mark.parametrize("name", LAYERS)
def test_pyg_layer_agrees_with_native_csr(name, adjacency):
    layer = LAYERS[name](pytest.importorskip("torch_geometric.nn")).double()
    x = torch.randn(len(adjacency), 4, dtype=torch.float64, requires_grad=True)
    ours = SparseParameter(adjacency)
    actual, expected = layer(x, ours), layer(x, adjacency.to_sparse_csr())
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (actual, expected)))

    def native_loss(step):
        return layer(x, ours.with_values(ours.values().detach() + step).to_sparse_csr()).sum()

    slopes = torch.stack([native_loss(h) - native_loss(-h) for h in 1e-6 * torch.eye(ours.nnz())])
    (gradient,) = torch.autograd.grad(actual.sum(), ours, materialize_grads=True)
    assert_close(gradient.values(), slopes / 2e-6, rtol=1e-4, atol=1e-6)


def test_lightning_with_mixed_precision(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, weight):
            super().__init__()
            self.layer = Layer(weight)

        def training_step(self, x, index):
            output = self.layer(x)
            assert output.dtype == torch.bfloat16
            return output.float().square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)

    data = torch.utils.data.DataLoader(torch.randn(12, 5), batch_size=4)
    models = Model(SparseParameter(ring().float())), Model(masked(ring().float()))
    for model in models:
        options = {"accelerator": "cpu", "default_root_dir": tmp_path, "logger": False}
        trainer = lightning.Trainer(
            max_epochs=2, precision="bf16-mixed", gradient_clip_val=1.0, **options
        )
        trainer.fit(model, data, data)
    assert_close(models[0].layer.W.to_dense(), models[1].layer.W, rtol=0, atol=0.01)
    assert (models[0].layer.W - ring()).abs().max() > 0.05


def test_accelerate_prepares_saves_and_loads(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = Layer(SparseParameter(ring()))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))

    def step():
        optimizer.zero_grad()
        accelerator.backward(model(ring()).square().sum())
        optimizer.step()

    step()
    accelerator.save_state(tmp_path)
    step()
    expected = copy.deepcopy(model.W)
    model.load_state_dict(Layer(SparseParameter(scattered(5, 5))).state_dict())
    accelerator.load_state(tmp_path)
    step()
    assert_holds(model.W, expected)


def test_sparse_parameter_is_built_under_init_empty_weights():
    with pytest.importorskip("accelerate").init_empty_weights():
        model = Layer(SparseParameter(ring()))
    assert isinstance(model.W, SparseParameter) and model.W.is_meta and model.W.shape == (5, 5)
    model.load_state_dict(Layer(SparseParameter(ring(shift=2))).state_dict(), assign=True)
    assert torch.equal(model.W.to_dense(), ring(shift=2))
