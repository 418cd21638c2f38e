"""flatgrad.torch.load, against PyTorch on inputs other than the example."""

import copy
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
from with_torch import flatgrad, torch

nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle = nn.Linear(8, 8), middle

    def forward(self, x):
        return self.middle(self.first(x))


class Reversed(torch.autograd.Function):
    """Its backward is not its derivative, so only the real one gives PyTorch's gradient."""

    @staticmethod
    def forward(ctx, x, factor, bias):
        y = (x + bias).tanh()
        ctx.factor = factor
        ctx.save_for_backward(x, y)
        return y, "text", x.argmax()

    @staticmethod
    def backward(ctx, upstream, _text, _index):
        x, y = ctx.saved_tensors
        upstream = upstream.clone()
        upstream[x > 0.5] = 0
        return -ctx.factor * upstream * y, None, upstream


class ByNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * torch.from_numpy(np.exp(ctx.saved_tensors[0].detach().numpy()))


def writes(x):
    y = torch.empty(3, 6, 8)
    first = y[0]
    for step in range(3):
        y[step] = x * step + 1
    y[1:, :, ::2] *= x[:, :4]
    y[y > 1.5] = 0
    return y + first


def cuts(x):
    with torch.no_grad():
        mean = x.mean(0)
    y = x * 2
    y.data.clamp_(-1, 1)
    return y * x.detach() + mean * x


def hooked(x):
    y = x.tanh()
    z = y * y
    y.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
    y.register_hook(lambda gradient: 2 * gradient)
    z.register_hook(lambda gradient: None)
    return z + y


def indexed(x):
    rows = x.argmax(0)
    cube = x.view(6, 2, 4)
    return (
        x[rows],
        cube[rows[:3], :, rows[3:6] % 4],
        cube.index_put((rows,), x[0, :4], True),
        x.topk(3),
    )


def slope(x):
    return torch.autograd.grad(x.tanh().square().sum(), x, create_graph=True)[0]


def pictures(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 2, 4)), nn.Upsample(scale_factor=3), *layers)


def cases():
    return [
        writes,
        cuts,
        hooked,
        indexed,
        slope,
        lambda x: Reversed.apply(x, 0.5, x[0])[0],
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True),
        lambda x: F.cross_entropy(x, torch.arange(6), label_smoothing=0.1, ignore_index=2),
        lambda x: (F.normalize(x), x.std(1), x.max(1), x.cumsum(1), x.roll(2, 1), x.log_softmax(0)),
        lambda x: (
            F.softplus(x),
            F.elu(x),
            F.relu6(9 * x),
            F.huber_loss(x, -x),
            F.glu(x),
            x % 0.3,
        ),
        lambda x: F.scaled_dot_product_attention(
            x.view(1, 4, 3, 4), x.view(1, 2, 6, 4), x.view(1, 2, 6, 4), enable_gqa=True
        ),
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu"),
        nn.LSTM(8, 4, 2, bidirectional=True),
        nn.GRU(8, 4),
        nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.RMSNorm(8)),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
        pictures(nn.Conv2d(1, 4, 3, padding="same", padding_mode="reflect"), nn.GroupNorm(2, 4)),
        pictures(nn.ConvTranspose2d(1, 2, 3, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(4)),
    ]


def tensors_of(result):
    if isinstance(result, torch.Tensor):
        return [result]
    return [tensor for part in result for tensor in tensors_of(part)]


class LoadTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.x, self.other = torch.randn(6, 8), torch.randn(6, 8)
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error", UserWarning)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_same(self, got, expected):
        torch.testing.assert_close(torch.from_dlpack(got), expected.detach(), rtol=1e-4, atol=2e-5)

    def assert_acts_as(self, model, module, **inputs):
        results = dict(zip(model.outputs, tensors_of(module(**inputs)), strict=True))
        for name, got in model.run(inputs).items():
            self.assert_same(got, results[name])
        upstreams = {name: torch.randn_like(y) for name, y in results.items() if y.requires_grad}
        torch.autograd.backward([results[name] for name in upstreams], list(upstreams.values()))
        expected = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        gradients = model.grad(inputs, upstream=upstreams)
        self.assertEqual(set(gradients), set(expected))
        for name, got in gradients.items():
            self.assert_same(got, expected[name])

    def test_a_saved_model_has_the_modules_values_and_gradients(self):
        for middle in cases():
            with self.subTest(middle):
                net = Net(middle)
                saved = flatgrad.torch.load(net, self.x).to_bytes()
                self.assert_acts_as(flatgrad.load(saved), net, x=self.other)

    def test_it_keeps_ties_padding_frozen_weights_and_the_state_dict(self):
        class Words(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.head = nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 10)
                self.head.weight = self.words.weight
                self.frozen, self.unused = nn.Linear(8, 8).requires_grad_(False), nn.Linear(2, 2)
                self.norm = nn.BatchNorm1d(8)
                self.register_buffer("table", torch.randn(8), persistent=False)

            def forward(self, ids):
                return self.head(self.norm(self.frozen(self.words(ids)) + self.table))

        module = Words().eval()
        model = flatgrad.torch.load(module, ids=torch.arange(6))
        self.assert_acts_as(model, module, ids=torch.tensor([0, 0, 9, 3, 3, 1]))
        model.save(self.folder / "state.npz")
        twin = Words()
        twin.load_state_dict(
            {k: torch.tensor(v) for k, v in np.load(self.folder / "state.npz").items()}
        )
        torch.testing.assert_close(twin.state_dict(), module.state_dict())

    def test_it_trains_as_the_module_does_with_its_batch_norm(self):
        net = Net(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8, momentum=0.3), nn.Linear(8, 1)))
        net.register_forward_hook(lambda _, __, y: (y - 1).square().mean())
        trainer = flatgrad.Trainer(
            flatgrad.torch.load(net, self.x), optimizer="sgd", lr=0.1, momentum=0
        )
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x in (self.x, self.other, self.x):
            optimizer.zero_grad()
            (loss := net(x)).backward()
            optimizer.step()
            self.assertAlmostEqual(trainer.step({"x": x}), loss.item(), 4)
        self.assert_same(trainer.model().run({"x": self.other})["output"], net.eval()(self.other))

    def test_dropout_is_drawn_anew_and_can_be_switched_off(self):
        x = torch.ones(100, 100)
        model = flatgrad.torch.load(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), x)
        first, second = (model.run({"x": x}, training_mode=True) for _ in range(2))
        self.assertAlmostEqual((first["output.0"] == 0).mean(), 0.25, delta=0.02)
        self.assertAlmostEqual(first["output.0"].max(), 4 / 3, 5)
        for other in (first["output.1"], second["output.0"]):
            self.assertFalse(np.array_equal(first["output.0"], other))
        self.assert_same(model.run({"x": x}, training_mode=False)["output.0"], x)

    def test_names_come_from_arguments_and_keys(self):
        def run(batch, scale, *, y):
            return {"loss": (batch["x"] * scale - y).square().mean(), "y": y}

        model = flatgrad.torch.load(run, {"x": self.x}, 2, y=self.x)
        self.assertEqual(
            (list(model.inputs), model.outputs), (["batch.x", "y"], ["loss", "output.y"])
        )
        got = model.grad({"batch.x": self.x, "y": self.other}, wrt="y")["y"]
        self.assert_same(got, (self.other - 2 * self.x) / 24)

    def test_a_function_with_numpy_stays_in_python(self):
        net = Net(ByNumpy.apply)
        with self.assertWarnsRegex(UserWarning, r"ByNumpy stays in Python.*load_test.py:\d+"):
            model = flatgrad.torch.load(net, self.x)
        self.assert_acts_as(model, net, x=self.other)

    def test_a_choice_that_python_made_is_guarded(self):
        for run in (lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0].sum()):
            model = flatgrad.torch.load(run, self.x.abs())
            self.assert_same(model.run({"x": self.other.abs()})["output"], run(self.other.abs()))
            with self.assertRaisesRegex(ValueError, r"load_test.py:\d+: .* loaded"):
                model.run({"x": -self.x.abs()})

    def test_what_it_cannot_keep_is_refused_with_its_line(self):
        def masked_hook(x):
            mask = x > 0
            x.register_hook(lambda gradient: gradient * mask)
            return x

        for middle, words in (
            (lambda x: x * x.max().item(), "leaves PyTorch"),
            (lambda x: torch.tensor(x.tolist()), "leaves PyTorch"),
            (lambda x: x.lgamma(), "no op for this use of aten::lgamma"),
            (lambda x: torch.fft.rfft(x).abs(), "complex"),
            (masked_hook, "reads a tensor that it was not given"),
        ):
            with self.assertRaisesRegex(NotImplementedError, rf"load_test.py:\d+: .*{words}"):
                flatgrad.torch.load(Net(middle), self.x)

    def test_a_buffers_update_is_told_and_undone(self):
        net = Net(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
        before = copy.deepcopy(net.state_dict())
        with self.assertWarnsRegex(UserWarning, 'updates "middle.*_u" in each call'):
            model = flatgrad.torch.load(net, self.x)
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
        self.assert_acts_as(model, net, x=self.other)

    def test_the_debugger_names_the_modules_line(self):
        model = flatgrad.torch.load(Net(lambda x: x.log()), self.x)
        [fault] = model.check({"x": self.x}).faults
        self.assertIn("x.log()", fault["code"])


if __name__ == "__main__":
    unittest.main()
