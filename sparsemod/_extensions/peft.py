"""PEFT. An adapter trains on a sparse base as it is, and once saved opens on no denser one.

PEFT has no field for what a base must be, and a process may open an adapter without us. So the
config is saved inside another, whose `peft_type` is a notice that PEFT quotes when it refuses. We
register that type, unpack the config, and check the base before the adapter's weights load, into a
new adapter or into one that the model has.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from sparsemod._patches import patch
from sparsemod._pruning.replay import overridden
from sparsemod._pruning.selection import adapters_of
from sparsemod._state.modules import has_own_sparse, has_sparse
from sparsemod._tensor import Sparse

_SAVE = "peft.peft_model:PeftModel.save_pretrained"


def _has_sparse_base(arguments: Sequence[Any]) -> bool:
    return has_sparse(arguments[0])


# Without its wrap, the addition of a merge itself refuses to write outside the pattern.
feature = patch.Feature("PEFT", "peft", [_SAVE], _has_sparse_base)

#: The attribute of a model that has the folder in which it was last saved with sparse weights.
SAVED_IN = "_sparsemod_folder"

_NOTICE = "This adapter needs the pruned base that it was trained on, and `import sparsemod`"
# The attribute of an unpacked config that has the zeros of its base, for each shape of weights.
_ZEROS = "_sparsemod_zeros"
# What tools read to find the base, so it stays outside.
_OUTER = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version")
_PLACE = ("subfolder", "revision", "cache_dir")


def _sparse_bases(tuner: nn.Module) -> Iterator[str]:
    for name, module in tuner.named_modules():
        if name.endswith(".base_layer") and has_own_sparse(module):
            yield name.removeprefix("model.").removesuffix(".base_layer")


def _adapts_sparse(arguments: Sequence[Any]) -> bool:
    return any(_sparse_bases(arguments[0]))


@feature.wrap("peft.tuners.lora.model:LoraModel._check_merge_allowed", _adapts_sparse)
def refuse_merging(original: Any, tuner: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    """Refuses to merge into a sparse weight before any layer has changed, and names `densify`."""
    raise NotImplementedError(
        f"LoRA's update is dense, so it cannot be merged into the sparse weight of "
        f'"{next(_sparse_bases(tuner))}". Call `sparsemod.densify(model)` first, or keep the '
        "adapter beside the sparse model."
    )


@feature.wrap(_SAVE, _has_sparse_base)
def save_adapters(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes in an adapter's config that its base is pruned, and where that was saved. PEFT would
    name the dense checkpoint from which the base was once opened."""
    with tying_adapters(model, model.get_base_model()):
        return original(model, *args, **kwargs)


@contextlib.contextmanager
def tying_adapters(model: Any, base: nn.Module) -> Iterator[None]:
    """Meanwhile, the configs of `model` are saved packed. So none is ever uploaded without that."""
    zeros, folder = dict(_absent(base)), vars(base).get(SAVED_IN)
    names = (None, vars(base).get("name_or_path")) if folder and Path(folder).is_dir() else ()
    with contextlib.ExitStack() as stack:
        for config in model.peft_config.values() if zeros else ():
            # Unlike a closure, this follows the config into the copy that PEFT may save.
            save = functools.partial(_save_packed, config, zeros, dict.fromkeys(names, folder))
            stack.enter_context(overridden(config, "save_pretrained", save))
        yield


def _save_packed(
    config: Any, zeros: dict[str, int], folders: dict[Any, Any], /, *args: Any, **kwargs: Any
) -> Any:
    inner = {name: list(v) if isinstance(v, set) else v for name, v in config.to_dict().items()}
    outer = {name: inner.pop(name) for name in _OUTER if name in inner}
    base = outer.get("base_model_name_or_path")
    outer |= {"base_model_name_or_path": folders.get(base, base), "peft_type": _NOTICE}
    with overridden(config, "to_dict", lambda: outer | {"zeros": zeros, "adapter": inner}):
        return type(config).save_pretrained(config, *args, **kwargs)


