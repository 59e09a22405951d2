"""The models of which release 93d3bd9 wrote the `format2_*` fixtures. Leave them as they are."""

import torch
from torch import nn


def stripes(*shape):
    """Numbers that depend on no random generator, of which two thirds are zero."""
    places = torch.arange(torch.Size(shape).numel()).view(shape)
    return (places + 1.0).sin() * (places % 3 == 1)


class Mixed(nn.Module):
    """Uses each operator that an exported program can hold. `convert` gets each weight."""

    def __init__(self, convert):
        super().__init__()
        self.table, self.kernel = convert(stripes(7, 4)), convert(stripes(4, 4, 3))
        self.adj = convert(stripes(5, 5))

    def forward(self, ids):
        x = nn.functional.embedding(ids, self.table)
        x = nn.functional.conv1d(x.T[None], self.kernel, padding=1)[0].T
        if self.adj.layout == torch.strided:
            is_edge = stripes(5, 5) != 0
            largest = (self.adj[..., None] * x).masked_fill(~is_edge[..., None], -torch.inf)
            return self.adj @ x + largest.amax(1) + (x @ x.T * is_edge) @ x
        largest = torch.sparse.mm(self.adj, x, "amax")
        return self.adj @ x + largest + self.adj.sddmm(x, x) @ x


IDS = torch.tensor([6, 0, 2, 2, 5])


def trained(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    return model


def language_model(transformers):
    sizes = {"vocab_size": 8, "n_embd": 6, "n_layer": 1, "n_head": 2, "n_positions": 5}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    for parameter in model.parameters():
        parameter.data = stripes(*parameter.shape) + (parameter.dim() == 1)
    return model.eval()
