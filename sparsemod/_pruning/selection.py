"""Which weights `prune_` takes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from sparsemod._errors import unsupported
from sparsemod._pruning.conversion import Filter, by_every_name, doubt, obstacle
from sparsemod._pruning.uses import Use, is_under_fsdp
from sparsemod._state.stock_layers import is_stock_weight, parameter_order
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import is_dtensor

_LORA = re.compile(r"(^|[._])lora([._]|$)", re.IGNORECASE)


def chosen_weights(
    model: nn.Module, uses: Mapping[Tensor, list[Use]], filter: Filter | None
) -> list[Tensor]:
    """The parameters to prune. Raises if there is none, or if one of them cannot be pruned."""
    matrices: list[Tensor] = [p for p in uses if isinstance(p, nn.Parameter) and p.dim() > 1]
    if filter is None:
        _refuse_layers_without_weights(model)
        spared, sources = _spared(model, uses), set(_sources_of_stock_weights(model))
        chosen = [
            each
            for each in matrices
            if isinstance(each, Sparse)
            or (each not in spared and (each in sources or _is_stock(each, uses[each])))
        ]
    else:
        accepts = by_every_name(filter, model)
        chosen = [each for each in matrices if accepts(each, uses[each])]
    for weight in chosen or matrices:
        if is_dtensor(weight) or any(is_under_fsdp(use.module) for use in uses[weight]):
            problem = f'cannot change "{uses[weight][0].key}", which is sharded over ranks'
            raise unsupported("prune_", problem, "Prune before sharding.")
    for weight in chosen:
        if not isinstance(weight, Sparse) or weight.is_meta:
            if reason := obstacle(weight, uses[weight]):
                raise _refusal(uses[weight][0].key, reason)
    if not chosen:
        rule = (
            "By default it takes those of stock layers, but for the output head, adapters and "
            "what is tied to an embedding. Pick others with `filter`."
            if filter is None
            else "`filter` has to accept a parameter of two or more dimensions, and a tied one "
            "under each of its names."
        )
        name = type(model).__name__
        raise ValueError(f"`prune_` found no weight to prune in this {name}. {rule}")
    return chosen


def _refusal(key: str, reason: str) -> ValueError:
    return ValueError(
        f'"{key}" cannot be sparse: {reason}. Nothing has changed. Prune the model in its plain '
        "form, or leave this weight out with `filter`. That replaces the defaults, so have it "
        "spare the output head too."
    )


def _is_stock(weight: Tensor, uses: list[Use]) -> bool:
    is_known = any(is_stock_weight(use.module, use.name, weight) for use in uses)
    return is_known and not doubt(weight, uses)


def _spared(model: nn.Module, uses: Mapping[Tensor, list[Use]]) -> set[Tensor]:
    """What nobody means to prune: a model suffers far more from it than it shrinks."""
    parts = [part for each in model.modules() for part in (*_heads(each), *adapters_of(each))]
    spared: set[Tensor] = {weight for part in parts for weight in part.parameters()}
    for weight, places in uses.items():
        for use in places:
            if isinstance(use.module, (nn.Embedding, nn.EmbeddingBag)) or _LORA.search(use.key):
                spared.add(weight)
    return spared


def _heads(module: nn.Module) -> Iterator[nn.Module]:
    """The output layers that `module` declares, as those of transformers and timm do."""
    for getter in ("get_output_embeddings", "get_classifier"):
        # Some models inherit a getter that does not fit them.
        with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
            yield from instances(nn.Module, getattr(module, getter)())


def adapters_of(module: nn.Module) -> list[nn.Module]:
    """Those of its children that PEFT has added."""
    names = [*getattr(module, "adapter_layer_names", ())]
    names += ["prompt_encoder"] * hasattr(module, "peft_config")
    return [child for name, child in module.named_children() if name in names]


def _sources_of_stock_weights(model: nn.Module) -> Iterator[Tensor]:
    """The parameters from which stock layers compute a weight, unless it is sparse already."""
    for module in model.modules():
        for name in parameter_order(module):
            # The hooks of `weight_norm` and `spectral_norm` keep them on the layer itself.
            ends = [f"{name}_v", f"{name}_orig"] * (f"{name}_mask" not in module._buffers)
            sources = [each for key, each in module._parameters.items() if key in ends]
            if parametrize.is_parametrized(module, name):
                sources += module.parametrizations[name].parameters(recurse=False)  # type: ignore[index, union-attr]
            if not any(isinstance(each, Sparse) for each in sources):
                yield from sources  # type: ignore[misc]


def _refuse_layers_without_weights(model: nn.Module) -> None:
    """These have no parameter that could show what is wrong with it."""
    for key, module in model.named_modules():
        key = f"{key}.weight".lstrip(".")
        if type(module).__module__.startswith("torch.ao.nn") and hasattr(module, "_weight_bias"):
            raise _refusal(key, "it is quantized")
        if parameter_order(module) and isinstance(module, LazyModuleMixin):
            if module.has_uninitialized_params():  # type: ignore[misc]
                raise _refusal(key, "its lazy layer has not run yet")
