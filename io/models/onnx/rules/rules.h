// Which of our ops each ONNX op becomes.
#pragma once

#include "io/models/kit/rules.h"
#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

using OnnxRule = Rule<OnnxNode>;
using RuleTable = absl::Span<const OnnxRule>;

// Each is in the file of its name.
RuleTable BlockRules();
RuleTable ControlFlowRules();
RuleTable HybridRules();
RuleTable MlRules();
RuleTable NormRules();
RuleTable OptimisedRules();
RuleTable QuantizedRules();
RuleTable RetiredRules();
RuleTable SequenceRules();
RuleTable TrainingRules();
RuleTable TransformerRules();
RuleTable TreeRules();

// Those and the standard's other ops, by domain. The standard's own is "".
const Rulebook<OnnxRule>& OnnxRules();

// What every node of a domain that has rules needs before its adapter. An opset after the newest
// that the tables follow is Unsupported, since any op may mean something else in it.
void Prepare(absl::string_view domain, OnnxNode& node);

// An input that may be left out.
inline Value Maybe(const OnnxNode& node, size_t input) {
  return node.Has(input) ? node[input] : node.draft.Named("");
}

inline Value PlusOptional(Value x, const OnnxNode& node, size_t input) {
  return node.Has(input) ? x + node[input] : x;
}

// x as [the rest, size].
inline Value AsRows(Value x, Value size) {
  return Apply("reshape", {x, Apply("stack", {Like(size, -1), size})});
}

// For an x of any rank. Either place may count from the end.
Value MoveAxis(Value x, int64_t from, int64_t to);

// An RMS norm of each run of x that is as long as the scale.
Value NormalisedRuns(Value x, Value scale, Attr epsilon);

// For ops that both the standard and kMicrosoftDomain have.
void AdaptGridSample(OnnxNode& node);
void AdaptLinearAttention(OnnxNode& node);
void AdaptTransposes(OnnxNode& node);

// A norm is computed in float32 at the least, and as accurately whichever type this names.
inline void TakeStashType(OnnxNode& node) { node.Take("stash_type"); }

// For the quantised forms of two ops of TransformerRules, once the node has their inputs. The first
// is Attention after its product. `decode` gives the floats for elements of the input that it
// names.
Values AttendToProjection(OnnxNode& node, Value projected);
Values EmbedAndNormalise(OnnxNode& node, absl::FunctionRef<Value(size_t, Value)> decode);

// The labels of a classifier of kMlDomain, whose first output is the label. Strings give way to
// their positions, and leave that output unsupported, so that the scores can still be had.
Ints TakeClassLabels(OnnxNode& node, absl::string_view onnx_op, absl::string_view ints_attr);

}  // namespace flatgrad::importers::onnx_format
