"""A short use of each other library that has wraps, for `drift`."""

import importlib
import sys
import tempfile

import torch
from torch import nn

from sparsemod import Sparse
from tests.helpers import Layer, ring
from tests.integrations.uses import X, parameter


def torch_sparse(sparse):
    module = importlib.import_module("torch_sparse")
    yield (
        lambda: module.matmul((Sparse if sparse else module.SparseTensor.from_dense)(ring()), X),
        ring() @ X,
    )


def pyg(sparse):
    conv = importlib.import_module("torch_geometric.nn").LGConv()
    adjacency = ring().abs().sign()
    graph = Sparse(adjacency) if sparse else adjacency.nonzero().T.flip(0)
    yield lambda: conv(X, graph), adjacency @ X


def language_model(sparse):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=5, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.weight = model.transformer.wte.weight = parameter(sparse, ring()[:, :4].float())
    return model


def saving(sparse):
    from sparsemod import sparsify

    def reopened():
        language_model(sparse).save_pretrained(folder := tempfile.mkdtemp(dir=sys.argv[1]))
        return sparsify(language_model(False), checkpoint=folder).lm_head.weight

    yield reopened, ring()[:, :4].float()


def opening(sparse):
    def reopened():
        (model := language_model(sparse)).save_pretrained(path := tempfile.mkdtemp(dir=sys.argv[1]))
        return type(model).from_pretrained(path).lm_head.weight

    yield reopened, ring()[:, :4].float()


def measuring(sparse):
    model = language_model(sparse)
    yield lambda: torch.tensor(model.get_memory_footprint() > 0), torch.tensor(True)


def resuming(sparse):
    from transformers import trainer

    def resumed():
        language_model(sparse).save_pretrained(
            folder := tempfile.mkdtemp(dir=sys.argv[1]), max_shard_size=99
        )
        nn.init.zeros_((model := language_model(sparse)).lm_head.weight)
        trainer.load_sharded_checkpoint(model, folder, strict=False)
        return model.lm_head.weight

    yield resumed, ring()[:, :4].float()


def offloading(sparse):
    from accelerate import cpu_offload, load_checkpoint_and_dispatch

    def loaded():
        torch.save(
            Layer(parameter(sparse)).state_dict(),
            file := tempfile.mkdtemp(dir=sys.argv[1]) + "/state",
        )
        model = Layer(parameter(sparse, ring(shift=2)))
        return load_checkpoint_and_dispatch(model, file, {"": "cpu"})(X)

    state, other = Layer(parameter(sparse)).state_dict(), Layer(parameter(sparse, ring(shift=2)))
    yield lambda: cpu_offload(other, state_dict=state)(X), Layer(ring())(X)
    yield loaded, Layer(ring())(X)


def lora(sparse):
    import peft

    model = nn.Sequential(nn.Linear(5, 5, bias=False))
    model[0].weight = parameter(sparse)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    yield lambda: model.merge_and_unload()[0].weight, ring()


USES = {
    "torch_sparse": torch_sparse,
    "PyG": pyg,
    "transformers": saving,
    "transformers' from_pretrained": opening,
    "transformers' memory footprint": measuring,
    "transformers' Trainer": resuming,
    "Accelerate": offloading,
    "PEFT": lora,
}
