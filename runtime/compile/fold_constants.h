// Computes once whatever follows from constants alone, such as packed weights, and shares it
// through the store (weight_store.h). Internal.
#pragma once

#include <memory>
#include <vector>

#include "runtime/compile/excerpt.h"
#include "runtime/compile/plan.h"
#include "runtime/compile/weight_store.h"

namespace flatgrad::runtime {

// Serves one program, which may grow between calls. Every call may refuse.
class ConstantFolder {
 public:
  // `graph` names the origins.
  ConstantFolder(const Backend& backend, std::shared_ptr<const Graph> graph,
                 const ops::RunControl& control)
      : backend_(backend), graph_(std::move(graph)), control_(control) {}

  // One for another program.
  ConstantFolder Another() const { return {backend_, graph_, control_}; }

  // Folds the constants that the lines behind `outputs` read. They join known().
  void FoldFor(const Program& program, absl::Span<const Id> outputs, AtHand given);
  Tensor Read(const Program& program, Id root);  // Any dense constant.

  const KnownValues& known() const { return known_; }
  // Those of them that are not a model's weights in the back end's form, which all its plans need.
  std::vector<Burden> Burdens(const Program& program) const;

 private:
  struct Facts {
    Digest key;
    double source_bytes = 0;    // Of the stored constants that it reads.
    int64_t weight = -1;        // The serial of one of those, if any has a stowage.
    bool runs_on_host = false;  // A loop or a user's op leads to it, and might do anything.
  };

  const Facts& FactsOf(const Program& program, Id root);
  void Describe(const Program& program, const Program::Line& line);
  std::vector<Id> ConstantsToFold(const Program& program, absl::Span<const int> lines);
  void Fetch(const Program& program, std::vector<Id> roots);
  void FetchOrAwait(const Program& program, std::vector<Id>& roots);
  void Make(const Program& program, std::vector<Id>& roots, std::vector<StoreTicket>& tickets);

  const Backend& backend_;
  const std::shared_ptr<const Graph> graph_;
  const ops::RunControl control_;
  absl::flat_hash_map<Id, Facts> facts_;
  KnownValues known_;
};

}  // namespace flatgrad::runtime
