// The record of an op: everything that the engine, the tests and the manual know about it.
//
// Each file in families/ defines `void Add<FileName>Ops(OpRegistry&)`, which the build finds by the
// file's name. The partner `NAME_bp` takes the op's inputs and then one upstream gradient for each
// output, has the op's attributes, and gives one gradient for each input. It exists for every op
// without `no_gradient`, as do `NAME_bp_bp` and so on.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "base/refusal.h"
#include "ops/language/expr.h"

namespace flatgrad::ops {

// A set of dtypes, one bit each.
using DTypes = uint32_t;
constexpr DTypes Only(DType dtype) { return 1U << static_cast<int>(dtype); }
inline constexpr DTypes kAllTypes = (1U << kDTypeCount) - 1;
inline constexpr DTypes kFloats =
    Only(kFloat16) | Only(kBFloat16) | Only(kFloat32) | Only(kFloat64);
inline constexpr DTypes kNumbers = kAllTypes & ~Only(kBool);
inline constexpr DTypes kIntegers = kNumbers & ~kFloats;
std::string DescribeDTypes(DTypes dtypes);  // "floats", "integers or bool", ...

// An operand or an output. A plain name is a data operand: these are promoted to one dtype, which
// must be among the op's `dtypes`, before the op expands.
struct Port {
  enum Role : uint8_t { kData, kNumber, kIndex, kCondition, kUntyped };
  // What the operand is to a model, from which a reader guesses whether a stored tensor trains. Of
  // several uses of one tensor, the last here counts.
  enum class Use : uint8_t {
    kSetting,     // It steers the op, and no useful gradient reaches it.
    kFirstState,  // Of a recurrence or a loop.
    kPlain,
    kWeight,     // A layer's weight or bias.
    kStatistic,  // Training must leave it alone, even if an exporter merged it with a weight.
  };
  // Where a weight has its inputs and outputs, which decides the scale of its first values.
  enum Axes : uint8_t {
    kUnstated,
    kFilters,            // [outputs, inputs, taps...]
    kTransposedFilters,  // [inputs, outputs of one group, taps...]
    kRowPerOutput,       // [..., outputs, inputs]
    kLeftFactor,         // Of a product of matrices, which may have the attribute transpose_a,
    kRightFactor,        // or transpose_b.
  };

  constexpr Port(const char* port_name, Role port_role = kData, Use port_use = Use::kPlain)
      : name(port_name), role(port_role), use(port_use) {}

  const char* name;
  Role role;
  Use use;
  Axes axes = kUnstated;
  bool optional = false;
  bool many = false;
};
// A data operand that may not be bool.
constexpr Port Number(const char* name) { return {name, Port::kNumber}; }
// Any integers, left in their dtype. No gradient.
constexpr Port Index(const char* name) { return {name, Port::kIndex, Port::Use::kSetting}; }
// Cast to bool. No gradient.
constexpr Port Condition(const char* name) { return {name, Port::kCondition, Port::Use::kSetting}; }
// Any dtype, left as it is.
constexpr Port Untyped(const char* name) { return {name, Port::kUntyped}; }
// These state a Port::Use, and go inside Optional and Many.
constexpr Port Setting(Port port) { return {port.name, port.role, Port::Use::kSetting}; }
constexpr Port FirstState(Port port) { return {port.name, port.role, Port::Use::kFirstState}; }
constexpr Port Statistic(Port port) { return {port.name, port.role, Port::Use::kStatistic}; }
constexpr Port Weight(Port port, Port::Axes axes = Port::kUnstated) {
  port.use = Port::Use::kWeight;
  port.axes = axes;
  return port;
}
constexpr Port Optional(Port port) {
  port.optional = true;
  return port;
}
// One or more, as the last port.
constexpr Port Many(Port port) {
  port.many = true;
  return port;
}

// An attribute: {"axis", -1} has a default, whose type it takes.
struct AttrSpec {
  AttrSpec(const char* attr_name, Attr value);
  AttrSpec(const char* attr_name, AttrType attr_type, bool is_required);

  const char* name;
  AttrType type;
  std::optional<Attr> default_value;
  bool required = false;
};
AttrSpec RequiredAttr(const char* name, AttrType type);
AttrSpec OptionalAttr(const char* name, AttrType type);  // With no default: ask Call::Has.

struct Op;

// One use of an op, as its expansion sees it.
class Call {
 public:
  Call(Tracer& tracer, const Op& op, ExprSpan inputs, const Attrs& attrs, int output_count)
      : tracer_(tracer), op_(op), inputs_(inputs), attrs_(attrs), output_count_(output_count) {}

