#include "backends/cuda/kernels/texts.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "backends/cuda/driver/image_cache.h"

namespace flatgrad::cuda {
namespace {

Definition Defined(std::string text) { return {Fingerprint(text), std::move(text)}; }

// The build writes these from the files of the same names.
#include "backends/cuda/kernels/texts.inc"

}  // namespace

const std::shared_ptr<const Definition>& TextOf(KernelFile file) {
  const auto shared = [](const char* text) {
    return std::make_shared<const Definition>(Defined(text));
  };
  static const auto& texts =
      *new std::array{shared(kTilesText),   shared(kWindowsText),    shared(kRowsText),
                      shared(kIndexedText), shared(kRecurrenceText), shared(kAttentionText)};
  return texts[static_cast<int>(file)];
}

const Definition& Preamble(bool wide) {
  const auto with_index = [](const char* type) {
    return Defined(absl::StrCat("using Index = ", type,
                                ";\n#define FLATGRAD_FORMULA __device__ __forceinline__\n",
                                kElementFormulasText, kPreludeText));
  };
  static const auto& preambles = *new std::array{with_index("int"), with_index("long long")};
  return preambles[wide ? 1 : 0];
}

}  // namespace flatgrad::cuda
