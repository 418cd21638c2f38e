#include "tests/support/sample.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/random.h"
#include "base/refusal.h"
#include "ops/primitives/interpret.h"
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

// Feeds the tensor transposed and back to front, and lets views in the graph undo that.
std::string StridedInput(const std::string& name, const Tensor& tensor, GraphBuilder& builder,
                         NamedTensors& fed) {
  Shape shape = tensor.shape();
  Ints strides = DenseStrides(shape);
  std::ranges::reverse(shape);
  std::ranges::reverse(strides);
  const int64_t last = (shape[0] - 1) * strides[0];
  strides[0] = -strides[0];
  fed[name] = ops::GatherStrided(tensor, shape, strides, last);
  const Attrs backwards = {{"start", shape[0] - 1}, {"count", shape[0]}, {"step", -1}};
  return builder.Apply("transpose",
                       {builder.Apply("narrow", {builder.Input(name)}, "", backwards)});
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

Case MakeCase(const ops::Op& op, absl::string_view op_name, const Sample& sample, Feed feed) {
  GraphBuilder builder;
  NamedTensors fed;
  std::vector<std::string> inputs;
  for (const Tensor& tensor : sample.inputs) {
    const std::string name = absl::StrCat("x", inputs.size());
    if (!tensor) {
      inputs.emplace_back();
    } else if (feed == Feed::kMostlyConstant && !inputs.empty()) {
      inputs.push_back(builder.Constant(name, tensor));
    } else if (feed == Feed::kStrided && tensor.size() > 1) {
      inputs.push_back(StridedInput(name, tensor, builder, fed));
    } else {
      fed[name] = tensor;
      inputs.push_back(builder.Input(name));
    }
  }
  const auto required = std::ranges::count(op.outputs, false, &ops::Port::optional);
  const int64_t count = sample.output_count > 0
                            ? sample.output_count
                            : std::max<int64_t>({required, std::ssize(sample.results), 1});
  std::vector<std::string> outputs;
  for (int index = 0; index < count; ++index)
    builder.Output(outputs.emplace_back(absl::StrCat("y", index)));
  builder.AddNode(op_name, std::vector<absl::string_view>(inputs.begin(), inputs.end()),
                  std::vector<absl::string_view>(outputs.begin(), outputs.end()), sample.attrs);
  return {Built(std::move(builder)), fed};
}

bool IsFloatTensor(const Tensor& tensor) { return tensor && IsFloat(tensor.dtype()); }

bool Differentiable(const ops::Op& op, const Sample& sample, const std::vector<Tensor>& results) {
  if (op.no_gradient || std::ranges::none_of(results, IsFloatTensor)) return false;
  for (size_t index = 0; index < sample.inputs.size(); ++index) {
    const ops::Port& port = op.inputs[std::min(index, op.inputs.size() - 1)];
    if (IsFloatTensor(sample.inputs[index]) && port.role != ops::Port::kCondition) return true;
  }
  return false;
}

}  // namespace flatgrad::testing
