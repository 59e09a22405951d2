"""``nn.RNN``, ``nn.LSTM``, ``nn.GRU``, their cells and attention, whose weights may be sparse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.functional import vjp

from sparsemod._errors import unsupported
from sparsemod._kernels import sequences
from sparsemod._kernels.backends import is_finite
from sparsemod._kernels.derivatives import is_unobserved
from sparsemod._ops.operands import densified
from sparsemod._precision import HALF_DTYPES, is_any_autocast, is_autocast
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    as_values,
    contains_sparse,
    functions_named,
    implements,
    without_dispatch,
)
from sparsemod._tensor.sparse import HANDLERS, Handler, wrap

State = Sequence[Tensor]  # The hidden state, and for an LSTM that of the cell after it.
#: The next state, from what the input and the hidden state give for the gates.
Step = Callable[[Tensor, Tensor, State], State]


class _Weights(NamedTuple):
    """Those of one direction of one layer."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_candidate = from_input.chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = from_hidden.chunk(3, 1)
    candidate = (input_candidate + (input_reset + hidden_reset).sigmoid() * hidden_candidate).tanh()
    return (candidate + (input_update + hidden_update).sigmoid() * (state[0] - candidate),)


_STEPS = {"rnn_tanh": _tanh, "rnn_relu": _relu, "lstm": _lstm, "gru": _gru}


def _rounded_once(run: Callable[[Sequence[Any]], State], operands: Sequence[Any]) -> State:
    """``run(operands)``, in float32 if they are in half precision: a gate sums several products."""
    x = operands[0]
    is_half = x.dtype in HALF_DTYPES and not is_autocast(x)
    if not (is_half and all(each is None or each.dtype is x.dtype for each in operands)):
        return run(operands)
    results = run([None if each is None else each.float() for each in operands])
    return [each.to(x.dtype) for each in results]


def _advance(step: Step, from_input: Tensor, state: State, weights: _Weights) -> State:
    state = step(from_input, F.linear(state[0], weights.hidden, weights.hidden_bias), state)
    if weights.projection is None:
        return state
    return F.linear(state[0], weights.projection), *state[1:]


def _unrolled(
    step: Step, x: Tensor, counts: list[int] | None, first: State, weights: _Weights, reverse: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. With `counts`, `x` is packed, and has so many rows a step."""
    first_bias, second_bias = weights.input_bias, weights.hidden_bias
    # Both can be added outside the loop, unless autocast would round a product before its bias.
    if not (step is _gru or first_bias is None or second_bias is None or is_autocast(x)):
        weights = weights._replace(input_bias=first_bias + second_bias, hidden_bias=None)
    gates = F.linear(x, weights.input, weights.input_bias)
    if step is _lstm and weights.hidden_bias is None and _is_fused(weights, gates, *first):
        return _fused(gates, counts, first, weights.hidden, reverse)
    return _in_steps(step, gates, counts, first, weights, reverse)


def _is_fused(weights: _Weights, *operands: Tensor) -> bool:
    """Whether an LSTM's steps are for `sequences`."""
    if weights.projection is not None or not isinstance(weights.hidden, Sparse):
        return False
    if not sequences.covers(*operands) or is_any_autocast():
        return False
    return weights.hidden._pattern.is_matrix and sequences.covers(weights.hidden.values())


def _fused(
    gates: Tensor, counts: list[int] | None, first: State, weight: Any, reverse: bool
) -> tuple[Tensor, State]:
    pattern, sizes = weight._pattern, counts or [gates.shape[1]] * len(gates)

    def by_operators(values: Tensor, packed: Tensor, *first: Tensor) -> tuple[Tensor, ...]:
        weights = _Weights(packed, wrap(values, pattern))
        output, last = _in_steps(_lstm, packed, sizes, first, weights, reverse)
        return output, *last

    steps = sequences.Steps(pattern, sizes, reverse, by_operators)
    output, *last = sequences.lstm(steps, weight.values(), gates.flatten(0, -2), *first)
    return output.view(*gates.shape[:-1], pattern.shape[1]), last


def _in_steps(
    step: Step,
    gates: Tensor,
    counts: list[int] | None,
    first: State,
    weights: _Weights,
    reverse: bool,
) -> tuple[Tensor, State]:
    """`_unrolled`, from what the input gives for the gates."""
    steps = gates.unbind() if counts is None else gates.split(counts)
    state, outputs = first, []
    for from_input in reversed(steps) if reverse else steps:
        if counts is None or (count := from_input.shape[0]) == counts[0]:
            state = _advance(step, from_input, state, weights)
            outputs.append(state[0])
        else:  # The shorter sequences come last. They have ended, or in reverse not yet begun.
            active = _advance(step, from_input, [each[:count] for each in state], weights)
            state = [torch.cat([new, old[count:]]) for new, old in zip(active, state, strict=True)]
            outputs.append(active[0])
    join = torch.stack if counts is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), state


