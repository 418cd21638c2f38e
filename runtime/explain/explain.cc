#include "runtime/explain/explain.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/numbers.h"
#include "base/joined.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "ops/primitives/strides.h"
#include "runtime/transform/batches/lone_sample.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::explaining {
namespace {

// Items run together until all their values add up to this, of which a plan holds about a third.
constexpr int64_t kRunBytes = int64_t{512} << 20;
constexpr int64_t kMostItems = 1024;

Shape RowOf(const Tensor& stack) { return {stack.shape().begin() + 1, stack.shape().end()}; }

class Explainer {
 public:
  Explainer(const Graph& model, const runtime::Dataset& data, const Question& question,
            const runtime::Evaluator& evaluator)
      : model_(model),
        graph_(ForLoneSamples(model, data, question.output, evaluator)),
        data_(data),
        question_(question),
        options_(question.options),
        evaluator_(evaluator),
        anatomy_(AnatomyOf()) {}

  Explained Run(std::vector<std::string>& warnings) && {
    Decide();
    const std::shared_ptr<const Probe> probe =
        Probe::Of(graph_, design_, BatchOf({0}), question_.memory_limit, evaluator_);
    warnings.insert(warnings.end(), probe->warnings().begin(), probe->warnings().end());
    result_.outcomes.resize(data_.size());
    const bool integrates = design_.gives == Probe::Gives::kTerms;
    for (int64_t first = 0; first < data_.size();) {
      const Ints samples = SamplesFrom(first);
      std::vector<Item> items;
      for (const int64_t sample : samples) items.push_back({sample - first, 1, target_});
      const Batch batch = BatchOf(samples);
      const Probed probed = probe->Run(batch, items);
      const absl::Span<Outcome> outcomes =
          absl::MakeSpan(result_.outcomes).subspan(first, items.size());
      for (int64_t at = 0; at < batch.size(); ++at) {
        outcomes[at] = {probed.targets.IntAt(at), probed.scores.DoubleAt(at), NAN};
        Require(std::isfinite(outcomes[at].score), "the score of sample ", first + at + 1,
                " is not finite. `flatgrad check` finds where that starts.");
      }
      Keep(batch, first,
           integrates
               ? Integrate(*probe, batch, probed, WidthFor(samples), Epsilon(), options_, outcomes)
               : probed.weights);
      first += batch.size();
    }
    WarnOfGaps(warnings);
    return std::move(result_);
  }

 private:
  static Graph ForLoneSamples(const Graph& model, const runtime::Dataset& data, ValueId output,
                              const runtime::Evaluator& evaluator) {
    Graph graph = runtime::ForSamplesOf(model, data);
    runtime::SwitchOffTrainingModes(graph);
    if (data.is_one_batch()) return graph;
    const int64_t fixed =
        runtime::FixedBatchOf(graph, runtime::NeededInputs(graph, {output}), data.first_sample());
    runtime::FitToLoneSamples(graph, {output}, data.Spread(fixed > 1 ? fixed + 1 : 1), evaluator);
    return graph;
  }

  // Data that has no axis of samples is one sample.
  NamedTensors ArraysOf(IntSpan samples) const {
    NamedTensors arrays = data_.Take(samples);
    if (data_.is_one_batch()) arrays.insert(data_.whole().begin(), data_.whole().end());
    for (auto& [name, array] : arrays) array = InDeclaredDType(name, array);
    return arrays;
  }

  Tensor InDeclaredDType(const std::string& name, const Tensor& array) const {
    return runtime::Convert(
        array, graph_.FindLeaf(graph_.Find(name))->dtype.value_or(array.dtype()), Quoted(name));
  }

  Anatomy AnatomyOf() const {
    const NamedTensors lone = ArraysOf({0});
    std::vector<ValueId> inputs;
    for (const Leaf* leaf : runtime::NeededInputs(graph_, {question_.output})) {
      const auto found = lone.find(graph_.NameOf(leaf->value));
      if (found != lone.end() && found->second.rank() > 0) inputs.push_back(leaf->value);
    }
    return {graph_, question_.output, inputs, lone, evaluator_};
  }

  void Decide() {
    result_.method = options_.method;
    if (result_.method.empty()) {
      const bool suits_map =
          question_.is_of_pictures && question_.baselines.empty() && anatomy_.IsConvolutional();
      result_.method = suits_map || !options_.layer.empty() ? ExplainOptions::kGradCam
                                                            : ExplainOptions::kIntegrated;
    }
    using enum Probe::Gives;
    design_.gives = result_.method == ExplainOptions::kGradCam    ? kMap
                    : result_.method == ExplainOptions::kSaliency ? kSlopes
                                                                  : kTerms;
    Require(design_.gives == kMap || options_.layer.empty(), "--layer is for Grad-CAM.");
    Require(design_.gives == kTerms || question_.baselines.empty(),
            "--baseline is for integrated gradients.");
    design_.scoring = ScoringOf();
    target_ = TargetOf();
    if (design_.gives == kMap) {
      design_.layer = anatomy_.LayerNamed(options_.layer);
      result_.layer = graph_.NameOf(design_.layer.value);
      return;
    }
    design_.subjects = anatomy_.Subjects(question_.wrt);
    std::vector<std::string> names;
    for (const Anatomy::Subject& subject : design_.subjects)
      names.push_back(graph_.NameOf(subject.input));
    for (const auto& [name, array] : question_.baselines) {
      Require(std::ranges::count(names, name) > 0, "a baseline is given for ", Quoted(name),
              ", but only ", QuotedList(names), " can have one.");
    }
  }

