// libnd4j's recurrent cells, and the layers that it has beside ONNX's.
#include "ops/language/registry.h"
#include "ops/primitives/scan.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// A vector may also come as one row.
Expr Shaped(const Call& call, size_t index, IntSpan shape) {
  const Expr x = call[index];
  if (IntSpan(x.shape()) == shape) return x;
  if (shape.size() == 1 && x.shape() == Shape{1, shape[0]}) return Squeeze(x, 0);
  Refuse(call.op().inputs[index].name, " is ", ToString(x), ", but the other operands need shape ",
         ToString(shape));
}

Expr OfRank(const Call& call, size_t index, int rank) {
  Require(call[index].rank() == rank, call.op().inputs[index].name, " must have ", rank,
          " axes, but is ", ToString(call[index]));
  return call[index];
}

Exprs Blocks(Expr x, int count, int64_t axis = -1) {
  return Split(x, axis, Ints(count, x.dim(axis) / count));
}
Expr Mix(Expr share, Expr x, Expr y) { return share * x + (1 - share) * y; }
Expr Limited(Expr x, double limit) {
  return limit > 0 ? Apply("clip", {x}, {{"min", -limit}, {"max", limit}}) : x;
}

Exprs SruCell(const Call& call) {
  const Expr x = OfRank(call, 0, 2);
  const int64_t n = x.dim(1);
  const Exprs z = Blocks(MatMul(x, Shaped(call, 2, {n, 3 * n})), 3);
  const Exprs bias = Blocks(Shaped(call, 3, {2 * n}), 2);
  const Expr c = Mix(Sigmoid(z[1] + bias[0]), Shaped(call, 1, x.shape()), z[0]);
  return {Mix(Sigmoid(z[2] + bias[1]), Tanh(c), x), c};
}

// Each step's c = f c + (1 - f) z, along axis 0 of these, from `first` [batch, n].
Expr Remembered(Expr f, Expr z, Expr first, bool reverse) {
  if (z.size() == 0) return z;
  const auto started = [&](Expr start, Expr steps) {
    return AroundAxis(reverse ? Concat({steps, start}, 0) : Concat({start, steps}, 0), 0);
  };
  const Expr start = ExpandDims(first, 0);
  const Expr all =
      Apply("scan_lines", {started(start, (1 - f) * z), started(ZerosLike(start), f)},
            {{"op", static_cast<int>(primitives::ScanOp::kAffine)}, {"reverse", reverse}});
  return Reshape(Slice(all, 2, reverse ? 0 : 1, z.dim(0)), z.shape());
}

// x is [time, batch, n], and w [n, 3 * n] has its blocks side by side.
Exprs Sru(const Call& call, Expr x, Expr w, bool both_ways) {
  const int64_t n = x.dim(2);
  const Expr first = Shaped(call, 3, {x.dim(1), n});
  const Expr mask = call[4] ? Shaped(call, 4, first.shape()) : Scalar(x, 1);
  x = x * mask;
  const Exprs z = Blocks(MatMul(x, w), 3);
  const Exprs bias = Blocks(Shaped(call, 2, {2 * n}), 2);
  const Expr f = Sigmoid(z[1] + bias[0]);
  const int ways = both_ways ? 2 : 1;
  Exprs parts;
  for (int way = 0; way < ways; ++way) {
    const auto own = [&](Expr all) { return Blocks(all, ways)[way]; };
    parts.push_back(Remembered(own(f), own(z[0]), own(first), /*reverse=*/way == 1));
  }
  const Expr c = Concat(parts, 2);
  return {Mix(Sigmoid(z[2] + bias[1]), both_ways ? Tanh(c) * mask : Tanh(c), x), c};
}

Exprs SruOneWay(const Call& call) {
  const int64_t n = OfRank(call, 0, 3).dim(1);
  const Exprs results = Sru(call, MoveAxis(call[0], 2, 0),
                            SwapAxes(Shaped(call, 1, {3 * n, n}), 0, 1), /*both_ways=*/false);
  return {MoveAxis(results[0], 0, 2), MoveAxis(results[1], 0, 2)};
}

