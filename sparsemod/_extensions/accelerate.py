"""Accelerate's offloading and device maps, which move each tensor by its name.

Accelerate gets the values as a plain vector, and the pattern stays with the module.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsemod._errors import PatternMismatchError
from sparsemod._ops.operands import values_within
from sparsemod._patches import patch
from sparsemod._pattern import Pattern
from sparsemod._pruning.conversion import read_like
from sparsemod._pruning.uses import Use, find_uses, in_role_of
from sparsemod._state.modules import has_sparse
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, own
from sparsemod.serialization import _files, _format1

feature = patch.Feature(
    "Accelerate",
    "accelerate.big_modeling",
    ["accelerate.hooks:add_hook_to_module", "accelerate.utils.modeling:find_tied_parameters"],
)


def _find(module: nn.Module, key: str) -> tuple[Use, Any]:
    path, _, name = key.rpartition(".")
    owner = module.get_submodule(path)
    return Use(key, owner, name, None), owner._parameters.get(name, owner._buffers.get(name))


def _put(use: Use, tensor: Tensor) -> None:
    """As Accelerate does it, past the hooks of registration."""
    table = use.module._parameters if use.name in use.module._parameters else use.module._buffers
    table[use.name] = tensor  # type: ignore[assignment]


@contextlib.contextmanager
def _as_values(uses: Sequence[Use], tensor: Sparse, pattern: Pattern) -> Iterator[None]:
    """Let a plain vector stand in for `tensor`. What takes its place then gets `pattern`."""
    is_own = pattern is tensor._pattern
    values = tensor.values().detach() if is_own else tensor.new_zeros(pattern.values_shape)
    stand_in = in_role_of(tensor, values, uses[0])
    try:
        for use in uses:
            _put(use, stand_in)
        yield
        made: dict[Tensor, Tensor] = {stand_in: tensor}
        for use in uses:
            result = getattr(use.module, use.name)
            if result not in made or (result is stand_in and not is_own):
                sparse = own(result.detach(), pattern.to(result.device))
                made[result] = in_role_of(tensor, sparse, use)
            _put(use, made[result])
    except BaseException:
        for use in uses:
            _put(use, tensor)
        raise


def _names_sparse(arguments: Sequence[Any]) -> bool:
    module, key = arguments[:2]
    # Only an offloading hook has values whose pattern is known to be the tensor's.
    if len(arguments) > 3 and arguments[3] is not None and not hasattr(module, "_hf_hook"):
        return False
    with contextlib.suppress(AttributeError):  # Accelerate has its own error for a wrong name.
        return isinstance(_find(module, key)[1], Sparse)
    return False


@feature.wrap("accelerate.utils.modeling:set_module_tensor_to_device", _names_sparse)
def set_tensor(
    original: Callable[..., None],
    module: nn.Module,
    tensor_name: str,
    device: Any,
    value: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> None:
    """Moves the values, and puts the pattern back on. Accelerate would call the tensor's class as
    if it were `nn.Parameter`."""
    use, tensor = _find(module, tensor_name)
    pattern = tensor._pattern
    if isinstance(value, Sparse):
        pattern, value = value._pattern, value.values()
    elif value is not None and value.shape != pattern.values_shape:
        if value.shape != pattern.shape:
            raise PatternMismatchError(
                f'"{tensor_name}" is {describe(tensor)}, but what was offloaded for it is '
                f"{describe(value)}. Offload the model again, into an empty folder."
            )
        value = values_within(value, pattern)
    with _as_values([use], tensor, pattern):
        original(module, tensor_name, device, value, *args, **options)


def _offloads_sparse(arguments: Sequence[Any]) -> bool:
    hook, module = arguments[:2]
    return hook.offload and hook.weights_map is not None and has_sparse(module)


@feature.wrap("accelerate.hooks:AlignDevicesHook.init_hook", _offloads_sparse)
def adopt_offloaded(original: Callable[..., Any], hook: Any, module: nn.Module) -> Any:
    """Takes the pattern from the same place as the values will come from, which may be another
    state dict or a folder that was written earlier."""
    stored = hook.weights_map
    for tensor, uses in find_uses(module).items():
        for use in uses if isinstance(tensor, Sparse) else ():
            if use.module is module or hook.place_submodules:
                if _has_other_pattern(stored, use.key, tensor):  # type: ignore[arg-type]
                    _put(use, in_role_of(tensor, read_like(stored, use.key, tensor), use))
    return original(hook, module)


def _has_other_pattern(stored: Mapping[str, Tensor], key: str, tensor: Sparse) -> bool:
    digest = stored.get(f"{key}.digest")
    if digest is not None:
        return not tensor._pattern.has_digest(digest)
    return bool(_format1.parts_of(stored, key))


def _loads_by_name(arguments: Sequence[Any]) -> bool:
    return has_sparse(arguments[0])


@feature.wrap("accelerate.utils.modeling:load_checkpoint_in_model", _loads_by_name)
def load_checkpoint(
    original: Callable[..., None],
    model: nn.Module,
    checkpoint: str,
    device_map: Any = None,
    *args: Any,
    **options: Any,
) -> None:
    """Reads the patterns first. Accelerate would take each of their keys for a parameter."""
    if device_map is None:  # It goes through `load_state_dict`.
        return original(model, checkpoint, device_map, *args, **options)
    state = _read(Path(checkpoint))
    with contextlib.ExitStack() as stand_ins:
        for tensor, uses in find_uses(model).items():
            key = next((use.key for use in uses if use.key in state), None)
            if isinstance(tensor, Sparse) and key is not None:
                if not _format1.parts_of(state, key):
                    raise ValueError(
                        f'The checkpoint has no pattern for "{key}", which is sparse in the model. '
                        "Load it into the dense model, and call `sparsify` afterwards."
                    )
                pattern = read_like(state, key, tensor, copy=False)._pattern
                stand_ins.enter_context(_as_values(uses, tensor, pattern))
        del state
        original(model, checkpoint, device_map, *args, **options)


def _read(path: Path) -> Mapping[str, Tensor]:
    if path.is_file() and path.suffix not in (".safetensors", ".json"):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]
    return _files.read_safetensors(path.parent if path.suffix == ".json" else path)


# Not only at the first pattern: by then, programs have stored its functions where rebinding a name
# does not reach.
patch.after_import("accelerate.big_modeling", feature.install)
