// A node with named attributes, on its way from a file to becoming one of ours.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/models/kit/formula.h"
#include "io/models/kit/unsupported.h"

namespace flatgrad::importers {

// An attribute that is a graph.
struct Subgraph {
  std::vector<std::string> input_names;  // As in the file.
  // Adds its nodes to the draft, with these values for its inputs, and returns its outputs.
  std::function<Values(const Values& inputs)> read;
};

// The reader fills this in, and an adapter edits it in place. Whatever stays in `attrs` goes to our
// op, which refuses what it does not know, so no attribute is dropped unless an adapter takes it.
// New values are named "FIRST_OUTPUT.role".
class ForeignNode : public NodeWriter {
 public:
  using NodeWriter::NodeWriter;

  bool Has(size_t input) const { return input < inputs.size() && inputs[input]; }
  Value operator[](size_t input) const;                // Refuses one that is missing.
  Values Operands(std::optional<size_t> count) const;  // See Spell in rules.h.

  // These remove the attribute.
  std::optional<Attr> Take(absl::string_view attr);
  Attr Take(absl::string_view attr, Attr fallback);
  Attr TakeRequired(absl::string_view attr);
  Tensor TakeTensor(absl::string_view attr);  // False if there is none.
  Subgraph TakeSubgraph(const char* attr, size_t input_count);

  void Rename(absl::string_view attr, absl::string_view ours);
  void Default(absl::string_view attr, Attr value);
  // For a node that becomes no single op, which could refuse them.
  void RequireNoAttributes() const;

  // Makes these the node's outputs. For one result, the node becomes its identity.
  void Give(const Values& results);
  // Gives `y` the name of an output, unless the node leaves that one out.
  void Define(size_t output, Value y);
  // Adds an `if`, `while` or `scan` in the node's place. None of the results may be left out.
  void AddControl(const char* control, Values operands, const Values& results,
                  std::vector<Body> bodies, Attrs settings = {});
  // Adds the node as it stands.
  void AddToGraph() { AddNode(op, inputs, outputs, std::move(attrs)); }

  std::string op;  // Ours. Empty if the adapter has defined the outputs itself.
  Values inputs;
  Values outputs;  // At least one.
  Attrs attrs;
  std::map<std::string, Tensor, std::less<>> tensors;  // The attributes that are tensors.
  std::map<std::string, Subgraph> subgraphs;           // Those that are graphs.

 private:
  std::string NameFor(absl::string_view role) const override;
};

}  // namespace flatgrad::importers