Exprs SruBothWays(const Call& call) {
  const int64_t n = OfRank(call, 0, 3).dim(2);
  Require(n % 2 == 0, "x must have an even number of features, but is ", ToString(call[0]));
  const Expr w = SwapAxes(Reshape(Shaped(call, 1, {n, 3 * n}), {n, n, 3}), 1, 2);
  return Sru(call, call[0], Reshape(w, {n, 3 * n}), /*both_ways=*/true);
}

Exprs GruCell(const Call& call) {
  const Expr x = OfRank(call, 0, 2);
  const int64_t n = OfRank(call, 1, 2).dim(1);
  const Expr h = Shaped(call, 1, {x.dim(0), n});
  const auto layer = [&](Expr state, size_t weights, int64_t width) {
    return MatMul(Concat({x, state}, 1), Shaped(call, weights, {x.dim(1) + n, width})) +
           Shaped(call, weights + 2, {width});
  };
  const Exprs gates = Blocks(Sigmoid(layer(h, 2, 2 * n)), 2);
  const Expr candidate = Tanh(layer(gates[0] * h, 3, n));
  return {gates[0], gates[1], candidate, Mix(gates[1], h, candidate)};
}

// From what enters i, f, the candidate and o, gives i, c, f, o, the candidate, tanh(c) and h.
Exprs LstmStep(const Call& call, ExprSpan z, Expr old_c, ExprSpan peepholes) {
  const auto gate = [&](Expr x, size_t peephole, Expr c) {
    return Sigmoid(peepholes.empty() ? x : x + c * peepholes[peephole]);
  };
  const Expr i = gate(z[0], 0, old_c);
  const Expr f = gate(z[1] + call.Float("forget_bias"), 1, old_c);
  const Expr candidate = Tanh(z[2]);
  const Expr c = Limited(f * old_c + i * candidate, call.Float("clipping_cell_value"));
  const Expr o = gate(z[3], 2, c);
  return {i, c, f, o, candidate, Tanh(c), o * Tanh(c)};
}

Exprs LstmCell(const Call& call) {
  const Expr x = OfRank(call, 0, 2);
  const int64_t n = OfRank(call, 2, 2).dim(1);
  const bool projects = call.Bool("projection");
  const int64_t width = projects ? OfRank(call, 1, 2).dim(1) : n;
  const Expr z = MatMul(x, Shaped(call, 3, {x.dim(1), 4 * n})) +
                 MatMul(Shaped(call, 1, {x.dim(0), width}), Shaped(call, 4, {width, 4 * n})) +
                 Shaped(call, 7, {4 * n});
  const Exprs step =
      LstmStep(call, Blocks(z, 4), Shaped(call, 2, {x.dim(0), n}),
               call.Bool("peephole") ? Blocks(Shaped(call, 5, {3 * n}), 3) : Exprs());
  if (!projects) return {step[6], step[1]};
  return {Limited(MatMul(step[6], Shaped(call, 6, {n, width})), call.Float("clipping_proj_value")),
          step[1]};
}

// The results of each step of x [time, batch, features]. The operands after x start at `first`.
std::vector<Exprs> LstmBlockSteps(const Call& call, Expr x, size_t first) {
  const int64_t n = OfRank(call, first, 2).dim(1);
  Expr c = Shaped(call, first, {x.dim(1), n});
  Expr y = Shaped(call, first + 1, c.shape());
  const Exprs w = Split(Shaped(call, first + 2, {x.dim(2) + n, 4 * n}), 0, {x.dim(2), n});
  Exprs peepholes;
  for (size_t gate = 0; gate < 3 && call.Bool("peephole"); ++gate)
    peepholes.push_back(Shaped(call, first + 3 + gate, {n}));
  std::vector<Exprs> steps;
  const Expr fed = MatMul(x, w[0]) + Shaped(call, first + 6, {4 * n});
  for (const Expr own : Split(fed, 0, Ints(x.dim(0), 1))) {
    const Exprs z = Blocks(Squeeze(own, 0) + MatMul(y, w[1]), 4);
    const Exprs& step = steps.emplace_back(LstmStep(call, {z[0], z[2], z[1], z[3]}, c, peepholes));
    c = step[1];
    y = step[6];
  }
  return steps;
}

