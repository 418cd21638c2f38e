// A tokenizer.json, and files of text.
#include "absl/strings/match.h"
#include "io/data/passages/passages.h"
#include "io/files/input_file.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/seeds.h"

namespace flatgrad::testing {
namespace {

constexpr const char* kFilesOfText[] = {
    "text,label\n\"a, b\",yes\nthe cat,no\n", "the cat\r\n\r\na\tb\n",
    R"([{"prompt": "a", "completion": "b", "score": NaN}, "the cat"])",
    R"({"messages": [{"role": "user", "content": [{"text": "a"}]}, {"from": "gpt", "value": "b"}]})",
    R"({"prompt": [{"role": "system", "content": "a"}], "response": "b"}
       {"text": "c"})"};

// For a language model, or else for an encoder.
void MakePassages(const runtime::TextRecords& records, bool is_language_model) {
  static const text::Tokenizer kTokenizer(
      ReadFile("tests/io/fixtures/tokenizers/llama.tokenizer").view);
  const TextInput model = {.next_token = is_language_model ? "logits" : "",
                           .chat_format = {"{role}:{content}</s>"}};
  const DataOptions options;
  runtime::Warnings warnings;
  const runtime::TextColumns columns = runtime::FindTextColumns(records, model, options, warnings);
  runtime::PassageMaker(kTokenizer, model, options.text, /*longest=*/24)
      .Make(records, columns, warnings);
  runtime::FindLabelColumns(records, columns, {}, options);
}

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

// A tokenizer's own seeds are the tests' files.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (const char* file : kFilesOfText) KeepSeed("text", file);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using runtime::Source;
  const InputFile file = FileOf(data, size);
  if (absl::StrContains(file.Read().view, "\"vocab\"")) {
    Attempt([&] { UseTokenizer(file.Read().view); });
    return 0;
  }
  for (const Source::Form form : {Source::kCells, Source::kLines, Source::kJson}) {
    for (const bool is_language_model : {false, true}) {
      Attempt([&] {
        MakePassages(
            runtime::ReadRecords({.bytes = file, .form = form}, {}, !is_language_model, {"text"}),
            is_language_model);
      });
    }
  }
  return 0;
}

}  // namespace flatgrad::testing
