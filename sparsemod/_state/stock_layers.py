"""Which weights of the well-known layers can be sparse."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from torch import Tensor, nn

from sparsemod._tensor import Sparse

_ATTENTION = (
    *("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
    *("in_proj_bias", "bias_k", "bias_v"),
)
_CELL = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CONTAINERS = (nn.Module, nn.ParameterList, nn.ParameterDict)


def _is_linear(module: nn.Module) -> bool:
    # Nobody holds a Conv1D, GPT-2's transposed linear layer, before its package is imported.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return isinstance(module, (nn.Linear, transposed))


def _is_mixture(module: nn.Module) -> bool:
    """Whether these are stacked experts of transformers, which index their stack or call `bmm`."""
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    is_stock = kind.__module__.startswith("transformers.models.")
    return (is_stock and kind.__name__.endswith("Experts")) or _has_implementations(module)


def _has_implementations(module: nn.Module) -> bool:
    """Whether these are stacked experts whose way to multiply is an option of the model."""
    config = getattr(module, "config", None)
    return "is_transposed" in vars(module) and hasattr(config, "_experts_implementation")


def _torch_class(module: nn.Module) -> type[nn.Module]:
    """The class of PyTorch's that `module` is, or is derived from."""
    return next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.mod"))


def parameter_order(module: nn.Module) -> tuple[str, ...]:
    """The order in which a stock layer registers its parameters; empty for another layer."""
    if isinstance(module, nn.MultiheadAttention):
        return _ATTENTION
    if isinstance(module, nn.RNNBase):
        return tuple(module._flat_weights_names)
    if isinstance(module, nn.RNNCellBase):
        return _CELL
    if _is_linear(module) or isinstance(module, (nn.Conv1d, nn.Conv2d)):
        return ("weight", "bias")
    return ()


def is_stock_weight(module: nn.Module, name: str, weight: Tensor) -> bool:
    """Whether a well-known layer multiplies by this parameter."""
    if _is_mixture(module):
        return weight.dim() == 3
    return "weight" in name and name in parameter_order(module)


def obstacle(module: nn.Module, name: str, weight: Tensor) -> str | None:
    """Why `module` cannot use this weight in sparse form, if it cannot."""
    if weight.dim() < 2:
        return "a vector has no sparse form that layers take"
    if is_stock_weight(module, name, weight):
        return None
    if isinstance(module, nn.Embedding):
        is_plain_lookup = module.max_norm is None and not module.sparse
        return None if is_plain_lookup else "a sparse table takes no `max_norm` or `sparse=True`"
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "a parametrization computes the weight from it"
    stock = _torch_class(module)
    if stock not in _CONTAINERS:
        return f"nn.{stock.__name__} cannot use it in sparse form"
    # A user's own layer gets the benefit of the doubt: what it cannot do raises.
    return None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether a subclass may do more than apply its weight, as one that standardizes it does."""
    is_stock = isinstance(module, (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.RNNCellBase))
    return is_stock and type(module).forward is not _torch_class(module).forward


@contextlib.contextmanager
def with_plain_products(module: nn.Module) -> Iterator[None]:
    """Has stacked experts multiply one by one for a while, as they do once they are sparse."""
    if not _has_implementations(module):
        yield
        return
    config = module.config
    before, config._experts_implementation = config._experts_implementation, "eager"  # type: ignore[union-attr]
    try:
        yield
    finally:
        config._experts_implementation = before  # type: ignore[union-attr]


def has_sparse_experts(module: nn.Module) -> bool:
    weights = module.parameters() if _has_implementations(module) else ()
    return any(isinstance(each, Sparse) for each in weights)


def adapt(module: nn.Module) -> None:
    """Set what a layer needs for the sparse weights that it holds."""
    if has_sparse_experts(module):
        # The fused implementations hand the whole stack to kernels for dense tensors.
        module.config._experts_implementation = "eager"  # type: ignore[union-attr]
    falcon = sys.modules.get("transformers.models.falcon.modeling_falcon")
    if type(module) is getattr(falcon, "FalconLinear", None) and isinstance(module.weight, Sparse):
        # It writes ``x @ W.T``, which would sort the values in each call, to round before the bias.
        module.__class__ = nn.Linear
