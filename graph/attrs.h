// The named settings of a node.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "graph/shape.h"

namespace flatgrad {

enum class AttrType : uint8_t { kBool, kInt, kFloat, kString, kInts, kFloats, kStrings };

class Attr {
 public:
  using Variant = std::variant<bool, int64_t, double, std::string, Ints, std::vector<double>,
                               std::vector<std::string>>;

  Attr(bool value);
  Attr(int value);
  Attr(int64_t value);
  Attr(double value);
  Attr(const char* value);
  Attr(std::string value);
  Attr(DType value);  // Held as its name.
  Attr(Ints value);
  Attr(std::vector<double> value);
  Attr(std::vector<std::string> value);
  // Out of line, since op records hold hundreds of attributes.
  Attr(const Attr&);
  Attr(Attr&&) noexcept;
  Attr& operator=(const Attr&);
  Attr& operator=(Attr&&) noexcept;
  ~Attr();

  AttrType type() const { return static_cast<AttrType>(value_.index()); }
  const Variant& variant() const { return value_; }

  // Whether the accessor for `type` takes this value. Nothing is lost on the way: 1 is a float and
  // a bool, 2.0 is an integer, one item is a list of one, and an empty list is of every kind.
  bool ConvertsTo(AttrType type) const;
  // Each refuses a value that does not convert.
  bool AsBool() const;
  int64_t AsInt() const;
  double AsFloat() const;
  const std::string& AsString() const;
  Ints AsInts() const;
  std::vector<double> AsFloats() const;
  std::vector<std::string> AsStrings() const;

  std::string ToString() const;
  bool operator==(const Attr& other) const;  // Floats compare by their bits.

 private:
  void Expect(AttrType type) const;

  Variant value_;
};

absl::string_view NameOf(AttrType type);  // "an integer", "a list of numbers", ...

// Sorted by name, so that equal sets compare equal.
class Attrs {
 public:
  struct Entry {
    std::string name;
    Attr value;
    bool operator==(const Entry&) const = default;
  };
  struct Literal {
    absl::string_view name;
    Attr value;
  };

  Attrs() = default;
  Attrs(std::initializer_list<Literal> entries);

  void Set(absl::string_view name, Attr value);
  void Erase(absl::string_view name);
  const Attr* Find(absl::string_view name) const;
  const Attr& at(absl::string_view name) const;  // Refuses if there is none.

  bool empty() const { return entries_.empty(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  std::string ToString() const;  // "axis=1 keep_dims=true"
  bool operator==(const Attrs&) const = default;

 private:
  std::vector<Entry> entries_;
};

}  // namespace flatgrad