Exprs LstmBlockCell(const Call& call) {
  return LstmBlockSteps(call, ExpandDims(OfRank(call, 0, 2), 0), 1)[0];
}

Exprs LstmBlock(const Call& call) {
  constexpr int64_t kMaxSteps = 1 << 14;  // Each is written out.
  const int64_t format = call.Int("data_format");
  Require(format >= 0 && format <= 2, "data_format is ", format, ", but must be 0, 1 or 2");
  const int64_t time = format == 0 ? 0 : 3 - format;
  const Expr x = MoveAxis(OfRank(call, 1, 3), time, 0);
  Require(x.dim(0) > 0 && x.dim(0) <= kMaxSteps, "x has ", x.dim(0),
          " steps, but must have from 1 to ", kMaxSteps);
  const std::vector<Exprs> steps = LstmBlockSteps(call, x, 2);
  Exprs results;
  for (size_t index = 0; index < steps[0].size(); ++index) {
    Exprs each;
    for (const Exprs& step : steps) each.push_back(step[index]);
    results.push_back(MoveAxis(Apply("stack", each), 0, time));
  }
  return results;
}

// Gives each direction's sequence, and then each one's last state.
Exprs BothWays(const Call& call, bool time_major) {
  const Expr x = time_major ? OfRank(call, 0, 3) : SwapAxes(OfRank(call, 0, 3), 0, 1);
  // libnd4j puts the lengths in the place of first states that are left out.
  const bool early = call[7] && !IsFloat(call[7].dtype());
  Exprs results(4);
  for (const size_t way : {0, 1}) {
    const int64_t n = OfRank(call, 1 + 3 * way, 2).dim(1);
    const auto weights = [&](size_t index, int64_t rows) {
      return ExpandDims(SwapAxes(Shaped(call, index + 3 * way, {rows, n}), 0, 1), 0);
    };
    Expr first;
    if (call[7 + way] && !early)
      first = Cast(ExpandDims(Shaped(call, 7 + way, {x.dim(1), n}), 0), x.dtype());
    const Exprs own =
        ApplyAll("rnn",
                 {x, weights(1, x.dim(2)), weights(2, n),
                  ExpandDims(Shaped(call, 3 + 3 * way, {2 * n}), 0), call[early ? 7 : 9], first},
                 {{"direction", way == 0 ? "forward" : "reverse"}});
    results[way] = time_major ? Squeeze(own[0], 1) : SwapAxes(Squeeze(own[0], 1), 0, 1);
    results[2 + way] = Squeeze(own[1], 0);
  }
  return results;
}

Exprs StaticBothWays(const Call& call) {
  const Exprs results = BothWays(call, /*time_major=*/true);
  return {Concat({results[0], results[1]}, 2), results[2], results[3]};
}

Op AsSru(Op op) {
  op.inputs = {"x", Weight("w"), Weight("b"), FirstState("c0"), Optional(Setting("mask"))};
  op.outputs = {"h", "c"};
  return op;
}

Op AsLstmBlock(Op op) {
  op.inputs.insert(op.inputs.end(), {"x", FirstState("c0"), FirstState("y0"), Weight("w"),
                                     Weight("w_ci"), Weight("w_cf"), Weight("w_co"), Weight("b")});
  op.outputs = {"i", "c", "f", "o", "z", "h", "y"};
  op.attrs.insert(op.attrs.begin(),
                  {{"peephole", false}, {"forget_bias", 0.0}, {"clipping_cell_value", 0.0}});
  return op;
}

