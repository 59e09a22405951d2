"""A change of pattern leaves one matrix or the other, and what belongs to the old one raises."""

import contextlib
import copy
import itertools
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseBuffer,
    SparseParameter,
    dense_state_dict,
    densify,
    prune_,
    set_pattern_,
)
from tests.helpers import Layer, assert_holds, holder, ring, train

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)
OTHERS = {"same nnz": ring(shift=2), "other nnz": ring(shift=2) + ring(shift=3)}
each_other = pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)


@each_other
@pytest.mark.parametrize("role", [SparseParameter, SparseBuffer])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("use", [torch.matmul, lambda W, x: (W * x).sum(0)])
def test_recomputation(other, role, use_reentrant, use):
    W, x = role(ring()), X.clone().requires_grad_()
    stale = checkpoint(lambda x: use(W, x), x, use_reentrant=use_reentrant)
    W.data = Sparse(other)
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        stale.sum().backward()
    checkpoint(lambda x: use(W, x), x, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, torch.func.grad(lambda x: use(other, x).sum())(X))


def test_recomputation_ignores_a_change_of_another_tensor():
    W, x = SparseBuffer(ring()), X.clone().requires_grad_()
    result = checkpoint(torch.matmul, W, x, use_reentrant=False)
    SparseBuffer(ring()).data = Sparse(ring(shift=2))
    result.sum().backward()
    assert_close(x.grad[:, 0], ring().sum(0))


@each_other
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "differentiate",
    [lambda y, W: y.backward(), lambda y, W: y.backward(inputs=[W]), torch.autograd.grad],
)
def test_two_terms_of_one_loss(other, is_frozen, differentiate):
    W = SparseParameter(ring())
    first = (W @ X).sum()
    W.requires_grad_(not is_frozen).data = Sparse(other)
    W.requires_grad_()
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        differentiate(first + (W @ X).sum(), W)
    assert_close(torch.autograd.grad((W @ X).sum(), W)[0].values(), X.sum(1)[W.indices()[1]])


@each_other
def test_multi_grad_hook_follows(other):
    model, seen = Layer(SparseParameter(ring())), []
    torch.autograd.graph.register_multi_grad_hook([model.W, model.bias], seen.append)
    model.W.data = Sparse(other)
    model(X).sum().backward()
    assert_close(seen, [[model.W.grad, model.bias.grad]])


@contextlib.contextmanager
def between_lines(look):
    """A signal handler or an interrupt can only come between two lines, so call `look` at each."""

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if event == "line" and file.endswith(CHANGING):
            # Python handles no signal between the end of a `with` block and its `__exit__`.
            if not linecache.getline(file, frame.f_lineno).lstrip().startswith("with "):
                look()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


CHANGING = "change.py", "changes.py", "rewiring.py", "optimizer_state.py"
CHANGES = {
    "same nnz": lambda model, sgd: set_pattern_(
        model.W, ring(shift=2).nonzero().T, fill=1.0, optimizer=sgd
    ),
    "fewer": lambda model, sgd: prune_(model, 0.9, optimizer=sgd),
    "densify": lambda model, sgd: densify(model),
    "first pruning": lambda model, sgd: prune_(model, 0.9, filter=lambda *_: True, optimizer=sgd),
}


def in_training(change):
    model = Layer(
        torch.nn.Parameter(ring()) if change == "first pruning" else SparseParameter(ring())
    )
    train(model, optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    return model, optimizer


def outcome(model, optimizer):
    """After one more step, which shows the gradient and the optimizer's state too."""
    optimizer.step()
    train(model, optimizer)
    return model.W.detach().to_dense()


@pytest.mark.parametrize("change", CHANGES)
def test_interrupt_leaves_the_old_matrix_or_the_new_one(change):
    old, lines, seen = outcome(*in_training(change)), [], set()
    model, optimizer = in_training(change)
    with between_lines(lambda: lines.append(0)):
        CHANGES[change](model, optimizer)
    new = outcome(model, optimizer)

    for last in range(len(lines)):

        def interrupt(counter=itertools.count(), last=last):  # noqa: B008
            if next(counter) == last:
                raise KeyboardInterrupt

        model, optimizer = in_training(change)
        with torch.enable_grad(), contextlib.suppress(KeyboardInterrupt), between_lines(interrupt):
            CHANGES[change](model, optimizer)
        result = outcome(model, optimizer)
        seen.add("old" if result.equal(old) else "new" if result.equal(new) else last)
    assert seen == {"old", "new"}


@pytest.mark.parametrize("change", CHANGES)
def test_signal_handler_saves_one_matrix_or_the_other_or_raises(change):
    (model, optimizer), seen = in_training(change), []
    old = model.W.detach().to_dense().clone()

    def save():
        with contextlib.suppress(PatternMismatchError):
            seen.append(dense_state_dict(model)["W"].clone())

    with between_lines(save):
        CHANGES[change](model, optimizer)
    assert len(seen) > 20 and all(
        each.equal(old) or each.equal(model.W.to_dense()) for each in seen
    )


@each_other
def test_other_thread_sees_one_matrix_or_the_other_or_raises(other):
    module, matrices = holder(W=SparseParameter(ring())), (ring(), 10 * other)
    states = [holder(W=SparseParameter(matrix)).state_dict() for matrix in matrices]
    reads = [
        lambda: module.W.to_dense(),
        lambda: module.W @ torch.eye(5).double(),
        lambda: (module.W * 1).t().to_dense().T,
        lambda: module.W.to_sparse_coo().to_dense(),
        lambda: torch.sparse_coo_tensor(
            *map(module.state_dict().get, ["W.indices", "W"]), (5, 5)
        ).to_dense(),
    ]
    done, seen = threading.Event(), []

    def load():
        while not done.is_set():
            for state in reversed(states):
                module.load_state_dict(state)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=load)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        for read in reads * 300:
            with contextlib.suppress(PatternMismatchError):
                seen.append(read())
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert seen and all(any(map(each.equal, matrices)) for each in seen)