class _Layer(NamedTuple):
    """One layer of a network. It takes x, the first states and its weights, as one list."""

    name: str
    counts: list[int] | None
    directions: int
    has_biases: bool

    def parts(self, operands: Sequence[Tensor]) -> tuple[Tensor, State, Sequence[Tensor]]:
        end = 3 if self.name == "lstm" else 2
        return operands[0], operands[1:end], operands[end:]

    def weights(self, params: Sequence[Tensor], direction: int) -> _Weights:
        size = len(params) // self.directions
        own = params[direction * size : (direction + 1) * size]
        return _Weights(*own[:2], *(() if self.has_biases else (None, None)), *own[2:])

    def __call__(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output and the last states."""
        return _rounded_once(self.by_quickest_way, operands)

    def by_quickest_way(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.suits_dense_kernel(operands):
            return self.step_by_step(operands)
        results = self.by_dense_kernel(operands)
        # The zero of an absent entry has turned any inf that it met into NaN.
        if not all(is_finite(each.detach()) for each in results):
            return self.step_by_step(operands)
        patterns = [getattr(each, "_pattern", None) for each in operands]
        return _FiniteGradients.apply(self, patterns, *map(as_values, operands), *results)  # type: ignore[no-any-return, no-untyped-call]

    def step_by_step(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        (x, firsts, params), outputs, lasts = self.parts(operands), [], []
        for at in range(self.directions):
            first, weights = [each[at] for each in firsts], self.weights(params, at)
            output, last = _unrolled(_STEPS[self.name], x, self.counts, first, weights, at == 1)
            outputs.append(output)
            lasts.append(last)
        return torch.cat(outputs, -1), *map(torch.stack, zip(*lasts, strict=True))

    def by_dense_kernel(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, firsts, params = self.parts([densified(each) for each in operands])
        kernel, hx = getattr(torch, self.name), firsts if self.name == "lstm" else firsts[0]
        options = params, self.has_biases, 1, 0.0, torch.is_grad_enabled(), self.directions == 2
        if self.counts is None:
            return kernel(x, hx, *options, False)  # type: ignore[no-any-return]
        return kernel(x, torch.tensor(self.counts, device="cpu"), hx, *options)  # type: ignore[no-any-return]

    def suits_dense_kernel(self, operands: Sequence[Tensor]) -> bool:
        """Whether a small layer would spend longer in Python than on its zeros, in nanoseconds."""
        x, _, params = self.parts(operands)
        if not is_unobserved(x, as_values(params[0])) or is_any_autocast():
            return False
        if not all(each.is_cpu and each.dtype is x.dtype for each in operands):
            return False
        steps, tokens = len(self.counts or x), math.prod(x.shape[:-1])
        is_fused = self.name == "lstm" and _is_fused(self.weights(params, 0), x)
        sparse, dense = (25_000.0 if is_fused else 80_000.0) * steps * self.directions, 0.0
        for weight in (each for each in params if isinstance(each, Sparse)):
            product = math.prod(weight.shape) * (0.1 * steps + 0.009 * tokens)
            sparse += min(1.5 * product, weight._pattern.nnz * (0.5 * steps + 0.026 * tokens))
            dense += product + math.prod(weight.shape) + 10 * weight._pattern.nnz
        return x.is_floating_point() and dense < sparse


class _FiniteGradients(torch.autograd.Function):
    """Passes on what the dense kernel gave. Gradients with inf or NaN go back step by step."""

    @staticmethod
    def forward(ctx: Any, layer: _Layer, patterns: list[Any], *tensors: Tensor) -> Any:
        ctx.layer, ctx.patterns = layer, patterns
        ctx.save_for_backward(*tensors[: len(patterns)])
        return tuple(result.clone() for result in tensors[len(patterns) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not is_unobserved(grads[0], grads[0]) or all(is_finite(grad.detach()) for grad in grads):
            return None, None, *[None] * len(ctx.patterns), *grads

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            pairs = zip(tensors, ctx.patterns, strict=True)
            operands = [wrap(tensor, pattern) if pattern else tensor for tensor, pattern in pairs]
            return ctx.layer.step_by_step(operands)  # type: ignore[no-any-return]

        gradients = vjp(run, ctx.saved_tensors, grads, create_graph=torch.is_grad_enabled())[1]  # type: ignore[no-untyped-call]
        return None, None, *gradients, *[None] * len(grads)


def _state(name: str, input: Tensor, hx: Any, rows: Sequence[int], weights: _Weights) -> State:
    """`hx` as a state. Unchecked, one of another size would be broadcast."""
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    if contains_sparse([input, *state, weights.input_bias, weights.hidden_bias]):
        way_out = "Call `to_dense()` on inputs, states and biases."
        raise unsupported(name, "takes sparse tensors as its weights only", way_out)
    widths = [weights.hidden.shape[1]]
    widths += [weights.hidden.shape[0] // 4] if name.startswith("lstm") else []
    expected, shapes = [(*rows, width) for width in widths], [tuple(each.shape) for each in state]
    if shapes != expected:
        raise RuntimeError(
            f"`{name}` needs a state of shape {expected} for an input of shape "
            f"{tuple(input.shape)}, but got {shapes}."
        )
    return state


def _cell(name: str, step: Step) -> Handler:
    def advance(operands: Sequence[Any]) -> State:
        x, weights, state = operands[0], _Weights(*operands[1:5]), operands[5:]
        return _advance(step, F.linear(x, weights.input, weights.input_bias), state, weights)

    def cell(
        input: Tensor,
        hx: Any,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        state = _state(name, input, hx, input.shape[:-1], _Weights(w_ih, w_hh, b_ih, b_hh))
        state = _rounded_once(advance, [input, w_ih, w_hh, b_ih, b_hh, *state])
        return tuple(state) if len(state) > 1 else state[0]

    return cell


def _network(name: str) -> Handler:
    def layers(
        x: Tensor,
        counts: list[int] | None,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> tuple[Tensor, ...]:
        layer, size = _Layer(name, counts, 1 + bidirectional, has_biases), len(params) // num_layers
        rows = num_layers * layer.directions, x.shape[1] if counts is None else counts[0]
        firsts, lasts = _state(name, x, hx, rows, layer.weights(params[:size], 0)), []
        if x.shape[0] == 0:
            raise RuntimeError(f"`{name}` needs at least one step, but got {tuple(x.shape)}.")
        for at in range(num_layers):
            x = F.dropout(x, dropout, train) if at and dropout else x
            first = [each.narrow(0, at * layer.directions, layer.directions) for each in firsts]
            x, *last = layer([x, *first, *params[at * size : (at + 1) * size]])
            lasts.append(last)
        return x, *map(torch.cat, zip(*lasts, strict=True))

    def padded(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        options = has_biases, num_layers, dropout, train, bidirectional
        x = input.transpose(0, 1) if batch_first else input
        output, *lasts = layers(x, None, hx, params, *options)
        return output.transpose(0, 1) if batch_first else output, *lasts

    def packed(data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return layers(data, batch_sizes.tolist(), *args, **kwargs)

    def network(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        is_packed = "batch_sizes" in kwargs or (
            len(args) > 1 and isinstance(args[1], Tensor) and args[1].dim() == 1
        )
        return (packed if is_packed else padded)(*args, **kwargs)

    return network


for _name, _step in _STEPS.items():
    implements(*functions_named(_name))(_network(_name))
    implements(*functions_named(f"{_name}_cell"))(_cell(f"{_name}_cell", _step))


@implements(*functions_named("_cudnn_rnn_flatten_weight"))
def keep_weights_apart(*args: Any, **kwargs: Any) -> None:
    """On a GPU, a module asks for its weights to be moved into one dense buffer for cuDNN."""


# PyTorch's own code only multiplies by these weights and splits them, which we cover.
HANDLERS[F.multi_head_attention_forward] = without_dispatch(F.multi_head_attention_forward)
