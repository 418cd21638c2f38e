// The functions of libhwy that the command calls. Loading Highway 1.0's own library calibrates a
// timer, which takes a quarter of a short run. With these here, the linker leaves it out.
#include <hwy/highway.h>

#if HWY_MAJOR == 1 && HWY_MINOR == 0 && HWY_ARCH_X86_64 && HWY_COMPILER_GCC_ACTUAL >= 1200
namespace hwy {
namespace {

int64_t disabled = 0;

}  // namespace

int64_t SupportedTargets() {
  int64_t targets = HWY_EMU128 | HWY_SCALAR;
  // Highway compiles its x86 targets with AES and carry-less multiplication too.
  if (__builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul")) {
    if (__builtin_cpu_supports("x86-64-v3")) targets |= HWY_AVX2;
    if (__builtin_cpu_supports("x86-64-v4")) targets |= HWY_AVX3;
  }
  return targets & ~disabled;
}

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

void DisableTargets(int64_t targets) {
  disabled = targets;
  GetChosenTarget().DeInit();
}

}  // namespace hwy
#endif
