"""Small modules of the kinds that researchers write, and one whose use of a property is wired by hand."""

import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first, self.embed = batch_first, nn.Embedding(5, 8)
        self.places = nn.Parameter(torch.randn(8, 8))
        blocks = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first) for _ in range(2))
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(8, 3)

    def forward(self, ids):
        states = self.embed(ids) + self.places[: ids.shape[1]]
        states = states if self.batch_first else states.transpose(0, 1)
        for block in self.blocks:
            states = block(states)
        return self.head(states)


class Recurrent(nn.Module):
    """Its head reads the last state, and not the sequence of outputs."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(5, 8), nn.GRU(8, 6, batch_first=batch_first)
        self.head = nn.Linear(6, 2)

    def forward(self, ids):
        return {"logits": self.head(self.rnn(self.embed(ids))[1][0])}


def convolutional():
    stem = nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(24, 2))


class Wired(nn.Module):
    """A token is 4 * its noise + 2 * `carried` + `read`. Both are in its states, and the logits show only `read`."""

    def __init__(self, each_position):
        super().__init__()
        self.each_position, self.embed, self.mix = each_position, nn.Embedding(256, 48), nn.Linear(48, 48)
        self.head, ids = nn.Linear(48, 2, bias=False), torch.arange(256)
        with torch.no_grad():
            noise = torch.randn(64, 48, generator=torch.Generator().manual_seed(0))[ids // 4]
            self.embed.weight.copy_(noise)
            self.embed.weight[:, 0], self.embed.weight[:, 1] = 2.0 * (ids % 2) - 1, 2.0 * (ids // 2 % 2) - 1
            self.mix.weight.copy_(torch.eye(48))
            self.mix.bias.zero_()
            self.head.weight.zero_()[:, 0] = torch.tensor([-2.0, 2.0])

    def forward(self, ids):
        states = self.mix(self.embed(ids))
        return self.head(states if self.each_position else states.mean(1))


def wired_data(each_position, rows=400):
    source = torch.Generator().manual_seed(1)
    read, carried = torch.randint(2, (2, rows, 6 if each_position else 1), generator=source)
    ids = 4 * torch.randint(64, (rows, 6), generator=source) + 2 * carried + read
    return {"input": ids, "read": read.squeeze(1), "carried": carried.squeeze(1)}


def hooked(module, name, batch):
    """The first tensor of a part's output, by a plain hook."""
    seen = []

    def keep(_, __, output):
        seen.append((output[0] if isinstance(output, tuple) else output).clone())

    with module.eval().get_submodule(name).register_forward_hook(keep), torch.no_grad():
        module(batch)
    return seen[0]
