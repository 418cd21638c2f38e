// One libnd4j node as its rule sees it: operands and arguments that go by their places. Internal.
//
// A rule builds a small graph of its own. The reader copies that into the model, or, for a backward
// op, makes it a function and calls its partner.
#pragma once

#include "io/models/kit/formula.h"
#include "io/models/kit/unsupported.h"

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

// Asking for an input or argument that is missing and has no default is Unsupported. The feature
// completes the op's name, as in "with cell clipping".
class Translation : public NodeWriter {
 public:
  Translation(Draft& empty, const Arguments& arguments);

  const Arguments& arguments() const { return arguments_; }
  size_t input_count() const { return arguments_.operands.size(); }
  size_t output_count() const { return arguments_.output_types.size(); }
  bool Has(size_t input) const { return input < input_count(); }

  Value operator[](size_t input);
  Value IfAny(size_t input) { return Has(input) ? (*this)[input] : Value(); }
  Values Inputs(size_t count);
  // An operand of arithmetic: integers become floats if the node's result is declared as such.
  Value Data(size_t input);
  // As Spell (kit/rules.h) asks: each is Data, but a legacy op may hold the second as its scalar.
  Values Operands(std::optional<size_t> count);
  // An operand of positions or sizes, which libnd4j often takes in floats too.
  Value Index(size_t input);
  std::optional<DType> DTypeOf(size_t input) {
    return arguments_.operands[(*this)[input].id].dtype;
  }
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

  // The finished graph. Each output comes from a node of its own, in the declared dtype if `cast`.
  Graph Finish(Values outputs, bool cast) &&;

 private:
  std::string NameFor(absl::string_view role) const override;
  bool KeepsDType(DType declared) const;

  const Arguments& arguments_;
  std::vector<bool> used_;
};

}  // namespace flatgrad::importers::samediff
