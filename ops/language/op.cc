#include "ops/language/op.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "ops/language/tracer.h"

namespace flatgrad::ops {

std::string DescribeDTypes(DTypes dtypes) {
  if (dtypes == kAllTypes) return "any dtype";
  std::vector<absl::string_view> names;
  for (const auto& [group, name] : {std::pair(kNumbers, "numbers"), std::pair(kFloats, "floats"),
                                    std::pair(kIntegers, "integers")}) {
    if ((dtypes & group) != group) continue;
    names.emplace_back(name);
    dtypes &= ~group;
  }
  for (int index = 0; index < kDTypeCount; ++index) {
    const auto dtype = static_cast<DType>(index);
    if ((dtypes & Only(dtype)) != 0) names.push_back(NameOf(dtype));
  }
  return absl::StrJoin(names, " or ");
}

AttrSpec::AttrSpec(const char* attr_name, Attr value)
    : name(attr_name), type(value.type()), default_value(std::move(value)) {}
AttrSpec::AttrSpec(const char* attr_name, AttrType attr_type, bool is_required)
    : name(attr_name), type(attr_type), required(is_required) {}
AttrSpec RequiredAttr(const char* name, AttrType type) { return {name, type, true}; }
AttrSpec OptionalAttr(const char* name, AttrType type) { return {name, type, false}; }

namespace {

const Attr* GivenOrDefault(const Call& call, absl::string_view name) {
  if (const Attr* given = call.attrs().Find(name)) return given;
  for (const AttrSpec& spec : call.op().attrs) {
    if (spec.name == name && spec.default_value) return &*spec.default_value;
  }
  return nullptr;
}

}  // namespace

const Attr& Call::attr(absl::string_view name) const {
  const Attr* found = GivenOrDefault(*this, name);
  return found != nullptr ? *found : attrs_.at(name);
}

DType Call::DTypeAttr(absl::string_view name) const {
  const std::optional<DType> dtype = DTypeNamed(String(name));
  if (!dtype) {
    Refuse("attribute ", Quoted(name), " is ", Quoted(String(name)),
           ", which is no dtype. Use NumPy's names, such as \"float32\".");
  }
  return *dtype;
}

DType Call::DTypeOr(absl::string_view name, DType absent) const {
  return Has(name) ? DTypeAttr(name) : absent;
}

int Call::Choice(absl::string_view name, std::initializer_list<absl::string_view> choices) const {
  const auto* found = std::find(choices.begin(), choices.end(), String(name));
  if (found == choices.end()) {
    Refuse("attribute ", Quoted(name), " is ", Quoted(String(name)), ". The choices are ",
           absl::StrJoin(choices, ", "), ".");
  }
  return static_cast<int>(found - choices.begin());
}

std::optional<Ints> Call::IntsFrom(size_t index, absl::string_view name) const {
  if (const Expr operand = (*this)[index]) return operand.ReadInts();
  const Attr* found = GivenOrDefault(*this, name);
  return found != nullptr ? std::optional(found->AsInts()) : std::nullopt;
}

Expr Call::Constant(Tensor value) const { return tracer_.Constant(std::move(value)); }

Expr Backward::upstream(size_t index) const {
  return HasUpstream(index) ? upstreams_[index] : ZerosLike(outputs_[index]);
}

Expansion::Expansion(Expr (*function)(Expr))
    : function_([function](const Call& call) { return Exprs{function(call[0])}; }) {}
Expansion::Expansion(Expr (*function)(Expr, Expr))
    : function_([function](const Call& call) { return Exprs{function(call[0], call[1])}; }) {}
Expansion::Expansion(Expr (*function)(Expr, Expr, Expr))
    : function_(
          [function](const Call& call) { return Exprs{function(call[0], call[1], call[2])}; }) {}
Expansion::Expansion(Expr (*function)(const Call&))
    : function_([function](const Call& call) { return Exprs{function(call)}; }) {}
Expansion::Expansion(Exprs (*function)(const Call&)) : function_(function) {}

Op MovingData(Op op) {
  op.dtypes = kAllTypes;
  op.moves_data = true;
  return op;
}

}  // namespace flatgrad::ops
