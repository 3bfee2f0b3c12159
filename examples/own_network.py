"""Train a small transformer on a board game, find the hidden state of the game in it, and show that it is used.

A piece starts in the middle of a board of 3 by 3, and makes random legal moves. The model sees only the moves, and
learns to predict the next one. Nobody tells it that there is a board.
"""

import argparse

import torch
from torch import nn

import layerprobe as lp

STEPS = torch.tensor([[-1, 0], [1, 0], [0, -1], [0, 1]])  # left, right, up and down, as (column, row)
MOVES, WIDTH = 16, 48


def play(games):
    """The moves [games, MOVES], and after each the piece's column and the moves that are legal [..., 4]."""
    place, legal, history = torch.ones(games, 2, dtype=torch.long), torch.ones(games, 4), []
    for _ in range(MOVES):
        move = torch.multinomial(legal, 1)[:, 0]
        place = place + STEPS[move]
        reached = place[:, None] + STEPS
        legal = ((reached >= 0) & (reached <= 2)).all(-1).float()
        history.append((move, place[:, 0], legal))
    return [torch.stack(part, dim=1) for part in zip(*history, strict=True)]


class Player(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.times = nn.Embedding(4, WIDTH), nn.Parameter(torch.randn(MOVES, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4))

    def forward(self, moves):
        length = moves.shape[1]
        states = self.embed(moves) + self.times[:length]
        for block in self.blocks:
            states = block(states, nn.Transformer.generate_square_subsequent_mask(length))
        return self.head(states)


def trained(steps):
    player = Player()
    optimiser = torch.optim.AdamW(player.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for _ in range(steps):
        moves, _, _ = play(64)
        optimiser.zero_grad()
        nn.functional.cross_entropy(player(moves[:, :-1]).flatten(0, 1), moves[:, 1:].flatten()).backward()
        optimiser.step()
        schedule.step()
    return player


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/board")
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--games", type=int, default=600)
options = parser.parse_args()

torch.manual_seed(0)
player = trained(options.steps)
moves, column, _ = play(options.games)
new_moves, _, legal = play(options.games // 4)


def illegal_move_loss(module):
    """For each game, -log of the probability that the model's next move is legal."""
    return -(module(new_moves).softmax(-1) * legal).sum(-1).log().mean(1)


net = lp.Network(player, layers=["embed", "blocks.0", "blocks.1"])
run = lp.sweep(net, {"input": moves, "column": column}, label="column")  # a label for each position
lp.erase(run, layers=[1, 2], metric=illegal_move_loss)
lp.steer(run, source=0, target=2)  # from the left edge to the right one
folder = run.save(options.out)

result = run.result
print(result.verdict.text, result.findings["erasure"], result.findings["steering"], sep="\n\n")
print(f"\nReport: {folder / 'report.html'}")
