// Holds Options against the table, and stores their values. Internal; a bad one is refused
// (refusal.h).
#pragma once

#include "api/options/settings.h"

namespace flatgrad::api {

// A struct that rows of the table point into.
struct Owner {
  template <typename Struct>
  Owner(Struct* where) : type(&typeid(Struct)), place(where) {}

  const std::type_info* type;
  void* place;
};

// Part of the work of Settings, for calls that are made again and again: it stores only the options
// that belong to these `owners`, applies no rule, and tells whether those were all.
bool ReadOptions(const Options& options, Takers takers, std::initializer_list<Owner> owners);

// Nothing for arrays and cancellations.
std::optional<Attr> ToAttr(const Option& option);

// One option's value, for each type that a member may have.
class OptionReader {
 public:
  OptionReader(const OptionRow& row, const Option& option) : row_(row), option_(option) {}

  void Read(bool& target) const;
  void Read(int64_t& target) const;
  void Read(double& target) const;
  void Read(std::string& target) const;
  void Read(Names& target) const;
  void Read(std::vector<double>& target) const;
  void Read(const Arrays*& target) const;
  void Read(Supply& target) const;
  void Read(ByGlob& target) const;
  void Read(const std::atomic<bool>*& target) const;
  template <typename T>
  void Read(std::optional<T>& target) const {
    Read(target.emplace());
  }

 private:
  Attr As(AttrType type) const;
  void RequireInRange(double number) const;
  template <typename... Pieces>
  [[noreturn]] void RefuseValue(const Pieces&... pieces) const;

  const OptionRow& row_;
  const Option& option_;
};

template <typename T>
constexpr Field::Kind KindOf() {
  if constexpr (requires(T value) { value.has_value(); }) return KindOf<typename T::value_type>();
  if (std::is_same_v<T, bool>) return Field::kSwitch;
  if (std::is_same_v<T, int64_t>) return Field::kInteger;
  if (std::is_same_v<T, double>) return Field::kNumber;
  if (std::is_same_v<T, std::string>) return Field::kText;
  if (std::is_same_v<T, Names>) return Field::kTexts;
  if (std::is_same_v<T, std::vector<double>>) return Field::kNumbers;
  if (std::is_same_v<T, const Arrays*>) return Field::kArrays;
  if (std::is_same_v<T, ByGlob>) return Field::kByGlob;
  return std::is_same_v<T, Supply> ? Field::kSupply : Field::kCancel;
}

template <auto kMember, typename Struct, typename T>
constexpr Field FieldOf(T Struct::*) {
  return {&typeid(Struct), KindOf<T>(), [](const OptionReader& reader, void* owner) {
            reader.Read(static_cast<Struct*>(owner)->*kMember);
          }};
}

template <auto kSet, typename Struct, typename T>
constexpr Field FieldOf(void (*)(Struct&, T)) {
  return {&typeid(Struct), KindOf<T>(), [](const OptionReader& reader, void* owner) {
            T value{};
            reader.Read(value);
            kSet(*static_cast<Struct*>(owner), std::move(value));
          }};
}

// The field of a member or, where the engine keeps the value in another form, of a function that
// sets it.
template <auto kPlace>
inline constexpr Field kInto = FieldOf<kPlace>(kPlace);

}  // namespace flatgrad::api
