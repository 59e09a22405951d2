"""The loader that ``config.json`` names. Importing this registers it.

It marks a call of ``from_pretrained`` as ours, and `transformers_loading` does the work.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsemod._extensions.transformers import key_variants, opening, sparse_keys
from sparsemod._state import stock_layers


@register_quantization_config("sparsemod")
class SparseConfig(QuantizationConfigMixin):
    def __init__(self, **written_by_later_releases: Any) -> None:
        self.quant_method = "sparsemod"  # type: ignore[assignment]


# When it refuses another quantizer, transformers says "The model is quantized with" and this name.
SparseConfig.__name__ = (
    "sparse weights (to quantize them, open it, call `sparsemod.densify(model)` and save that)"
)


@register_quantizer("sparsemod")
class SparseLoader(HfQuantizer):
    """Serves one call of ``from_pretrained``, and leaves a model like one from `sparsify`."""

    is_trainable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stored: dict[str, int] = {}  # The number of values under each sparse key.
        self.has_joined_parts = False

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not opening.install():  # The process may have made no pattern yet.
            raise _refusal()

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        sizes: dict[str, list[int]] = {}
        for path in filter(lambda path: path.endswith(".safetensors"), checkpoint_files or ()):
            with safe_open(path, framework="pt") as file:
                sizes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        self.stored = {key: torch.Size(sizes.get(key, ())).numel() for key in sparse_keys(sizes)}

    def prepare(self, model: Any, state: Mapping[str, Any], config: Any) -> tuple[Any, Any]:
        from sparsemod._extensions.transformers_loading import prepare  # It needs transformers 5.

        return prepare(model, state, config)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For planning a `device_map`: the bytes of the values, spread over the whole shape."""
        keys = key_variants(param_name, model)
        count = next((self.stored[key] for key in keys if key in self.stored), param.numel())
        return param.element_size() * count / max(param.numel(), 1)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.has_joined_parts:  # Values would stand where the matrices should.
            raise _refusal()
        self.remove_quantization_config(model)
        vars(model).pop("_weight_conversions", None)  # A later save would try to undo ours.
        for module in model.modules():
            settings = getattr(getattr(module, "config", None), "__dict__", {})
            for name in ("_is_quantized", "quantization_config"):
                settings.pop(name, None)
            stock_layers.adapt(module)
        return model


def _refusal() -> NotImplementedError:
    return NotImplementedError(
        f"`from_pretrained` cannot open a sparse checkpoint with transformers "
        f"{transformers.__version__}, which loads weights in a way that sparsemod does not know. "
        "Use transformers 5 and the newest sparsemod, or build the model from its config and call "
        "`sparsemod.sparsify(model, checkpoint=folder)`."
    )
