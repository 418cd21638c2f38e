"""Writes the two ONNX files that the tutorials use. It needs PyTorch and onnxscript."""

import re
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn


class Rings(nn.Module):
    """Tells in which of three rings around the origin a point lies."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(2, 32), nn.Linear(32, 3)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.hidden(points).relu())


class Spread(nn.Module):
    """A loss that pushes points apart, whose gradient is NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.move = nn.Linear(2, 2)

    def forward(self, points: Tensor) -> Tensor:
        moved = self.move(points)
        squares = (moved[:, None] - moved).pow(2).sum(-1)
        distances = squares.clamp(max=9).sqrt()
        return -distances.mean()


def trained() -> nn.Module:
    net = Rings()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(1500):
        points = 6 * torch.rand(256, 2) - 3
        optimizer.zero_grad()
        rings = points.norm(dim=1).clamp(max=2).long()
        nn.functional.cross_entropy(net(points), rings).backward()
        optimizer.step()
    return net


def export(net: nn.Module, name: str, output: str) -> None:
    path = Path(__file__).with_name(name)
    torch.onnx.export(
        net.eval(),
        (torch.zeros(4, 2),),
        path,
        output_names=[output],
        dynamic_shapes=[{0: "batch"}],
        external_data=False,
    )
    model = onnx.load(path)
    for entry in (entry for node in model.graph.node for entry in node.metadata_props):
        # The exporter notes each file's whole path, which is of no use on another machine.
        entry.value = re.sub(r'File "[^"]*/(?=samples/|site-packages/)', 'File "', entry.value)
    onnx.save(model, path)


torch.manual_seed(0)
export(trained(), "rings.onnx", "logits")
export(Spread(), "spread.onnx", "loss")
