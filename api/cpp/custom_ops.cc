#include "api/cpp/custom_ops.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "api/cpp/boundary.h"
#include "io/files/raw_tensor.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/language/tracer.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::api {
namespace {

using ops::Expr;
using ops::Exprs;

constexpr int kMaxPorts = 1024;

// An op, or a partner, as the engine runs it.
struct Custom {
  CustomOp op;
  Attrs defaults;
  bool is_partner = false;  // Its outputs have the types of its first inputs.
  const ops::Op* record = nullptr;
  const Custom* partner = nullptr;

  Options AttributesOf(const Attrs& given) const {
    Options attributes;
    for (const auto& [attr_name, fallback] : defaults) {
      const Attr* value = given.Find(attr_name);
      attributes.emplace(attr_name, ToOption(value ? *value : fallback, fallback.type()));
    }
    return attributes;
  }
};

// One use of it: a primitive that runs on the host.
struct CustomCall {
  const Custom* custom;
  Attrs attrs;
  Options attributes = custom->AttributesOf(attrs);

  const char* name() const { return custom->op.name.c_str(); }
  Attrs Parameters() const { return attrs; }

  ops::Types Infer(ops::TypeSpan operands) const {
    std::vector<ArrayType> inputs;
    for (const TensorType& x : operands) inputs.push_back({ToElementType(x.dtype), x.shape});
    std::vector<ArrayType> outputs(custom->op.outputs, inputs.front());
    if (custom->is_partner) {
      std::copy_n(inputs.begin(), outputs.size(), outputs.begin());
    } else if (custom->op.infer) {
      RefusingExceptions(
          [&] { OrRefuse(custom->op.infer(inputs, attributes, absl::MakeSpan(outputs))); });
    }
    ops::Types types;
    for (const ArrayType& output : outputs) types.push_back({ToDType(output.dtype), output.shape});
    return types;
  }

  void Reference(const ops::Arrays& arrays) const {
    absl::InlinedVector<Array, 4> inputs;
    absl::InlinedVector<Array, 4> outputs;
    for (const TensorType& type : arrays.input_types) {
      inputs.emplace_back(ToElementType(type.dtype), type.shape,
                          arrays.input<void>(std::ssize(inputs)), type.bytes());
    }
    for (const TensorType& type : arrays.output_types) {
      void* data = arrays.outputs[outputs.size()];
      if (type.bytes() > 0) std::memset(data, 0, type.bytes());
      outputs.emplace_back(ToElementType(type.dtype), type.shape, data, type.bytes());
    }
    RefusingExceptions([&] { OrRefuse(custom->op.forward({inputs, outputs, attributes})); });
    for (const Array& output : outputs) {
      if (output.dtype() != ElementType::kBool) continue;
      NormaliseBools(static_cast<std::byte*>(output.mutable_data()), output.bytes());
    }
  }
};

// The floats meet in one type, in which the kernel runs unless it has only 16 bits.
Exprs Expand(const Custom& custom, const ops::Call& call) {
  std::optional<DType> common;
  for (const Expr x : call.inputs()) {
    if (IsFloat(x.dtype())) common = Promote(common.value_or(x.dtype()), x.dtype());
  }
  const DType wide = common == kFloat64 ? kFloat64 : kFloat32;
  Require(wide == kFloat32 || custom.op.float64, "custom op ", Quoted(custom.op.name),
          " offers only float32, but an input is float64. Cast it first.");
  Exprs operands;
  for (const Expr x : call.inputs()) operands.push_back(IsFloat(x.dtype()) ? Cast(x, wide) : x);
  Exprs results = ops::Emit(CustomCall{&custom, call.attrs()}, operands);
  for (Expr& result : results) {
    if (result.dtype() == wide) result = Cast(result, common.value_or(wide));
  }
  return results;
}

Exprs ApplyPartner(const Custom& custom, const ops::Backward& backward) {
  if (custom.partner == nullptr) {
    RefuseWith(absl::StatusCode::kFailedPrecondition,
               absl::StrCat("custom op ", Quoted(custom.op.name), " has no backward function. ",
                            custom.is_partner
                                ? "For a higher derivative, add it as an op of its own, with one."
                                : "Give it one, or put stop_gradient after it."));
  }
  Exprs operands(backward.inputs().begin(), backward.inputs().end());
  for (int index = 0; index < custom.op.outputs; ++index) {
    const bool listed = index < backward.output_count();
    operands.push_back(listed ? backward.upstream(index) : ZerosLike(backward.output(index)));
  }
  return backward.tracer().Apply({custom.partner->record}, operands, backward.attrs(),
                                 custom.op.inputs);
}

class CustomRegistry {
 public:
  explicit CustomRegistry(absl::Span<const CustomOp> custom_ops) {
    for (const CustomOp& op : custom_ops) {
      Add(op);
      if (!op.backward) continue;
      Add({.name = PartnerName(op),
           .inputs = op.inputs + op.outputs,
           .outputs = op.inputs,
           .float64 = op.float64,
           .forward = op.backward});
    }
    // In the order of their names, so that attributes reach partners of every order.
    for (auto& [name, custom] : customs_) {
      const auto partner = customs_.find(PartnerName(custom.op));
      if (partner != customs_.end()) Pair(custom, partner->second);
      registry_.Add(RecordOf(custom));
      custom.record = &registry_.ops().back();
    }
  }

