// From options to a request for values or derivatives, with its inputs. The command and the calls
// all come this way. Internal; a bad request is refused (refusal.h).
#pragma once

#include "api/cpp/job.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/modes/modes.h"

namespace flatgrad::api {

enum class Feeding : uint8_t {
  kOnce,      // The arrays are converted to suit the graph, and come with the request.
  kEachCall,  // They are only an example, and each call brings its own.
  kNever,     // There are none, since the graph is only saved.
};

// Where a call has the array for one of a request's inputs.
struct InputSource {
  Supply CallOptions::*supply;
  std::string name;
};

struct FedRequest {
  runtime::Request request;
  NamedTensors inputs;
  std::map<ValueId, InputSource> added;  // The inputs for upstreams and tangents that it lacks.
  ValueId key = kNoValue;                // The variable from which training mode draws.
};

// The steps of a request, on the job's graph.
class Asking {
 public:
  // Finds any files of inputs. It keeps both references.
  Asking(Job& job, const Settings& settings, Feeding feeding = Feeding::kOnce);

  const runtime::Sources& sources() const { return sources_; }

  // `call` is kRun or a derivative. The graph moves into the request, and is `savable` if its
  // nodes stay as they were written.
  FedRequest Request(Taker call, bool savable = false);

  // The losses, or the output to attach one to. If none is named, the outputs come first if it
  // `prefers_outputs`.
  std::vector<ValueId> ChooseEnds(bool prefers_outputs) const;
  // Refuses unknown ops and attributes among the nodes that `values` need.
  void CheckOps(absl::Span<const ValueId> values) const;
  // The inputs that `ends` and `more` need. An attached loss then takes the place of `ends`.
  NamedTensors Feed(std::vector<ValueId>& ends, absl::Span<const ValueId> more = {});
  // The arrays that go with some values, each of which is a `noun`.
  NamedTensors ArraysFor(const Supply& supply, absl::Span<const ValueId> values, const char* noun);

 private:
  runtime::Request Derive(Taker call, bool savable, absl::Span<const ValueId> ends,
                          absl::Span<const ValueId> wrt, const NamedTensors& directions,
                          FedRequest& fed);
  // For the calls whose results are many gradients.
  runtime::Request DeriveMany(Taker call, absl::Span<const ValueId> ends,
                              absl::Span<const ValueId> wrt, const NamedTensors& inputs,
                              const std::optional<runtime::RandomKeys>& keys);
  runtime::DerivativeOptions OptionsOfDerivatives(bool savable) const;
  std::string NewLabels() const { return asked_.attach.empty() ? "" : asked_.labels; }

  Job& job_;
  Graph& graph_;
  const Settings& settings_;
  const RequestOptions& asked_;
  const Feeding feeding_;
  const runtime::SessionEvaluator evaluator_;
  runtime::Sources sources_;
};

// The files that `paths` name for the graph's inputs, which join those that the job reads.
runtime::Sources FindInputs(Job& job, const Names& paths, const std::string& new_labels = "");

}  // namespace flatgrad::api
