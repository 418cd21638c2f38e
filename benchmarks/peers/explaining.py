"""`flatgrad explain` beside the same methods in PyTorch, on ResNet-18, MiniLM and a table.

Our times are of the whole command, and PyTorch's only of its second call. It integrates as Captum
does by default: at 50 Gauss-Legendre points in one batch.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common.harness import Arrays, Bench, Table, worst_error
from benchmarks.common.models import MODEL, export, load, module

Score = Callable[[Tensor], Tensor]
INTEGRATED = "integrated-gradients"
CLASSES = {"ResNet-18": 698, "MiniLM": 1, "a perceptron": 1}  # The photo shows a palace.
SENTENCE = [101, 1996, 2143, 2001, 2146, 1010, 2021, 1996, 3772, 2001, 6919, 1012, 102]


def slopes(score: Score, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(score(x).sum(), x)[0]


def integrated(score: Score, x: Tensor) -> Tensor:
    places, weights = (torch.tensor(a).float() for a in np.polynomial.legendre.leggauss(50))
    path = torch.tensordot((places + 1) / 2, x, 0)
    return x * torch.tensordot(weights / 2, slopes(score, path.flatten(0, 1)).view_as(path), 1)


def timed(work: Callable[[], Tensor]) -> tuple[np.ndarray, float]:
    work()
    start = time.perf_counter()
    return work().detach().numpy(), time.perf_counter() - start


def compare(
    bench: Bench, name: str, method: str, score: Score, x: Tensor, theirs: Callable[[], Tensor]
) -> list[str]:
    want, seconds = timed(theirs)
    words = "explain", MODEL, "-o map.npy --method", method, "--class", CLASSES[name.split(",")[0]]
    ours = min(bench.run(*words).seconds for _ in range(2))
    got = np.load("map.npy")
    want = want.reshape(*got.shape, -1).sum(-1)
    row = [name, method, f"{ours:.2f} s", f"{seconds:.2f} s"]
    if method != INTEGRATED:
        error = worst_error({"map": got}, {"map": want})
        bench.expect(error < 0.02, f"{name}: {method} is {error:.1e} from PyTorch's")
        return [*row, "", ""]
    change = (score(x) - score(0 * x)).detach().numpy()
    gaps = [abs(maps.reshape(len(x), -1).sum(1) / change - 1) for maps in (got, want)]
    # Where the score hardly changes, its own rounding is more than a hundredth of that.
    bench.expect(gaps[0][abs(change) > 1e-4].max() <= 0.01, f"{name}: the weights do not add up")
    return [*row, *(f"{np.mean(gap <= 0.01):.0%}, median {np.median(gap):.2%}" for gap in gaps)]


def pictures(bench: Bench) -> Table:
    from sklearn.datasets import load_sample_image

    net = load("timm/resnet18.a1_in1k").requires_grad_(False)
    photo = (load_sample_image("china.jpg") / 255 - 0.45) / 0.225
    crops = [photo[12 * n : 12 * n + 224, 24 * n : 24 * n + 224] for n in range(16)]
    all_x = torch.tensor(np.stack(crops), dtype=torch.float32).permute(0, 3, 1, 2).contiguous()

    def score(x: Tensor) -> Tensor:
        return net(x)[:, CLASSES["ResNet-18"]]

    def gradcam() -> Tensor:
        features = net.forward_features(x)
        weights = slopes(lambda f: net.forward_head(f)[:, CLASSES["ResNet-18"]], features).mean(
            (2, 3), keepdim=True
        )
        return (weights * features).sum(1).relu()

    with bench.folder("explain-resnet18", lambda: export(net, {"x": all_x[:1].numpy()})):
        for x in all_x[:1], all_x:
            np.savez("inputs.npz", x=x.numpy())
            name = f"ResNet-18, {len(x)} picture{'s' * (len(x) > 1)}"
            yield compare(bench, name, "gradcam", score, x, gradcam)
            yield compare(bench, name, "saliency", score, x, lambda: slopes(score, x).abs())  # noqa: B023
            if len(x) == 1:
                yield compare(bench, name, INTEGRATED, score, x, lambda: integrated(score, x))  # noqa: B023


def sentence(bench: Bench) -> Table:
    encoder = load("sentence-transformers/all-MiniLM-L6-v2", "AutoModel").net.requires_grad_(False)
    net = module(lambda m, ids: m.net(input_ids=ids)[0].mean(1), net=encoder)
    inputs: Arrays = {"input_ids": np.array([SENTENCE])}
    x = encoder.get_input_embeddings()(torch.tensor([SENTENCE]))

    def score(embeddings: Tensor) -> Tensor:
        return encoder(inputs_embeds=embeddings)[0].mean(1)[:, CLASSES["MiniLM"]]

    with bench.folder("explain-minilm", lambda: export(net, inputs)):
        yield compare(
            bench, "MiniLM, 13 tokens", INTEGRATED, score, x, lambda: integrated(score, x)
        )


def rows(bench: Bench) -> Table:
    torch.manual_seed(0)
    layers = nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    net, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(10_000, 30)

    def score(x: Tensor) -> Tensor:
        return net(x)[:, CLASSES["a perceptron"]]

    with bench.folder("explain-table", lambda: export(net, {"x": x[:1].numpy()})):
        np.savez("inputs.npz", x=x.numpy())
        name = "a perceptron, 10,000 rows"
        yield compare(bench, name, INTEGRATED, score, x, lambda: integrated(score, x))


def table(bench: Bench) -> Table:
    yield ["Model", "Method", "flatgrad", "PyTorch", "Our sums within 1%", "PyTorch's"]
    parts = {"resnet18": pictures, "minilm": sentence, "table": rows}
    for name in bench.picked(parts):
        yield from parts[name](bench)
