// A tokenizer.json as it is written. Internal; a bad one is refused (refusal.h), or throws the JSON
// library's exceptions.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "io/data/text/pattern.h"
#include "io/data/text/tokenizer.h"
#include "io/files/json.h"

namespace flatgrad::text {

inline constexpr int64_t kMaxTokenizerBytes = int64_t{1} << 28;
inline constexpr int64_t kMaxTokens = int64_t{1} << 22;
inline constexpr int64_t kMaxTokenBytes = 4096;
inline constexpr int kMaxSteps = 64;  // Of each kind, such as normalizers.

// Many short texts in one block.
class TextList {
 public:
  void Add(absl::string_view text);
  size_t size() const { return ends_.size() - 1; }
  absl::string_view operator[](size_t index) const {
    return {bytes_.data() + ends_[index], ends_[index + 1] - ends_[index]};
  }

 private:
  std::vector<char> bytes_;
  std::vector<uint32_t> ends_ = {0};
};

// The model's two long lists are never built as JSON, which would take most of the time to load.
struct TokenizerFile {
  explicit TokenizerFile(absl::string_view json);

  Json root;  // All the rest.
  TextList spellings;
  std::vector<double> numbers;  // Each spelling's token, or else its score.
  bool has_scores = false;
  TextList merges;  // Two spellings for each.
};

// `usual` if the field is missing or null.
bool SwitchIn(const Json& object, const char* name, bool usual);
std::string TextIn(const Json& object, const char* name, absl::string_view usual = "");
int64_t NumberIn(const Json& object, const char* name, int64_t usual);
Token TokenOf(const Json& number);
// The field "pattern".
Pattern PatternIn(const Json& step);

// Gives `take` the step in root[kind], or those of a "Sequence", which has them in the field
// `list`. It returns false for a type that it does not know, which is refused by name.
void ForEachStep(const Json& root, const char* kind, const char* list,
                 absl::FunctionRef<bool(const std::string& type, const Json& step)> take);

}  // namespace flatgrad::text