  const ops::OpRegistry& registry() const { return registry_; }

 private:
  static std::string PartnerName(const CustomOp& op) {
    return absl::StrCat(op.name, ops::kPartnerSuffix);
  }

  void Add(CustomOp op) {
    Require(!op.name.empty(), "a custom op has no name.");
    const std::string called = "custom op " + Quoted(op.name);
    Require(op.forward != nullptr, called, " has no forward function.");
    Require(std::min(op.inputs, op.outputs) >= 1 && std::max(op.inputs, op.outputs) <= kMaxPorts,
            called, " has ", op.inputs, " inputs and ", op.outputs,
            " outputs, but needs from 1 to ", kMaxPorts, " of each.");
    Require(!ops::BuiltinOps().Resolve(op.name), called, " has the name of a built-in op.");
    const auto [entry, added] = customs_.try_emplace(op.name);
    Require(added, called, " is defined twice.");
    Custom& custom = entry->second;
    custom.defaults = ToAttrs(op.attributes);
    custom.op = std::move(op);
  }

  static void Pair(Custom& custom, Custom& partner) {
    const CustomOp& op = custom.op;
    Require(partner.op.inputs == op.inputs + op.outputs && partner.op.outputs == op.inputs,
            "as the partner of ", Quoted(op.name), ", custom op ", Quoted(partner.op.name),
            " must have ", op.inputs + op.outputs, " inputs and ", op.inputs, " outputs.");
    custom.partner = &partner;
    partner.is_partner = true;
    partner.defaults = custom.defaults;
  }

  static ops::Op RecordOf(const Custom& custom) {
    ops::Op record{
        .name = custom.op.name,
        .inputs = std::vector(custom.op.inputs, ops::Untyped("x")),
        .outputs = std::vector(custom.op.outputs, ops::Port("y")),
        .dtypes = custom.op.float64 ? ops::kAllTypes : ops::kAllTypes & ~ops::Only(kFloat64),
        .expand = ops::Expansion(std::function<Exprs(const ops::Call&)>(
            [&custom](const ops::Call& call) { return Expand(custom, call); })),
        .bp = [&custom](const ops::Backward& backward) { return ApplyPartner(custom, backward); }};
    for (const auto& [name, value] : custom.defaults)
      record.attrs.emplace_back(name.c_str(), value);
    return record;
  }

  std::map<std::string, Custom> customs_;
  ops::OpRegistry registry_{&ops::BuiltinOps()};
};

}  // namespace

std::shared_ptr<const ops::OpRegistry> RegistryOf(absl::Span<const CustomOp> ops) {
  const auto owner = std::make_shared<CustomRegistry>(ops);
  return {owner, &owner->registry()};
}

}  // namespace flatgrad::api
