"""Calls all that PyTorch lets a subclass override. Nothing may see the values by accident."""

import contextlib
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch.overrides import get_overridable_functions
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from sparsemod import Sparse
from sparsemod._errors import name_of
from sparsemod._tensor.sparse import HANDLERS, describe
from tests.helpers import densify, ring

FUNCTIONS = list(dict.fromkeys(f for group in get_overridable_functions().values() for f in group))
# Those that take tensors, although PyTorch lets no subclass override them.
IGNORED = [
    *(torch.tensor, torch.as_tensor, torch.asarray, torch.as_strided, torch.vander, torch.normal),
    *(torch.linspace, torch.fill, torch.sparse_coo_tensor, torch.Tensor.new, torch.Tensor.set_),
    *(
        torch.Tensor.new_tensor,
        torch.Tensor.as_subclass,
        torch.Tensor.unflatten,
        torch.Tensor.stride,
    ),
    *(torch.nn.functional.hardswish, torch.nn.functional.upsample, torch.Tensor._addmm_activation),
]
RAW_MEMORY = {"storage", "_typed_storage", "storage_type"}

# By design these speak of the storage, of the sparse layout, or of autograd.
NOT_ABOUT_THE_MATRIX = set(
    """
    nbytes data_ptr const_data_ptr untyped_storage _cdata layout is_sparse_csr sparse_dim dense_dim
    __repr__ __format__ __dir__ __reduce_ex__ _is_view _base _version _use_count backward
    register_hook
    """.split()
)
WRITERS = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__", "module_load"}
RANDOM = {"dropout", "rrelu", "lobpcg", "pca_lowrank", "svd_lowrank"}
RANDOM |= {"empty_like", "rand_like", "randn_like", "randint_like"}


def calls(W):
    dense, vector = ring(shift=2) + 2, torch.arange(1.0, 6, dtype=torch.float64)
    for others in ([], [0], [1], [-1], [2.0], [0, 1], [W], [dense], [vector], [dense, dense]):
        yield (W, *others), {}
    for first in ([dense], [vector], [dense, dense], [torch.tensor([1, 0])]):
        yield (*first, W), {}
    for dim in (0, 1, -1):
        yield (W,), {"dim": dim}
        yield ([W, W],), {"dim": dim}
    yield (W,), {"out": vector.clone()}
    yield (W, vector), {"out": vector.clone()}
    yield (W, dense), {"out": dense.clone()}
    yield (vector,), {"out": W}
    yield (vector, vector), {"out": W}


def test_function_without_a_handler_raises_or_gives_the_dense_result():
    """Calls each for real, since some never reach __torch_function__."""
    refused, wrong = 0, []
    for func in FUNCTIONS + IGNORED:
        if func in HANDLERS or name_of(func) in NOT_ABOUT_THE_MATRIX | RAW_MEMORY:
            continue
        for (args, kwargs), dense_call in zip(calls(Sparse(ring())), calls(ring()), strict=True):
            actual, error = attempt(func, args, kwargs)
            refused += isinstance(error, NotImplementedError) and "to_dense" in str(error)
            if actual and not agree(actual, attempt(func, *dense_call)[0] or []):
                wrong.append(f"{name_of(func)}{[*map(describe, args)]} {[*kwargs]}")
    assert not wrong, "\n".join(wrong)
    assert refused > 2000


def is_out_of_place(func):
    name = name_of(func)
    writes = name.endswith("_") and not name.endswith("__")
    return not writes and name not in WRITERS


