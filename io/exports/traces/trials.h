// Finds out how a graph follows its free sizes, by tracing it for many of them. Internal; a graph
// that cannot be traced is refused (refusal.h).
//
// Ops expand for known shapes, and cannot say where a number came from. But where the traces for
// sizes from 1 to over 100,000 have the same lines, one file can serve them all.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/exports/traces/trace.h"

namespace flatgrad::exporting {

// Thrown where one file cannot serve the first trial and another.
struct SizeIsBound {
  size_t trial;
  int node = -1;
  int group = -1;  // If it is not the trial's.
};

struct Trial {
  std::unique_ptr<Trace> trace;
  std::vector<Id> values;  // For each of the graph's, or -1.
  int group = -1;          // The last in which it differs from the first trial.
};

// Free sizes that must be equal.
struct SizeGroup {
  std::vector<int> members;  // Among Trace::free_sizes.
  int64_t least = 1;         // Below this the lines are wrong.
  Ints tried;                // The sizes that the graph took, ascending.
  Ints unlike;               // Those for which it has other lines.
  int node = -1;             // The last that was seen to have such.
};

class Trials {
 public:
  // `example` has arrays for some inputs. It, `graph` and `outputs` must outlive this.
  Trials(const Graph& graph, const std::vector<ValueId>& outputs, const NamedTensors& example);

  // Makes the trials, which all have the lines of the first. It may throw SizeIsBound.
  void Run();
  // Ops take short cuts for the smallest sizes, which seldom change the result. This asks whether
  // the first trial's lines are right for such inputs too, and says whether that raised any group's
  // least size. The answer may be that the graph refuses them. It may throw SizeIsBound.
  bool TestShortCuts(absl::FunctionRef<std::optional<bool>(const NamedTensors& fed)> is_right);
  // Gives those sizes the example's for the next Run, or refuses if it has none.
  void Fix(const SizeIsBound& bound);

  const Graph& graph() const { return graph_; }
  const std::vector<Trial>& all() const { return trials_; }
  const std::vector<SizeGroup>& groups() const { return groups_; }
  std::vector<std::string> Warnings() const;  // Of all that the file fixes.

 private:
  Ints SizesFor(const Ints& by_group) const;
  Trial TraceFor(const Ints& sizes, int64_t usual) const;
  Expr TraceLeaf(Trace& trace, int index) const;
  std::optional<Trial> TryWith(absl::Span<const int> members, int64_t size) const;
  NamedTensors InputsFor(const Trace& trace, int64_t integer) const;
  void Exclude(int group, int64_t size);
  void FindFirstSizes();
  void MakeUsual(absl::Span<const int> members);
  void FindGroups(std::vector<int> equal);
  void Vary(int group);
  void VaryTogether();
  bool HasForeseenShapes(const Trial& trial) const;
  bool IsDeclaredFree(int member) const;  // Of an input.
  std::string Describe(int member) const;

  Graph graph_;
  const std::vector<ValueId>& outputs_;
  const NamedTensors& example_;
  std::vector<bool> needed_;
  std::vector<Trace::FreeSize> free_;  // With the first sizes that the graph took.
  std::map<int, int> fixed_;           // Some of those, each with the node that binds it.
  Ints sizes_;                         // Of the first trial.
  std::vector<SizeGroup> groups_;
  std::vector<Trial> trials_;
};

}  // namespace flatgrad::exporting
