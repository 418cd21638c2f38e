// Collects ONNX nodes. Equal ones merge, and those that no output needs are dropped. An op that
// ONNX Runtime lacks for a dtype is done in a wider one. Internal.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace flatgrad::exporting {

class Builder;

// A tensor of the ONNX graph, or a subgraph.
struct Value {
  Builder* builder = nullptr;  // Null for an operand that is left out.
  int id = 0;

  explicit operator bool() const { return builder != nullptr; }
  DType dtype() const;
};
using Values = std::vector<Value>;
using ValueSpan = absl::Span<const Value>;

// As an input or an output declares it.
struct Declared {
  Value value;
  Shape shape;                     // With kAnySize where it is free,
  std::vector<std::string> names;  // and then perhaps a name for each axis.
};

class Builder {
 public:
  struct Slot {
    DType dtype;
    int graph;         // The one that defines it.
    int step = -1;     // Or none, for an input, a stored tensor or a subgraph.
    Tensor stored;     // All are stored in the outermost graph.
    std::string name;  // Empty if any will do.
    int subgraph = -1;
  };
  struct Step {
    std::string op;
    Values inputs;  // A subgraph among them becomes an attribute.
    Values outputs;
    Attrs attrs;
    const Node* origin;
    std::string name;  // Unless it is that node's.
  };
  struct Subgraph {
    std::vector<Declared> inputs;
    std::vector<Declared> outputs;
    int around = -1;
    bool is_open = true;
  };

  Value Input(DType dtype, Shape shape, std::vector<std::string> names = {});
  Value Stored(Tensor tensor);    // Of its own, to be named.
  Value Constant(Tensor tensor);  // Shared with equal ones.
  Value List(IntSpan values);     // int64[n]

  Values Add(absl::string_view op, ValueSpan inputs, const Attrs& attrs,
             absl::Span<const DType> results);
  Value Copy(Value value);  // It merges with no other.

  // Inputs and nodes go into a new subgraph until it ends.
  void Begin();
  Value End(std::vector<Declared> outputs);
  bool Sees(Value value) const { return graphs[slots[value.id].graph].is_open; }

  const Node* origin = nullptr;  // The graph's node that those which are added stand for.

  std::deque<Slot> slots;
  std::deque<Step> steps;
  std::deque<Subgraph> graphs = std::deque<Subgraph>(1);  // The first is the outermost.

 private:
  Value NewSlot(Slot slot);
  Values AddAsItIs(absl::string_view op, ValueSpan inputs, const Attrs& attrs,
                   absl::Span<const DType> results);

  int open_ = 0;
  absl::flat_hash_map<std::string, int> known_;  // Steps and constants, by what they are.
};

// A Value, or a number in the dtype of the last Value among the operands. It fits two registers,
// which keeps the many formulas' code small.
struct Term {
  Term(Value value) : builder(value.builder), id(value.id) {}
  Term(double given) : number(given) {}

  Value value() const { return {builder, builder != nullptr ? static_cast<int>(id) : 0}; }

  Builder* builder = nullptr;
  union {
    int64_t id;
    double number;
  };
};

// A node with one result. That has the dtype of its first operand, unless the op says otherwise.
Value Op(const char* op, std::initializer_list<Term> operands, const Attrs& attrs);
Value Op(const char* op, std::initializer_list<Term> operands);
Value OpAlong(const char* op, int64_t axis, std::initializer_list<Term> operands);

Value Like(Value like, double number);  // Rank 0.
Value operator-(Value x);
Value operator+(Term a, Term b);
Value operator-(Term a, Term b);
Value operator*(Term a, Term b);
Value operator/(Term a, Term b);
Value operator<(Term a, Term b);
Value operator<=(Term a, Term b);
Value Equal(Term a, Term b);
Value And(Value a, Value b);
Value Or(Value a, Value b);
Value Not(Value x);
Value IsNan(Value x);
Value Where(Value condition, Term a, Term b);
Value Cast(Value x, DType dtype);  // As ONNX does, so a float must fit an integer dtype.

// These keep the axes, with size 1.
Value Reduce(const char* op, Value x, IntSpan axes);
Value Sum(Value x, IntSpan axes);

Value Transpose(Value x, IntSpan permutation);
Value Unsqueeze(Value x, IntSpan axes);
// With ONNX's meaning for 0 and -1.
Value Reshape(Value x, IntSpan shape);
Value ShapeOf(Value x);
Value Range(Value count);  // Of one int64.

// x, in a run that fails with the message unless all of `holds` is true.
Value Checked(Value x, Value holds, const std::string& message);

}  // namespace flatgrad::exporting