  Scoring ScoringOf() const {
    const std::string& name = graph_.NameOf(question_.output);
    const auto& [dtype, shape] = anatomy_.TypeOf(question_.output);
    Require(IsFloat(dtype) && ElementCount(shape) > 0, Quoted(name), " is ",
            ToString(anatomy_.TypeOf(question_.output)),
            ", which holds no score. Name floats with --output.");
    Scoring scoring{question_.output};
    const auto rank = static_cast<int>(shape.size());
    const auto& text = graph_.signature().preparation.text;
    const auto stated = MeaningOf(graph_, question_.output).class_axis;
    if (text && text->next_token == name && rank == 3) {
      scoring.class_axis = 2;
      if (shape[1] > 1) scoring.position_axis = 1;
    } else if (stated && stated->value >= -rank && stated->value < rank) {
      scoring.class_axis = (stated->value + rank) % rank;
    } else if (rank > 3 && WithoutOnes(shape).size() > 1) {  // A score for each pixel.
      scoring.class_axis = 1;
    } else {
      for (int axis = 0; axis < rank; ++axis) {
        if (shape[axis] > 1) scoring.class_axis = axis;
      }
    }
    if (ElementCount(shape) == 1) {
      scoring.class_axis.reset();
      if (question_.are_classes) scoring.both = question_.are_probabilities ? 1 : 0;
    }
    return scoring;
  }

  int64_t TargetOf() const {
    const std::string& asked = options_.target_class;
    const std::vector<std::string>& names = question_.classes;
    if (asked.empty()) return names.empty() || question_.are_classes ? -1 : 0;
    const Scoring& scoring = design_.scoring;
    const int64_t count = scoring.class_axis
                              ? anatomy_.TypeOf(scoring.output).shape[*scoring.class_axis]
                          : scoring.both ? 2
                                         : 1;
    int64_t place = std::ranges::find(names, asked) - names.begin();
    const bool is_known = place < std::ssize(names) || absl::SimpleAtoi(asked, &place);
    Require(is_known && place >= 0 && place < count, "--class is ", Quoted(asked), ", but must be ",
            names.empty() ? "" : absl::StrCat("one of ", QuotedList(names), ", or "),
            "a number from 0 to ", count - 1, ".", DidYouMean(asked, names));
    return place;
  }

  double Epsilon() const {
    const DType dtype = anatomy_.TypeOf(question_.output).dtype;
    return dtype == kFloat16 ? 0x1p-10 : dtype == kBFloat16 ? 0x1p-7 : 0x1p-23;
  }

  // Of one of these samples, when they are padded to one length.
  double SampleBytes(IntSpan samples) const {
    int64_t bytes = std::ssize(samples);
    for (const auto& [name, array] : data_.samples()) bytes += array->TypeOf(samples).bytes();
    return static_cast<double>(bytes) / static_cast<double>(samples.size());
  }

  // How many items may run at once, if they are of these samples.
  int64_t WidthFor(IntSpan samples) const {
    const int64_t limit = question_.memory_limit;
    const auto room = static_cast<double>(limit > 0 ? std::min(kRunBytes, limit) : kRunBytes);
    const double bytes = static_cast<double>(bytes_) * SampleBytes(samples) / SampleBytes({0});
    return static_cast<int64_t>(
        std::bit_floor(static_cast<uint64_t>(std::clamp<double>(room / bytes, 1, kMostItems))));
  }

  // The next samples that run together. The steps of one large sample fill a run by themselves.
  Ints SamplesFrom(int64_t first) const {
    const bool integrates = design_.gives == Probe::Gives::kTerms;
    const int64_t width = WidthFor({first});
    Ints samples =
        Iota(std::min(integrates && width < kMostItems ? 1 : width, data_.size() - first));
    for (int64_t& sample : samples) sample += first;
    while (WidthFor(samples) < std::ssize(samples)) samples.resize(samples.size() / 2);
    return samples;
  }

