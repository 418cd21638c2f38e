// Explanations in C.
#include "api/c/handles.h"
#include "base/joined.h"

using flatgrad::c::ListOf;

// NOLINTNEXTLINE(readability-identifier-naming)
struct flatgrad_explanation {
  explicit flatgrad_explanation(flatgrad::Explanation wrapped) : found(std::move(wrapped)) {
    std::vector<const char*> columns = ListOf(found.columns);
    columns.pop_back();
    for (const flatgrad::Explanation::Sample& sample : found.samples) {
      const char* const* ids = lists.emplace_back(ListOf(sample.ids)).data();
      const char* const* parts =
          lists.emplace_back(flatgrad::Joined(columns, ListOf(sample.tokens))).data();
      samples.push_back({sample.file.c_str(), ids, sample.target_class, sample.label.c_str(),
                         sample.score, sample.baseline_score, sample.steps, sample.weights.size(),
                         parts, sample.weights.data()});
    }
  }

  flatgrad::Explanation found;
  const flatgrad_results maps{std::move(found.maps)};
  const std::vector<const char*> warnings = ListOf(found.warnings);
  std::vector<std::vector<const char*>> lists;
  std::vector<flatgrad_explained> samples;
};

flatgrad_error* flatgrad_explain(const flatgrad_model* model, const flatgrad_array* inputs,
                                 const flatgrad_option* options,
                                 flatgrad_explanation** explanation) {
  return Produce(explanation,
                 [&] { return flatgrad::Explain(ModelOf(model), FromC(inputs), FromC(options)); });
}

flatgrad_error* flatgrad_explain_files(const flatgrad_model* model, const char* const* paths,
                                       const flatgrad_option* options,
                                       flatgrad_explanation** explanation) {
  return Produce(explanation, [&] {
    return flatgrad::ExplainFiles(ModelOf(model), flatgrad::c::StringsOf(paths), FromC(options));
  });
}

flatgrad_error* flatgrad_explain_columns(const flatgrad_model* model,
                                         const flatgrad_column* columns,
                                         const flatgrad_option* options,
                                         flatgrad_explanation** explanation) {
  return Produce(explanation,
                 [&] { return flatgrad::Explain(ModelOf(model), FromC(columns), FromC(options)); });
}

const flatgrad_explained* flatgrad_explanation_sample(const flatgrad_explanation* explanation,
                                                      size_t index) {
  const bool exists = explanation != nullptr && index < explanation->samples.size();
  return exists ? &explanation->samples[index] : nullptr;
}

const flatgrad_results* flatgrad_explanation_maps(const flatgrad_explanation* explanation) {
  return explanation == nullptr ? nullptr : &explanation->maps;
}

const char* flatgrad_explanation_method(const flatgrad_explanation* explanation) {
  return explanation == nullptr ? "" : explanation->found.method.c_str();
}

const char* flatgrad_explanation_text(const flatgrad_explanation* explanation) {
  return explanation == nullptr ? "" : explanation->found.text.c_str();
}

const char* const* flatgrad_explanation_warnings(const flatgrad_explanation* explanation) {
  return explanation == nullptr ? nullptr : explanation->warnings.data();
}

void flatgrad_explanation_free(flatgrad_explanation* explanation) { delete explanation; }
