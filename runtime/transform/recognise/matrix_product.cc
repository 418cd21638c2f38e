#include "runtime/transform/recognise/matrix_product.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace flatgrad::runtime {
namespace {

// The letters of both operands and of the result, if all or none of them start with an ellipsis.
std::vector<std::string> SubscriptsOf(const Node& einsum) {
  const std::string equation = TypedAttr(einsum, "equation", "").AsString();
  std::vector<std::string> parts =
      absl::StrSplit(absl::StrReplaceAll(equation, {{" ", ""}, {"->", ","}}), ',');
  if (parts.size() != 3 || einsum.inputs.size() != 2) return {};
  const auto has_ellipsis = [](const std::string& part) { return part.starts_with("..."); };
  const bool strips = std::ranges::all_of(parts, has_ellipsis);
  for (std::string& part : parts) {
    if (strips) part.erase(0, 3);
    if (part.size() < 2 || !std::ranges::all_of(part, absl::ascii_isalpha)) return {};
  }
  return parts;
}

// The first of the letters that is not among the `others`.
char FirstOutside(const std::string& letters, const std::string& others) {
  const size_t index = letters.find_first_not_of(others);
  return index == std::string::npos ? '?' : letters[index];
}

}  // namespace

bool MatrixProduct::Reordering::IsValid() const {
  return std::ranges::is_permutation(from, to) &&
         std::ranges::all_of(to, [&](char letter) { return std::ranges::count(to, letter) == 1; });
}

ops::Expr MatrixProduct::Reordering::Arrange(ops::Expr x) const {
  const int64_t first = x.rank() - std::ssize(from);
  if (first < 0) return {};
  Ints order = Iota(first);
  for (const char letter : to) order.push_back(first + static_cast<int64_t>(from.find(letter)));
  return Transpose(x, order);
}

bool MatrixProduct::Take(Match& match, ValueId value, bool using_left,
                         absl::FunctionRef<bool()> accept) {
  result = value;
  const auto as_matmul = [&] {
    const Node* node = match.Take(value, {"matmul"}, 2);
    if (node == nullptr || node->inputs.size() != 2) return false;
    const bool transposes = node->attrs == Attrs{{"transpose_b", true}};
    left = node->inputs[0];
    right = node->inputs[1];
    left_axes_ = result_axes_ = {};
    right_axes_ = {transposes ? "ji" : "ij", "ij"};
    return (transposes || node->attrs == Attrs()) && accept();
  };
  const auto as_einsum = [&](int side) {
    const Node* node = match.Take(value, {"einsum"}, 2);
    const std::vector<std::string> letters =
        node != nullptr ? SubscriptsOf(*node) : std::vector<std::string>();
    if (letters.empty()) return false;
    const std::string& a = letters[side];
    const std::string& b = letters[1 - side];
    const std::string& y = letters[2];
    const char row = FirstOutside(a, b);
    const char depth = FirstOutside(a, y);
    const char column = FirstOutside(b, a);
    const std::string& fixed = using_left ? a : y;
    const std::string heads = fixed.substr(0, fixed.size() - 2);
    left = node->inputs[side];
    right = node->inputs[1 - side];
    left_axes_ = {a, heads + row + depth};
    right_axes_ = {b, heads + depth + column};
    result_axes_ = {heads + row + column, y};
    return left_axes_.IsValid() && right_axes_.IsValid() && result_axes_.IsValid() &&
           fixed == (using_left ? left_axes_.to : result_axes_.from) && accept();
  };
  return match.Try(as_matmul) || match.Try([&] { return as_einsum(0); }) ||
         match.Try([&] { return as_einsum(1); });
}

bool MatrixProduct::TakeMaking(Match& match, ValueId value) {
  return Take(match, value, /*using_left=*/false, [] { return true; });
}

bool MatrixProduct::TakeUsing(Match& match, ValueId value,
                              absl::FunctionRef<bool(ValueId)> take_left) {
  return Take(match, value, /*using_left=*/true, [&] { return take_left(left); });
}

}  // namespace flatgrad::runtime
