"""Dense programs behave as they do without sparsemod."""

import importlib
import os
import pickle
import sys
import traceback
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel._functions import Gather
from torch.testing import assert_close

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseParameter,
    UnregisteredSparseWarning,
)
from sparsemod._patches.patch import after_import
from tests.helpers import Layer, ring, run_python, train


@pytest.fixture(autouse=True)
def installed():
    Sparse(ring())


SNAPSHOTS = """
import sys, threading, torch
import torch._dynamo, torch.distributed.fsdp, torch.distributed.optim, torch.export._trace
from multiprocessing.reduction import ForkingPickler

def snapshot():
    owners = [m for name, m in sys.modules.items() if name.partition(".")[0] == "torch"]
    owners += [c for m in owners for c in list(vars(m).values()) if type(c).__flags__ & 1 << 31]
    names = {(owner, k): v for owner in owners for k, v in vars(owner).items() if callable(v)}
    optimizer, module = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
    lists = (
        sys.path_hooks, optimizer._global_optimizer_pre_hooks, optimizer._foreach_supported_types,
        module._global_parameter_registration_hooks, ForkingPickler._extra_reducers,
    )
    return names, [len(each) for each in lists], "data" in vars(torch.Tensor)

def replaced():
    return {key for key, value in snapshot()[0].items() if before[0].get(key, value) is not value}

before = snapshot()
import sparsemod
assert not replaced() and snapshot()[1:] == before[1:], replaced()

barrier, keys = threading.Barrier(8), []
def first_use():
    layer = torch.nn.Linear(2, 2, bias=False)
    barrier.wait()
    layer.weight = sparsemod.SparseParameter(layer.weight)
    keys.append(len(layer.state_dict()))
sys.setswitchinterval(1e-6)
threads = [threading.Thread(target=first_use) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert keys == [4] * 8, keys
assert not hasattr(torch.nn.Module._save_to_state_dict.__wrapped__, "__wrapped__")

from sparsemod._patches import patch
features = [feature for feature in patch.FEATURES if feature.module in sys.modules]
declared = {patch.locate(wrap.target) for feature in features for wrap in feature.wraps}
wraps = [getattr(*name) for name in declared]
imported = {name for name in replaced() if any(vars(name[0])[name[1]] is each for each in wraps)}
assert replaced() <= declared | imported, replaced() - declared - imported
print(len(replaced()))
"""


def test_import_replaces_nothing_and_the_first_pattern_only_what_is_declared():
    assert int(run_python("-c", SNAPSHOTS)) > 20


@pytest.mark.parametrize("tensor", [torch.clone, Sparse])
def test_subclass_of_gather_runs_its_own_forward(tensor):
    class Mean(Gather):
        @staticmethod
        def forward(ctx, device, dim, *parts):
            return sum(part.to_dense() for part in parts) / len(parts)

    assert_close(Mean.apply("cpu", 0, tensor(ring()), tensor(3 * ring())), 2 * ring())


def load_into_meta():
    nn.Linear(1, 1, device="meta")._load_from_state_dict(
        nn.Linear(1, 1).state_dict(), "", {}, True, [], [], []
    )


@pytest.mark.parametrize(
    "call", [lambda: nn.init.trunc_normal_(torch.empty(2), mean=100.0), load_into_meta]
)
def test_warning_of_a_wrapped_function_is_still_filtered_as_pytorchs(call):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"torch\.nn\.")
        with pytest.raises(UserWarning):
            call()


def test_traceback_through_a_wrap_shows_our_lines():
    with pytest.raises(NotImplementedError) as caught:
        nn.init.trunc_normal_(Sparse(ring()))
    ours = [each for each in traceback.extract_tb(caught.tb) if "_patches" in each.filename]
    assert ours and all(each.line and os.path.isfile(each.filename) for each in ours)


def test_functions_of_pytorch_pickle():
    module = importlib.import_module("torch.nn.parallel.data_parallel")
    functions = nn.parallel.scatter, module.scatter_kwargs, torch.distributed.broadcast
    for function in (*functions, nn.Module._save_to_state_dict):
        assert pickle.loads(pickle.dumps(function)) is function


def test_replicating_searches_the_containers_of_a_model_once():
    class Counted(list):
        searches = 0

        def __iter__(self):
            Counted.searches += 1
            return super().__iter__()

    check = sys.modules["torch.nn.parallel.replicate"]._replicatable_module
    model = nn.Linear(2, 2)
    model.vocabulary = Counted(["a", "b"])
    assert all(check(model) for _ in range(3)) and Counted.searches == 1
    model.graph = ring().to_sparse()
    with pytest.warns(UnregisteredSparseWarning, match="graph"):
        check(model)


def test_parameters_given_as_an_iterator_are_not_used_up():
    model = nn.Linear(2, 2)
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model.bias.detach().clone()
    optimizer.param_groups[0]["params"] = model.parameters()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert_close(model.bias, before - 1)


def test_state_of_parameters_in_an_iterator_is_still_checked():
    model = Layer(SparseParameter(ring()))
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    model.W.data = Sparse(ring(shift=2))
    optimizer.param_groups[0]["params"] = model.parameters()
    with pytest.raises(PatternMismatchError):
        optimizer.step()


