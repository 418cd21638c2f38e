#include "graph/attrs.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

using Floats = std::vector<double>;
using Strings = std::vector<std::string>;

bool IsWhole(double value) { return value == std::trunc(value) && std::fabs(value) < 0x1p63; }

bool SameBits(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

std::string Text(bool value) { return value ? "true" : "false"; }
std::string Text(int64_t value) { return absl::StrCat(value); }
std::string Text(const std::string& value) { return Quoted(value); }
std::string Text(double value) {
  char digits[32];
  return {digits, std::to_chars(std::begin(digits), std::end(digits), value).ptr};
}
template <typename List>
std::string Text(const List& list) {
  const auto append = [](std::string* out, const auto& item) { out->append(Text(item)); };
  return absl::StrCat("[", absl::StrJoin(list, ",", append), "]");
}

}  // namespace

Attr::Attr(bool value) : value_(value) {}
Attr::Attr(int value) : value_(int64_t{value}) {}
Attr::Attr(int64_t value) : value_(value) {}
Attr::Attr(double value) : value_(value) {}
Attr::Attr(const char* value) : value_(std::string(value)) {}
Attr::Attr(std::string value) : value_(std::move(value)) {}
Attr::Attr(DType value) : value_(std::string(NameOf(value))) {}
Attr::Attr(Ints value) : value_(std::move(value)) {}
Attr::Attr(Floats value) : value_(std::move(value)) {}
Attr::Attr(Strings value) : value_(std::move(value)) {}
Attr::Attr(const Attr&) = default;
Attr::Attr(Attr&&) noexcept = default;
Attr& Attr::operator=(const Attr&) = default;
Attr& Attr::operator=(Attr&&) noexcept = default;
Attr::~Attr() = default;

bool Attr::ConvertsTo(AttrType to) const {
  using enum AttrType;
  if (to == type()) return true;
  const bool to_list = to >= kInts;
  switch (type()) {
    case kBool:
      return to == kInt;
    case kInt:
      if (to == kBool) return std::get<int64_t>(value_) == 0 || std::get<int64_t>(value_) == 1;
      return to == kFloat || to == kInts || to == kFloats;
    case kFloat:
      return to == kFloats || ((to == kInt || to == kInts) && IsWhole(std::get<double>(value_)));
    case kString:
      return to == kStrings;
    case kInts:
      return to == kFloats || (to_list && std::get<Ints>(value_).empty());
    case kFloats:
      if (to == kInts) return std::ranges::all_of(std::get<Floats>(value_), IsWhole);
      return to_list && std::get<Floats>(value_).empty();
    case kStrings:
      return to_list && std::get<Strings>(value_).empty();
  }
  return false;
}

void Attr::Expect(AttrType wanted) const {
  if (!ConvertsTo(wanted)) Refuse("expected ", NameOf(wanted), ", but found ", ToString());
}

bool Attr::AsBool() const {
  Expect(AttrType::kBool);
  return AsInt() != 0;
}

int64_t Attr::AsInt() const {
  Expect(AttrType::kInt);
  if (const auto* flag = std::get_if<bool>(&value_)) return *flag ? 1 : 0;
  if (const auto* real = std::get_if<double>(&value_)) return static_cast<int64_t>(*real);
  return std::get<int64_t>(value_);
}

double Attr::AsFloat() const {
  Expect(AttrType::kFloat);
  if (const auto* whole = std::get_if<int64_t>(&value_)) return static_cast<double>(*whole);
  return std::get<double>(value_);
}

const std::string& Attr::AsString() const {
  Expect(AttrType::kString);
  return std::get<std::string>(value_);
}

Ints Attr::AsInts() const {
  Expect(AttrType::kInts);
  if (const auto* list = std::get_if<Ints>(&value_)) return *list;
  if (const auto* list = std::get_if<Floats>(&value_)) return Ints(list->begin(), list->end());
  return type() == AttrType::kStrings ? Ints{} : Ints{AsInt()};
}

Floats Attr::AsFloats() const {
  Expect(AttrType::kFloats);
  if (const auto* list = std::get_if<Floats>(&value_)) return *list;
  if (const auto* list = std::get_if<Ints>(&value_)) return {list->begin(), list->end()};
  return type() == AttrType::kStrings ? Floats{} : Floats{AsFloat()};
}

Strings Attr::AsStrings() const {
  Expect(AttrType::kStrings);
  if (const auto* list = std::get_if<Strings>(&value_)) return *list;
  return type() == AttrType::kString ? Strings{AsString()} : Strings{};
}

std::string Attr::ToString() const {
  return std::visit([](const auto& value) { return Text(value); }, value_);
}

bool Attr::operator==(const Attr& other) const {
  if (type() != other.type()) return false;
  if (type() == AttrType::kFloat || type() == AttrType::kFloats) {
    return std::ranges::equal(AsFloats(), other.AsFloats(), SameBits);
  }
  return value_ == other.value_;
}

absl::string_view NameOf(AttrType type) {
  constexpr absl::string_view kNames[] = {
      "true or false",      "an integer",        "a number",         "a string",
      "a list of integers", "a list of numbers", "a list of strings"};
  return kNames[static_cast<int>(type)];
}

Attrs::Attrs(std::initializer_list<Literal> entries) {
  entries_.reserve(entries.size());
  for (const Literal& entry : entries) Set(entry.name, entry.value);
}

void Attrs::Set(absl::string_view name, Attr value) {
  const auto at =
      std::ranges::partition_point(entries_, [&](const Entry& entry) { return entry.name < name; });
  if (at != entries_.end() && at->name == name) {
    at->value = std::move(value);
  } else {
    entries_.insert(at, {std::string(name), std::move(value)});
  }
}

void Attrs::Erase(absl::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.name == name; });
}

const Attr* Attrs::Find(absl::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return &entry.value;
  }
  return nullptr;
}

const Attr& Attrs::at(absl::string_view name) const {
  const Attr* found = Find(name);
  if (found == nullptr) Refuse("attribute ", Quoted(name), " is missing");
  return *found;
}

std::string Attrs::ToString() const {
  return absl::StrJoin(entries_, " ", [](std::string* out, const Entry& entry) {
    absl::StrAppend(out, entry.name, "=", entry.value.ToString());
  });
}

}  // namespace flatgrad