Op AsBothWays(Op op) {
  op.inputs = {"x"};
  for (const char* name : {"wx_fw", "wh_fw", "b_fw", "wx_bw", "wh_bw", "b_bw"})
    op.inputs.push_back(Weight(name));
  op.inputs.insert(op.inputs.end(), {Optional(FirstState(Untyped("h0_fw"))),
                                     Optional(FirstState("h0_bw")), Optional(Index("lengths"))});
  return op;
}

}  // namespace

void AddCellsOps(OpRegistry& registry) {
  registry.Add({
      .name = "sruCell",
      .doc = "One step of a simple recurrent unit. x w is three blocks z, f and r, and b is added "
             "to the last two, which then pass a sigmoid. c = f c0 + (1 - f) z, and "
             "h = r tanh(c) + (1 - r) x.",
      .inputs = {"x", FirstState("c0"), Weight("w"), Weight("b")},
      .outputs = {"h", "c"},
      .expand = SruCell,
      .samples = {"[1,1]{1} [1,1]{3} [1,3]{-1,1,2} [2]{-1,-2} -> [1,1]{0.8807971} [1,1]{1}",
                  "[2,3] [2,3] [3,9] [6]"},
      .rejects = {{"[2,3] [2,3] [3,6] [6]", "need shape [3,9]"}},
  });
  registry.Add(AsSru({
      .name = "sru",
      .doc = "sruCell over x [batch, n, time], with w transposed. Both results have x's shape. The "
             "mask [batch, n] multiplies x first.",
      .expand = SruOneWay,
      .samples = {"[1,1,2]{1,0} [3,1]{-1,0,0} [2]{0,0} [1,1]{3} -> [1,1,2]{0.8807971,0.2310586} "
                  "[1,1,2]{1,0.5}",
                  "[2,3,4] [9,3]~-1..1 [6] [2,3] [2,3]~0..1"},
  }));
  registry.Add(AsSru({
      .name = "sru_bi",
      .doc =
          "sru over x [time, batch, n], of whose features the second half runs backward. In w "
          "[n, 3n], the z, f and r of each feature lie side by side. The mask multiplies tanh(c) "
          "too.",
      .expand = SruBothWays,
      .samples = {"[2,1,2]{0,0,0,0} [2,6] [4]{0,0,0,0} [1,2]{2,4} "
                  "-> [2,1,2]{0.3807971,0.3807971,0.2310586,0.4820138} [2,1,2]{1,1,0.5,2}",
                  "[3,2,4] [4,12]~-1..1 [8] [2,4] [2,4]~0..1"},
  }));
  registry.Add({
      .name = "gruCell",
      .doc = "r and u are the halves of sigmoid([x, h0] w_ru + b_ru), c = tanh([x, r h0] w_c + "
             "b_c), and h = u h0 + (1 - u) c.",
      .inputs = {"x", FirstState("h0"), Weight("w_ru"), Weight("w_c"), Weight("b_ru"),
                 Weight("b_c")},
      .outputs = {"r", "u", "c", "h"},
      .expand = GruCell,
      .samples = {"[1,1]{1} [1,1]{2} [2,2]{2,0,-1,0} [2,1]{0,1} [2]{0,0} [1]{0} -> [1,1]{0.5} "
                  "[1,1]{0.5} [1,1]{0.7615942} [1,1]{1.3807971}",
                  "[2,3] [2,2] [5,4] [5,2] [4] [2]"},
  });
  registry.Add({
      .name = "lstmCell",
      .doc = "One step of an LSTM, whose blocks are i, f, the candidate and o. The peepholes w_c "
             "are those of i and f, which see c0, and of o, which sees the clipped c. With "
             "projection, h is multiplied by w_p and clipped. A limit of 0 clips nothing.",
      .inputs = {"x", FirstState("h0"), FirstState("c0"), Weight("w_x"), Weight("w_h"),
                 Weight("w_c"), Weight("w_p"), Weight("b")},
      .outputs = {"h", "c"},
      .attrs = {{"peephole", false},
                {"projection", false},
                {"clipping_cell_value", 0.0},
                {"clipping_proj_value", 0.0},
                {"forget_bias", 0.0}},
      .expand = LstmCell,
      .samples = {"[1,1]{0} [1,1]{0} [1,1]{2} [1,4] [1,4] [3] [1,1] [4]{0,-1,0,0} forget_bias=1 "
                  "-> [1,1]{0.3807971} [1,1]{1}",
                  "[2,3] [2,1] [2,2] [3,8] [1,8] [6] [2,1] [8] peephole=true projection=true "
                  "clipping_cell_value=0.5 clipping_proj_value=0.25"},
  });
  registry.Add(AsLstmBlock({
      .name = "lstmBlockCell",
      .doc = "TensorFlow's step of an LSTM. The blocks of [x, y0] w + b are i, the candidate z, f "
             "and o, which are given after their activations. h is tanh(c), and y = o h.",
      .expand = LstmBlockCell,
      .samples =
          {"[1,1]{0} [1,1]{2} [1,1]{0} [2,4] [1] [1] [1] [4]{0,0,0,1} -> [1,1]{0.5} [1,1]{1} "
           "[1,1]{0.5} [1,1]{0.7310586}",
           "[2,3] [2,2] [2,2] [5,8] [2] [2] [2] [8] peephole=true"},
  }));
  registry.Add(AsLstmBlock({
      .name = "lstmBlock",
      .doc = "The results of lstmBlockCell for every step. x and they are [time, batch, features], "
             "or with data_format 1 [batch, features, time], or with 2 [batch, time, features]. "
             "As in libnd4j, max_length is ignored.",
      .inputs = {Index("max_length")},
      .attrs = {{"data_format", 0}},
      .expand = LstmBlock,
      .samples = {"int64[]{2} [1,1,2] [1,1]{2} [1,1] [2,4]{0,0,0,0,0,0,0,0} [1] [1] [1] "
                  "[4]{0,0,0,0} data_format=1 -> [1,1,2]{0.5,0.5} [1,1,2]{1,0.5}",
                  "int64[]{2} [2,1,3] [1,2] [1,2] [5,8]~-1..1 [2] [2] [2] [8] peephole=true"},
  }));
  registry.Add(AsBothWays({
      .name = "static_bidirectional_rnn",
      .doc = "h = tanh(x wx + h wh + both halves of b), each way over x [time, batch, features], "
             "and joined along the features. The backward one starts at each sample's own last "
             "step. Past a length, h is 0.",
      .outputs = {"h", "last_fw", "last_bw"},
      .expand = StaticBothWays,
      .samples = {"[2,1,1]{1,5} [1,1]{1} [1,1] [2]{1,-1} [1,1]{2} [1,1] [2]{0,0} int32[1]{1} "
                  "-> [2,1,2]{0.7615942,0.9640276,0,0} [1,1]{0.7615942} [1,1]{0.9640276}"},
  }));
  registry.Add(AsBothWays({
      .name = "dynamic_bidirectional_rnn",
      .doc = "static_bidirectional_rnn with the two ways apart, and the batch first unless "
             "time_major.",
      .outputs = {"h_fw", "h_bw", "last_fw", "last_bw"},
      .attrs = {{"time_major", false}},
      .expand = [](const Call& call) { return BothWays(call, call.Bool("time_major")); },
      .samples =
          {"[1,2,1]{1,0} [1,1]{1} [1,1]{0} [2]{0,0} [1,1]{0} [1,1]{1} [2]{0,0} [1,1] [1,1]{1} "
           "-> [1,2,1]{0.7615942,0} [1,2,1]{0.642015,0.7615942}",
           "[2,3,2] [2,3] [3,3]~-1..1 [6] [2,1] [1,1] [2] [2,3] [2,1] int64[2]{2,3}"},
  }));
}

}  // namespace flatgrad::ops
