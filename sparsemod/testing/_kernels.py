"""Sends the operators that the backend's fallback does not reach to their CPU kernels."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_CPU = torch.device("cpu")
_libraries: list[torch.library.Library] = []  # Registrations last as long as these do.


def install() -> None:
    _register_kernels()
    for package in ("torch_scatter", "torch_sparse"):
        with contextlib.suppress(ImportError, OSError):  # Absent, or built for another PyTorch.
            importlib.import_module(package)
            _run_on_host(*_op_names(package))


def _run_on_host(*names: str) -> None:
    """Run the named operators, autograd included, on CPU aliases of their arguments.

    Only operators that test the device themselves, instead of registering a CPU
    kernel with the dispatcher, need this. Names are ``namespace::name[.overload]``.
    """
    for name in names:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library(namespace, key).impl(rest, functools.partial(_call_on_host, op))


def _library(namespace: str, key: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, "IMPL", key))
    return _libraries[-1]


def _op_names(namespace: str) -> list[str]:
    return [n for n in torch._C._dispatch_get_all_op_names() if n.startswith(f"{namespace}::")]


def _register_kernels() -> None:
    route, has_kernel = (
        torch.ops.sparsemod_sim.route,
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    # A generic kernel outranks the backend fallback, and for sparse layouts it
    # often just raises. Wherever the CPU has its own kernel, ask for that one.
    for name in _op_names("aten"):
        for layout in ("", "Sparse", "SparseCsr"):
            if has_kernel(name, f"{layout}CPU"):
                route(name, f"{layout}PrivateUse1")
    # These have one kernel for all devices, which rejects those it does not know.
    for name in ("copy_", "convolution", "convolution_backward"):
        route(f"aten::{name}", "PrivateUse1")
    _run_on_host("aten::lstm.input", "aten::gru.input", "aten::lstm_cell", "aten::gru_cell")
    # Collectives go to the process group's CPU backend. Their PrivateUse1 slot is taken.
    for name in _op_names("c10d"):
        if has_kernel(name, "PrivateUse1"):
            route(name, "AutogradPrivateUse1")
    _library("aten", "PrivateUse1").impl("record_stream", lambda tensor, stream: None)
    _library("_", "AutocastPrivateUse1").fallback(torch.library.fallthrough_kernel)


class _Relabel(torch.autograd.Function):
    """The same memory under another device; not a transfer."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        ctx.device = tensor.device
        return torch.ops.sparsemod_sim.relabel(tensor, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Autograd accumulates in place into a gradient it believes to be unshared.
        return _Relabel.apply(grad.clone(), ctx.device), None


def _call_on_host(op: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
    def relabel(tree: Any, device: torch.device) -> Any:
        return pytree.tree_map_only(Tensor, lambda t: _Relabel.apply(t, device), tree)

    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    device, *others = dict.fromkeys(t.device for t in tensors if t.dim() or not t.is_cpu)
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device} and {others[0]}! (in {op.name()})"
        )
    return relabel(op(*relabel(args, _CPU), **relabel(kwargs, _CPU)), device)