  Batch BatchOf(IntSpan samples) const {
    Batch batch;
    for (const auto& [name, array] : ArraysOf(samples)) {
      if (array.rank() == 0) {
        batch.shared[name] = array;
        continue;
      }
      Shape shape = array.shape();
      shape.insert(shape.begin() + (data_.is_one_batch() ? 0 : 1), 1);
      batch.inputs[name] = array.Reshaped(shape);
    }
    for (const auto& [name, array] : question_.baselines)
      batch.baselines[name] = BaselineOf(name, array, samples, batch.inputs.at(name));
    const auto& text = graph_.signature().preparation.text;
    if (!text || !batch.inputs.contains(text->tokens)) return batch;
    const Tensor& tokens = batch.inputs.at(text->tokens);
    if (question_.is_special) {
      Tensor& unmoved = batch.unmoved[text->tokens] = Tensor::Zeros({kBool, tokens.shape()});
      for (int64_t at = 0; at < tokens.size(); ++at)
        unmoved.Set(at, question_.is_special(tokens.IntAt(at)) ? 1 : 0);
    }
    const auto mask = batch.inputs.find(text->mask);
    const int64_t length = tokens.size() / batch.size();
    Ints last(batch.size(), length - 1);
    if (mask != batch.inputs.end() && mask->second.shape() == tokens.shape()) {
      for (int64_t at = 0; at < tokens.size(); ++at) {
        if (mask->second.DoubleAt(at) != 0) last[at / length] = at % length;
      }
    }
    batch.last_positions = Tensor::FromInts({kInt64, {batch.size()}}, last);
    return batch;
  }

  // In the type of the input's `stack`.
  Tensor BaselineOf(const std::string& name, Tensor array, IntSpan samples,
                    const Tensor& stack) const {
    const std::string what = "the baseline of " + Quoted(name);
    const Shape lone = RowOf(stack);
    array = array.rank() == std::ssize(lone)
                ? runtime::SamplesFirst(model_, {{name, array}}).at(name)
                : array;
    if (data_.size() > 1 && array.rank() == std::ssize(lone) && array.shape()[0] == data_.size()) {
      array = runtime::SamplesOf(array)->Take(samples);
      if (RowOf(array) == Shape(lone.begin() + 1, lone.end()))
        return runtime::Convert(array, stack.dtype(), what).Reshaped(stack.shape());
    }
    Require(BroadcastShapes(array.shape(), lone) == lone, what, " is ",
            ToString(question_.baselines.at(name).type()), ", but must fit one sample, ",
            ToString(lone), ", or have a row for each.");
    return Strided(
        runtime::Convert(array, stack.dtype(), what), stack.shape(),
        ops::BroadcastStrides(array.shape(), DenseStrides(array.shape()), stack.shape()));
  }

  // Copies the weights of a batch's samples into the maps. A short text's row ends in zeros.
  void Keep(const Batch& batch, int64_t first, const Tensor& weights) {
    const int64_t stride = ElementCount(RowOf(weights));
    const float* from = weights.data<float>();
    const auto keep = [&](const std::string& name, const Shape& all, int64_t size) {
      Tensor& map = result_.maps[name];
      if (!map) map = Tensor::Zeros({kFloat32, all});
      const int64_t room = map.size() / data_.size();
      Require(size <= room, Quoted(name),
              " has another shape for each sample, so the maps do not make one array.");
      for (int64_t at = 0; at < batch.size(); ++at)
        std::copy_n(from + at * stride, size, map.mutable_data<float>() + (first + at) * room);
      from += size;
    };
    if (design_.gives == Probe::Gives::kMap)
      keep(result_.layer, Joined(Shape{data_.size()}, RowOf(weights)), stride);
    for (const Anatomy::Subject& subject : design_.subjects) {
      const std::string& name = graph_.NameOf(subject.input);
      const Tensor& stack = batch.inputs.at(name);
      keep(name, data_.is_one_batch() ? stack.shape() : data_.samples().at(name)->type().shape,
           stack.size() / batch.size());
    }
  }

  void WarnOfGaps(std::vector<std::string>& warnings) const {
    const auto& outcomes = result_.outcomes;
    const auto first = std::ranges::find(outcomes, false, &Outcome::adds_up);
    if (first == outcomes.end()) return;
    warnings.push_back(absl::StrCat(
        "the integrated gradients of ",
        Counted(std::ranges::count(outcomes, false, &Outcome::adds_up), "sample"),
        " do not add up to the change in the score. The first is sample ",
        first - outcomes.begin() + 1, ", after ", first->steps,
        " steps. The score may jump on the way, as in a model that rounds or compares."));
  }

  const Graph& model_;
  const Graph graph_;
  const runtime::Dataset& data_;
  const Question& question_;
  const ExplainOptions& options_;
  const runtime::Evaluator& evaluator_;
  const Anatomy anatomy_;
  const int64_t bytes_ = anatomy_.bytes();
  Probe::Design design_;
  int64_t target_ = -1;
  Explained result_;
};

}  // namespace

Explained Explain(const Graph& model, const runtime::Dataset& data, const Question& question,
                  const runtime::Evaluator& evaluator, std::vector<std::string>& warnings) {
  return Explainer(model, data, question, evaluator).Run(warnings);
}

}  // namespace flatgrad::explaining
