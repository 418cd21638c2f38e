#include "tests/ops/sample.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/random.h"
#include "base/refusal.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

double ParseNumber(absl::string_view text) {
  double value = 0;
  Require(absl::SimpleAtod(text, &value), "a sample holds the non-number ", Quoted(text));
  return value;
}

std::vector<double> ParseNumbers(absl::string_view text) {
  std::vector<double> values;
  for (const auto item : absl::StrSplit(text, ',', absl::SkipEmpty()))
    values.push_back(ParseNumber(item));
  return values;
}

absl::string_view Inside(absl::string_view text) { return text.substr(1, text.size() - 2); }

Attr ParseAttr(absl::string_view text) {
  if (text == "true" || text == "false") return text == "true";
  if (text.front() == '"') return std::string(Inside(text));
  if (text.front() != '[') {
    int64_t whole = 0;
    return absl::SimpleAtoi(text, &whole) ? Attr(whole) : Attr(ParseNumber(text));
  }
  if (!absl::StartsWith(text, "[\"")) return ParseNumbers(Inside(text));
  std::vector<std::string> strings;
  for (const auto item : absl::StrSplit(Inside(text), ',')) strings.emplace_back(Inside(item));
  return strings;
}

std::optional<Tensor> ParseTensor(absl::string_view word, DType dtype, uint64_t key) {
  if (word == "_") return Tensor();
  const size_t open = word.find('[');
  const size_t close = word.find(']');
  Require(open < close && close < word.size(), "a sample holds the unknown word ", Quoted(word));
  const std::vector<double> sizes = ParseNumbers(word.substr(open + 1, close - open - 1));
  const TensorType type{open > 0 ? DTypeNamed(word.substr(0, open)).value() : dtype,
                        Shape(sizes.begin(), sizes.end())};
  absl::string_view rest = word.substr(close + 1);
  if (absl::StartsWith(rest, "{")) {
    const std::vector<double> values = ParseNumbers(Inside(rest));
    Tensor tensor = Tensor::FromDoubles(type, values);
    if (open == 0 && !IsFloat(dtype) && tensor.ToDoubles() != values) return std::nullopt;
    return tensor;
  }
  double low = -2;
  double high = 2;
  if (absl::ConsumePrefix(&rest, "~")) {
    const std::pair<absl::string_view, absl::string_view> range = absl::StrSplit(rest, "..");
    low = ParseNumber(range.first);
    high = ParseNumber(range.second);
  }
  if (!IsFloat(type.dtype)) {
    low =
        std::max(low, type.dtype == kBool ? 0 : Tensor::Scalar(type.dtype, -HUGE_VAL).DoubleAt(0));
    high = std::min(high, Tensor::Scalar(type.dtype, HUGE_VAL).DoubleAt(0));
    if (std::ceil(low) > high) return std::nullopt;
  }
  return RandomTensor(type, key, low, high);
}

}  // namespace

std::optional<Sample> ParseSample(absl::string_view text, DType dtype) {
  Sample sample;
  std::vector<Tensor>* list = &sample.inputs;
  uint64_t key = RandomKey(0, text);
  for (absl::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    if (word == "->" || word == "<-") {
      list = word == "->" ? &sample.results : &sample.gradients;
      if (list == &sample.gradients && !IsFloat(dtype)) break;
    } else if (word == "kink") {
      sample.kink = true;
    } else if (absl::ConsumePrefix(&word, "outputs:")) {
      sample.output_count = static_cast<int>(ParseNumber(word));
    } else if (const size_t equals = word.find('='); equals != absl::string_view::npos) {
      sample.attrs.Set(word.substr(0, equals), ParseAttr(word.substr(equals + 1)));
    } else if (std::optional<Tensor> tensor = ParseTensor(word, dtype, ++key)) {
      list->push_back(*std::move(tensor));
    } else {
      return std::nullopt;
    }
  }
  return sample;
}

}  // namespace flatgrad::testing
