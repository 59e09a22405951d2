"""transformers: saving, resuming, and the moment at which ``from_pretrained`` learns of us."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsemod._extensions import peft
from sparsemod._patches import patch
from sparsemod._pruning import compact_state_dict
from sparsemod._pruning.state_dicts import compacted, masked_weights
from sparsemod._state.modules import has_sparse
from sparsemod._tensor import Sparse
from sparsemod.serialization import _files, _format1

feature = patch.Feature("transformers", "transformers.modeling_utils")
opening = patch.Feature("transformers' from_pretrained", "transformers.modeling_utils")
footprint = patch.Feature("transformers' memory footprint", "transformers.modeling_utils")
trainer = patch.Feature("transformers' Trainer", "transformers.trainer")

_REGISTRY = "transformers.quantizers.auto"
_LOADER = {"quant_method": "sparsemod"}


def _is_sparse_model(arguments: Sequence[Any]) -> bool:
    return has_sparse(arguments[0])


@feature.wrap("transformers.modeling_utils:PreTrainedModel.save_pretrained", _is_sparse_model)
def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Writes format 2, names the loader in `config.json`, and keeps the shards of two saves apart.
    A quantizer on the model would miss weights that became sparse without it, and drop a
    `state_dict` that the caller gave."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options = call.arguments
    if "save_directory" not in options:
        raise feature.refusal("`save_pretrained` takes other arguments")
    folder = Path(options["save_directory"])
    if getattr(model, "_hf_peft_config_loaded", False):  # It saves the adapter alone.
        with peft.tying_adapters(model, model):
            return original(model, *args, **kwargs)
    if options.get("distributed_checkpoint"):
        return original(model, *args, **kwargs)
    given = options.get("state_dict")
    state = compact_state_dict(model) if given is None else compacted(given, model)
    if not any(_format1.parts_of(state, key) for key in state):  # As from `dense_state_dict`.
        return original(model, *args, **kwargs)
    _drop_tied_aliases(state, model)
    # `from_pretrained` knows nothing of masks, and would fill a weight under one at random.
    options["state_dict"] = state | masked_weights(state, model)
    # The original format may split or permute weights, which their values alone cannot follow.
    options["save_original_format"] = False
    with _naming_the_loader(model.config), _in_place_of_earlier_shards(model, options):
        result = original(*call.args, **call.kwargs)
    if not hasattr(model, "peft_config"):
        vars(model)[peft.SAVED_IN] = str(folder.resolve())
    return result


def _in_place_of_earlier_shards(model: Any, options: dict[str, Any]) -> Any:
    if not getattr(model, "should_save_on_this_rank", bool)(options.get("is_main_process", True)):
        return contextlib.nullcontext()
    return _files.replacing_shards(Path(options["save_directory"]), options.get("variant"))


def _drop_tied_aliases(state: dict[str, Tensor], model: Any) -> None:
    """transformers tells aliases by their memory, which would leave some of their parts behind."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for alias, source in getattr(model, "all_tied_weights_keys", {}).items():
        if tensors.get(alias) is tensors.get(source) and _format1.parts_of(state, source):
            for suffix in _format1.parts_of(state, alias):
                del state[f"{alias}.{suffix}"]
            state.pop(alias, None)


@contextlib.contextmanager
def _naming_the_loader(config: Any) -> Iterator[None]:
    # One part of a model, such as CLIP's text encoder, opens with its own part of the config.
    parts = (getattr(config, name, None) for name in config.sub_configs)
    configs = [config, *(part for part in parts if part is not None)]
    if any(getattr(each, "quantization_config", None) not in (None, _LOADER) for each in configs):
        raise NotImplementedError(
            "This model has sparse weights and also a `quantization_config`, but a checkpoint can "
            "name only one loader. Call `sparsemod.densify(model)` before saving."
        )
    for each in configs:
        each.quantization_config = dict(_LOADER)
    try:
        yield
    finally:
        for each in configs:
            vars(each).pop("quantization_config", None)


