#include "io/exports/traces/layers.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "io/exports/traces/trace.h"
#include "io/models/onnx/file/written.h"
#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::exporting {
namespace {

using ops::Call;

// The ONNX node for one use of an op.
struct Draft {
  const Call& call;
  Exprs operands;
  Attrs attrs;
  Expr result;  // From the op's expansion.

  // A list of integers that may be an attribute, as an operand.
  void ListAsOperand(size_t index, const char* name) {
    if (operands.size() <= index) operands.resize(index + 1);
    Expr& list = operands[index];
    if (list) list = Reshape(Cast(list, kInt64), {list.size()});
    if (!list && call.Has(name)) list = IntsConstant(call[0], call.IntList(name));
  }
};

// Each of these fits the draft to ONNX, or says that it cannot.

bool Always(Draft& /*draft*/) { return true; }
bool HasAxes(Draft& draft) { return draft.call[0].rank() > 0; }
bool IsImage(Draft& draft) { return draft.call[0].rank() > 2; }
bool Gemm(Draft& draft) { return draft.call[0].rank() == 2 && draft.call.Float("beta") != 0; }

bool Gather(Draft& draft) {
  draft.ListAsOperand(1, "");
  draft.operands[1] = Reshape(draft.operands[1], draft.call[1].shape());
  return draft.call[1].dtype() != kUInt64;
}

bool LayerNorm(Draft& draft) {
  const Shape& shape = draft.call[0].shape();
  const Shape row(shape.begin() + draft.call[0].Axis(draft.call.Int("axis")), shape.end());
  return draft.call[1] && draft.call[1].shape() == row &&
         (!draft.call[2] || draft.call[2].shape() == row);
}

bool ChannelNorm(Draft& draft) {
  const Expr x = draft.call[0];
  return x.rank() > (draft.operands.size() == 5 ? 1 : 2) && draft.operands.size() > 2 &&
         std::ranges::all_of(ExprSpan(draft.operands).subspan(1),
                             [&](Expr each) { return each && each.shape() == Shape{x.dim(1)}; });
}

bool Dropout(Draft& draft) {
  const Call& call = draft.call;
  if (call[2] || (call[1] && call[1].rank() > 0)) return false;
  draft.operands = {call[0], call[1] ? call[1] : Scalar(call[0], call.Float("ratio"))};
  return call.Float("ratio") < 1;
}

bool Reduction(Draft& draft) {
  const Ints axes = draft.call.IntsFrom(1, "axes").value_or(Ints());
  if (!axes.empty()) draft.attrs.Set("axes", axes);
  draft.operands.resize(1);
  return HasAxes(draft) && !(axes.empty() && draft.call.Bool("noop_if_no_axes"));
}

// ONNX Runtime pools no window of padding alone, and finds no padding for one that is dilated.
bool Window(Draft& draft) {
  const Call& call = draft.call;
  const size_t rank = call[0].rank() - 2;
  const auto list = [&](const char* name) { return call.Has(name) ? call.IntList(name) : Ints(); };
  for (const char* name : {"kernel_shape", "strides", "dilations", "output_padding"}) {
    if (call.Has(name) && list(name).size() != rank) return false;
  }
  const Ints pads = list("pads");
  if (call.Has("pads") && pads.size() != 2 * rank) return false;
  for (size_t index = 0; index < pads.size(); ++index) {
    if (pads[index] < 0 || (!call[1] && pads[index] >= list("kernel_shape")[index % rank]))
      return false;
  }
  if (call.String("auto_pad") == "NOTSET") {
    draft.attrs.Erase("auto_pad");
    return true;
  }
  const Ints dilations = list("dilations");
  for (size_t axis = 0; axis < list("strides").size(); ++axis) {
    if (!call[1] && list("strides")[axis] > list("kernel_shape")[axis]) return false;
  }
  return pads.empty() && std::ranges::count(dilations, 1) == std::ssize(dilations);
}

bool Slice(Draft& draft) {
  size_t index = 0;
  for (const char* name : {"starts", "ends", "axes", "steps"}) draft.ListAsOperand(++index, name);
  return draft.operands[1].size() > 0;
}

bool Pad(Draft& draft) {
  const Call& call = draft.call;
  const Expr x = call[0];
  const std::string& mode = call.String("mode");
  if (call[3] || x.rank() == 0 || mode == "wrap" || mode == "symmetric") return false;
  const Ints pads = call.IntsFrom(1, "pads").value();
  for (int64_t index = 0; index < std::ssize(pads); ++index) {
    if (pads[index] < 0 || (mode == "reflect" && pads[index] >= x.dim(index % x.rank())))
      return false;
  }
  draft.ListAsOperand(1, "pads");
  const bool has_value = call[2] && call[2].size() > 0;
  draft.operands = {
      x, draft.operands[1],
      has_value ? Reshape(Cast(call[2], x.dtype()), {}) : Scalar(x, call.Float("value"))};
  return true;
}

bool Resize(Draft& draft) {
  const Call& call = draft.call;
  const Expr x = call[0];
  draft.ListAsOperand(3, "sizes");
  Exprs& operands = draft.operands;
  if (operands[3] && operands[3].size() == 0) operands[3] = {};
  operands[1] = operands[2] = {};
  if (!operands[3] && call[2]) operands[2] = Cast(call[2], kFloat32);
  if (!operands[3] && !call[2]) {
    const std::vector<double> scales = call.attr("scales").AsFloats();
    operands[2] = Constant(x, Tensor::FromDoubles({kFloat32, {std::ssize(scales)}}, scales));
  }
  const std::string& mapping = call.String("coordinate_transformation_mode");
  return x.rank() == 4 && x.dim(0) == draft.result.dim(0) && x.dim(1) == draft.result.dim(1) &&
         x.size() < draft.result.size() && call.String("mode") != "cubic" &&
         (mapping == "half_pixel" || mapping == "pytorch_half_pixel" || mapping == "asymmetric" ||
          (mapping == "align_corners" && (operands[3] || call.Bool("whole_sizes"))));
}

bool Recurrence(Draft& draft) {
  const Call& call = draft.call;
  draft.attrs.Set("hidden_size", call[2].dim(2));
  if (call[4]) draft.operands[4] = Cast(call[4], kInt32);
  if (!call.Has("activations")) return true;
  std::vector<std::string> names = call.attr("activations").AsStrings();
  for (std::string& name : names) {
    absl::AsciiStrToLower(&name);
    if (name != "sigmoid" && name != "tanh" && name != "relu") return false;
    name[0] = absl::ascii_toupper(name[0]);
  }
  const int64_t gates = call[2].dim(1) / call[2].dim(2);
  if (!names.empty()) names.resize(call[2].dim(0) * std::max<int64_t>(gates - 1, 1));
  if (!names.empty()) draft.attrs.Set("activations", names);
  return true;
}

bool StopGradient(Draft& draft) {
  draft.attrs.Set("doc_string", importers::onnx_format::kStopsGradient);
  return true;
}

struct Layer {
  const char* op;
  const char* onnx;
  // Those that ONNX has, as NAME or OURS:THEIRS, and as NAME: those that `fit` sees to. Any other
  // must have its default.
  const char* attrs = "";
  bool (*fit)(Draft&) = Always;
  ops::DTypes dtypes = ops::Only(kFloat32);
  int outputs = 1;
};

constexpr ops::DTypes kWide = ops::Only(kFloat32) | ops::Only(kFloat64) | ops::Only(kInt64);
constexpr char kReduction[] = "axes: keep_dims:keepdims noop_if_no_axes:";
constexpr char kRecurrence[] = "direction layout: hidden_size: activations: linear_before_reset";

constexpr Layer kLayers[] = {
    {"average_pool", "AveragePool", "kernel_shape strides pads auto_pad count_include_pad", Window},
    {"batch_norm", "BatchNormalization", "epsilon momentum unbiased: least_count:", ChannelNorm},
    {"conv", "Conv", "group kernel_shape strides pads dilations auto_pad", Window},
    {"conv_transpose", "ConvTranspose", "group kernel_shape strides pads dilations", Window},
    {"dropout", "Dropout", "ratio: seed:", Dropout},
    {"elu", "Elu", "alpha"},
    {"gather", "Gather", "axis", Gather, ops::kAllTypes},
    {"gemm", "Gemm", "alpha beta transpose_a:transA transpose_b:transB", Gemm},
    {"global_average_pool", "GlobalAveragePool", "", IsImage},
    {"gru", "GRU", kRecurrence, Recurrence, ops::Only(kFloat32), 2},
    {"hardsigmoid", "HardSigmoid", "alpha beta"},
    {"hardswish", "HardSwish"},
    {"instance_norm", "InstanceNormalization", "epsilon", ChannelNorm},
    {"layer_norm", "LayerNormalization", "axis epsilon", LayerNorm},
    {"leaky_relu", "LeakyRelu", "alpha"},
    {"log_softmax", "LogSoftmax", "axis", HasAxes},
    {"lstm", "LSTM", kRecurrence, Recurrence, ops::Only(kFloat32), 3},
    {"max_pool", "MaxPool", "kernel_shape strides pads dilations auto_pad", Window},
    {"pad", "Pad", "mode pads: value:", Pad, kWide},
    {"reduce_mean", "ReduceMean", kReduction, Reduction},
    {"reduce_prod", "ReduceProd", kReduction, Reduction, kWide& ops::kFloats},
    {"relu", "Relu"},
    {"resize", "Resize",
     "mode coordinate_transformation_mode nearest_mode cubic_coeff_a: whole_sizes: scales: sizes:",
     Resize},
    {"rnn", "RNN", kRecurrence, Recurrence, ops::Only(kFloat32), 2},
    {"shape_of", "Shape", "start end", Always, ops::kAllTypes},
    {"size", "Size", "", Always, ops::kAllTypes},
    {"slice", "Slice", "starts: ends: axes: steps:", Slice, ops::kAllTypes},
    {"softmax", "Softmax", "axis", HasAxes},
    {"stop_gradient", "Identity", "", StopGradient, ops::kFloats},
};

// The attribute in the type that its record states, or in ONNX's for a bool.
Attr Typed(const Attr& value, AttrType type) {
  if (type == AttrType::kBool) return value.AsBool() ? 1 : 0;
  if (type == AttrType::kInt) return value.AsInt();
  if (type == AttrType::kFloat) return value.AsFloat();
  return type == AttrType::kInts ? value.AsInts() : value;
}

bool TakeAttrs(const Layer& layer, Draft& draft) {
  for (const ops::AttrSpec& spec : draft.call.op().attrs) {
    if (!draft.call.Has(spec.name) && !spec.default_value) continue;
    const Attr value = Typed(draft.call.attr(spec.name), spec.type);
    bool is_known = spec.default_value && value == Typed(*spec.default_value, spec.type);
    for (const absl::string_view entry : absl::StrSplit(layer.attrs, ' ')) {
      if (entry.substr(0, entry.find(':')) != spec.name) continue;
      is_known = true;
      if (entry.back() != ':') draft.attrs.Set(entry.substr(entry.find(':') + 1), value);
    }
    if (!is_known) return false;
  }
  return true;
}

// Its expansion grows with the steps, so one step of it checks the operands and gives the types.
// ONNX Runtime wants the steps first.
Exprs ExpandRecurrence(const Layer& layer, const ops::Op& plain, Draft& draft) {
  const Call& call = draft.call;
  const bool batch_first = call.Int("layout") == 1;
  Exprs one_step = draft.operands;
  one_step[0] = ops::Slice(call[0], batch_first ? 1 : 0, 0, 1);
  Exprs results = plain.expand(Call(call.tracer(), plain, one_step, call.attrs(), layer.outputs));
  if (!layer.fit(draft)) return {};
  ops::Types types;
  for (const Expr result : results) types.push_back(result.type());
  if (batch_first) {
    for (const size_t index : {0, 5, 6}) {
      if (call[index]) draft.operands[index] = SwapAxes(call[index], 0, 1);
    }
    for (TensorType& type : types) {
      std::rotate(type.shape.begin(), type.shape.begin() + 1, type.shape.end() - 1);
    }
  }
  types[0].shape[0] = draft.operands[0].dim(0);
  results = TraceOf(call).Call(layer.onnx, draft.operands, types, draft.attrs);
  for (Expr& result : results) result = batch_first ? MoveAxis(result, -2, 0) : result;
  return results;
}

Exprs Expand(const Layer& layer, const ops::Op& plain, const Call& call) {
  Draft draft = {call, {call.inputs().begin(), call.inputs().end()}};
  const bool reads_sizes = plain.Is(ops::OpKind::kSizes);
  const bool suits = (layer.dtypes & ops::Only(call[0].dtype())) != 0 &&
                     call.output_count() <= layer.outputs && TakeAttrs(layer, draft) &&
                     (reads_sizes || call[0].size() > 0);
  if (suits && plain.Is(ops::OpKind::kRecurrence)) {
    if (Exprs whole = ExpandRecurrence(layer, plain, draft); !whole.empty()) return whole;
    return plain.expand(call);
  }
  Exprs results = plain.expand(call);
  draft.result = results[0];
  // Sizes look like constants, but may be free.
  const bool is_constant = draft.result.IsConstant() && (!reads_sizes || call[0].rank() == 0);
  if (!suits || is_constant || draft.result.size() == 0 || !layer.fit(draft)) return results;
  return TraceOf(call).Call(layer.onnx, draft.operands, {draft.result.type()}, draft.attrs,
                            {draft.result});
}

}  // namespace

void KeepLayersWhole(Graph& graph) {
  ops::OpRegistry& registry = runtime::ExtendCustomOps(graph);
  for (const Layer& layer : kLayers) {
    const ops::Op* plain = ops::BuiltinOps().Find(layer.op);
    if (plain == nullptr || plain != registry.Find(layer.op)) continue;
    ops::Op whole = *plain;
    whole.expand = ops::Expansion(std::function<Exprs(const Call&)>(
        [&layer, plain](const Call& call) { return Expand(layer, *plain, call); }));
    // It has the partner of its pieces.
    if (!whole.bp && !whole.no_gradient) {
      whole.bp = [plain](const ops::Backward& b) {
        Exprs upstreams(b.output_count());
        for (size_t index = 0; index < upstreams.size(); ++index) {
          if (b.HasUpstream(index)) upstreams[index] = b.upstream(index);
        }
        return b.tracer().Gradients(
            [&](ExprSpan x) {
              return plain->expand(Call(b.tracer(), *plain, x, b.attrs(), b.output_count()));
            },
            b.inputs(), upstreams);
      };
    }
    registry.Add(std::move(whole));
  }
}

}  // namespace flatgrad::exporting
