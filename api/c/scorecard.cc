// Evaluation in C.
#include <cmath>

#include "api/c/handles.h"

namespace {

// What a flatgrad_scorecard points into.
struct OwnedScorecard : flatgrad_scorecard {
  explicit OwnedScorecard(flatgrad::Scorecard wrapped)
      : flatgrad_scorecard{}, card(std::move(wrapped)) {
    for (const std::vector<int64_t>& row : card.confusion) {
      matrix.insert(matrix.end(), row.begin(), row.end());
    }
    for (const flatgrad::Scorecard::Errors& each : card.errors) {
      error_list.push_back({each.target.c_str(), each.mae, each.rmse, each.max_error, each.r2});
    }
    samples = card.samples;
    loss = card.loss;
    accuracy = card.accuracy.value_or(NAN);
    perplexity = card.perplexity.value_or(NAN);
    class_count = card.classes.size();
    classes = class_list.data();
    confusion = matrix.empty() ? nullptr : matrix.data();
    text = card.text.c_str();
    json = card.json.c_str();
    warnings = warning_list.data();
  }

  const flatgrad::Scorecard card;
  const std::vector<const char*> class_list = flatgrad::c::ListOf(card.classes);
  const std::vector<const char*> warning_list = flatgrad::c::ListOf(card.warnings);
  std::vector<int64_t> matrix;
  std::vector<flatgrad_errors> error_list;
};

}  // namespace

flatgrad_error* flatgrad_evaluate(const flatgrad_model* model, const flatgrad_array* data,
                                  const flatgrad_option* options, flatgrad_scorecard** scorecard) {
  return Give(scorecard, [&] {
    return new OwnedScorecard(
        OrRefuse(flatgrad::Evaluate(ModelOf(model), FromC(data), FromC(options))));
  });
}

const flatgrad_errors* flatgrad_scorecard_errors(const flatgrad_scorecard* scorecard,
                                                 size_t index) {
  const auto* owned = static_cast<const OwnedScorecard*>(scorecard);
  return owned != nullptr && index < owned->error_list.size() ? &owned->error_list[index] : nullptr;
}

void flatgrad_scorecard_free(flatgrad_scorecard* scorecard) {
  delete static_cast<OwnedScorecard*>(scorecard);
}
