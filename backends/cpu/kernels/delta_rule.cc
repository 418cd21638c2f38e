#include "backends/cpu/kernels/delta_rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/delta_rule.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// The primitives' own loops are inlined here, and so compiled for each target.
HWY_FLATTEN void RunHead(const DeltaHeads& heads, const ops::Buffers& buffers, int64_t head,
                         float* scratch) {
  if (heads.backward) {
    primitives::DeltaRuleBp{{heads.corrects}}.RunHead(buffers, heads.sizes, head, scratch);
  } else {
    primitives::DeltaRule{{heads.corrects}}.RunHead(buffers, heads.sizes, head, scratch);
  }
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(RunHead);

void RunDeltaRule(const DeltaHeads& heads, const ops::Buffers& buffers, const Workers& workers) {
  workers.For(heads.sizes.heads, [&](int64_t head, std::byte* scratch) {
    HWY_DYNAMIC_DISPATCH(RunHead)(heads, buffers, head, reinterpret_cast<float*>(scratch));
  });
}

}  // namespace flatgrad::kernels
#endif
