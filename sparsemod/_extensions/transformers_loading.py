"""How ``from_pretrained`` comes to sparse weights.

transformers builds the model on the meta device, and reads the files. We join each weight's parts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from sparsemod._extensions.transformers import key_variants, sparse_keys
from sparsemod._pattern.core import UnknownPattern
from sparsemod._pruning.conversion import read_like
from sparsemod._pruning.uses import Use, in_role_of
from sparsemod._tensor.sparse import own
from sparsemod.serialization import _format1

_VALUES = "values"


def prepare(model: Any, state: Mapping[str, Any], config: Any) -> tuple[dict[str, Any], Any]:
    """The checkpoint and the settings with which transformers is to fill `model`."""
    sparse, conversions = sparse_keys(state), config.weight_mapping or []
    parts = {f"{key}.{suffix}" for key in sparse for suffix in _format1.ALL_SUFFIXES}
    if sparse:  # Or else a dense model was saved with the config of a sparse one.
        conversions, keys = _renamings(conversions, model, set(state)), set(state)
        for each in conversions:
            sparse, keys = ({each.rename_source_key(k)[0] for k in some} for some in (sparse, keys))
        conversions.append(_Gathering(_Join(sparse, keys, config.device_map or {})))
    state = {key: _Uncast(each) if key in parts else each for key, each in state.items()}
    return state, dataclasses.replace(config, hf_quantizer=None, weight_mapping=conversions)


def _renamings(conversions: list[Any], model: Any, keys: set[str]) -> list[Any]:
    """The checkpoint has the layout of the model that saved it, so nothing is to be converted.
    Another class of model may still need other names."""
    fitting = keys & {each for key in model.state_dict() for each in key_variants(key, model)}
    return [
        each
        for each in conversions
        if isinstance(each, WeightRenaming)
        and all(each.rename_source_key(key)[0] == key for key in fitting)
    ]


class _Uncast:
    """A part of a pattern, which transformers would cast to the dtype of the weight."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored

    def __getitem__(self, index: Any) -> _Uncast:
        return _Uncast(self.stored[index])

    def to(self, device: Any = None, dtype: Any = None) -> Tensor:
        return self.stored.to(device=device)  # type: ignore[no-any-return]


class _Join(ConversionOps):
    """Makes a sparse tensor from its parts, for those of the checkpoint's `keys` in `sparse`."""

    def __init__(self, sparse: set[str], keys: set[str], places: Mapping[str, Any]) -> None:
        self.sparse, self.keys, self.places = sparse, keys, places

    def __deepcopy__(self, memo: Any) -> _Join:
        return self  # transformers copies its converter for every key.

    def convert(self, parts: Any, key: str, model: Any, missing: set[str]) -> dict[str, Tensor]:  # type: ignore[override]
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        dense, values = getattr(module, name), parts.pop(_VALUES, None)
        if values is None:
            if any(self.keys & key_variants(each, model) for each in _tied_to(key, model)):
                return {}  # Left over from an alias.
            raise RuntimeError(f'The checkpoint has a pattern for "{key}", but not its values.')
        state = {key: values} | {f"{key}.{suffix}": part for suffix, part in parts.items()}
        use = Use(key, module, name, None)
        if values.is_meta:  # With `device_map="meta"`.
            unknown = UnknownPattern(dense.shape, dense.dim() - values.dim() + 1, len(values))
            return {key: in_role_of(dense, own(values, unknown), use)}
        if not (isinstance(dense, nn.Parameter) and self._is_on_disk(key)):
            like = torch.empty(_shape(parts, dense), dtype=values.dtype, device="meta")
            # The values stay mapped from the file, as dense weights do.
            return {key: in_role_of(dense, read_like(state, key, like, copy=False), use)}
        # Accelerate will fetch the values from the checkpoint for each use.
        tensor = in_role_of(dense, read_like(state, key, dense, copy=False).to("meta"), use)
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        setattr(module, name, tensor)
        missing.discard(key)
        return {}

    def _is_on_disk(self, key: str) -> bool:
        owners = [name for name in self.places if not name or f"{key}.".startswith(f"{name}.")]
        return bool(owners) and self.places[max(owners, key=len)] == "disk"


def _tied_to(key: str, model: Any) -> set[str]:
    ties = model.all_tied_weights_keys
    source = ties.get(key, key)
    return {source, *(alias for alias in ties if ties[alias] == source)} - {key}


def _shape(parts: Mapping[str, Tensor], dense: Tensor) -> list[int]:
    """The stored shape, if it is one. Whether it has to be the model's is up to the caller of
    ``from_pretrained``, who may want a new head."""
    stored = parts.get("shape")
    if stored is None or stored.shape != (dense.dim(),) or stored.dtype != torch.int64:
        return list(dense.shape)
    is_possible = stored.min() >= 0 and stored.double().clamp(min=1).prod() < 2**56
    return stored.tolist() if is_possible else list(dense.shape)


class _Gathering(WeightConverter):
    """Collects the parts of each sparse weight, from whichever files hold them."""

    def __init__(self, join: _Join) -> None:
        super().__init__([_VALUES, *_format1.ALL_SUFFIXES], _VALUES, operations=[join])

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        keys, (key, _, suffix) = self.operations[0].sparse, source_key.rpartition(".")  # type: ignore[attr-defined]
        if key in keys and suffix in _format1.ALL_SUFFIXES:
            return key, suffix
        return source_key, _VALUES if source_key in keys else None

    def convert(self, layer_name: str, model: Any, **report: Any) -> Any:  # type: ignore[override]
        """The base class would turn an error into a log entry, and raise one that names no key."""
        parts = {suffix: found[0] for suffix, found in self.materialize_tensors().items()}
        join: Any = self.operations[0]
        if "loading_info" in report:
            return join.convert(parts, layer_name, model, report["loading_info"].missing_keys)
        # transformers 5.0 passes its report in pieces, and wants one of them back.
        joined = join.convert(parts, layer_name, model, report["missing_keys"])
        return joined, report["conversion_errors"]