def plain(result):
    leaves = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
    return [densify(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def attempt(func, args, kwargs):
    """The result as a list of plain leaves, and the error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            return None, error
        return None if result is NotImplemented else plain(result), None


def is_refusal(error):
    """Whether one of our own `raise` statements raised it, rather than a bug on the way."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "sparsemod" in Path(frame.filename).parts and frame.line.startswith("raise ")


def test_handled_function_raises_or_gives_the_dense_result():
    compared, wrong = 0, []
    for func in filter(is_out_of_place, FUNCTIONS):
        name = name_of(func)
        if func not in HANDLERS or name in NOT_ABOUT_THE_MATRIX | RANDOM:
            continue
        for (args, kwargs), dense_call in zip(calls(Sparse(ring())), calls(ring()), strict=True):
            (actual, error), (expected, _) = attempt(func, args, kwargs), attempt(func, *dense_call)
            compared += bool(actual and expected)
            if expected and not (is_refusal(error) if error else agree(actual or [], expected)):
                wrong.append(f"{name}{[*map(describe, args)]} {[*kwargs]}: {error!r}")
    assert not wrong, "\n".join(wrong)
    assert compared > 500


def test_write_to_a_result_gives_the_dense_result_or_leaves_it_as_it_was():
    def tensors(args):
        return [each.clone() for each in plain(args) if isinstance(each, torch.Tensor)]

    compared, wrong = 0, []
    for func in FUNCTIONS:
        if is_out_of_place(func) or name_of(func) in {"dropout_", "bernoulli_", "module_load"}:
            continue
        for at in (at for at, (_, kwargs) in enumerate(calls(None)) if "out" not in kwargs):
            ours, theirs = ([*calls(W)][at] for W in (Sparse(ring()), ring()))
            before = tensors(ours[0])
            error = attempt(func, *ours)[1]
            if error or not attempt(func, *theirs)[1]:
                compared += not error
                if not agree(tensors(ours[0]), before if error else tensors(theirs[0])):
                    wrong.append(f"{name_of(func)}{[*map(describe, ours[0])]}: {error!r}")
    assert not wrong, "\n".join(wrong)
    assert compared > 100


def shares_memory(result, source):
    def address(tensor):
        is_native = tensor.layout != torch.strided and not isinstance(tensor, Sparse)
        return (tensor.values() if is_native else tensor).untyped_storage().data_ptr()

    leaves = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
    return any(
        isinstance(leaf, torch.Tensor) and address(leaf) == address(source) for leaf in leaves
    )


SPARSE_ONLY = [torch.sparse.sum, torch.sparse.softmax, torch.sparse.log_softmax, torch.sparse.mm]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "source", [ring(), ring().abs().diag(1)[None], ring().abs().diag(1)[:, None]]
)
def test_result_shares_memory_only_where_the_dense_one_does(source):
    """With one entry in a row or column, or one row, many operations have nothing to do."""
    about_the_values = NOT_ABOUT_THE_MATRIX | {"values", "_values", "coalesce"}
    shared, wrong = 0, []
    for func in filter(is_out_of_place, [*filter(callable, HANDLERS), *SPARSE_ONLY]):
        if name_of(func) in about_the_values or "distributed" in str(
            getattr(func, "__module__", "")
        ):
            continue
        W, dense = Sparse(source), source.clone()
        for (args, kwargs), (dense_args, dense_kwargs) in zip(calls(W), calls(dense), strict=True):
            with contextlib.suppress(Exception):
                if "out" in kwargs or not shares_memory(func(*args, **kwargs), W):
                    continue
                shared += 1
                wrong.append(f"{name_of(func)}{[*map(describe, args)]} {kwargs}")
                if shares_memory(func(*dense_args, **dense_kwargs), dense):
                    wrong.pop()
    assert not wrong, "\n".join(wrong)
    assert shared > 20


def agree(actual, expected):
    if len(actual) != len(expected):
        return False
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            # An absent entry stays zero against inf and NaN, which 0 / 0 is.
            if ours.shape == theirs.shape and theirs.is_floating_point():
                theirs = theirs.masked_fill(theirs.isnan() & (ours == 0), 0)
            try:
                assert_close(ours, theirs, equal_nan=True)
            except AssertionError:
                return False
        elif ours != theirs:
            return False
    return True
