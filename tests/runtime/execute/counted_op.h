// An op, "counted", that copies its operand and counts how often it ran.
#pragma once

#include <algorithm>
#include <atomic>

#include "graph/graph.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::testing {

struct CountedCopy {
  std::atomic<int>* runs;

  const char* name() const { return "counted"; }
  Attrs Parameters() const { return {}; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
  void Reference(const ops::Arrays& arrays) const {
    ++*runs;
    std::copy_n(arrays.inputs[0], arrays.input_types[0].bytes(), arrays.outputs[0]);
  }
};

inline Graph WithCountedOp(Graph graph, std::atomic<int>& runs) {
  const auto registry = std::make_shared<ops::OpRegistry>(&ops::BuiltinOps());
  registry->Add({.name = "counted",
                 .inputs = {"x"},
                 .expand = ops::Expansion([&runs](const ops::Call& call) {
                   return ops::Emit(CountedCopy{&runs}, call.inputs());
                 }),
                 .bp = [](const ops::Backward& b) { return ops::Exprs{b.upstream()}; }});
  graph.custom_ops = registry;
  return graph;
}

}  // namespace flatgrad::testing
