// The graph that a reader builds, and the way into the kit for importers.
//
// A reader parses its own container, and puts the inputs and stored tensors into a Draft. It fills
// in a ForeignNode for each node, looks its op up in a Rulebook, and calls Translate (rules.h).
// A rule is a row of a table: the name of one of our ops, an adapter that edits the node, or a
// formula (formula.h). It gives up by calling Unsupported. Draft::Finish then gives the Graph.
// tests/io/models/kit/toy_reader_test.cc is a whole reader.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "graph/graph.h"
#include "io/files/allowance.h"

namespace flatgrad::importers {

class Draft;
class NodeWriter;

// A value of a draft; false if it stands for an operand or a result that is left out.
struct Value {
  Draft* draft = nullptr;
  ValueId id = kNoValue;

  explicit operator bool() const { return id != kNoValue; }
  std::string name() const;  // Empty if it is left out.
};
using Values = std::vector<Value>;
using ValueSpan = absl::Span<const Value>;

ValueIds IdsOf(ValueSpan values);
inline void Append(Values& list, ValueSpan more) {
  list.insert(list.end(), more.begin(), more.end());
}

// A subgraph of a branch or a loop. Its nodes lie among all others until the draft is finished, so
// it may read any value from around it.
struct Body {
  const char* attribute;  // That names it in our op: "then", "else", "cond" or "body".
  int number;
  Values inputs;  // A loop's start with the counter, which is dropped if nothing reads it.
  Values outputs;
};

// An `if`, `while` or `scan` in a draft. Its operands are followed by its bodies' outputs. A
// `while` that has no "cond" carries its condition as its first value.
struct Control {
  Value last_output;
  size_t operand_count;
  std::vector<Body> bodies;
};

class Draft {
 public:
  // The name of each node and of each fresh value is charged to `for_names`.
  explicit Draft(Allowance& for_names) : allowance(for_names) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  virtual ~Draft() = default;

  // The value of that name, which may be defined later; one that is left out for "". A reader asks
  // for all of the file's own names first, so that no fresh value takes one.
  Value Named(absl::string_view name) {
    return {this, name.empty() ? kNoValue : graph.Intern(name)};
  }
  // A new value, of the body that is open.
  Value Fresh(absl::string_view wanted);

  // These define a value, and return it.
  Value AddInput(Value value, std::optional<DType> dtype = {}, std::optional<Shape> shape = {});
  Value AddStored(Value value, LeafKind kind, Tensor data);
  void AddNode(Node node);
  // The one key that all random nodes share; see metadata::kRandomKey.
  Value RandomKey();

  // While `fill` runs, the body is open. Its parameters still go to the outermost graph.
  Body AddBody(const char* attribute, absl::FunctionRef<void(Body&)> fill);

  // Checks and sorts the graph as Checked does, shows it to `while_flat`, and then moves the bodies
  // out into functions. The result has no signature yet.
  Graph Finish(absl::FunctionRef<void(Graph&)> while_flat = [](Graph&) {});

  Graph graph;  // Its nodes are in any order, and it may have names that nothing uses.
  Allowance& allowance;
  Value random_key;                               // If any node has asked for it.
  NodeWriter* writer = nullptr;                   // Of the file's node that is being translated.
  std::shared_ptr<const Origin> origin;           // Of that node. All that it becomes get it.
  int open_body = 0;                              // 0 is the outermost graph.
  absl::flat_hash_map<std::string, int> body_of;  // For each value that a body defines.
  std::vector<Control> controls;                  // Inner ones first.

 private:
  // Adds a name like `wanted` to the graph.
  virtual ValueId AddUnique(absl::string_view wanted) { return graph.AddUnique(wanted); }
  Graph OutlineBodies(Graph flat) const;  // In bodies.cc.

  int body_count_ = 0;
};

// For each value, whether a node reads it or it is an output.
std::vector<bool> UsedValues(const Graph& graph);

// The graph as GraphBuilder::Build gives it, without the names that nothing uses. It takes all
// that `unchecked` holds but its names. A node without a name gets its first output's.
Graph Checked(Graph& unchecked);

}  // namespace flatgrad::importers
