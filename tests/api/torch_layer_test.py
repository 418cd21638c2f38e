"""flatgrad.torch.Layer, against the module that its model came from."""

import copy
import pickle
import unittest
from pathlib import Path

import numpy as np
from with_torch import flatgrad, torch

nn = torch.nn
Layer = flatgrad.torch.Layer
SAMPLES = Path(__file__).resolve().parents[2] / "samples"


def pair_of(module, x):
    return module, Layer(flatgrad.torch.load(module, x))


class LayerTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.x = torch.randn(5, 8)

    def test_it_trains_as_its_module_does_between_other_layers(self):
        pictures = [
            nn.Unflatten(1, (2, 2, 2)),
            nn.Conv2d(2, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
        ]
        for middle in (
            nn.Sequential(*pictures, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 8)),
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        ):
            first = nn.Linear(8, 8)
            nets = [nn.Sequential(copy.deepcopy(first), each) for each in pair_of(middle, self.x)]
            for net in nets:
                optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9)
                for step in range(4):
                    optimizer.zero_grad()
                    # Two calls wait for one backward pass, and a result is written over.
                    (net(self.x).mul_(2) - net(self.x + step).sin()).square().mean().backward()
                    optimizer.step()
            theirs, ours = (net.state_dict() for net in nets)
            torch.testing.assert_close(ours, {name: theirs[name] for name in ours})
            torch.testing.assert_close(*(net.eval()(self.x) for net in nets))

    def test_the_forward_pass_runs_once(self):
        calls = []
        net = flatgrad.Builder()
        w = net.parameter("w", np.float32([1, 2]))
        net.output(net.apply("my::count", net.input("x", [2]) * w) ** 2)
        model = net.build().with_op("my::count", lambda x: calls.append(1) or x, lambda _, u: u)
        layer = Layer(model)
        for count in (1, 2):
            layer(torch.ones(2)).sum().backward()
            self.assertEqual((len(calls), layer.w.grad.tolist()), (count, [2 * count, 4 * count]))

    def test_parameters_are_read_in_place_and_may_be_frozen(self):
        _, layer = pair_of(nn.Linear(8, 2), self.x)
        layer.weight.detach().numpy()[:] = 0
        layer.weight.requires_grad_(False)
        y = layer(self.x)
        torch.testing.assert_close(y, layer.bias.expand(5, 2))
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        self.assertEqual((layer.weight.grad, layer.bias.grad.tolist()), (None, [10, 10]))
        y = layer(self.x)
        layer.bias.detach().add_(1)
        with self.assertRaisesRegex(RuntimeError, "inplace"):
            y.sum().backward()

    def test_shapes_may_follow_the_data(self):
        net = flatgrad.Builder()
        x = net.input("x", [-1]) * net.parameter("w", np.float32(2))
        chosen = net.apply("compress", x, net.apply("greater", x, np.float32(0)))
        net.output(chosen**2)
        net.output(net.apply("argmax", x))
        layer = Layer(net.build())
        for values in ([1, -1, 2], [1, 3, 2], [-1, 4], [1, -1, 2]):
            x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
            squares, index = layer(x=x)
            squares.sum().backward()
            self.assertEqual((x.grad.tolist(), index), ((8 * x.relu()).tolist(), x.argmax()))

    def test_a_fixed_batch_takes_other_sizes_if_its_samples_do_not_meet(self):
        module, layer = pair_of(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), self.x)
        for count in (1, 3, 12):
            x = torch.randn(count, 8)
            results = [each(x) for each in (layer, module)]
            torch.testing.assert_close(*results)
            torch.autograd.backward([y.square().sum() for y in results])
            torch.testing.assert_close(
                *([p.grad for p in each.parameters()] for each in (layer, module))
            )
        for mixing in (nn.BatchNorm1d(8), nn.Softmax(0), lambda x: x.cumsum(0), lambda x: x.sum(0)):
            with self.assertRaisesRegex(ValueError, r"declared as float32\[5,8\]"):
                pair_of(mixing, self.x)[1](torch.randn(3, 8))

    def test_loops_have_their_gradients(self):
        logarithms = (SAMPLES / "debugging" / "nan_in_loop.json").read_bytes()
        layer = Layer(logarithms.replace(b'"log"', b'"sin"'))
        y = start = torch.tensor(20.0, requires_grad=True)
        for _ in range(6):
            y = y.sin()
        torch.testing.assert_close(layer(), y)
        (layer() + y).backward()
        torch.testing.assert_close(layer.start.grad, start.grad)

    def test_dropout_follows_the_mode_and_pytorchs_seed(self):
        x = torch.ones(1000, requires_grad=True)
        _, layer = pair_of(nn.Dropout(), x)
        torch.manual_seed(1)
        first, second = layer(x), layer(x)
        torch.manual_seed(1)
        self.assertTrue(torch.equal(first, layer(x)) and not torch.equal(first, second))
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
        torch.testing.assert_close(layer.eval()(x), x)

    def test_copies_go_their_own_way(self):
        _, layer = pair_of(nn.Sequential(nn.Linear(8, 2)), self.x)
        before = layer(self.x)
        twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
        model = layer.to_model()
        nn.init.zeros_(layer.get_parameter("0.weight"))
        for got in (*(twin(self.x) for twin in twins), model.run({"input": self.x})["output"]):
            torch.testing.assert_close(torch.as_tensor(got), before)
        self.assertFalse(torch.equal(layer(self.x), before))

    def test_wrong_inputs_are_named(self):
        _, layer = pair_of(nn.Linear(8, 2), self.x)
        with self.assertRaisesRegex(TypeError, "the inputs are input, but it got x"):
            layer(x=self.x)
        for wrong in (self.x.double(), self.x.T):
            for _ in range(2):
                with self.assertRaisesRegex(ValueError, r'"input" is declared as float32\[.*,8\]'):
                    layer(wrong)
                layer(self.x)


if __name__ == "__main__":
    unittest.main()