def sparse_keys(keys: Collection[str]) -> set[str]:
    """The weights of which a checkpoint with these `keys` holds a pattern."""
    return {
        key
        for key, _, suffix in (key.rpartition(".") for key in keys)
        if suffix in _format1.ALL_SUFFIXES
        and (key in keys or suffix == "digest" or f"{key}.shape" in keys)
    }


def key_variants(key: str, model: Any) -> set[str]:
    """What the key is called by a model with a head, and by one without."""
    base = f"{model.base_model_prefix}."
    return {key, base + key, key.removeprefix(base)}


def _has_our_loader(arguments: Sequence[Any]) -> bool:
    loaders = (getattr(argument, "hf_quantizer", None) for argument in arguments)
    return any(hasattr(loader, "has_joined_parts") for loader in loaders)


def _is_our_load(arguments: Sequence[Any]) -> bool:
    return _has_our_loader(arguments) or bool(getattr(arguments[0], "peft_config", None))


@opening.wrap("transformers.modeling_utils:convert_and_load_state_dict_in_model", _is_our_load)
def join_parts(
    original: Callable[..., Any], model: Any, state_dict: Any, load_config: Any, **options: Any
) -> Any:
    """Joins the parts of each sparse weight, and has all load as if no quantizer were there. With
    one, most versions check no shapes, leave weights uncast, and so take values for a matrix.
    Checks the base of an adapter too, whose weights transformers loads without PEFT."""
    if configs := [*getattr(model, "peft_config", {}).values()]:
        folder = load_config.pretrained_model_name_or_path
        saved = peft.zeros_saved_with(folder, load_config.download_kwargs or {}) if folder else {}
        if zeros := saved or peft.zeros_for(configs[-1]):  # Unless swapped, it has just been added.
            peft.check_base(model, zeros)
    if not _has_our_loader([load_config]):
        return original(model=model, state_dict=state_dict, load_config=load_config, **options)
    state, config = load_config.hf_quantizer.prepare(model, state_dict, load_config)
    report = original(model=model, state_dict=state, load_config=config, **options)
    load_config.hf_quantizer.has_joined_parts = True
    return report


@footprint.wrap(
    "transformers.modeling_utils:PreTrainedModel.get_memory_footprint", _is_sparse_model
)
def count_stored_bytes(
    original: Callable[..., int], model: Any, return_buffers: bool = True, **options: Any
) -> int:
    """Counts the bytes of values and patterns. By `numel`, transformers would count each zero."""
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    sparse = [tensor for tensor in tensors if isinstance(tensor, Sparse)]
    zeros = sum((W.numel() - W.values().numel()) * W.element_size() for W in sparse)
    # Weights may share a pattern, and its caches may be views of its indices.
    storages = (part.untyped_storage() for W in sparse for part in W._pattern.tensors())
    patterns = {(each.device, each.data_ptr()): each.nbytes() for each in storages}
    return original(model, return_buffers, **options) - zeros + sum(patterns.values())


@trainer.wrap("transformers.trainer:load_sharded_checkpoint", _is_sparse_model)
def load_shards(
    original: Callable[..., Any], model: Any, folder: str, strict: bool = True, **options: Any
) -> Any:
    """Loads all shards in one call, since the keys of one matrix may lie in several. They are
    mapped, not read ahead."""
    if not any(Path(folder).glob("*.safetensors.index.json")):
        return original(model, folder, strict, **options)
    return model.load_state_dict(_files.read_safetensors(Path(folder)), strict)


def _register_loader() -> None:
    # Another version must still import. Without our loader, it refuses sparse checkpoints.
    with contextlib.suppress(ImportError):
        importlib.import_module("sparsemod._extensions.transformers_quantizer")


# It cannot wait for the first pattern, which `from_pretrained` may be the one to make.
patch.after_import(_REGISTRY, _register_loader)
