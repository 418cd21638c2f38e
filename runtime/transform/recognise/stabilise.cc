#include "runtime/transform/recognise/stabilise.h"

#include <algorithm>
#include <cmath>

#include "graph/trimming.h"
#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {
namespace {

// All that the stable forms are written in. tools/trim.cc reads this list.
constexpr absl::string_view kAddedOps[] = {"add",
                                           "atan",
                                           "atan2",
                                           "cast",
                                           "cast_like",
                                           "divide",
                                           "erfc",
                                           "expm1",
                                           "identity",
                                           "log",
                                           "log1p",
                                           "log_softmax",
                                           "logaddexp",
                                           "logcumsumexp",
                                           "multiply",
                                           "neg",
                                           "reduce_logsumexp",
                                           "reduce_norm2",
                                           "reduce_sqnorm",
                                           "size",
                                           "softplus",
                                           "stop_gradient",
                                           "subtract",
                                           "where"};

// The model's functions and custom ops may take a built-in op's name.
bool IsRedefined(const Graph& model, absl::string_view op) {
  return model.FindFunction(op) != nullptr ||
         (model.custom_ops && model.custom_ops->Find(op) != ops::BuiltinOps().Find(op));
}

// A node that has no place yet.
struct Form {
  std::string op;
  ValueIds inputs;
  Attrs attrs;
};
using Stable = std::optional<Form>;

// The same reduction, or the like, by another op and of another value.
Form Redirected(const Node& node, const char* op, ValueId x) {
  Form form = {op, node.inputs, node.attrs};
  form.inputs[0] = x;
  return form;
}

// The operands of 1 + x or 1 - x. A stable form is multiplied by `one`, which costs nothing, and
// broadcasts and promotes it as the sum did.
struct WithOne {
  ValueId x = kNoValue;
  ValueId one = kNoValue;
};

class Stabiliser {
 public:
  Stabiliser(const Graph& model, Graph& graph, absl::Span<const ValueId> wrt)
      : model_(model),
        graph_(graph),
        facts_(FactsOf(graph, {}, wrt)),
        of_squares_(graph.value_count()) {}

  bool Run() {
    std::vector<Node> nodes;
    bool changed = false;
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      current_ = &node;
      Stable form = StableForm(node);
      if (!form) {
        if (changed) nodes.push_back(node);
        continue;
      }
      if (!std::exchange(changed, true)) nodes.assign(&node - index, &node);
      std::ranges::move(std::exchange(helpers_, {}), std::back_inserter(nodes));
      nodes.push_back({node.name, form->op, form->inputs, node.outputs, form->attrs, node.origin});
    }
    if (changed) graph_.nodes = std::move(nodes);
    return changed;
  }

 private:
  Stable StableForm(const Node& node) {
    if (node.outputs.size() != 1 || node.outputs[0] == kNoValue) return {};
    const ValueId y = node.outputs[0];
    if (!facts_.wanted[y] && IsOfSquares(y)) of_squares_[y] = &node;
    for (const auto rule : {&Stabiliser::Logarithm, &Stabiliser::Difference, &Stabiliser::Root,
                            &Stabiliser::SquaredRoot, &Stabiliser::Angle}) {
      if (Stable form = (this->*rule)(y)) return form;
    }
    return {};
  }

  // Looking at the graph as it was written.

  // The node that makes `value` by one of `names`, unless a stable form
  // may not bypass that value.
  const Node* Piece(ValueId value, Walk::Ops names) const {
    const Node* node = facts_.walk.MadeBy(value, names);
    if (node == nullptr || node->outputs.size() != 1 || IsRedefined(model_, node->op) ||
        (facts_.wanted[value] && node != current_)) {
      return nullptr;
    }
    return node;
  }