def _register_unpacking() -> None:
    import peft

    class PackedConfig(peft.PeftConfig):
        def __new__(
            cls, peft_type: str, zeros: dict[str, int], adapter: dict[str, Any], **outer: Any
        ) -> Any:
            patch.install()  # The process may have made no pattern yet.
            if not feature.install():
                raise feature.refusal()
            kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter["peft_type"]]
            config = kind.from_peft_type(**kind.check_kwargs(**outer | adapter))
            save = functools.partial(_save_packed, config, zeros, {})
            vars(config).update({_ZEROS: zeros, "save_pretrained": save})
            return config

    # Another version must still import. Without this entry, it refuses such adapters.
    getattr(peft, "PEFT_TYPE_TO_CONFIG_MAPPING", {})[_NOTICE] = PackedConfig


patch.after_import("peft", _register_unpacking)
patch.after_import("peft", feature.install)  # A process that resumes may make no pattern at all.


def _own_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each with its shape, which unlike its name is the same under any head or wrapper.

    Those of adapters are left out: they may be copies of sparse layers, or start as zeros.
    """
    added = {W for each in model.modules() for part in adapters_of(each) for W in part.parameters()}
    return (("x".join(map(str, W.shape)), W) for W in model.parameters() if W not in added)


def _absent(model: nn.Module) -> Counter[str]:
    counts = Counter[str]()
    for shape, W in _own_weights(model):
        if isinstance(W, Sparse):
            counts[shape] += W.numel() - W.values().numel()
    return +counts


def zeros_for(config: Any) -> dict[str, int]:
    return getattr(config, _ZEROS, {})


def zeros_saved_with(weights: Any, options: Mapping[str, Any]) -> dict[str, int]:
    """By the config in the folder or repository `weights`. Nothing is downloaded for it."""
    from transformers.utils import cached_file

    place = {name: options[name] for name in _PLACE if options.get(name)}
    try:
        file = cached_file(weights, "adapter_config.json", local_files_only=True, **place)
        config = json.loads(Path(str(file)).read_bytes())
    except (OSError, ValueError):  # Weights load without a config, too.
        return {}
    return config["zeros"] if config.get("peft_type") == _NOTICE else {}


def check_base(model: nn.Module, zeros: Mapping[str, int]) -> None:
    """Raise unless `model` has the `zeros` of an adapter's base, sparse or not."""
    needed = Counter(zeros)
    lacking = needed - _absent(model)
    for shape, W in _own_weights(model):
        if lacking[shape] > 0 and type(W) is nn.Parameter and not W.is_meta:
            lacking[shape] -= W.numel() - int(W.count_nonzero())
    for shape, count in (+lacking).items():
        raise ValueError(
            f"This adapter was trained on a pruned base with {needed[shape]:,} zeros in its "
            f"weights of shape {shape}, but this base has {needed[shape] - count:,}. Save the "
            "pruned base with `save_pretrained`, open it, and pass it to "
            "`PeftModel.from_pretrained`."
        )


def _has_tied_adapter(arguments: Sequence[Any]) -> bool:
    return any(map(zeros_for, getattr(arguments[0], "peft_config", {}).values()))


@feature.wrap("peft.utils.save_and_load:set_peft_model_state_dict", _has_tied_adapter)
def check_before_loading(
    original: Callable[..., Any],
    model: Any,
    peft_model_state_dict: Any,
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lets such an adapter onto a base with as many zeros as its own had, sparse or densified."""
    check_base(model, zeros_for(model.peft_config[adapter_name]))
    return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)


def _refills_adapter(arguments: Sequence[Any]) -> bool:
    return arguments[2] in arguments[0].peft_config


@feature.wrap("peft.peft_model:PeftModel.load_adapter", _refills_adapter)
def check_before_refilling(
    original: Callable[..., Any], model: Any, model_id: Any, *args: Any, **kwargs: Any
) -> Any:
    """Checks the base where PEFT reads no config: when weights go into an adapter that the model
    has, as in `Trainer`'s resuming."""
    if zeros := zeros_saved_with(model_id, kwargs):
        check_base(model, zeros)
    return original(model, model_id, *args, **kwargs)


def _swaps_in_tied_adapter(arguments: Sequence[Any]) -> bool:
    return bool(zeros_for(arguments[3]))


@feature.wrap("peft.utils.hotswap:hotswap_adapter_from_state_dict", _swaps_in_tied_adapter)
def check_before_swapping(
    original: Callable[..., Any],
    model: Any,
    state_dict: Any,
    adapter_name: str,
    config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Checks the base of an adapter that is swapped in."""
    check_base(model, zeros_for(config))
    return original(model, state_dict, adapter_name, config, *args, **kwargs)