  // False if it was left out.
  Expr operator[](size_t index) const { return index < inputs_.size() ? inputs_[index] : Expr(); }
  ExprSpan inputs() const { return inputs_; }
  int output_count() const { return output_count_; }  // How many the node lists.

  const Attrs& attrs() const { return attrs_; }  // As given, without the defaults.
  bool Has(absl::string_view name) const { return attrs_.Find(name) != nullptr; }
  const Attr& attr(absl::string_view name) const;  // Given or default; refuses if neither.
  bool Bool(absl::string_view name) const { return attr(name).AsBool(); }
  int64_t Int(absl::string_view name) const { return attr(name).AsInt(); }
  double Float(absl::string_view name) const { return attr(name).AsFloat(); }
  const std::string& String(absl::string_view name) const { return attr(name).AsString(); }
  Ints IntList(absl::string_view name) const { return attr(name).AsInts(); }
  DType DTypeAttr(absl::string_view name) const;
  DType DTypeOr(absl::string_view name, DType absent) const;
  // The position of a string attribute among `choices`; refuses any other, listing them.
  int Choice(absl::string_view name, std::initializer_list<absl::string_view> choices) const;
  // For a list that may come either way: operand `index` if it is there, else the attribute, else
  // its default.
  std::optional<Ints> IntsFrom(size_t index, absl::string_view name) const;

  Expr Constant(Tensor value) const;  // For an op that may have no operand.
  Tracer& tracer() const { return tracer_; }
  const Op& op() const { return op_; }

 private:
  Tracer& tracer_;
  const Op& op_;
  ExprSpan inputs_;
  const Attrs& attrs_;
  int output_count_;
};

// One use of a partner. It returns a gradient for each input, and may return fewer, or Expr(),
// where that is zero. A gradient may be in the broadcast shape: it is summed back and cast in one
// place.
class Backward : public Call {
 public:
  Backward(const Call& call, ExprSpan outputs, ExprSpan upstreams)
      : Call(call), outputs_(outputs), upstreams_(upstreams) {}

  Expr output(size_t index = 0) const { return outputs_[index]; }
  // In the output's type; zeros for an output that the loss does not depend on.
  Expr upstream(size_t index = 0) const;
  bool HasUpstream(size_t index) const { return static_cast<bool>(upstreams_[index]); }

 private:
  ExprSpan outputs_;
  ExprSpan upstreams_;
};

// Holds a function of a Call that returns Expr or Exprs. An op without attributes may give a plain
// function of its one, two or three operands.
class Expansion {
 public:
  Expansion() = default;
  Expansion(Expr (*function)(Expr));
  Expansion(Expr (*function)(Expr, Expr));
  Expansion(Expr (*function)(Expr, Expr, Expr));
  Expansion(Expr (*function)(const Call&));
  Expansion(Exprs (*function)(const Call&));
  explicit Expansion(std::function<Exprs(const Call&)> function) : function_(std::move(function)) {}
  // A lambda that captures nothing.
  template <typename Lambda, typename = decltype(+std::declval<Lambda>())>
  Expansion(Lambda lambda) : Expansion(+lambda) {}

  explicit operator bool() const { return static_cast<bool>(function_); }
  Exprs operator()(const Call& call) const { return function_(call); }

