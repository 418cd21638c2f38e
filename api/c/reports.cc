// The debugger's reports and a model's predictions in C.
#include "api/c/handles.h"

namespace {

std::vector<flatgrad_finding> InC(absl::Span<const flatgrad::CheckReport::Finding> findings) {
  std::vector<flatgrad_finding> list;
  for (const flatgrad::CheckReport::Finding& found : findings) {
    list.push_back({found.kind.c_str(), found.node.c_str(), found.op.c_str(),
                    found.input.value_or(-1), found.pattern.c_str(), found.message.c_str(),
                    found.source.c_str(), found.module.c_str(), found.code.c_str()});
  }
  return list;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
struct flatgrad_report {
  explicit flatgrad_report(flatgrad::CheckReport wrapped) : report(std::move(wrapped)) {}

  const flatgrad::CheckReport report;
  const std::vector<flatgrad_finding> faults = InC(report.faults);
  const std::vector<flatgrad_finding> warnings = InC(report.warnings);
};

struct flatgrad_predictions {
  explicit flatgrad_predictions(flatgrad::Predictions wrapped) : predictions(std::move(wrapped)) {
    ids.reserve(predictions.answers.size() * id_columns.size());  // So that none moves.
    for (const flatgrad::Predictions::Answer& answer : predictions.answers) {
      answers.push_back({answer.file.c_str(), answer.label.c_str(), answer.probability,
                         answer.numbers.data(), answer.numbers.size(), ids.data() + ids.size()});
      for (const std::string& id : answer.ids) ids.push_back(id.c_str());
      ids.push_back(nullptr);
    }
  }

  flatgrad::Predictions predictions;
  const flatgrad_results outputs{std::move(predictions.outputs)};
  const std::vector<const char*> warnings = flatgrad::c::ListOf(predictions.warnings);
  const std::vector<const char*> id_columns = flatgrad::c::ListOf(predictions.id_columns);
  const std::vector<const char*> targets = flatgrad::c::ListOf(predictions.targets);
  const std::vector<const char*> classes = flatgrad::c::ListOf(predictions.classes);
  std::vector<const char*> ids;
  std::vector<flatgrad_answer> answers;
};
// NOLINTEND(readability-identifier-naming)

flatgrad_error* flatgrad_check(const flatgrad_model* model, const flatgrad_array* inputs,
                               const flatgrad_option* options, flatgrad_report** report) {
  return Produce(report,
                 [&] { return flatgrad::Check(ModelOf(model), FromC(inputs), FromC(options)); });
}

const flatgrad_finding* flatgrad_report_fault(const flatgrad_report* report, size_t index) {
  return report != nullptr && index < report->faults.size() ? &report->faults[index] : nullptr;
}

const flatgrad_finding* flatgrad_report_warning(const flatgrad_report* report, size_t index) {
  return report != nullptr && index < report->warnings.size() ? &report->warnings[index] : nullptr;
}

const char* flatgrad_report_text(const flatgrad_report* report) {
  return report == nullptr ? "" : report->report.text.c_str();
}

const char* flatgrad_report_json(const flatgrad_report* report) {
  return report == nullptr ? "" : report->report.json.c_str();
}

void flatgrad_report_free(flatgrad_report* report) { delete report; }

flatgrad_error* flatgrad_predict(const flatgrad_model* model, const char* const* paths,
                                 const flatgrad_option* options,
                                 flatgrad_predictions** predictions) {
  return Produce(predictions, [&] {
    return flatgrad::Predict(ModelOf(model), flatgrad::c::StringsOf(paths), FromC(options));
  });
}

flatgrad_error* flatgrad_predict_columns(const flatgrad_model* model,
                                         const flatgrad_column* columns,
                                         const flatgrad_option* options,
                                         flatgrad_predictions** predictions) {
  return Produce(predictions,
                 [&] { return flatgrad::Predict(ModelOf(model), FromC(columns), FromC(options)); });
}

const flatgrad_answer* flatgrad_predictions_answer(const flatgrad_predictions* predictions,
                                                   size_t index) {
  const bool exists = predictions != nullptr && index < predictions->answers.size();
  return exists ? &predictions->answers[index] : nullptr;
}

const flatgrad_results* flatgrad_predictions_outputs(const flatgrad_predictions* predictions) {
  return predictions == nullptr ? nullptr : &predictions->outputs;
}

const char* const* flatgrad_predictions_id_columns(const flatgrad_predictions* predictions) {
  return predictions == nullptr ? nullptr : predictions->id_columns.data();
}

const char* const* flatgrad_predictions_targets(const flatgrad_predictions* predictions) {
  return predictions == nullptr ? nullptr : predictions->targets.data();
}

const char* const* flatgrad_predictions_classes(const flatgrad_predictions* predictions) {
  return predictions == nullptr ? nullptr : predictions->classes.data();
}

const char* const* flatgrad_predictions_warnings(const flatgrad_predictions* predictions) {
  return predictions == nullptr ? nullptr : predictions->warnings.data();
}

void flatgrad_predictions_free(flatgrad_predictions* predictions) { delete predictions; }
