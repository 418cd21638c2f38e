// Opens the data that a model is trained or evaluated on.
#include "api/cpp/asking.h"
#include "api/cpp/boundary.h"
#include "api/cpp/jobs.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/text_classifier.h"

namespace flatgrad::api {
namespace {

MemoryColumn ColumnOf(const DataFrame::Column& given) {
  MemoryColumn column{.name = given.name};
  if (given.texts) column.texts = *given.texts;
  if (!given.values) return column;
  const Tensor values = Borrowed(*given.values, "column", given.name);
  Require(values.rank() == 1 && !(given.texts && IsFloat(values.dtype())), "column ",
          Quoted(given.name), " is ", ToString(values.type()), ", but must be a vector",
          given.texts ? " of integers." : ".");
  const bool is_wide = IsFloat(values.dtype()) || (values.dtype() == kUInt64 && !given.texts);
  column.values = values.Cast(is_wide ? kFloat64 : kInt64);
  return column;
}

}  // namespace

runtime::Sources SourcesOf(const DataFrame& frame) {
  runtime::Source source{.path = "the data frame"};
  Require(!frame.columns().empty(), source.path, " has no columns.");
  for (const DataFrame::Column& column : frame.columns())
    source.columns.push_back(ColumnOf(column));
  return {.tables = {std::move(source)}};
}

runtime::Sources FindSupplied(Job& job, const Supply& supply, const std::string& new_labels) {
  return supply.frame != nullptr ? SourcesOf(*supply.frame)
                                 : FindInputs(job, supply.paths, new_labels);
}

std::vector<ValueId> LossesOnArrays(Job& job, const Settings& settings, const NamedTensors& arrays,
                                    const runtime::Evaluator& evaluator) {
  Require(!job.lacks_model(), "with no model, the data must be a table.");
  Graph& graph = job.graph;
  const RequestOptions& asked = settings.request;
  runtime::RecheckLanguageModel(graph, evaluator);
  const bool has_loss = !asked.losses.empty() || !graph.losses.empty();
  const std::string attach =
      asked.attach.empty() && !has_loss ? runtime::UsualLoss(graph, asked.labels) : asked.attach;
  if (!attach.empty()) {
    const ValueId output = runtime::ChooseOneOutput(graph, asked.head, evaluator);
    runtime::AttachLoss(graph, {attach, output, asked.labels, /*adds=*/false, asked.loss}, arrays,
                        evaluator);
  }
  if (attach.empty()) asked.loss.RequireUnused();
  return runtime::ChooseLosses(graph, asked.losses);
}

runtime::TrainingData OpenLabelled(Job& job, const Settings& settings, runtime::Use use,
                                   const runtime::DataContext& context) {
  Graph& graph = job.graph;
  const RequestOptions& asked = settings.request;
  const Supply& supply = settings.job.data;
  const runtime::PerceptronShape& shape = settings.job.perceptron;
  Require(job.lacks_model() || (!shape.layers && !shape.width),
          "--layers and --width shape a new perceptron, but a model is given.");
  Require(supply.batches == nullptr, "only training takes whole batches.");
  if (supply.arrays != nullptr) {
    const NamedTensors arrays = Borrowed(*supply.arrays, "input");
    const std::vector<ValueId> losses = LossesOnArrays(job, settings, arrays, context.evaluator);
    return {runtime::Dataset(graph, losses, arrays, &job.warnings, context.evaluator), losses};
  }
  RequireDataFiles();
  runtime::RecheckLanguageModel(graph, context.evaluator);
  const runtime::LossRequest loss{asked.losses, asked.attach,    asked.head,
                                  asked.labels, settings.Seed(), asked.loss};
  if (!job.lacks_model()) runtime::DeclareSampleWeights(graph, asked.loss);
  const bool may_attach = graph.losses.empty() || !asked.attach.empty();
  const runtime::Sources sources = FindSupplied(job, supply, may_attach ? asked.labels : "");
  std::optional<runtime::TrainingData> opened;
  job.OnData(sources, [&] {
    opened = use != runtime::Use::kTraining ? OpenEvaluationData(graph, sources, loss, context)
             : job.lacks_model() ? OpenPerceptronData(graph, sources, loss, shape, context)
                                 : OpenTrainingData(graph, sources, loss, context);
  });
  return *std::move(opened);
}

}  // namespace flatgrad::api
