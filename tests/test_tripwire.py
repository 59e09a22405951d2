"""Code that gets around __torch_function__ gives the matrix's result, or names the way out."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import assert_holds, each_kind, holder, ring, run_python

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*nested tensors")

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)
WAY_OUT = r"sparse tensor.*(values|to_dense)\(\)"


class Undispatched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def undispatched(function):
    def call(W):
        with torch._C.DisableTorchFunction():
            return function(W)

    return call


def assign_data(W):
    X.clone().data = W


COPIES = {
    "tensor": torch.tensor,
    "as_tensor": lambda W: torch.as_tensor(W, dtype=torch.float32),
    "asarray": lambda W: torch.asarray(W, copy=True, requires_grad=False),
    "new_tensor": X.new_tensor,
    "new": X.new,
    "Variable": torch.autograd.Variable,
    "clone": undispatched(torch.clone),
    "cast": undispatched(torch.Tensor.float),
    "detach": undispatched(torch.detach),
}
REFUSED = {
    "set_": lambda W: X.clone().set_(W),
    "data": assign_data,
    "nested": lambda W: torch.nested.nested_tensor([W]),
    "other subclass": lambda W: X.as_subclass(Undispatched) @ W,
    "product": undispatched(lambda W: X @ W),
    "sum": undispatched(lambda W: W.sum(0)),
    "view": undispatched(lambda W: W.view(1, 5)),
    "write": undispatched(lambda W: X[0].clone().copy_(W)),
    "list": undispatched(torch.Tensor.tolist),
    "numpy": undispatched(lambda W: W.detach().numpy()),
}


def in_inference_mode():
    with torch.inference_mode():
        return Sparse(ring())


def with_new_pattern():
    W = SparseParameter(ring(shift=2))
    W.data = Sparse(ring())
    return W


def loaded(**options):
    module = holder(W=SparseBuffer(ring(shift=2)))
    module.load_state_dict(holder(W=SparseBuffer(ring())).state_dict(), **options)
    return module.W


ORIGINS = {
    "parameter": lambda: SparseParameter(ring()),
    "buffer": lambda: SparseBuffer(ring()),
    "result": lambda: SparseParameter(ring()) * 1,
    "clone": lambda: SparseParameter(ring()).clone(),
    "data": lambda: SparseParameter(ring()).data,
    "transpose": lambda: Sparse(ring().T).t(),
    "values of CSR": lambda: Sparse(ring()).with_values(ring().to_sparse_csr().values()),
    "inference": in_inference_mode,
    "new pattern": with_new_pattern,
    "loaded": loaded,
    "assigned": lambda: loaded(assign=True),
    "compiled": lambda: torch.compile(lambda W: W * 1, backend="eager")(Sparse(ring())),
}
each_origin = pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS)


@each_origin
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_copy_is_the_matrix(origin, mode):
    for copy in COPIES.values():
        W = origin()
        with mode():
            assert_holds(copy(W), ring())


@each_origin
@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_anything_else_raises(origin, name, mode):
    W = origin()
    message = "subclass" if name in ("list", "numpy") else WAY_OUT  # PyTorch's own refusal.
    with mode(), pytest.raises(RuntimeError, match=message):
        REFUSED[name](W)


@each_kind
def test_copy_of_any_kind_is_independent(source):
    W = Sparse(source())
    torch.tensor(W).zero_()
    assert_holds(W, source())


def test_base_class_cannot_be_forced_on_it():
    try:
        assert_holds(torch.Tensor.as_subclass(Sparse(ring()), torch.Tensor), ring())
    except RuntimeError as error:  # Older PyTorch refuses a result of another class.
        assert "of type Sparse" in str(error)


def test_gradient_flows_through_a_cast():
    W = SparseParameter(ring())
    (torch.as_tensor(W, dtype=torch.float32) @ X.float()).sum().backward()
    assert_close(W.grad.values(), X.sum(1).roll(-1), atol=1e-6, rtol=0)


def test_alias_of_a_transpose_stays_read_only():
    with pytest.raises(NotImplementedError, match="cannot write through"):
        torch.autograd.Variable(Sparse(ring()).t()).zero_()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(f)(X[0, 0]),
    "vmap": lambda f: torch.vmap(f)(X[0]),
    "jvp": lambda f: torch.func.jvp(f, (X[0, 0],), (X[0, 1],)),
    "functionalize": lambda f: torch.func.functionalize(f)(X[0, 0]),
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(f))(X[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_result_inside_a_transform_trips_too(transform):
    W = Sparse(ring())
    expected = transform(lambda scale: ((ring() * scale).sum(0) * X).sum())
    assert_close(transform(lambda scale: ((W * scale).sum(0) * X).sum()), expected)
    with pytest.raises(NotImplementedError, match=WAY_OUT):
        transform(lambda scale: REFUSED["product"](W * scale).sum())


def test_cpp_asks_the_instance_and_the_compiler_the_class():
    """The tripwire rests on both. If a PyTorch changes either, this test says which."""
    W = Sparse(ring())
    assert torch._C._dispatch_keys(W).has(torch._C.DispatchKey.Python)
    assert Sparse.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    assert W.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    product = torch.compile(torch.matmul, backend="eager", fullgraph=torch.__version__ >= "2.13")
    assert_close(product(W, X), ring() @ X)


def test_dispatch_modes_see_plain_tensors():
    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.update(types)
            return func(*args, **(kwargs or {}))

    W, seen = SparseParameter(ring()), set()
    with Types(), FlopCounterMode(display=False):
        result = (W * 2).clone() @ X
        result.sum().backward()
        torch.optim.Adam([W], lr=0, foreach=True).step()
    assert_close(result, 2 * ring() @ X)
    assert Sparse not in seen


def test_data_of_other_subclasses_can_still_be_assigned():
    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                return func(*args, **(kwargs or {}))

    Sparse(ring())
    dense = nn.Parameter(X.clone())
    dense.data = torch.Tensor._make_subclass(Dispatching, ring())
    assert_close(dense, ring())


EXTENSION = """
import pytest, sys, torch, sparsemod
from torch.utils import cpp_extension
source = '''
#include <ATen/ops/matmul.h>
#include <torch/library.h>
at::Tensor product(const at::Tensor& a, const at::Tensor& b) { return at::matmul(a, b); }
TORCH_LIBRARY(users_extension, m) { m.def("product", product); }
'''
cpp_extension.load_inline("users_extension", source, build_directory=sys.argv[1],
                          is_python_module=False, no_implicit_headers=True)
W = sparsemod.Sparse(torch.eye(3))
with torch._C.DisableTorchFunction(), pytest.raises(NotImplementedError, match="to_dense"):
    torch.ops.users_extension.product(W, torch.ones(3, 3))
print("tripped")
"""


@pytest.mark.slow
def test_cpp_extension_that_calls_aten(tmp_path):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])  # For ninja.
    assert "tripped" in run_python("-c", EXTENSION, tmp_path, PATH=path)
