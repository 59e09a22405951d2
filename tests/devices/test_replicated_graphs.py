"""A graph keeps the meaning of its source on every device."""

from torch.nn.parallel import replicate

from sparsemod import SparseBuffer, SparseParameter
from tests.helpers import holder, ring


def test_replicas_keep_the_record(devices, ids):
    graphs = {
        role.__name__: role.from_dense(ring(), False) for role in (SparseBuffer, SparseParameter)
    }
    for replica in replicate(holder(**graphs).to(devices[0]), ids):
        assert replica.SparseBuffer.fill_diag(3.0).mean().item() == 1
        assert replica.SparseParameter.fill_diag(3.0).mean().item() == 2
