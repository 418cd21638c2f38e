#include "api/python/tables.h"

#include "api/python/calls.h"

#include "absl/container/flat_hash_map.h"

namespace flatgrad::python {
namespace {

nb::list ListOf(absl::Span<const std::string> texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(FromText(text));
  return list;
}

// Does a call whose result holds its warnings. Those of a call that fails wait in the model.
template <typename Work>
auto ResultOf(const Model& model, const Work& work) {
  auto outcome = Working(work);
  Warn(outcome.ok() ? outcome->warnings : model.TakeWarnings());
  return ValueOrRaise(std::move(outcome));
}

// A few arrays and lists are far quicker to make than an object for each of a million answers.
nb::tuple ColumnsOf(const Predictions& found) {
  absl::flat_hash_map<absl::string_view, int64_t> places;
  for (const std::string& name : found.classes) places.emplace(name, places.size());
  std::vector<int64_t> labels;
  std::vector<double> probabilities;
  std::vector<double> numbers;
  nb::list files;
  for (const Predictions::Answer& answer : found.answers) {
    const auto place = places.find(answer.label);
    labels.push_back(place == places.end() ? -1 : place->second);
    probabilities.push_back(answer.probability);
    numbers.insert(numbers.end(), answer.numbers.begin(), answer.numbers.end());
    if (!answer.file.empty()) files.append(FromPath(answer.file));
  }
  nb::list ids;
  for (size_t column = 0; column < found.id_columns.size(); ++column) {
    nb::list cells;
    for (const auto& answer : found.answers) cells.append(FromText(answer.ids[column]));
    ids.append(cells);
  }
  const int64_t rows = std::ssize(found.answers);
  const int64_t width = std::ssize(numbers) / std::max<int64_t>(rows, 1);
  return nb::make_tuple(files, ids, FromArray({std::move(labels), {rows}}),
                        FromArray({std::move(probabilities), {rows}}),
                        FromArray({std::move(numbers), {rows, width}}));
}

}  // namespace

void DefineDataFrame(nb::module_& module) {
  nb::class_<DataFrame>(module, "DataFrame")
      .def(nb::init<>())
      .def("add_numbers",
           [](DataFrame& self, nb::handle name, nb::handle numbers) {
             self.AddNumbers(ToText(name), ToArray(numbers, ToText(name)));
           })
      .def("add_codes",
           [](DataFrame& self, nb::handle name, nb::handle codes, const nb::list& texts) {
             self.AddCodes(ToText(name), ToArray(codes, ToText(name)), ToTexts(texts));
           });
}

nb::tuple PredictRows(const Model& model, nb::handle data, const nb::dict& options) {
  const Options settings = ToOptions(options);
  const auto* frame = nb::isinstance<DataFrame>(data) ? nb::cast<const DataFrame*>(data) : nullptr;
  std::vector<std::string> paths;
  if (frame == nullptr) paths = ToTexts(nb::cast<nb::list>(data));
  Predictions found = ResultOf(model, [&] {
    return frame != nullptr ? Predict(model, *frame, settings) : Predict(model, paths, settings);
  });
  return nb::make_tuple(FromArrays(std::move(found.outputs)), ListOf(found.id_columns),
                        ListOf(found.targets), ListOf(found.classes), ColumnsOf(found));
}

nb::tuple ExplainSamples(const Model& model, nb::handle data, const nb::dict& options) {
  const Options settings = ToOptions(options);
  const auto* frame = nb::isinstance<DataFrame>(data) ? nb::cast<const DataFrame*>(data) : nullptr;
  const bool has_paths = nb::isinstance<nb::list>(data);
  const Strings paths = has_paths ? ToTexts(nb::cast<nb::list>(data)) : Strings();
  const Arrays arrays = frame != nullptr || has_paths ? Arrays() : ToArrays(data);
  Explanation found = ResultOf(model, [&] {
    return frame != nullptr ? Explain(model, *frame, settings)
           : has_paths      ? ExplainFiles(model, paths, settings)
                            : Explain(model, arrays, settings);
  });
  size_t width = 0;
  for (const Explanation::Sample& sample : found.samples)
    width = std::max(width, sample.weights.size());
  std::vector<double> weights;
  nb::list samples;
  for (Explanation::Sample& sample : found.samples) {
    samples.append(nb::make_tuple(FromPath(sample.file), ListOf(sample.ids), sample.target_class,
                                  FromText(sample.label), sample.score, sample.baseline_score,
                                  sample.steps, ListOf(sample.tokens)));
    sample.weights.resize(width);
    weights.insert(weights.end(), sample.weights.begin(), sample.weights.end());
  }
  const Sizes shape = {std::ssize(found.samples), static_cast<int64_t>(width)};
  return nb::make_tuple(FromText(found.method), FromArrays(std::move(found.maps)), samples,
                        ListOf(found.columns), ListOf(found.id_columns),
                        FromArray({std::move(weights), shape}), FromText(found.text));
}

nb::tuple EvaluateModel(const Model& model, nb::handle data, const nb::dict& options) {
  const Arrays arrays = ToArrays(data);
  const Options settings = ToOptions(options);
  const Scorecard card = ResultOf(model, [&] { return Evaluate(model, arrays, settings); });
  return nb::make_tuple(FromText(card.text), FromText(card.json));
}

}  // namespace flatgrad::python
