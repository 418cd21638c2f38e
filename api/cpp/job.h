// A model in the middle of one piece of work, for the command or for a call of the APIs. Internal;
// bad input is refused (refusal.h), in the words of flags.
#pragma once

#include <atomic>
#include <functional>
#include <set>

#include "api/options/settings.h"
#include "base/about.h"
#include "flatgrad/custom_op.h"
#include "graph/trimming.h"
#include "io/data/samples/sources.h"
#include "io/files/job_files.h"

namespace flatgrad::runtime {
class KeptWork;
}

namespace flatgrad::api {

// What training mode draws from in calls that name no seed.
struct Draws {
  uint64_t seed = 0;
  std::atomic<uint64_t> calls = 0;
};

// What a model hands down to those that are made from it, beside its graph.
struct Heritage {
  std::string path;  // Absolute, if it was loaded from a model's file, which it may replace.
  std::vector<CustomOp> ops;      // Those in the graph's `custom_ops`.
  std::set<std::string> changed;  // The weights that are no longer as they were loaded.
  JobFiles files;                 // Those that it was read from, and a job's outputs.
  std::string weights_path;       // Like `path`, of the latest file of weights.
  std::vector<std::string> function_parameters;  // See function_parameters.h.
  std::shared_ptr<Draws> draws;  // Shared, so that no two of those models repeat each other.
};

// These stand before all that uses io/arrays or io/data, which a trimmed library then leaves out.
[[gnu::always_inline]] static inline void RequireArrayFiles() {
  if constexpr (!Keeps("arrays")) RefuseLeftOut("the code for files of arrays", "arrays");
}
[[gnu::always_inline]] static inline void RequireDataFiles() {
  if constexpr (!Keeps("data")) RefuseLeftOut("the code for data files", "data");
}
[[gnu::always_inline]] static inline void RequireText() {
  if constexpr (!Keeps("text")) RefuseLeftOut("the code for text", "text");
}
[[gnu::always_inline]] static inline void RequireAdapters() {
  if constexpr (!Keeps("lora")) RefuseLeftOut("the code for adapters", "lora");
}

using Warn = std::function<void(absl::Span<const std::string>)>;

struct Job {
  Graph graph;
  Heritage heritage;
  // The command sets these two: it puts the model's path before a refusal that is about the model,
  // and shows warnings as they come. A call takes its warnings at the end.
  std::string name;
  Warn warn;
  std::vector<std::string> warnings;
  // If the model was read from a checkpoint, what that tells of its run, by subject.
  std::vector<std::pair<std::string, std::string>> checkpoint;
  runtime::KeptWork* kept = nullptr;  // From the earlier calls of its model, if it is a call's.

  // Training then builds one for its data.
  bool lacks_model() const { return graph.leaves.empty(); }

  void Read(const std::string& path);
  void Read(const SharedBytes& bytes);
  // Applies the options of loading. Parameters that name an initializer wait for Initialize.
  void Adapt(const Settings& settings);
  void Initialize(uint64_t seed);
  void AddAdapter(const Settings& settings);  // If they ask for one.
  // Stores a loss beside any others. Labels that are `named` may be those of an earlier one.
  void AddLoss(const std::string& kind, const Settings& settings, bool named);
  void AddOps(const std::vector<CustomOp>& ops);
  void AddPlugin(const std::string& path);
  // All the files count as one set of weights, in which the later of two arrays counts. An adapter
  // among them goes on top.
  void ReadWeights(const Names& sources, const Settings& settings,
                   absl::Span<const ValueId> new_head = {});

  template <typename Work>
  auto OnModel(const Work& work) const {
    return name.empty() ? work() : About(name, work);
  }
  // The same for work whose refusal may be about one of the `sources` instead.
  void OnData(const runtime::Sources& sources, absl::FunctionRef<void()> work) const;
  void ShowWarnings();
};

}  // namespace flatgrad::api