 private:
  std::function<Exprs(const Call&)> function_;
};

using Partner = std::function<Exprs(const Backward&)>;
using Numbers = absl::Span<const double>;

// A bad use, written like a sample, and words that its refusal must hold.
struct Rejection {
  const char* sample;
  const char* message;
};

// A list that only the tests read. A trimmed library has no tests, and so keeps none of it.
#ifdef FLATGRAD_TRIMMED
template <typename Item>
struct ForTests {
  ForTests(std::initializer_list<Item> /*items*/ = {}) {}
  void push_back(Item /*item*/) {}
};
#else
template <typename Item>
using ForTests = std::vector<Item>;
#endif

// What an op does, for passes that look through nodes without knowing their ops. An op has one kind
// at most, and none is always safe: a pass stops at what it does not know.
enum class OpKind : uint32_t {
  kOther = 0,
  // The result is made of the first operand's elements,
  kCopy = 1 << 0,       // as they are;
  kCast = 1 << 1,       // in the dtype that an attribute names;
  kRounding = 1 << 2,   // rounded or scaled as the other operands say;
  kDropout = 1 << 3,    // as they are, except in training;
  kReshape = 1 << 4,    // in their order, but in another shape;
  kTranspose = 1 << 5,  // with the axes in the order of `permutation`;
  kCut = 1 << 6,        // on the same axes, with parts cut off or a border added;
  kRepeat = 1 << 7,     // several times over;
  kJoin = 1 << 8,       // followed by those of the other operands.
  // Other work that keeps the samples and the channels apart.
  kActivation = 1 << 9,   // One function of each element, with no weights.
  kResize = 1 << 10,      // Of pictures.
  kPool = 1 << 11,        // The mean or the greatest of each window.
  kSum = 1 << 12,         // The operands times fixed numbers, added up.
  kLayer = 1 << 13,       // A product or convolution of x and weights, then perhaps a bias.
  kRecurrence = 1 << 14,  // Over a sequence, with ONNX's attribute `layout`.
  kSizes = 1 << 15,       // It reads the operand's shape, and none of its elements.
  kSelection = 1 << 16,   // The data decides how many elements the result has.
  // Losses with the attribute `reduction`, by their operands.
  kClassLoss = 1 << 17,     // Scores, labels, and perhaps a weight for each class.
  kElementLoss = 1 << 18,   // Predictions and targets.
  kWeightedLoss = 1 << 19,  // Predictions, a weight for each, and targets.

  // Sets of kinds, to ask for.
  kCopyOrCast = kCopy | kCast,
  kSameOrder = kCopyOrCast | kReshape,
  kRearrangement = kSameOrder | kTranspose,
};

// Where an activation passes no gradient, so that the debugger can warn of units that are stuck.
enum class Flat : uint8_t { kUnstated, kAtZero, kNearZeroAndOne, kNearMinusOneAndOne };

struct Op {
  // Whether its kind is `kinds`, or in that set.
  bool Is(OpKind kinds) const {
    return (static_cast<uint32_t>(kind) & static_cast<uint32_t>(kinds)) != 0;
  }

  std::string name;
  std::vector<const char*> synonyms;
  const char* doc = "";  // What it computes, and its choice wherever no derivative exists.
  OpKind kind = OpKind::kOther;
  Flat flat = Flat::kUnstated;
  bool departs_from_slope = false;  // On purpose, its partner is not its derivative.
  std::vector<Port> inputs;
  std::vector<Port> outputs = {"y"};  // A node may list fewer.
  std::vector<AttrSpec> attrs;
  DTypes dtypes = kFloats;

  // Data operands of a 16-bit float are widened to float32, and float32 results narrowed again,
  // unless the op only moves elements.
  bool moves_data = false;
  bool no_gradient = false;
  bool internal = false;  // Only for other ops' expansions: not in files, nor in the manual.

  // The definition, in other ops or in a primitive. It refuses operands that do not fit.
  Expansion expand;
  // The partner, in ops. Without one, `expand` is differentiated.
  Partner bp;
  // Fused primitives, used in plans only. Either may return nothing, for a dtype or a case that it
  // does not cover, and `fast` is tried first, so it checks its operands too. The reference
  // evaluator and higher derivatives use the definitions above, which are thereby their oracle.
  Expansion fast;
  Partner fast_bp;

  // For an element-wise op: an independent answer for one element, with the default attributes.
  double (*reference)(Numbers x) = nullptr;
  // Each sample is run in every dtype, plain and strided, against the reference evaluator, finite
  // differences of first and second order, and its stated results. Words are split by spaces:
  //   [2,3]               random data in -2..2       [2,3]~0.5..3     in another range
  //   [3]{1,-2,inf}       given data                 int64[2]{0,1}    of a fixed dtype
  //   int64[5]~0..3       random, of a fixed dtype   _                an operand left out
  //   axis=1 pads=[0,1] mode="edge" on=true          attributes
  //   outputs:3           the node's output count    kink             skips finite differences
  //   -> [2]{3,7} int64[]{1}                         the first results, worked out independently
  //   <- [2]{1,0} _                                  the gradients of the sum of all results
  // An op needs `reference`, or a sample with results.
  ForTests<const char*> samples;
  ForTests<Rejection> rejects;
};

// Marks an op that takes every dtype and does no arithmetic on it.
Op MovingData(Op op);

}  // namespace flatgrad::ops
