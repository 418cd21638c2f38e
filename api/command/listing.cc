#include "api/command/listing.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "graph/origin.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::api {
namespace {

constexpr int64_t kMostElementsShown = 500;
constexpr size_t kLineWidth = 100;

std::string ListValues(const Graph& graph, absl::Span<const ValueId> values) {
  return absl::StrJoin(values, ", ", [&](std::string* out, ValueId value) {
    out->append(value == kNoValue ? "_" : Printable(graph.NameOf(value)));
  });
}

std::string ElementText(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() == kBool) return tensor.IntAt(index) != 0 ? "true" : "false";
  if (tensor.dtype() == kUInt64) return absl::StrCat(tensor.data<uint64_t>()[index]);
  if (IsInteger(tensor.dtype())) return absl::StrCat(tensor.IntAt(index));
  const double number = tensor.DoubleAt(index);
  if (std::isnan(number)) return "nan";  // Its sign means nothing, and differs between machines.
  return absl::StrFormat("%.*g", tensor.dtype() == kFloat64 ? 10 : 6, number);
}

// How many entries of each axis to show: all if they are few, else 3 from each end, and fewer on
// the outer axes while that is still too many.
Ints ShownCounts(const Shape& shape) {
  Ints shown = shape;
  for (const int64_t most : {6, 2, 1}) {
    for (int64_t& count : shown) {
      if (most == 6 ? ElementCount(shape) > kMostElementsShown
                    : ElementCount(shown) > kMostElementsShown) {
        count = std::min(count, most);
      }
    }
  }
  return shown;
}

class ElementLister {
 public:
  explicit ElementLister(const Tensor& tensor)
      : tensor_(tensor), shown_(ShownCounts(tensor.shape())) {}

  std::string List() {
    Append(0, 0);  // Finds the widest element.
    text_.clear();
    line_start_ = 0;
    Append(0, 0);
    return text_;
  }

 private:
  // The recursion is no deeper than the rank.
  void Append(int axis, int64_t index) {
    if (axis == tensor_.rank()) {
      const std::string element = ElementText(tensor_, index);
      width_ = std::max(width_, element.size());
      if (tensor_.rank() > 1) text_.append(width_ - element.size(), ' ');
      text_ += element;
      return;
    }
    const int64_t size = tensor_.shape()[axis];
    const int64_t head = (shown_[axis] + 1) / 2;
    text_ += '[';
    for (int64_t position = 0; position < size; ++position) {
      if (position > 0) Separate(axis);
      if (position == head && shown_[axis] < size) {
        text_ += "...";
        position += size - shown_[axis] - 1;
      } else {
        Append(axis + 1, index * size + position);
      }
    }
    text_ += ']';
  }

  void Separate(int axis) {
    text_ += ',';
    if (axis + 1 == tensor_.rank() && text_.size() - line_start_ + width_ + 4 < kLineWidth) {
      text_ += ' ';
      return;
    }
    text_ += '\n';
    line_start_ = text_.size();
    text_.append(axis + 1, ' ');
  }

  const Tensor& tensor_;
  const Ints shown_;
  std::string text_;
  size_t width_ = 0;
  size_t line_start_ = 0;
};

}  // namespace

std::string ListGraph(const Graph& graph) {
  constexpr const char* kKinds[] = {"input", "parameter", "constant"};
  std::string text;
  for (const Leaf& leaf : graph.leaves) {
    absl::StrAppend(&text, Printable(graph.NameOf(leaf.value)), " = ",
                    kKinds[static_cast<int>(leaf.kind)], " ", runtime::DeclaredType(leaf));
    if (leaf.data && leaf.data.rank() <= 1 && leaf.data.size() <= 6) {
      absl::StrAppend(&text, " ", ListElements(leaf.data));
    }
    text += '\n';
  }
  for (const Node& node : graph.nodes) {
    absl::StrAppend(&text, ListValues(graph, node.outputs), " = ", Printable(node.op), "(",
                    ListValues(graph, node.inputs), ")", node.attrs.empty() ? "" : " ",
                    node.attrs.ToString(), node.origin ? "  #" + InWords(*node.origin) : "", "\n");
  }
  return absl::StrCat(text, "return ", ListValues(graph, graph.outputs), "\n");
}

std::string ListElements(const Tensor& tensor) {
  return tensor.size() == 0 ? "[]" : ElementLister(tensor).List();
}

std::string Printable(absl::string_view name) {
  std::string quoted = Quoted(name);
  const bool plain = quoted.size() == name.size() + 2 && !name.empty() &&
                     name.find_first_of(" ,") == absl::string_view::npos;
  return plain ? std::string(name) : quoted;
}

std::string WithCommas(int64_t count) {
  std::string digits = absl::StrCat(count);
  for (int64_t end = std::ssize(digits) - 3; end > 0; end -= 3) digits.insert(end, ",");
  return digits;
}

}  // namespace flatgrad::api
