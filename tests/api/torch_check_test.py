"""flatgrad.torch.check. A line that must be named ends with the kind of its finding."""

import copy
import gc
import inspect
import random
import re
import tempfile
import threading
import unittest
import weakref
from pathlib import Path

import numpy as np
from with_torch import flatgrad, torch

nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle, nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x))).square().mean()


def function(forward, backward):
    """Gives `apply`, bound long before a check begins, as libraries have it."""

    def start(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    def finish(ctx, upstream):
        return backward(*ctx.saved_tensors, upstream)

    members = {"forward": staticmethod(start), "backward": staticmethod(finish)}
    return type("Own", (torch.autograd.Function,), members).apply


cube = function(lambda x: x**3, lambda x, u: 3 * x**2 * u)
flipped = function(lambda x: x**3, lambda x, u: -3 * x**2 * u)
forgotten = function(torch.sin, lambda x, u: None)
misshapen = function(torch.sin, lambda x, u: (u * x.cos()).T)
by_numpy = function(
    lambda x: torch.from_numpy(np.sin(x.detach().numpy())), lambda x, u: u * x.sin()
)
in_place = function(lambda x: 2 * x, lambda x, u: u.mul_(2))


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = torch.rand_like(x) + random.random() + np.random.rand()
        return x * ctx.scale

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.scale


class Shared(torch.autograd.Function):
    """Right if it is called once."""

    @staticmethod
    def forward(ctx, x):
        Shared.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * Shared.slope


@torch.library.custom_op("flatgrad_test::double", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_autograd(lambda ctx, upstream: 3 * upstream)


def flipped_sign(x):
    return cube(flipped(x).tanh())  # wrong_gradient


def wrong_shape(x):
    return misshapen(x)  # wrong_gradient


def wrong_with_numpy(x):
    return by_numpy(x)  # wrong_gradient


def wrong_library_op(x):
    return doubled(x)  # wrong_gradient


def no_gradient_returned(x):
    return x + forgotten(x)  # wrong_gradient


def upstream_overwritten(x):
    other = x.tanh()
    own = in_place(x)  # wrong_gradient
    return own + other


def state_shared_by_calls(x):
    x = Shared.apply(x)  # wrong_gradient
    return Shared.apply(3 * x)


def hook_scales(x):
    y = x.tanh()
    z = y * y
    y.register_hook(lambda gradient: gradient.mul_(0.5))  # wrong_gradient
    return z + y


def saved_result_overwritten_unseen(x):
    y = x.exp()
    y.data.mul_(2)  # wrong_gradient
    return y


def saved_result_overwritten(x):
    y = x.exp()
    y += 1  # wrong_gradient
    return y


def checkpoint_draws_again(x):
    def block(x):
        return F.dropout(x)  # wrong_gradient

    return torch.utils.checkpoint.checkpoint(
        block, x, use_reentrant=False, preserve_rng_state=False
    )


def wrong_inside_checkpoint(x):
    def block(x):
        return flipped(x)  # wrong_gradient

    return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)


def nan_beside_a_masked_one(x):
    scores = x.masked_fill(torch.eye(6, 8, dtype=torch.bool), -torch.inf).softmax(-1)
    return x * scores.log()  # non_finite


def nan_of_a_row_that_is_all_masked(x):
    scores = x + torch.full((6, 8), -torch.inf).triu(0)
    return scores.softmax(-1)  # non_finite


def nan_in_untaken_branch(x):
    root = x.sqrt()  # non_finite
    return torch.where(x > 0, root, x)


def nan_written_into_a_view(x):
    y = x.clone()
    column = y[:, 1]
    y[2].sub_(9).log_()  # non_finite
    return x * column[:, None]


def nan_from_a_hook(x):
    x.register_hook(lambda gradient: gradient / 0)  # non_finite
    return x


def nan_in_bfloat16(x):
    with torch.autocast("cpu"):
        y = x @ x.T
        return x * (y - y.diag()).abs().sqrt().mean()  # non_finite


def detached(x):
    x = x.tanh().detach()  # no_gradient
    return x * 2


def detached_before_a_mask(x):
    y = x.detach()  # no_gradient
    return y * (x > 0)


def without_autograd(x):
    with torch.no_grad():
        y = x.tanh()  # no_gradient
        y = y + 1
    return y


def through_data(x):
    return x.data * 2  # no_gradient


def through_a_number(x):
    size = x.norm().item()  # no_gradient
    return torch.ones(6, 8) * size


def through_a_list(x):
    return torch.tensor([list(row) for row in x])  # no_gradient


def through_a_new_parameter(x):
    return nn.Parameter(x) * 2  # no_gradient


def through_integers(x):
    return (9 * x).long().float()  # no_gradient


FAULTY = [
    each
    for each in list(globals().values())
    if inspect.isfunction(each) and "  # " in inspect.getsource(each)
]


def sound_in_place(x):
    y = torch.zeros_like(x)
    for row in range(6):
        y[row] = x[row] + y[row - 1].tanh()
        y[row, :2] *= 2
    first = y[0]
    y.add_(1).t_().unsqueeze_(0).relu_()
    return y[0].T + first


def sound_functions(x):
    x.register_hook(lambda gradient: None)
    return Noisy.apply(cube(x)) + F.dropout(x) + x * x.detach() + x.mean().item()


def sound_complex(x):
    spectrum = torch.fft.rfft(x)
    return torch.fft.irfft(spectrum * spectrum.conj())


def sound_penalty(x):
    (slope,) = torch.autograd.grad(x.tanh().square().sum(), x, create_graph=True)
    return slope


def sound_sparse(x):
    return torch.eye(6).to_sparse() @ x


def places(report):
    return {(each["kind"], each.get("source")) for each in report.faults + report.warnings}


class CheckTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.x = torch.randn(6, 8)

    def test_each_fault_is_told_once_and_at_its_line(self):
        self.assertGreater(len(FAULTY), 20)
        for middle in FAULTY:
            with self.subTest(middle.__name__):
                lines, start = inspect.getsourcelines(middle)
                [(at, kind)] = [
                    (n, m[1])
                    for n, line in enumerate(lines)
                    if (m := re.search(r"  # (\w+)", line))
                ]
                report = flatgrad.torch.check(Net(middle), self.x)
                self.assertEqual(places(report), {(kind, f"{__file__}:{start + at}")}, report)

    def test_sound_modules_raise_no_alarm(self):
        layers = [
            nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()),
            nn.TransformerEncoderLayer(8, 2, 16),
            torch.jit.script(nn.GELU()),
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        ]
        for middle in [
            *layers,
            sound_in_place,
            sound_functions,
            sound_complex,
            sound_penalty,
            sound_sparse,
        ]:
            with self.subTest(middle):
                report = flatgrad.torch.check(Net(middle), self.x)
                self.assertEqual(places(report), set(), report)
                self.assertNotIn(" 0 right", report.text)

    def test_a_finding_has_its_numbers_module_and_code(self):
        [fault] = flatgrad.torch.check(nn.Sequential(Net(flipped_sign)), self.x).faults
        self.assertEqual(
            (fault["op"], fault["module"], fault["pattern"]), ("Own", "0", "flipped_sign")
        )
        self.assertAlmostEqual(fault["got"] / fault["expected"], -1, 5)
        self.assertTrue(fault["code"].startswith("return cube(flipped"))

    def test_hooks_that_were_there_before_are_named_where_they_are_defined(self):
        net = Net(torch.tanh)
        net.first.weight.register_hook(hook := lambda gradient: -gradient)
        source = f"{__file__}:{hook.__code__.co_firstlineno}"
        self.assertEqual(places(flatgrad.torch.check(net, self.x)), {("wrong_gradient", source)})
        self.assertEqual(list(net.first.weight._backward_hooks.values()), [hook])
        net = Net(nn.Tanh())
        net.middle.register_full_backward_hook(lambda _, given, __: (2 * given[0],))
        [fault] = flatgrad.torch.check(net, self.x).faults
        self.assertEqual((fault["kind"], fault["module"]), ("wrong_gradient", "middle"))

    def test_a_parameter_that_a_function_only_closes_over_gets_no_gradient(self):
        net = Net(None)
        net.scale = nn.Parameter(torch.ones(8))
        net.middle = function(lambda x: x * net.scale, lambda x, u: u * net.scale)
        [warning] = flatgrad.torch.check(net, self.x).warnings
        self.assertEqual((warning["op"], warning["values"]), ("Own", ["scale"]))

    def test_a_weight_that_starts_at_zero_cuts_nothing_off_unless_it_is_frozen(self):
        net = Net(torch.tanh)
        nn.init.zeros_(net.last.weight)
        self.assertEqual(places(flatgrad.torch.check(net, self.x)), set())
        net.last.weight.requires_grad_(False)
        [warning] = flatgrad.torch.check(net, self.x).warnings
        self.assertEqual(
            (warning["module"], warning["values"]), ("last", ["first.weight", "first.bias"])
        )

    def test_inputs_and_outputs_may_be_nested_and_named(self):
        layer = nn.Linear(8, 8)

        def run(batch, *, power):
            y = layer(batch["x"])
            return {"good": y.softmax(-1), "more": (y.pow(power), y.argmax()), "note": "text"}

        batch = {"x": self.x}
        self.assertEqual(places(flatgrad.torch.check(run, batch, power=0.5, loss="good")), set())
        for loss in (None, "more.0", lambda result: result["more"][0].sum()):
            [fault] = flatgrad.torch.check(run, batch, power=0.5, loss=loss).faults
            self.assertEqual(fault["op"], "aten::pow")
        with self.assertRaisesRegex(ValueError, 'named "bad". There are good, more.0'):
            flatgrad.torch.check(run, batch, power=1, loss="bad")

    def test_without_parameters_it_takes_the_inputs_gradients(self):
        self.assertEqual(len(flatgrad.torch.check(flipped, self.x).faults), 1)
        self.assertFalse(self.x.requires_grad)

    def test_a_bad_input_is_named(self):
        self.x[1, 2] = torch.nan
        [fault] = flatgrad.torch.check(Net(torch.tanh), self.x).faults
        self.assertIn('"x", which is given with NaN at [1,2]', fault["message"])

    def test_the_module_and_all_else_are_left_as_they_were(self):
        class Busy(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = Net(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
                self.words = nn.Embedding(4, 8, max_norm=0.1)
                self.register_buffer("average", torch.zeros(8))
                self.calls, self.seen, self.generator = 0, [], torch.Generator()

            def forward(self, x):
                self.calls += 1
                self.seen.append(x)
                self.average = self.average + x.mean(0)
                self.net.last.bias.data = self.net.last.bias.data + 1
                x += torch.rand(8, generator=self.generator) + random.random()
                return self.net(x + self.words(torch.arange(6) % 4))

        def state():
            own = (module.calls, module.seen, module.generator.get_state().tolist())
            tensors = [*module.state_dict().values(), self.x, torch.get_rng_state(), kept]
            return copy.deepcopy((own, random.getstate(), [each.tolist() for each in tensors]))

        module = Busy()
        kept = module.net.first.weight.grad = torch.ones(8, 8)
        before = state()
        with torch.no_grad():
            self.assertEqual(flatgrad.torch.check(module, self.x).faults, [])
        with self.assertRaisesRegex(RuntimeError, "size"):
            flatgrad.torch.check(module, self.x[:5])
        self.assertEqual(state(), before)
        self.assertEqual([p.grad for p in module.parameters() if p.grad is not None], [kept])
        self.assertNotIn("apply", vars(torch.autograd.function._SingleLevelFunction))

    def test_the_recorded_values_are_freed_at_once(self):
        seen = []
        net = Net(lambda x: seen.append(weakref.ref(x)) or cube(x.relu_()))
        gc.disable()
        self.addCleanup(gc.enable)
        flatgrad.torch.check(net, self.x)
        self.assertIsNone(seen[0]())

    def test_another_threads_work_is_left_alone(self):
        results = []

        def middle(x):
            thread = threading.Thread(target=lambda: results.append(flipped(torch.ones(()))))
            thread.start()
            thread.join()
            return x

        self.assertEqual(places(flatgrad.torch.check(Net(middle), self.x)), set())
        self.assertEqual(results, [1])

    def test_what_cannot_be_captured_is_refused_with_its_line(self):
        with self.assertRaisesRegex(NotImplementedError, r"check_test.py:\d+: aten::_to_sparse"):
            flatgrad.torch.check(Net(lambda x: x.to_sparse().to_dense()), self.x)
        with self.assertRaisesRegex(ValueError, "Run the module once"):
            flatgrad.torch.check(nn.LazyLinear(2), self.x)

    def test_it_saves_the_page(self):
        with tempfile.TemporaryDirectory() as folder:
            flatgrad.torch.check(Net(flipped_sign), self.x, report=Path(folder, "page.html"))
            self.assertIn("return cube(flipped(x).tanh())", Path(folder, "page.html").read_text())


if __name__ == "__main__":
    unittest.main()
