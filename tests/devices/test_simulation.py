"""What the other tests here rely on the simulated devices for."""

import pytest
import torch
from torch.nn.parallel import comm

from sparsemod.testing import reset_transfers, simulate_devices, transfers

pytestmark = pytest.mark.usefixtures("simulated")


def test_installing_twice_gives_the_same_four_devices(devices):
    assert simulate_devices() == devices
    assert len(set(devices)) == 4


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
@pytest.mark.parametrize("operation", [torch.add, torch.matmul, lambda a, b: torch.cat([a, b])])
def test_mixed_devices_raise(operation, other):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(2, 2, device="sim:0"), torch.ones(2, 2, device=other))


def test_copies_are_counted_and_share_nothing():
    reset_transfers()
    first = torch.zeros(10).to("sim:0")
    second = first.to("sim:1", torch.float64).add_(1)
    assert transfers() == {torch.float32: 40, torch.float64: 80}
    assert transfers(include_cpu=False) == {torch.float64: 80}
    assert (first.sum().item(), second.sum().item()) == (0, 10)


def test_primitives_are_blind_to_subclasses_as_those_of_cuda_are(ids):
    class Marked(torch.Tensor):
        pass

    marked = torch.ones(3, device="sim:0").as_subclass(Marked)
    copies = comm.broadcast_coalesced([marked], ids)
    assert [type(copy) for (copy,) in copies[1:]] == [torch.Tensor] * 3
