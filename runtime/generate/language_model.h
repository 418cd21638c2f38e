// A language model, ready to read texts. It never changes but for the plans that it keeps, and any
// number of threads may use it at once. Internal; bad input is refused (refusal.h).
#pragma once

#include <memory>
#include <vector>

#include "graph/text_input.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/decoding/decoding.h"

namespace flatgrad::runtime {

class LanguageModel {
 public:
  // What one of a session's inputs takes.
  struct Port {
    enum Kind : uint8_t {
      kTokens,
      kMask,
      kPositions,
      kSegments,
      kLastPosition,
      kSharpness,
      kCache,
      kOwnValue
    };
    Kind kind;
    DType dtype;
    int cache = 0;
  };

  // Its outputs are the best token, the probabilities, the logits, and then the caches.
  struct Pass {
    static constexpr int kFirstCache = 3;
    std::unique_ptr<Session> session;
    std::vector<Port> ports;
  };

  LanguageModel(const Graph& graph, const Backend& backend);

  const TextInput& text() const { return *text_; }
  const Backend& backend() const { return backend_; }
  Caching caching() const { return caching_; }
  IntSpan turning_points() const { return turning_points_; }
  // How many tokens the model must be given at once, or 0 for any number.
  int64_t fixed_count() const { return fixed_count_; }
  int64_t longest() const { return longest_; }  // Of a text that it can read.

  const Pass& PassFor(bool has_past) const { return has_past ? passes_.back() : passes_.front(); }

 private:
  Pass MakePass(Graph graph, bool has_past);

  std::shared_ptr<const TextInput> text_;
  const Backend& backend_;
  Caching caching_ = Caching::kNone;
  Ints turning_points_;
  int64_t fixed_count_ = 0;
  int64_t longest_ = 0;
  std::vector<Pass> passes_;
};

}  // namespace flatgrad::runtime