def test_saved_state_of_an_optimizer_is_plain():
    model = Layer(SparseParameter(ring()))
    train(model, optimizer := torch.optim.ASGD(model.parameters(), t0=0), steps=4)
    assert not any(vars(state) for state in optimizer.state_dict()["state"][0].values())


@pytest.mark.parametrize("position", [0, 1])
def test_import_hook_beside_another_finder(position, tmp_path, monkeypatch):
    class Delegating:
        """Asks all other finders, as those of tracers and type checkers do."""

        def find_spec(self, name, path=None, target=None):
            specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
            return next(filter(None, specs), None)

    name, seen = f"awaited_{position}", []
    (tmp_path / f"{name}.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    after_import(name, lambda: seen.append(sys.modules[name].answer))
    others = sys.meta_path
    monkeypatch.setattr(sys, "meta_path", [*others[:position], Delegating(), *others[position:]])
    assert importlib.util.find_spec(name) and not seen
    module = importlib.import_module(name)
    assert seen == [42] and isinstance(module.__loader__, importlib.machinery.SourceFileLoader)


IMPORT_ORDER = """
import torch, {}
W, index = sparsemod.Sparse(torch.eye(3)), torch.tensor([2])
assert torch.index_select(W, 0, index).to_dense().tolist() == [[0, 0, 1]]
assert torch.select(W, 0, 1).tolist() == [0, 1, 0]
print("right")
"""


@pytest.mark.parametrize("order", ["torch_geometric, sparsemod", "sparsemod, torch_geometric"])
def test_order_of_imports_with_pyg(order):
    pytest.importorskip("torch_geometric")
    assert "right" in run_python("-c", IMPORT_ORDER.format(order))


@pytest.mark.torch_sparse
@pytest.mark.torchscript
def test_function_that_calls_torch_sparse_still_scripts():
    import torch_sparse

    def product(A: torch_sparse.SparseTensor, x: torch.Tensor):
        return torch_sparse.matmul(A, x, "sum")

    A = torch_sparse.SparseTensor.from_dense(ring())
    assert_close(torch.jit.script(product)(A, ring()), ring() @ ring())


MEANWHILE = """
import os, sys, threading, time, torch, sparsemod
from unittest import mock
from sparsemod.serialization import _format1
def first_use():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight = sparsemod.SparseParameter(layer.weight)
    assert len(layer.state_dict()) == 4
def slow_import():
    import torch.distributed.fsdp
    print("imported")
sys.setswitchinterval(1e-5)
if sys.argv[1] == "import":
    threading.Thread(target=slow_import).start()
    time.sleep(0.05)
else:
    # PyTorch hangs in a child that was forked amid another thread's first call of an operator. So
    # make those calls now, while keeping back the work that waits for the first pattern.
    with mock.patch("sparsemod._pattern.first_use._waiting", None):
        _format1.entries(sparsemod.SparseParameter(torch.nn.Linear(2, 2, bias=False).weight), "")
    threading.Thread(target=first_use).start()
    for _ in range(5):
        if not os.fork():
            first_use()
            os._exit(0)
    assert not any(os.wait()[1] for _ in range(5))
    print("forked")
first_use()
"""


@pytest.mark.parametrize("other", ["import", "fork"])
def test_first_pattern_while_another_thread_is_busy(other):
    assert f"{other}ed" in run_python("-c", MEANWHILE, other, timeout=120)


def test_scripted_code_still_asks_for_distributed_gradients():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no torch.jit.script")
    dist_autograd = pytest.importorskip("torch.distributed.autograd")
    Sparse(ring())

    def count(context: int) -> int:
        return len(dist_autograd.get_gradients(context))

    assert "aten::get_gradients" in str(torch.jit.script(count).graph)


ESCAPED = """
import torch
from torch_geometric.utils import add_remaining_self_loops, add_self_loops as renamed, loop
kept, code = [renamed, add_remaining_self_loops], renamed.__code__
import sparsemod
later, dense = [renamed], torch.eye(5).roll(1, 0)
W = sparsemod.Sparse(dense)
assert renamed is loop.add_self_loops is not kept[0] and kept[0].__code__ is code
assert isinstance(later[0](W)[0], sparsemod.Sparse)
assert kept[0](W)[0].to_dense().equal(dense + torch.eye(5))
try:
    kept[1](W)
except (RuntimeError, IndexError):
    print("raised")
"""


def test_imported_function_is_rebound_and_one_that_escaped_is_right_or_raises():
    pytest.importorskip("torch_geometric")
    assert "raised" in run_python("-c", ESCAPED)


BOUND_EARLY = """
import torch, sparsemod
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, W, x):
        ctx.x = x
        return W @ x
    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.x.T, None
product, dense, x = Product.apply, torch.eye(5).roll(1, 0), torch.randn(5, 3)
product(W := sparsemod.SparseParameter(dense), x).sum().backward()
torch.testing.assert_close(W.grad.to_dense(), dense * x.sum(1))
"""


def test_custom_function_that_was_bound_before_the_first_pattern():
    run_python("-c", BOUND_EARLY)
