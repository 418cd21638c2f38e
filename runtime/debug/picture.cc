#include "runtime/debug/picture.h"

#include <algorithm>

#include "base/joined.h"
#include "runtime/debug/checks.h"

namespace flatgrad::debug {
namespace {

Picture::Array ArrayOf(const Trace& trace, ValueId id) {
  const Value& value = trace.values[id];
  Picture::Array array{trace.NameOf(id), value.tensor.type(), value.summary};
  if (value.gradient != kNoValue) array.gradient = trace.values[value.gradient].summary;
  return array;
}

class Drawing {
 public:
  Drawing(const Trace& trace, const SiteVerdicts& verdicts)
      : trace_(trace), verdicts_(verdicts), box_of_site_(trace.sites.size(), -1) {}

  Picture Run() && {
    for (const ValueId id : trace_.problem->graph->LeavesOf(LeafKind::kInput)) {
      const ValueId value = trace_.outermost[id];
      if (value == kNoValue) continue;
      box_of_input_[value] = static_cast<int>(picture_.boxes.size());
      picture_.boxes.push_back({.name = trace_.NameOf(value),
                                .op = "input",
                                .runs = 1,
                                .results = {ArrayOf(trace_, value)}});
      AddGradient(picture_.boxes.back(), value);
    }
    const std::vector<int> depths = Depths(trace_);
    for (int index = 0; index < trace_.forward_steps; ++index)
      Add(trace_.steps[index], depths[index]);
    for (Picture::Box& box : picture_.boxes) {
      SortDistinct(box.sources);
    }
    return std::move(picture_);
  }

 private:
  double AddGradient(Picture::Box& box, ValueId value) const {
    if (value == kNoValue || trace_.values[value].gradient == kNoValue) return 0;
    const double norm = trace_.values[trace_.values[value].gradient].summary.norm;
    box.gradient = std::max(box.gradient.value_or(0), norm);
    return norm;
  }

  // The box that a value comes from, or -1. A scanned row comes from where its whole does.
  int SourceOf(ValueId value) const {
    while (IsRows(trace_.values[value].producer)) {
      value = trace_.steps[trace_.values[value].producer].inputs[0];
    }
    const int producer = trace_.values[value].producer;
    if (producer >= 0) return box_of_site_[trace_.steps[producer].site];
    const auto input = box_of_input_.find(value);
    return input == box_of_input_.end() ? -1 : input->second;
  }

  bool IsRows(int step) const {
    return step >= 0 && trace_.steps[step].role == Step::kGlue &&
           trace_.steps[step].use.node->op == "unstack";
  }

  Picture::Box NewBox(const Step& step) const {
    const Node& node = trace_.NodeOf(step);
    Picture::Box box{step.site, trace_.PathOf(step.site), node.op, node.attrs.ToString()};
    box.origin = trace_.OriginOf(step.site);
    for (size_t input = 0; input < step.inputs.size() && step.role == Step::kNode; ++input) {
      if (step.inputs[input] == kNoValue) continue;
      box.operands.push_back(ArrayOf(trace_, step.inputs[input]));
      if (input < verdicts_[step.site].size())
        box.operands.back().verdict = verdicts_[step.site][input];
    }
    return box;
  }

  void Add(const Step& step, int depth) {
    if (IsRows(static_cast<int>(&step - trace_.steps.data()))) return;
    int& index = box_of_site_[step.site];
    if (index < 0) {
      index = static_cast<int>(picture_.boxes.size());
      picture_.boxes.push_back(NewBox(step));
    }
    Picture::Box& box = picture_.boxes[index];
    const bool is_glue = step.role == Step::kGlue;
    const bool lists_results = is_glue ? step.use.node->op == "identity" : box.runs == 0;
    box.runs = is_glue ? 1 : box.runs + 1;
    for (const ValueId input : step.inputs) {
      const int source = input == kNoValue ? -1 : SourceOf(input);
      if (source >= 0 && source < index) box.sources.push_back(source);
    }
    if (depth >= std::ssize(picture_.levels)) picture_.levels.resize(depth + 1);
    for (const ValueId output : step.outputs) {
      if (output != kNoValue && lists_results) box.results.push_back(ArrayOf(trace_, output));
      const double norm = AddGradient(box, output);
      if (norm > picture_.levels[depth].gradient) picture_.levels[depth] = {norm, index};
    }
  }

  const Trace& trace_;
  const SiteVerdicts& verdicts_;
  Picture picture_;
  std::vector<int> box_of_site_;
  absl::flat_hash_map<ValueId, int> box_of_input_;
};

}  // namespace

std::shared_ptr<const Picture> Draw(const Trace& trace, const SiteVerdicts& verdicts) {
  return std::make_shared<Picture>(Drawing(trace, verdicts).Run());
}

}  // namespace flatgrad::debug
