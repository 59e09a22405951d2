"""torch.multiprocessing. Autograd refuses some forks of a used process, so parents are fresh."""

import pytest
import torch
import torch.multiprocessing as mp
from torch.testing import assert_close
from torch.utils.data import DataLoader

from sparsemod import PatternMismatchError, Sparse, SparseParameter, _native, set_pattern_
from tests.distributed.launch import TIME_LIMIT, on_ranks
from tests.helpers import Layer, assert_holds, holder, masked, ring, scattered, train

in_new_process = on_ranks(1, fresh=True)


def descend(model):
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), steps=3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@in_new_process
def test_hogwild_updates_the_parent(method):
    model, reference = Layer(SparseParameter(ring())).share_memory(), Layer(masked(ring()))
    for _ in range(2):  # One after the other, so that the result is known.
        worker = mp.get_context(method).Process(target=descend, args=(model,))
        worker.start()
        worker.join(TIME_LIMIT)
        assert worker.exitcode == 0
    descend(reference)
    descend(reference)
    assert_holds(model.W, reference.W.data)


@pytest.mark.parametrize("portable", [False, True])
@in_new_process
def test_forked_child_trains_after_its_parent_used_threads(portable):
    def multiply():
        dense, x = scattered(300, 300, dtype=torch.float32), torch.randn(300, 40)
        result = SparseParameter(dense) @ x
        assert_close(result, dense @ x, rtol=0, atol=1e-4)
        result.sum().backward()

    if portable:
        _native.library = None
    torch.set_num_threads(2)
    multiply()
    child = mp.get_context("fork").Process(target=multiply, daemon=True)
    child.start()
    child.join(TIME_LIMIT / 2)
    child.kill()
    assert child.exitcode == 0
    multiply()


def double(inbox, outbox):
    W = inbox.get()
    W.detach().mul_(2)
    outbox.put((isinstance(W, SparseParameter), W.detach().t() * 1))
    inbox.get()  # Shared memory must outlive the transfer.


@in_new_process
def test_queues_share_the_values():
    context = mp.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    worker = context.Process(target=double, args=(inbox, outbox))
    worker.start()
    inbox.put(W := SparseParameter(ring()))
    is_parameter, transposed = outbox.get(timeout=TIME_LIMIT)
    inbox.put(None)
    worker.join(TIME_LIMIT)
    assert is_parameter
    assert_holds(W, 2 * ring())
    assert_holds(transposed, 2 * ring().T)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@in_new_process
def test_data_loader_workers(method):
    sources = [scattered(seed=seed) for seed in range(4)]
    loader = DataLoader(
        [Sparse(source) for source in sources],
        batch_size=2,
        collate_fn=torch.cat,
        num_workers=1,
        multiprocessing_context=method,
    )
    assert_close(torch.cat([batch.to_dense() for batch in loader]), torch.cat(sources))


def test_pattern_in_shared_memory_cannot_change():
    model = holder(W=SparseParameter(ring())).share_memory()
    other = holder(W=SparseParameter(ring(shift=2)))
    with pytest.raises(PatternMismatchError, match="shared memory"):
        set_pattern_(model.W, other.W.indices())
    with pytest.raises(RuntimeError, match="shared memory"):
        model.load_state_dict(other.state_dict())
    assert_holds(model.W, ring())
