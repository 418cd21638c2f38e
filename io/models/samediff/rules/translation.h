// The language in which a rule spells one libnd4j node in flatgrad's ops. Internal.
//
// A rule builds a small graph of its own. The reader copies that into the model, or, for a backward
// op, makes it a function and calls its partner.
#pragma once

#include <optional>
#include <vector>

#include "base/refusal.h"
#include "graph/graph.h"

namespace flatgrad::importers::samediff {

// What the file says about an input.
struct Operand {
  std::optional<DType> dtype;
  Tensor stored;         // If it is a constant or a parameter, maybe behind identities.
  bool in_list = false;  // One of the two values of a list.
};

struct Arguments {
  std::vector<Operand> operands;
  std::vector<std::optional<DType>> output_types;  // One for each output.
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::vector<uint8_t> bools;
  Ints dimensions;
  Tensor scalar;
  std::optional<bool> bias_corrected;
  bool keep_dims = false;
  int id = 0;
  bool legacy = false;
  bool reduces_one = false;  // A legacy reduction of one operand, whose second is its axes.
};

class Translation;

// A value in the rule's graph; false if it stands for an operand that is left out.
struct Value {
  Translation* translation = nullptr;
  ValueId id = kNoValue;

  explicit operator bool() const { return id != kNoValue; }
};
using Values = std::vector<Value>;

// Gives up on a node. The pieces complete its op's name, as in "with cell clipping".
template <typename... Pieces>
[[noreturn]] void Unsupported(const Pieces&... pieces) {
  RefuseWith(absl::StatusCode::kUnimplemented, absl::StrCat(pieces...));
}

// Asking for an input or argument that is missing and has no default is Unsupported.
class Translation {
 public:
  explicit Translation(const Arguments& arguments);

  const Arguments& arguments() const { return arguments_; }
  size_t input_count() const { return arguments_.operands.size(); }
  size_t output_count() const { return arguments_.output_types.size(); }
  bool Has(size_t input) const { return input < input_count(); }

  Value operator[](size_t input);
  Value IfAny(size_t input) { return Has(input) ? (*this)[input] : Value(); }
  Values Inputs(size_t count);
  // An operand of arithmetic: integers become floats if the node's result is declared as such.
  Value Data(size_t input);
  // An operand of positions or sizes, which libnd4j often takes in floats too.
  Value Index(size_t input);
  const Tensor& Stored(size_t input);
  Ints StoredInts(size_t input);
  int64_t StoredInt(size_t input);
  // An input that no rule reads is Unsupported, unless the rule says that it only repeats
  // something.
  void IgnoreOtherInputs() { used_.assign(used_.size(), true); }

  int64_t Int(size_t index, std::optional<int64_t> fallback = std::nullopt) const;
  int64_t Mode(size_t index, int64_t count, std::optional<int64_t> fallback = std::nullopt) const;
  Ints IntList(size_t first, size_t count) const;
  Ints IntsFrom(size_t first) const;
  double Real(size_t index, std::optional<double> fallback = std::nullopt) const;
  bool Bool(size_t index, bool fallback = false) const;
  bool Flag(size_t index) const { return Int(index, 0) != 0; }
  // A list that is the input if there is one, and else the integer arguments from `first` on.
  Value ListFrom(size_t input, size_t first = 0);
  // A number that is the input if there is one, and else a real argument, in the dtype of `like`.
  Value RealFrom(size_t input, size_t index, Value like, std::optional<double> fallback = {});
  std::optional<DType> output_type() const { return arguments_.output_types.front(); }

  Value Constant(Tensor value);
  Value IntsConstant(IntSpan values);
  Value IntConstant(int64_t value) { return Constant(Tensor::FromInts({kInt64, {}}, {value})); }
  Value Number(double value) { return Constant(Tensor::Scalar(kFloat64, value)); }
  Values ApplyAll(absl::string_view op, absl::Span<const Value> inputs, Attrs attrs,
                  size_t outputs);

  // The finished graph. Each output comes from a node of its own, in the declared dtype if `cast`.
  Graph Finish(Values outputs, bool cast) &&;

 private:
  bool KeepsDType(DType declared) const;

  const Arguments& arguments_;
  Graph graph_;
  std::vector<bool> used_;
};

// At least one input must be present.
Value Apply(absl::string_view op, absl::Span<const Value> inputs, Attrs attrs = {});
Value Like(Value x, double number);  // A scalar in x's dtype.
Value CastLike(Value x, Value like);
Value Cast(Value x, DType dtype);
Value Transpose(Value x, Ints permutation);
Value Reshape(Value x, Ints shape);
Value Where(Value condition, Value x, Value y);
Value Concat(absl::Span<const Value> pieces, int64_t axis);
Value AlignTo(Value x, Value like, Ints axes);
Value ExpandDims(Value x, int64_t axis);
Value Squeeze(Value x, int64_t axis);
Values SplitEvenly(Value x, int64_t axis, size_t pieces);
Value MatMul(Value a, Value b, bool transpose_a = false, bool transpose_b = false);
Value Abs(Value x);
Value Clip(Value x, double low, double high);

// Sizes and positions, all in int64.
Value ShapeOf(Value x);
Value SizeAt(Value x, int64_t axis);  // A scalar.
Value AsList(Value x);
Value Arange(Value count);
Value ReshapeLike(Value x, Value like);
// For each axis of x, whether it is in the list, which may count from the end.
Value IsListed(Value x, Value axes);

Value operator+(Value x, Value y);
Value operator-(Value x, Value y);
Value operator*(Value x, Value y);
Value operator/(Value x, Value y);
Value operator<(Value x, double y);
Value operator==(Value x, double y);
Value operator+(Value x, double y);
Value operator-(double x, Value y);
Value operator*(double x, Value y);

}  // namespace flatgrad::importers::samediff
