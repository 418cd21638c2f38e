// The last step of a detector. Its results are padded to a fixed count, so each is a loop of that
// many steps, and no shape depends on the data.
#include <cmath>

#include "flatbuffers/flexbuffers.h"
#include "io/files/raw_tensor.h"
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {
namespace {

Value Pick(Value x, Value index, int64_t axis = 0) {
  return Apply("gather", {x, index}, {{"axis", axis}});
}
Value Smaller(Value x, Value y) { return Apply("minimum", {x, y}); }
Value Larger(Value x, Value y) { return Apply("maximum", {x, y}); }
Value AtLeast(Value x, Value y) { return Apply("greater_equal", {x, y}); }
Value Hidden(Value is_hidden, Value scores) {
  return Where(is_hidden, Like(scores, -HUGE_VAL), scores);
}

// For each step. Those that found nothing have zeros.
struct Picks {
  Value is_found;
  Value group;
  Value box;
  Value score;

  Value Count() const { return Apply("reduce_sum", {Cast(is_found, kInt32)}); }
  Value OrZero(Value x) const { return Where(AlignTo(is_found, x, {0}), x, Like(x, 0)); }
};

// Takes the best of the scores [groups, boxes] `count` times, and at most `each` times from one
// group. `lower` then gets that group's scores, and each box's intersection over union with the one
// that was taken. A score of -inf is never taken.
Picks Suppress(Operation& node, Value boxes, Value scores, Value count, Value each,
               absl::FunctionRef<Value(Value scores, Value overlaps)> lower) {
  const Values sides =
      node.ApplyAll("unstack", {Apply("stop_gradient", {boxes})}, {{"axis", 1}}, 4);
  const Values low = {Smaller(sides[0], sides[2]), Smaller(sides[1], sides[3])};
  const Values high = {Larger(sides[0], sides[2]), Larger(sides[1], sides[3])};
  const Value areas = (high[0] - low[0]) * (high[1] - low[1]);
  const Value width = SizeAt(scores, 1);
  const Value places = Arange(width);
  const Value groups = ExpandDims(Arange(SizeAt(scores, 0)), 1);
  const auto step = [&](const Values& carried, const Values& /*counter*/) {
    const Value all = Reshape(carried[0], {-1});
    const Value best = Apply("argmax", {all});
    const Value group = best / width;
    const Value box = best - group * width;
    const auto shared = [&](int axis) {
      return Apply("relu", {Smaller(high[axis], Pick(high[axis], box)) -
                            Larger(low[axis], Pick(low[axis], box))});
    };
    const Value both = shared(0) * shared(1);
    const Value overlaps = Where(both == 0, both, both / (areas + Pick(areas, box) - both));
    const Value row =
        Hidden(Apply("equals", {places, box}), lower(Pick(carried[0], group), overlaps));
    const Value is_own = Apply("equals", {groups, group});
    const Value taken = carried[1] + CastLike(is_own, groups);
    return Values{Hidden(AtLeast(taken, each), Where(is_own, row, carried[0])), taken, group, box,
                  Pick(all, best)};
  };
  const Values last = Scan(node, {scores, Apply("zeros_like", {groups})}, {Arange(count)}, step);
  Picks picks = {Apply("greater", {last[4], Like(scores, -HUGE_VAL)})};
  return {picks.is_found, picks.OrZero(last[2]), picks.OrZero(last[3]), picks.OrZero(last[4])};
}

// With a sixth operand, a box that overlaps less than the threshold only loses some of its score.
Values SuppressedBoxes(Operation& node) {
  const auto scalar = [&](size_t input) { return Reshape(node[input], {}); };
  const auto over_threshold = [&](Value scores) {
    return Hidden(AtLeast(scalar(4), scores), scores);
  };
  const Picks picks = Suppress(
      node, node[0], ExpandDims(over_threshold(node[1]), 0), scalar(2), scalar(2),
      [&](Value scores, Value overlaps) {
        if (node.Has(5)) {
          const Value rate = Where(scalar(5) == 0, scalar(5), Like(scores, -0.5) / scalar(5));
          scores = over_threshold(Where(scores == -HUGE_VAL, scores,
                                        scores * Apply("exp", {rate * overlaps * overlaps})));
        }
        return Hidden(AtLeast(overlaps, scalar(3)), scores);
      });
  if (!node.Has(5)) return {node.AsResult(picks.box), picks.Count()};
  return {node.AsResult(picks.box), picks.score, picks.Count()};
}

// Its operands are the boxes' codes [1, anchors, 4 or more], their scores [1, anchors, classes and
// perhaps a background first], and the anchors [anchors, 4] as centres and sizes.
class Detector {
 public:
  explicit Detector(Operation& node) : node_(node) {
    const std::vector<uint8_t>& bytes = node.source.custom_options;
    std::vector<uint8_t> seen;
    if (!flexbuffers::VerifyBuffer(bytes.data(), bytes.size(), &seen))
      RefuseDamaged("its options are damaged");
    options_ = flexbuffers::GetRoot(bytes).AsMap();
  }

  Values Detect() const {
    const Value boxes = Boxes();
    const int64_t classes = options_["num_classes"].AsInt32();
    const int64_t count = options_["max_detections"].AsInt32();
    const int64_t per_box = options_["max_classes_per_detection"].AsInt32();
    Require(classes > 0 && count > 0 && per_box > 0,
            "its counts of classes and detections must be positive");
    const Value scores = Apply("slice", {Squeeze(node_[1], 0)},
                               {{"starts", -classes}, {"ends", INT_MAX}, {"axes", 1}});
    const bool by_class = options_["use_regular_nms"].AsBool();
    const flexbuffers::Reference each = options_["detections_per_class"];
    const Value rivals = by_class ? Transpose(scores, {1, 0})
                                  : ExpandDims(Apply("reduce_max", {scores}, {{"axes", 1}}), 0);
    const Picks picks = Suppress(
        node_, boxes, Hidden(rivals < Number("nms_score_threshold"), rivals),
        node_.IntConstant(count),
        node_.IntConstant(!by_class       ? count
                          : each.IsNull() ? 100
                                          : each.AsInt32()),
        [&](Value row, Value overlaps) {
          return Hidden(Apply("greater", {overlaps, Like(overlaps, Number("nms_iou_threshold"))}),
                        row);
        });
    Values results = {Pick(boxes, picks.box), picks.group, picks.score};
    if (!by_class) {  // A box is listed once for each of its best classes.
      const Values best = node_.ApplyAll("top_k", {Pick(scores, picks.box)}, {{"k", per_box}}, 2);
      results = {Apply("tile", {results[0]}, {{"repeats", Ints{1, per_box}}}), best[1], best[0]};
    }
    results = {Reshape(picks.OrZero(results[0]), {-1, 4}), Reshape(picks.OrZero(results[1]), {-1}),
               Reshape(picks.OrZero(results[2]), {-1}), picks.Count()};
    for (Value& result : results) result = ExpandDims(Cast(result, kFloat32), 0);
    return results;
  }

 private:
  double Number(const char* name) const { return options_[name].AsFloat(); }

  // [anchors, 4]: top, left, bottom and right.
  Value Boxes() const {
    const auto pair = [](Value x, int start) {
      return Apply("narrow", {x}, {{"axis", 1}, {"start", start}, {"count", 2}});
    };
    const auto scales = [&](const char* y, const char* x) {
      return node_.Constant(Tensor::FromDoubles({kFloat32, {2}}, {Number(y), Number(x)}));
    };
    const Value codes = Squeeze(node_[0], 0);
    const Value anchors = Apply("stop_gradient", {node_[2]});
    const Value centres =
        pair(codes, 0) / scales("y_scale", "x_scale") * pair(anchors, 2) + pair(anchors, 0);
    const Value halves =
        Apply("exp", {pair(codes, 2) / scales("h_scale", "w_scale")}) * pair(anchors, 2) * 0.5;
    return Concat({centres - halves, centres + halves}, 1);
  }

  Operation& node_;
  flexbuffers::Map options_ = flexbuffers::Map::EmptyMap();
};

constexpr Rule<Operation> kRules[] = {
    {"NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", SuppressedBoxes},
    {"CUSTOM/TFLite_Detection_PostProcess",
     +[](Operation& node) { return Detector(node).Detect(); }},
};

}  // namespace

Rules BoxRules() { return kRules; }

}  // namespace flatgrad::importers::tflite
