// A tokenizer.json, and files of text.
#include "io/data/passages/records.h"
#include "io/data/text/tokenizer.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

void UseTokenizer(absl::string_view json) {
  const text::Tokenizer tokenizer(json);
  text::Encoder encoder(tokenizer);
  const text::Tokens first = encoder.Encode(" Ab é\u0301 東<s>1\r\n", text::Specials::kRecognised);
  std::vector<size_t> starts;
  const text::Tokens second =
      encoder.Encode({{"<s>a", text::Specials::kRecognised}, {"b <s>"}, {""}}, &starts);
  FLATGRAD_CHECK(starts.size() == 3 && starts[2] <= second.size());
  tokenizer.Decode(tokenizer.Frame(first, second, tokenizer.longest()).tokens);
  tokenizer.Encode(json.substr(0, 200), text::Specials::kPlainText);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using runtime::Source;
  const InputFile file = FileOf(data, size);
  Attempt([&] { UseTokenizer(file.Read().view); });
  for (const Source::Form form : {Source::kCells, Source::kLines, Source::kJson}) {
    Attempt(
        [&] { runtime::ReadRecords({.bytes = file, .form = form}, {}, size % 2 == 0, {"text"}); });
  }
  return 0;
}

}  // namespace flatgrad::testing