  // The operands of an element-wise piece; kNoValue if there is none.
  ValueId Operand(ValueId value, Walk::Ops names) const {
    const Node* node = Piece(value, names);
    const bool fits = node != nullptr && node->inputs.size() == 1 && node->attrs == Attrs();
    return fits ? node->inputs[0] : kNoValue;
  }
  std::pair<ValueId, ValueId> Operands(ValueId value, Walk::Ops names) const {
    const Node* node = Piece(value, names);
    const bool fits = node != nullptr && node->inputs.size() == 2 && node->attrs == Attrs() &&
                      node->inputs[1] != kNoValue;
    return fits ? std::pair(node->inputs[0], node->inputs[1]) : std::pair(kNoValue, kNoValue);
  }

  double NumberOf(ValueId value) const {
    return value == kNoValue ? NAN : facts_.numbers[value].value_or(NAN);
  }

  WithOne OnePlus(ValueId value) const {
    const auto [left, right] = Operands(value, {"add"});
    if (NumberOf(left) == 1) return {right, left};
    return NumberOf(right) == 1 ? WithOne{left, right} : WithOne();
  }

  WithOne OneMinus(ValueId value) const {
    const auto [left, right] = Operands(value, {"subtract"});
    if (NumberOf(left) == 1) return {right, left};
    const WithOne sum = OnePlus(value);
    return {Operand(sum.x, {"neg"}), sum.one};
  }

  // x, if the value is x to this power, in x's own type.
  ValueId Base(ValueId value, double power) const {
    const auto [x, exponent] = Operands(value, {"raise"});
    if (NumberOf(exponent) == power && !facts_.has_axes[exponent]) return x;
    if (power == 0.5) return Operand(value, {"sqrt"});
    const auto [left, right] = Operands(value, {"multiply"});
    return left != kNoValue && left == right ? left : Operand(value, {"square"});
  }

  // Whether the value is made of squares or higher powers of magnitudes, as under the root of a
  // norm or a deviation. Where it is 0, so is its slope.
  bool IsOfSquares(ValueId y) const {
    const auto known = [&](ValueId value) {
      return value != kNoValue && of_squares_[value] != nullptr;
    };
    if (const auto [x, exponent] = Operands(y, {"pow", "raise"}); NumberOf(exponent) > 1) {
      return std::fmod(NumberOf(exponent), 2) == 0 || Operand(x, {"abs"}) != kNoValue;
    }
    if (const auto [left, right] = Operands(y, {"multiply"}); left != kNoValue) {
      return left == right || known(left) || known(right);
    }
    if (const auto [left, right] = Operands(y, {"add"}); left != kNoValue) {
      return known(left) && known(right);
    }
    const Node* carrier =
        Piece(y, {OpKind::kCopyOrCast, OpKind::kTranspose, "reshape", "squeeze", "expand_dims",
                  "reduce_sum", "reduce_mean", "average_pool", "divide", "abs", "relu"});
    if (carrier != nullptr) return known(carrier->inputs[0]);
    return Piece(y, {"square", "squaredsubtract", "reduce_sqnorm", "reduce_variance",
                     "mean_squared_error"}) != nullptr;
  }

  // x, if the value is a sum or a mean of its squares.
  ValueId SquaredAndReduced(ValueId value) const {
    const Node* reduction = Piece(value, {"reduce_sum", "reduce_mean"});
    return reduction != nullptr ? Base(reduction->inputs[0], 2) : kNoValue;
  }

  // The 2-norm whose square the value is.
  Stable NormUnder(ValueId value) const {
    const Node* sum = Piece(value, {"reduce_sum"});
    const ValueId x = sum != nullptr ? SquaredAndReduced(value) : kNoValue;
    return x != kNoValue ? Stable(Redirected(*sum, "reduce_norm2", x)) : Stable();
  }

  // Writing stable forms.

  ValueId Add(Form form) {
    const ValueId value = graph_.AddUnique(graph_.NameOf(current_->outputs[0]) + "." + form.op);
    helpers_.push_back(
        {current_->name, form.op, form.inputs, {value}, form.attrs, current_->origin});
    return value;
  }
  ValueId Add(const char* op, ValueId x) { return Add({op, {x}}); }
  ValueId InFloat64(ValueId x) { return Add({"cast", {x}, {{"dtype", kFloat64}}}); }

