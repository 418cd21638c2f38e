// safetensors files.
#include "absl/strings/numbers.h"
#include "io/arrays/array_formats.h"
#include "io/files/raw_tensor.h"
#include "tests/fuzz/changes.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

// Changes the header, or one number in it, and states its new length.
std::string Changed(Changes& changes, const std::string& file) {
  constexpr char kDigits[] = "0123456789";
  const auto length = ScalarAt<uint64_t>(file, 0);
  RequireBytes(file, sizeof length, length, "the header");
  std::string header = file.substr(sizeof length, length);
  const size_t at = header.find_first_of(kDigits, changes.Below(length + 1));
  const size_t count = header.find_first_not_of(kDigits, at) - at;
  int64_t number = 0;
  if (changes.OneIn(2) && count > 0 && absl::SimpleAtoi(header.substr(at, count), &number)) {
    header.replace(at, count, absl::StrCat(changes.Integer(number)));
  } else {
    header = changes.Bytes(header);
  }
  return absl::StrCat(BytesOfScalar(uint64_t{header.size()}), header,
                      file.substr(sizeof length + length));
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return Changes::Apply(data, size, most, seed, Changed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto all = [](absl::string_view) { return true; };
  Attempt([&] { Exercise(OrRefuse(ReadArrays(FileOf(data, size), all))); });
  return 0;
}

}  // namespace flatgrad::testing
