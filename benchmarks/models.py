"""Whole pruned models beside their dense twins. They are built from configs, with no download."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.jobs import OURS, Job, Model, inference
from sparsemod import densify, prune_


def twins(model: nn.Module, sparsity: float, x: Tensor) -> Job:
    """A step of AdamW if `model` is in training mode, and else inference."""

    def call(twin: nn.Module) -> Callable[[], Sequence[Tensor]]:
        def output(x: Tensor) -> Tensor:
            result = twin(x)
            return result if isinstance(result, Tensor) else result[0]

        return _step(twin, output, x) if model.training else inference(output, x)

    return {OURS: call(prune_(model, sparsity)), "dense": call(densify(copy.deepcopy(model)))}


def _step(model: nn.Module, output: Model, x: Tensor) -> Callable[[], Sequence[Tensor]]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)  # So that the twins stay alike.

    def step() -> Sequence[Tensor]:
        optimizer.zero_grad()
        (y := output(x)).square().mean().backward()
        optimizer.step()
        return [y.detach()]

    return step


def llama(sparsity: float, tokens: int, dtype: torch.dtype = torch.float32) -> Job:
    """The layers of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    model = transformers.LlamaModel(config).to(dtype).eval()
    return twins(model, sparsity, torch.randint(1000, (1, tokens)))


def bert(sparsity: float, batch: int, is_training: bool = False) -> Job:
    config = transformers.DistilBertConfig(vocab_size=1000, dropout=0.0, attention_dropout=0.0)
    model = transformers.DistilBertModel(config).train(is_training)
    return twins(model, sparsity, torch.randint(1000, (batch, 128)))


def resnet(sparsity: float, batch: int) -> Job:
    model = transformers.ResNetModel(transformers.ResNetConfig()).eval()
    return twins(model, sparsity, torch.randn(batch, 3, 224, 224))


def mlp() -> Job:
    layers = nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    return twins(nn.Sequential(*layers), 0.95, torch.randn(64, 784))


JOBS: dict[str, Callable[[], Job]] = {
    "llama50_token": partial(llama, 0.5, 1),
    "llama50_token_bf16": partial(llama, 0.5, 1, torch.bfloat16),
    "llama50_prompt": partial(llama, 0.5, 128),
    "llama70_prompt": partial(llama, 0.7, 128),
    "bert90": partial(bert, 0.9, 1),
    "bert90_training": partial(bert, 0.9, 4, is_training=True),
    "resnet90": partial(resnet, 0.9, 1),
    "resnet80_batch": partial(resnet, 0.8, 8),
    "mlp95_training": mlp,
    "lstm90_training": lambda: twins(nn.LSTM(256, 256), 0.9, torch.randn(35, 32, 256)),
}