  // For exp(x), or a number to the power x.
  Stable LogOfPower(ValueId value) {
    if (const ValueId x = Operand(value, {"exp"}); x != kNoValue) return Form{"identity", {x}};
    const auto [base, x] = Operands(value, {"raise"});
    if (!(NumberOf(base) > 1)) return {};
    return Form{"multiply", {Add({"cast_like", {x, base}}), Add("log", base)}};
  }

  // The sum or mean of x's squares in float64, by way of the norm, whose gradient stays narrow.
  ValueId FromNorm(const Node& reduction, ValueId x) {
    const ValueId norm = Add(Redirected(reduction, "reduce_norm2", x));
    const ValueId wide = InFloat64(norm);
    const ValueId sum = Add({"multiply", {wide, wide}});
    if (reduction.op == "reduce_sum") return sum;
    return Add({"divide", {Add({"multiply", {sum, Add("size", norm)}}), Add("size", x)}});
  }

  // A value that is made of squares, computed again in float64, whose range holds those of float32.
  ValueId Widened(ValueId root) {
    for (std::vector<ValueId> pending = {root}; !pending.empty();) {
      const ValueId value = pending.back();
      const Node* node = of_squares_[value];
      if (widened_.contains(value)) {
        pending.pop_back();
      } else if (node == nullptr || node->op == "cast") {
        widened_[value] = InFloat64(value);
      } else if (const ValueId x = SquaredAndReduced(value); x != kNoValue) {
        widened_[value] = FromNorm(*node, x);
      } else {
        Form form = {node->op, node->inputs, node->attrs};
        const bool has_two = Operands(value, {"add", "multiply", "divide"}).first != kNoValue;
        for (ValueId& input : absl::MakeSpan(form.inputs).first(has_two ? 2 : 1)) {
          const auto found = widened_.find(input);
          if (found == widened_.end()) pending.push_back(input);
          if (found != widened_.end()) input = found->second;
        }
        if (pending.back() == value) widened_[value] = Add(std::move(form));
      }
    }
    return widened_[root];
  }

  Stable Logarithm(ValueId y) {
    if (const ValueId x = Operand(Operand(y, {"log1p"}), {"exp"}); x != kNoValue) {
      return Form{"softplus", {x}};
    }
    const ValueId p = Operand(y, {"log"});
    const Node* sum = p != kNoValue ? Piece(p, {"reduce_sum"}) : Piece(y, {"reduce_logsum"});
    if (const ValueId x = sum != nullptr ? Operand(sum->inputs[0], {"exp"}) : kNoValue;
        x != kNoValue) {
      return Redirected(*sum, "reduce_logsumexp", x);
    }
    if (const Node* softmax = Piece(p, {"softmax"})) {
      return Redirected(*softmax, "log_softmax", softmax->inputs[0]);
    }
    if (const Node* scan = Piece(p, {"cumsum"})) {
      const ValueId x = Operand(scan->inputs[0], {"exp"});
      if (x != kNoValue) return Redirected(*scan, "logcumsumexp", x);
    }
    if (const ValueId x = Operand(p, {"sigmoid"}); x != kNoValue) {
      return Form{"neg", {Add("softplus", Add("neg", x))}};
    }
    const auto [left, right] = Operands(p, {"add"});
    if (const Stable first = LogOfPower(left), second = LogOfPower(right); first && second) {
      return Form{"logaddexp", {Add(*first), Add(*second)}};
    }
    return LogarithmNearOne(p);
  }

  Stable LogarithmNearOne(ValueId p) {
    if (const auto [x, one] = OneMinus(p); x != kNoValue) {
      const ValueId logit = Operand(x, {"sigmoid"});
      if (logit != kNoValue) return Form{"multiply", {Add("neg", Add("softplus", logit)), one}};
      return Form{"log1p", {Add("neg", Add({"multiply", {x, one}}))}};
    }
    const auto [x, one] = OnePlus(p);
    if (x == kNoValue) return {};
    const ValueId exponent = Operand(x, {"exp"});
    if (exponent != kNoValue) return Form{"multiply", {Add("softplus", exponent), one}};
    return Form{"log1p", {Add({"multiply", {x, one}})}};
  }

