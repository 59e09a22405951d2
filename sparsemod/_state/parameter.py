"""`SparseParameter` and `SparseBuffer`: a sparse tensor as the state of a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparsemod._tensor import Sparse


class _Role(type(Tensor)):  # type: ignore[misc]
    """Makes `isinstance` go by the flags that PyTorch itself puts on tensor subclasses.

    PyTorch rebuilds parameters as ``nn.Parameter(tensor)`` in many places, and that demands that
    `detach` keeps the type. So every sparse tensor has the type `Sparse`, whatever its role.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        role = vars(cls).get("_role")
        return role is not None and isinstance(instance, Sparse) and isinstance(instance, role)


@torch.no_grad()
def _state_from(data: Any, keywords: dict[str, Any]) -> Sparse:
    tensor = Sparse(data, **keywords)
    return tensor.clone() if keywords else tensor  # type: ignore[return-value]


class SparseParameter(Sparse, metaclass=_Role):
    """A sparse tensor that is a module's parameter: what ``nn.Parameter`` is to ``Tensor``.

    Its gradient is a sparse tensor with the same pattern.

    Args:
        data: Anything that `Sparse` takes. The values of a `Sparse` are shared, others copied.
        requires_grad: By default, floating and complex values train and others are frozen.
        keywords: Those of `Sparse`, in place of `data`.
    """

    _role = nn.Parameter

    def __new__(
        cls, data: Any = None, requires_grad: bool | None = None, **keywords: Any
    ) -> SparseParameter:
        tensor = _state_from(data, keywords)
        if requires_grad is None:
            requires_grad = tensor.is_floating_point() or tensor.is_complex()
        if not isinstance(requires_grad, bool):
            raise TypeError(f"`requires_grad` must be a bool or None, but got {requires_grad!r}.")
        return nn.Parameter(tensor, requires_grad)  # type: ignore[return-value]


class SparseBuffer(Sparse, metaclass=_Role):
    """A sparse tensor that is a module's buffer: what ``nn.Buffer`` is to ``Tensor``.

    Args:
        data: Anything that `Sparse` takes. The values of a `Sparse` are shared, others copied.
        persistent: Whether it is part of the module's ``state_dict``.
        keywords: Those of `Sparse`, in place of `data`.
    """

    _role = nn.Buffer

    def __new__(cls, data: Any = None, *, persistent: bool = True, **keywords: Any) -> SparseBuffer:
        tensor = _state_from(data, keywords).detach()
        return nn.Buffer(tensor, persistent=persistent)  # type: ignore[return-value]