UPDATES = {
    "copy": lambda ours, theirs: ours.copy_(theirs),
    "slow": lambda ours, theirs: ours.copy_(0.9999 * ours + (1 - 0.9999) * theirs),
    "fast": lambda ours, theirs: ours.copy_(0.3 * ours + (1 - 0.3) * theirs),
}


def average_into(average, model, update):
    for ours, theirs in zip(
        average.state_dict().values(), model.state_dict().values(), strict=True
    ):
        update(ours, theirs)


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_average_kept_through_state_dicts(update):
    model, average = (holder(W=SparseParameter(ring())) for _ in range(2))
    for _ in range(300):
        average_into(average, model, update)
    assert_holds(average.W, ring())
    holder(W=SparseParameter(ring(shift=3))).load_state_dict(average.state_dict())

    set_pattern_(model.W, ring(shift=2).nonzero().T, fill=7.0)
    average_into(average, model, update)
    for use in (
        average.W.to_dense,
        average.state_dict,
        lambda: average.W @ X,
        lambda: copy.deepcopy(average),
    ):
        with pytest.raises(PatternMismatchError, match='"W".*load_state_dict'):
            use()
    average.load_state_dict(model.state_dict())
    average_into(average, model, update)
    assert_holds(average.W, 7.0 * (ring(shift=2) != 0))


def test_average_through_data_raises_at_the_next_update():
    model, average = holder(W=SparseParameter(ring(shift=2))), holder(W=SparseParameter(ring()))
    average_into(average, model, lambda ours, theirs: ours.data.copy_(theirs))
    with pytest.raises(PatternMismatchError):
        average.state_dict()


def test_loading_its_own_pattern_again_mends_it():
    average, good = holder(W=SparseParameter(ring())), holder(W=SparseParameter(ring()))
    average_into(average, holder(W=SparseParameter(ring(shift=2))), UPDATES["copy"])
    average.load_state_dict(good.state_dict())
    assert_holds(average.W, ring())


def assign(model, other):
    model.load_state_dict(other.state_dict(), assign=True)


def swap(model, other):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(other.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "replace", [assign, swap, lambda model, other: setattr(model, "W", other.W)]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_recomputation_after_the_tensor_was_replaced(replace, is_compiled):
    model, other = (holder(W=SparseBuffer(ring(shift=shift))) for shift in (1, 2))
    product = (
        torch.compile(torch.matmul, backend="eager")
        if is_compiled and replace is not swap
        else torch.matmul
    )
    stale = checkpoint(
        lambda x: product(model.W, x), X.clone().requires_grad_(), use_reentrant=False
    )
    replace(model, other)
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        stale.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_may_change_a_tensor_of_its_own(use_reentrant):
    def function(x):
        return set_pattern_(Sparse(ring(shift=2)), ring().nonzero().T, fill=1.0) @ x

    x = X.clone().requires_grad_()
    checkpoint(function, x, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, torch.ones_like(X))


def test_change_after_a_cast():
    model = Layer(SparseParameter(ring()))
    stale = model(X).sum()
    model.float().W.data = Sparse(ring(shift=2).float())
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        stale.backward()


def test_earlier_state_dict_keeps_its_digest():
    model = holder(W=SparseParameter(ring()))
    kept = {key: each.clone() if key == "W" else each for key, each in model.state_dict().items()}
    average_into(model, holder(W=SparseParameter(ring(shift=2))), UPDATES["copy"])
    model.load_state_dict(kept)
    assert_holds(model.W, ring())


def test_values_from_the_storage_share_the_history_of_a_later_write():
    W, scale = Sparse(ring()), torch.tensor(2.0, requires_grad=True)
    values = W.storage.value()
    W.mul_(scale)
    assert torch.autograd.grad(values.sum() + W.sum(), scale)[0] == 2 * ring().sum()


@pytest.mark.parametrize("load", [assign, swap, lambda a, b: a.load_state_dict(b.state_dict())])
def test_loading_while_the_last_loss_is_held(load):
    model, other = (Layer(SparseParameter(each)) for each in (ring(), ring() + ring(shift=2)))
    (loss := model(X).sum()).backward()
    load(model, other)
    assert_holds(model.W, ring() + ring(shift=2))
    assert loss.grad_fn is not None


def test_conversion_that_autocast_has_cached():
    model = torch.nn.Linear(5, 5)
    with torch.autocast("cpu"):
        model(X.float())
        result = prune_(model, 0.5)(X.float())
    assert_close(result.float(), densify(model)(X.float()), rtol=0.02, atol=0.02)


def test_step_that_raises_leaves_a_masked_model_to_other_threads():
    class Failing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            self.param_groups[0]["params"][0].add_(1)
            raise ArithmeticError

    W = SparseParameter(ring())
    with ThreadPoolExecutor(1) as pool, pytest.raises(ArithmeticError):
        pool.submit(Failing([W], {}).step).result()
    assert_close(W @ X, (ring() + (ring() != 0)) @ X)
