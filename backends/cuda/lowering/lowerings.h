// How a GPU runs each primitive that it has a kernel for.
//
// lowering/some_name.cc serves ops/primitives/some_name.h. It defines `void
// AddSomeNameLowerings(Lowerings&)`, which the build finds by the file's name.
#pragma once

#include <unordered_map>

#include "backends/cuda/code/emission.h"
#include "backends/cuda/code/rewriter.h"
#include "ops/primitives/any_primitive.h"

namespace flatgrad::cuda {

template <typename P>
struct Lowering {
  bool (*takes)(const P&, DType first_operand) = nullptr;  // Without this, all.
  // Adds the primitive to a program, or the GPU's own in its place. Without this, its operands are
  // made dense and it is added as it is.
  Ids (*rewrite)(const P&, Ids inputs, const Rewriter&) = nullptr;
  void (*lower)(const P&, Emission&) = nullptr;  // Unless it is always rewritten.
};

class Lowerings {
 public:
  struct Rule {
    std::function<bool(const ops::Primitive&, DType)> takes;
    std::function<Ids(const ops::Primitive&, Ids, const Rewriter&)> rewrite;
    std::function<void(const ops::Primitive&, Emission&)> lower;
  };

  template <typename P>
  void Add(const Lowering<P>& lowering) {
    rules_[typeid(P)] = {ops::ForAnyPrimitive(lowering.takes),
                         ops::ForAnyPrimitive(lowering.rewrite),
                         ops::ForAnyPrimitive(lowering.lower)};
  }

  const Rule* Find(const ops::Primitive& primitive, DType first_operand) const {
    const auto found = rules_.find(primitive.kind());
    if (found == rules_.end()) return nullptr;
    return !found->second.takes || found->second.takes(primitive, first_operand) ? &found->second
                                                                                 : nullptr;
  }

 private:
  std::unordered_map<std::type_index, Rule> rules_;
};

template <typename P>
bool TakesWideFloats(const P& /*primitive*/, DType dtype) {
  return dtype == kFloat32 || dtype == kFloat64;
}

}  // namespace flatgrad::cuda