  Stable Difference(ValueId y) {
    const auto [left, right] = Operands(y, {"subtract"});
    if (const ValueId x = Operand(left, {"exp"}); x != kNoValue && NumberOf(right) == 1) {
      return Form{"multiply", {Add("expm1", x), right}};
    }
    const auto [rest, one] = OneMinus(y);
    if (const ValueId x = Operand(rest, {"exp"}); x != kNoValue) {
      return Form{"multiply", {Add("neg", Add("expm1", x)), one}};
    }
    const ValueId x = Operand(rest, {"erf"});
    return x != kNoValue ? Stable({"multiply", {Add("erfc", x), one}}) : Stable();
  }

  Stable Root(ValueId y) {
    ValueId under = Base(y, 0.5);
    if (Stable norm = NormUnder(under)) return norm;
    const auto [left, right] = Operands(under, {"multiply"});
    if (const Stable first = NormUnder(left), second = NormUnder(right); first && second) {
      return Form{"multiply", {Add(*first), Add(*second)}};
    }
    const auto [base, exponent] = Operands(y, {"pow", "raise"});
    if (NumberOf(exponent) > 0 && NumberOf(exponent) < 1) under = base;
    if (under == kNoValue || of_squares_[under] == nullptr) return {};
    // The root's infinite slope at 0 would meet the squares' slope of 0, so it is stopped there.
    const ValueId wide = Widened(under);
    const ValueId stopped = Add({"where", {wide, wide, Add("stop_gradient", wide)}});
    const ValueId as_written = Add("stop_gradient", Add({current_->op, current_->inputs}));
    return Form{"cast_like",
                {Add(Redirected(*current_, current_->op.c_str(), stopped)), as_written}};
  }

  // The square of a norm is smooth at 0, though the norm is not.
  Stable SquaredRoot(ValueId y) {
    const ValueId root = facts_.varies[y] ? Base(y, 2) : kNoValue;
    if (const Node* norm = Piece(root, {"reduce_norm2"})) {
      return Redirected(*norm, "reduce_sqnorm", norm->inputs[0]);
    }
    const ValueId under = Base(root, 0.5);
    return under != kNoValue && of_squares_[under] != nullptr ? Stable({"identity", {under}})
                                                              : Stable();
  }

  // atan(a / b) has the derivatives of atan2(a, b), which stay right where b is 0. It keeps its own
  // value, which may differ by pi, and gains the angle less itself.
  Stable Angle(ValueId y) {
    const ValueId quotient = Operand(y, {"atan"});
    const auto [a, b] = Operands(quotient, {"divide"});
    if (a == kNoValue || !facts_.varies[y]) return {};
    const ValueId angle = Add({"atan2", {a, b}});
    const ValueId nothing = Add({"subtract", {angle, Add("stop_gradient", angle)}});
    return Form{"add", {Add("atan", Add("stop_gradient", quotient)), nothing}};
  }

  const Graph& model_;
  Graph& graph_;
  const Facts facts_;
  std::vector<const Node*> of_squares_;  // For each such value so far, the node that makes it.
  absl::flat_hash_map<ValueId, ValueId> widened_;
  const Node* current_ = nullptr;
  std::vector<Node> helpers_;  // What the current node's stable form reads.
};

}  // namespace

bool Stabilise(Graph& graph, absl::Span<const ValueId> wrt) {
  if constexpr (!Keeps("patterns")) return false;
  if (std::ranges::any_of(kAddedOps, [&](auto op) { return IsRedefined(graph, op); })) return false;
  bool changed = Stabiliser(graph, graph, wrt).Run();
  for (Graph& function : graph.functions) changed |= Stabiliser(graph, function, {}).Run();
  return changed;
}

}  // namespace flatgrad::runtime
