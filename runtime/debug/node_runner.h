// Runs one node of a graph, or its partner, on any operands. Each use is compiled alone,
// so it has the fast kernels. Threads may share a runner. For another engine's run, recorded.cc
// replaces the virtual calls. Internal; it may refuse (refusal.h).
#pragma once

#include <memory>
#include <vector>

#include "ops/vocabulary/vocabulary.h"
#include "runtime/execute/sessions/session.h"

namespace flatgrad::debug {

// What is left out has no tensor.
using Tensors = std::vector<Tensor>;

struct Use {
  const Node* node;
  // If not empty, this is the node's partner, and these mark the gradients that it must give.
  std::vector<bool> gradients;
  // Stored floats, and dtypes that attributes name, become float64. The caller widens operands.
  bool wide = false;
  // A function's body is differentiated, even if it has a partner of its own.
  bool derived = false;
};

class NodeRunner {
 public:
  // `graph` must outlive this, and so must every node that is run.
  NodeRunner(const Graph& graph, ops::RunControl control,
             const runtime::Backend& backend = runtime::HostBackend());
  virtual ~NodeRunner();

  // Holds a node that is in no graph, for as long as this lives.
  const Node& Keep(Node node) const;

  const runtime::Vocabulary& vocabulary() const { return vocabulary_; }
  const ops::RunControl& control() const { return control_; }
  const runtime::Backend& backend() const { return backend_; }
  const Graph* Function(absl::string_view name) const { return vocabulary_.FindFunction(name); }
  // The function NAME_bp, for a node that calls a function NAME.
  const Graph* OwnPartner(const Node& node) const;
  // Whether the node's partner may hold code from the graph or the embedding program.
  virtual bool IsUserWritten(const Node& node) const;
  // Whether its partner is to be held against finite differences.
  virtual bool IsJudged(const Node& node) const;
  // Whether a gradient can flow from its outputs to one of its inputs.
  virtual bool Carries(const Node& node, size_t input) const;
  virtual ops::Flat FlatOf(const Node& node) const;
  // Whether it is told to, as for a mask. A NaN is then the fault of the node that makes it of
  // that.
  virtual bool WritesInfinity(const Node& /*node*/) const { return false; }
  // Every function that the node or its partner may run.
  std::vector<const Graph*> Callees(const Node& node) const;

  // A gradient that a function's own partner gives in a wrong shape is summed back, or else zero.
  virtual Tensors Run(const Use& use, absl::Span<const Tensor> operands) const;
  // What that partner gives, as it is; nothing if the node has none.
  Tensors RunOwnPartner(const Node& node, absl::Span<const Tensor> operands) const;
  Tensors RunReference(const Use& use, absl::Span<const Tensor> operands) const;

  struct Facts {
    double flops = 0;
    std::vector<bool> settings;  // Marks the operands that the op reads as a shape or a setting.
  };
  virtual Facts FactsOf(const Use& use, absl::Span<const Tensor> operands) const;

 private:
  struct Cache;
  std::shared_ptr<const runtime::Session> Compile(const Use& use,
                                                  absl::Span<const Tensor> operands) const;
  Graph GraphOf(const Use& use, absl::Span<const Tensor> operands) const;

  const Graph& graph_;
  ops::RunControl control_;
  const runtime::Backend& backend_;
  runtime::Vocabulary vocabulary_;
  std::unique_ptr<Cache> cache_;
};

Tensors Widened(absl::Span<const Tensor> tensors);

}  // namespace flatgrad::debug
