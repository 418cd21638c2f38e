#include "backends/cuda/code/fused_attention.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/attention_masks.h"
#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using absl::SubstituteAndAppend;

constexpr int64_t kOwnRows = 128;
constexpr int kMostDepth = 128;
constexpr int kRowAlignment = 8;  // In elements.
constexpr int kSharedBytes = kOwnRows * 40 * sizeof(float);

}  // namespace

const char* FusedAttention::name() const {
  constexpr const char* kNames[] = {"attention_bfloat16", "attention_bfloat16_bp_queries",
                                    "attention_bfloat16_bp_keys"};
  return kNames[pass];
}

double FusedAttention::Flops(ops::TypeSpan inputs) const {
  return primitives::Attention::FlopsOf(inputs, pass != kForward) / (pass == kForward ? 1 : 2);
}

ops::Types FusedAttention::Infer(ops::TypeSpan inputs) const {
  const TensorType first = {kFloat32, inputs[pass == kKeys ? 1 : 0].shape};
  if (pass == kQueries) return {first};
  return {first, pass == kKeys ? first : primitives::Attention::PerQuery(first, 2)};
}

// With fewer queries, most of a block would have none.
bool CanFuseAttention(const Ids& inputs, const Rewriter& rewriter) {
  constexpr int kLeastArchitecture = 80;
  constexpr int64_t kLeastQueries = 16;
  const TensorType& q = rewriter.builder.TypeOf(inputs[0]);
  const int64_t depth = q.shape.back();
  return rewriter.settings.rounds_to_bfloat16(q.dtype) &&
         rewriter.settings.gpu->architecture() >= kLeastArchitecture &&
         depth == rewriter.builder.TypeOf(inputs[2]).shape.back() && depth % kRowAlignment == 0 &&
         depth <= kMostDepth && q.shape.end()[-2] >= kLeastQueries;
}

Id AsHeadRows(Id x, const Rewriter& rewriter) {
  x = rewriter.Cast(x, kBFloat16);
  const ops::Program::Value& value = rewriter.builder.program().values[x];
  const auto aligns = [](int64_t count) { return count % kRowAlignment == 0; };
  const bool fits = value.strides.back() == 1 && aligns(value.offset) &&
                    std::all_of(value.strides.begin(), value.strides.end() - 1, aligns);
  return fits ? x : rewriter.Aligned(x);
}

void LowerFusedAttention(const FusedAttention& fused, Emission& emission) {
  const bool is_forward = fused.pass == FusedAttention::kForward;
  const Shape& shape = emission.input(0).shape;
  const size_t axes = shape.size() - 2;
  const int64_t own_blocks = DivideRoundingUp(emission.output(0).shape[axes], kOwnRows);
  PieceWriter writer = emission.NewPiece();
  writer.Needs(KernelFile::kAttention);
  writer.Shares(kSharedBytes);

  std::string body =
      Substitute("Index head = block;\nconst Index first_row = $0.Peel(head) * kOwnRows;\n",
                 writer.By(own_blocks));
  body += Coordinates(writer, "head", shape, Iota(static_cast<int64_t>(axes)));
  const MaskText masks(fused.rules, emission, is_forward ? 3 : 6, writer);
  SubstituteAndAppend(
      &body,
      "$0const auto masks = MasksOf([&](Index query, Index key, float x) { return $1; },\n"
      "[&](Index query, Index key) { return $2; }, [&](Index query, Index key) { return $3; });\n",
      masks.declarations, masks.score, masks.hides, masks.fills);
  SubstituteAndAppend(&body,
                      "const FusedAttention<$0, $1, decltype(masks)> attention = {masks, head, "
                      "first_row, $2, $3, int($4), $5, ",
                      PowerOfTwoFor(shape.back(), 32, kMostDepth), fused.rules.causal,
                      writer.Size(shape[axes]), writer.Size(emission.input(1).shape[axes]),
                      writer.Size(shape.back()), writer.Number(fused.rules.scale, kFloat32));
  for (size_t index = 0; index < (is_forward ? 3 : 4); ++index) {
    const Ints& strides = emission.input(index).strides;
    SubstituteAndAppend(&body, "{$0 + $1, $2}, ", emission.Reads(writer, index),
                        Offset(writer, IntSpan(strides).first(axes)), writer.Size(strides[axes]));
  }
  const std::string second =
      fused.pass == FusedAttention::kQueries ? "" : writer.Writes(emission.Output(1), kFloat32);
  if (is_forward) {
    SubstituteAndAppend(&body, "{}, $0};\nattention.Forward<$1>($0, ", second,
                        fused.rules.zero_if_blind);
  } else {
    SubstituteAndAppend(&body, "$0, $1};\nattention.$2", emission.Reads(writer, 4),
                        emission.Reads(writer, 5),
                        second.empty() ? "QueriesBp(" : "KeysBp(" + second + ", ");
  }
  body += emission.Finish(writer, 4) + ");\n";
  constexpr double kFlopsPerNs = 200'000;
  emission.Add(std::move(writer), body, ElementCount(IntSpan(shape).first(axes)) * own_blocks,
               2000 + emission.flops() / kFlopsPerNs);
}

}  // namespace flatgrad::cuda
