#include "api/cpp/custom_ops.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "api/cpp/boundary.h"
#include "base/memory.h"
#include "flatgrad/custom_op.h"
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
struct CustomPrimitive : ops::Primitive {
  CustomOp op;
  Attrs defaults;
  bool is_partner = false;  // Its outputs have the types of its first inputs.
  const ops::Op* record = nullptr;
  const CustomPrimitive* partner = nullptr;

  Options AttributesOf(const Attrs& given) const {
    Options attributes;
    for (const auto& [attr_name, fallback] : defaults) {
      const Attr* value = given.Find(attr_name);
      attributes.emplace(attr_name, ToOption(value ? *value : fallback, fallback.type()));
    }
    return attributes;
  }
};

ops::Kernel MakeKernel(const ops::KernelSpec& spec) {
  const auto& custom = static_cast<const CustomPrimitive&>(*spec.primitive);
  ops::Kernel kernel;
  std::vector<int64_t> offsets;  // An output that nobody reads goes to the scratch.
  for (size_t index = 0; index < spec.outputs.size(); ++index) {
    offsets.push_back(kernel.scratch_bytes);
    if (spec.wanted[index]) continue;
    kernel.scratch_bytes += RoundUp(spec.outputs[index].bytes(), kAlignmentBytes);
  }
  kernel.run = [&custom, offsets, layouts = spec.inputs, types = spec.outputs,
                attributes = custom.AttributesOf(spec.attrs)](const ops::KernelCall& call) {
    absl::InlinedVector<Array, 4> inputs;
    absl::InlinedVector<Array, 4> outputs;
    for (int index = 0; index < std::ssize(layouts); ++index) {
      const ops::Layout& layout = layouts[index];
      inputs.emplace_back(ToElementType(layout.dtype), layout.shape, call.input<void>(index),
                          layout.size() * SizeOf(layout.dtype));
    }
    for (int index = 0; index < std::ssize(types); ++index) {
      void* data = call.outputs[index] ? call.outputs[index] : call.scratch + offsets[index];
      const int64_t bytes = types[index].bytes();
      if (bytes > 0) std::memset(data, 0, bytes);
      outputs.emplace_back(ToElementType(types[index].dtype), types[index].shape, data, bytes);
    }
    RefusingExceptions([&] { OrRefuse(custom.op.forward({inputs, outputs, attributes})); });
    for (const Array& output : outputs) {
      if (output.dtype() != ElementType::kBool) continue;
      NormaliseBools(static_cast<std::byte*>(output.mutable_data()), output.bytes());
    }
  };
  return kernel;
}

std::vector<TensorType> OutputTypes(const CustomPrimitive& custom, ops::ExprSpan operands,
                                    const Attrs& attrs) {
  std::vector<ArrayType> inputs;
  for (const Expr x : operands) inputs.push_back({ToElementType(x.dtype()), x.shape()});
  std::vector<ArrayType> outputs(custom.op.outputs, inputs.front());
  if (custom.is_partner) {
    std::copy_n(inputs.begin(), outputs.size(), outputs.begin());
  } else if (custom.op.infer) {
    RefusingExceptions([&] {
      OrRefuse(custom.op.infer(inputs, custom.AttributesOf(attrs), absl::MakeSpan(outputs)));
    });
  }
  std::vector<TensorType> types;
  types.reserve(outputs.size());
  for (const ArrayType& output : outputs) types.push_back({ToDType(output.dtype), output.shape});
  return types;
}

// The floats meet in one type, in which the kernel runs unless it has only 16 bits.
Exprs Expand(const CustomPrimitive& custom, const ops::Call& call) {
  std::optional<DType> common;
  for (const Expr x : call.inputs()) {
    if (IsFloat(x.dtype())) common = Promote(common.value_or(x.dtype()), x.dtype());
  }
  const DType wide = common == kFloat64 ? kFloat64 : kFloat32;
  Require(wide == kFloat32 || custom.op.float64, "custom op ", Quoted(custom.op.name),
          " offers only float32, but an input is float64. Cast it first.");
  Exprs operands;
  for (const Expr x : call.inputs()) operands.push_back(IsFloat(x.dtype()) ? Cast(x, wide) : x);
  Exprs results =
      ops::Emit(custom, operands, OutputTypes(custom, operands, call.attrs()), call.attrs());
  for (Expr& result : results) {
    if (result.dtype() == wide) result = Cast(result, common.value_or(wide));
  }
  return results;
}

Exprs ApplyPartner(const CustomPrimitive& custom, const ops::Backward& backward) {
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
    for (auto& [name, custom] : primitives_) {
      const auto partner = primitives_.find(PartnerName(custom.op));
      if (partner != primitives_.end()) Pair(custom, partner->second);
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
    const auto [entry, added] = primitives_.try_emplace(op.name);
    Require(added, called, " is defined twice.");
    CustomPrimitive& custom = entry->second;
    custom.name = entry->first.c_str();
    custom.make_kernel = MakeKernel;
    custom.defaults = ToAttrs(op.attributes);
    custom.op = std::move(op);
  }

  static void Pair(CustomPrimitive& custom, CustomPrimitive& partner) {
    const CustomOp& op = custom.op;
    Require(partner.op.inputs == op.inputs + op.outputs && partner.op.outputs == op.inputs,
            "as the partner of ", Quoted(op.name), ", custom op ", Quoted(partner.op.name),
            " must have ", op.inputs + op.outputs, " inputs and ", op.inputs, " outputs.");
    custom.partner = &partner;
    partner.is_partner = true;
    partner.defaults = custom.defaults;
  }

  static ops::Op RecordOf(const CustomPrimitive& custom) {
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

  std::map<std::string, CustomPrimitive> primitives_;
  ops::OpRegistry registry_{&ops::BuiltinOps()};
};

}  // namespace

std::shared_ptr<const ops::OpRegistry> RegistryOf(absl::Span<const CustomOp> ops) {
  const auto owner = std::make_shared<CustomRegistry>(ops);
  return {owner, &owner->registry()};
}

}  // namespace flatgrad::api
