// What a call of a model asks, and the session that answers it. Internal; a bad question is refused
// (refusal.h).
#pragma once

#include "api/cpp/asking.h"
#include "api/cpp/model_state.h"

namespace flatgrad::api {

// All of a call that decides its session.
struct Question {
  Taker call = kRun;
  RequestOptions request;
  Names upstreams;
  Names tangents;
  Names into;
  std::vector<ValueId> fed_weights;
  std::map<std::string, Sizes> shapes;  // Of the inputs, if the session is made to suit them.

  bool operator==(const Question&) const = default;
};

struct PreparedCall {
  Question question;
  std::unique_ptr<runtime::Session> session;
  std::vector<InputSource> sources;  // For each of the session's inputs.
  std::vector<Tensor> stored;        // Likewise, for when it is not fed, on the session's device.
  Names results;                     // For each of its outputs.
  std::vector<std::string> warnings;
  Arrays inputs;           // Only if it is fed once.
  ValueId key = kNoValue;  // See FedRequest.
};

std::shared_ptr<const PreparedCall> Prepare(const ModelState& model, const Question& question,
                                            const Options& options, const CallOptions& given,
                                            Feeding feeding);

}  // namespace flatgrad::api
