"""Finding and registering the sparse tensors that a model holds behind PyTorch's back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from sparsemod._ops.autograd import graph_nodes
from sparsemod._pattern import formats
from sparsemod._state import SparseBuffer, SparseParameter
from sparsemod._tensor import Sparse

M = TypeVar("M", bound=nn.Module)

_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_former_parameters", "_flat_weights"})
_CONTAINER_DEPTH = 3  # Deep enough for a dict of lists, and an end to lists that hold themselves.

# The attribute in which a module lists what `register_sparse` has converted. The names are on the
# module, since moving, loading and assigning replace the tensors.
_CONVERTED = "_sparsemod_converted"


def own_sparse(module: nn.Module) -> Iterator[tuple[str, Sparse]]:
    """The sparse parameters and buffers of this module, without those of its children."""
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if isinstance(tensor, Sparse):
                yield name, tensor


def has_own_sparse(module: nn.Module) -> bool:
    """Like ``any(own_sparse(module))``, at less cost to dense models."""
    tensors = *module._parameters.values(), *module._buffers.values()
    return any(map(Sparse.__instancecheck__, tensors))


def has_sparse(model: nn.Module) -> bool:
    """Whether `model` or one of its children has a sparse parameter or buffer."""
    modules, seen = [model], {None}
    for module in modules:
        if has_own_sparse(module):
            return True
        if module._modules:
            children = set(module._modules.values()) - seen
            seen |= children  # type: ignore[arg-type]
            modules += children  # type: ignore[arg-type]
    return False


def _is_foreign(value: object) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, Sparse) and value.layout in formats.NATIVE_LAYOUTS
    return formats.is_torch_sparse(value)


def _needs_registering(value: object) -> bool:
    if isinstance(value, Sparse):  # What forward derives from a parameter is not lost state.
        return value.is_leaf
    return _is_foreign(value)


def _items(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, (list, tuple)) else []


def _search(path: str, value: object, depth: int = _CONTAINER_DEPTH) -> Iterator[tuple[str, Any]]:
    if _needs_registering(value):
        yield path, value
    elif depth:
        for key, item in _items(value):
            if not isinstance(item, (int, float, str)):
                yield from _search(f"{path}.{key}", item, depth - 1)


def unregistered(
    model: nn.Module, in_containers: bool = True
) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Each unmanaged sparse tensor, after its full name, its module and that one's attribute."""
    for prefix, module in model.named_modules():
        prefix += "." if prefix else ""
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if _is_foreign(tensor):
                yield prefix + name, module, name, tensor
        # Those of a replica, and what the hooks of `weight_norm` and `spectral_norm` derive.
        managed = {*vars(module).get("_former_parameters", ())}
        managed.update(
            name.removesuffix(end) for name, _ in own_sparse(module) for end in ("_orig", "_v")
        )
        for name, value in vars(module).items():
            if name not in _MODULE_INTERNALS and name not in managed:
                for path, found in _search(name, value, _CONTAINER_DEPTH if in_containers else 0):
                    yield prefix + path, module, name, found


def find_unregistered(model: nn.Module) -> list[str]:
    """Name the sparse tensors in `model` that PyTorch cannot move, save, train or replicate.

    These are ``torch_sparse.SparseTensor``s, native sparse attributes, parameters and buffers, and
    a `Sparse` that is a plain attribute; also inside lists, tuples and dicts (``"graphs.0"``).
    """
    return [name for name, *_ in unregistered(model)]


def register_sparse(model: M, *, persistent: bool = True) -> M:
    """Convert what `find_unregistered` names, in place, and return `model`.

    Tensors that require gradients become parameters, and the others buffers. Shared ones stay
    shared. A list or tuple that holds some becomes an ``nn.ParameterList``, and a dict an
    ``nn.ParameterDict``. Build the optimizer afterwards. After an error, nothing has changed.

    ``DistributedDataParallel`` leaves each rank its own of these buffers, and raises if the ranks
    differ in one of these parameters.

    Args:
        persistent: With False, the new buffers stay out of the state dict, so that checkpoints
            from before the call load. What was a buffer already keeps its own setting.
    """
    found = list(unregistered(model))
    parameters = {id(parameter) for parameter in model.parameters()}
    converted = {id(value): _convert(name, value, parameters) for name, _, _, value in found}
    for tensor in converted.values():
        tensor._is_converted = True
    attributes = dict.fromkeys((module, attribute) for _, module, attribute, _ in found)
    replacements = [_replacement(getattr(*each), converted, persistent) for each in attributes]
    for (module, name), replacement in zip(attributes, replacements, strict=True):
        _install(module, name, replacement, persistent)
    return model


def converted_names(model: nn.Module) -> set[str]:
    """The full names of the parameters and buffers that `register_sparse` has made."""
    return {
        f"{prefix}.{name}" if prefix else name
        for prefix, module in model.named_modules()
        for name in vars(module).get(_CONVERTED, ())
    }


def note_new_buffer(module: nn.Module, name: str, tensor: Sparse) -> None:
    """A `SparseBuffer` of the user's ends the conversion whose place it takes."""
    names = vars(module).get(_CONVERTED, ())
    if name in names and isinstance(tensor, nn.Buffer) and not is_converted(tensor):
        vars(module)[_CONVERTED] = tuple(each for each in names if each != name)


def is_converted(value: object) -> bool:
    return isinstance(value, Sparse) and getattr(value, "_is_converted", False)


def _convert(name: str, value: Any, parameters: set[int]) -> Sparse:
    source = value.storage.value() if formats.is_torch_sparse(value) else value
    if source is None or not source.requires_grad:
        return SparseBuffer(value)
    if id(value) not in parameters and not parameters.isdisjoint(map(id, _leaves(source))):
        raise ValueError(
            f"The values of `{name}` come from another parameter of the model, and converting it "
            "would cut that tie. Keep the pattern as a SparseBuffer, and call "
            "`with_values(parameter)` on it in `forward`."
        )
    return SparseParameter(value)


def _leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that a gradient of `tensor` would reach."""
    return [
        tensor,
        *(node.variable for node in graph_nodes([tensor.grad_fn]) if hasattr(node, "variable")),
    ]


def _replacement(value: Any, converted: dict[int, Sparse], persistent: bool) -> Any:
    if id(value) in converted:
        return converted[id(value)]
    if not any(_search("", value)):
        return value
    container: nn.Module
    if not isinstance(value, dict):
        container = nn.ParameterList([None] * len(value))
    elif all(isinstance(key, str) and key and "." not in key for key in value):
        container = nn.ParameterDict([(key, None) for key in value])
    else:
        raise TypeError(
            f"A dict of sparse tensors has the keys {list(value)}, but a module can only hold "
            "them under strings without dots. Rename them."
        )
    for key, item in _items(value):
        _install(container, str(key), _replacement(item, converted, persistent), persistent)
    return container


def _install(module: nn.Module, name: str, value: Any, persistent: bool) -> None:
    if name in module._buffers or name in module._parameters:
        persistent = name not in module._non_persistent_buffers_set
    if is_converted(value):
        vars(module)[_CONVERTED] = (*vars(module).get(_CONVERTED, ()), name)
    is_buffer = isinstance(value, SparseBuffer)
    if not (is_buffer and name in module._buffers) and not (
        isinstance(value, nn.Parameter) and name in module._parameters
    ):
        delattr(module, name)  # Otherwise it keeps its place in the order.
    if is_buffer:
        value.persistent = persistent  # Assigning it again goes by this.
        module.register_buffer(name, value, persistent)
    else:
        setattr(module, name, value)
