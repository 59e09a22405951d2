"""PEFT. Its LoRA trains on a sparse base as it is, and once saved opens on no denser one."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from sparsemod._patches import patch
from sparsemod._state.modules import has_own_sparse, has_sparse
from sparsemod._tensor import Sparse

_SAVE = "peft.peft_model:PeftModel.save_pretrained"


def _has_sparse_base(arguments: Sequence[Any]) -> bool:
    return has_sparse(arguments[0])


# Without its wrap, the addition of a merge itself refuses to write outside the pattern.
feature = patch.Feature("PEFT", "peft", [_SAVE], _has_sparse_base)

#: The attribute of a model that has the folder in which it was last saved with sparse weights.
SAVED_IN = "_sparsemod_folder"

# PEFT has no field for what a base must be, and a process may open an adapter without us. So LoRA's
# targets are saved inside the name of one that no model has, which PEFT quotes when it refuses.
_NOTICE = "This adapter needs the pruned base that it was trained on, and `import sparsemod`: "
_TARGETS = ("target_modules", "target_parameters")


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
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    result = original(model, *args, **kwargs)
    if options.get("is_main_process", True):
        for name in options.get("selected_adapters") or model.peft_config:
            folder = Path(options["save_directory"], "" if name == "default" else name)
            note_base(folder, model.get_base_model())
    return result


def note_base(folder: Path, base: nn.Module) -> None:
    """Tie the adapter that has just been saved in `folder` to the pruned `base`."""
    path, zeros = folder / "adapter_config.json", _absent(base)
    if not (zeros and path.exists()):
        return
    config, saved_in = json.loads(path.read_text()), vars(base).get(SAVED_IN)
    is_default = config.get("base_model_name_or_path") in (None, vars(base).get("name_or_path"))
    if is_default and saved_in and Path(saved_in).is_dir():
        config["base_model_name_or_path"] = saved_in
    if config["peft_type"] == "LORA":
        targets = {name: config[name] for name in _TARGETS if name in config}
        notice = _NOTICE + json.dumps({"zeros": zeros, **targets})
        config |= dict.fromkeys(targets) | {"target_modules": [notice]}
    else:  # Other methods read their targets at other times. PEFT warns of a key that is new to it.
        config["trained_on_a_base_that_sparsemod_pruned"] = True
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def _own_weights(base: nn.Module) -> Iterator[Tensor]:
    """Without those of adapters, which may be copies of sparse layers."""
    named = base.named_parameters()
    return (W for name, W in named if ".modules_to_save." not in name and ".lora_" not in name)


def _absent(base: nn.Module) -> int:
    return sum(W.numel() - W.values().numel() for W in _own_weights(base) if isinstance(W, Sparse))


def _zeros(base: nn.Module) -> int:
    plain = (W for W in _own_weights(base) if type(W) is nn.Parameter and not W.is_meta)
    return sum(W.numel() - int(W.count_nonzero()) for W in plain)


def _notice_in(config: Any) -> str | None:
    targets = getattr(config, "target_modules", None) or ()
    return next((each for each in targets if str(each).startswith(_NOTICE)), None)


def _needs_pruned_base(arguments: Sequence[Any]) -> bool:
    return any(map(_notice_in, getattr(arguments[0], "peft_config", {}).values()))


@feature.wrap("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _needs_pruned_base)
def check_base(
    original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Lets such an adapter onto a base with as many zeros as its own had, sparse or densified."""
    for config in filter(_notice_in, tuner.peft_config.values()):
        targets = json.loads(str(_notice_in(config)).removeprefix(_NOTICE))
        needed, zeros = targets.pop("zeros"), _absent(model)
        if zeros < needed and (zeros := zeros + _zeros(model)) < needed:
            raise ValueError(
                f"This adapter was trained on a pruned base with {needed:,} zeros, but this base "
                f"has {zeros:,}. Save the pruned base with `save_pretrained`, open it, and pass it "
                "to `PeftModel.from_pretrained`."
            )
        for name, target in targets.items():
            is_set = name == "target_modules" and isinstance(target, list)
            setattr(config, name, set(target) if is_set else target)
    return original(tuner, model, *args, **kwargs)
