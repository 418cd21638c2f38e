// A check that a graph makes of its own values.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {
namespace {

Kernel MakeAssert(const KernelSpec& spec) {
  const std::string& message = spec.attrs.at("message").AsString();
  return {.run = [count = spec.inputs[0].size(), bytes = spec.outputs[0].bytes(),
                  said = message.empty() ? "" : ": " + Quoted(message)](const KernelCall& call) {
    const bool* first = call.input<bool>(0);
    const int64_t failed = std::find(first, first + count, false) - first;
    if (failed < count) {
      Refuse("the assertion failed", count > 1 ? absl::StrCat(" at element ", failed) : "", said);
    }
    std::copy_n(call.inputs[1], bytes, call.outputs[0]);
  }};
}
constexpr Primitive kAssert = {"assert", MakeAssert};

Expr Assert(const Call& call) {
  const Expr x = call[1] ? call[1] : Full(call[0], {kBool, {}}, 1);
  const auto checked = [&](Expr value) {
    return Emit(kAssert, {call[0], value}, {value.type()}, {{"message", call.attr("message")}})[0];
  };
  if (x.size() > 0) return checked(x);
  // Nothing is ever computed for an empty result, but a value that is read always is.
  checked(Scalar(x, 0)).Read();
  return x;
}

}  // namespace

void AddAssertionsOps(OpRegistry& registry) {
  registry.Add({
      .name = "assert",
      .doc = "x, or true without one, if every element of the condition is true. Otherwise an "
             "error that holds the message. The partner checks the condition too.",
      .inputs = {Condition("condition"), Optional("x")},
      .attrs = {{"message", ""}},
      .dtypes = kAllTypes,
      .moves_data = true,
      .expand = Assert,
      .bp =
          [](const Backward& b) {
            return Exprs{Expr(), Apply("assert", {b[0], b.upstream()}, b.attrs())};
          },
      .samples = {"bool[2]{1,1} [2]{3,4} -> [2]{3,4} <- _ [2]{1,1}", "bool[]{1} -> bool[]{1}",
                  "bool[0] [2,3]", "bool[]{1} [0]"},
      .rejects = {{R"(bool[3]{1,0,1} [2] message="odd")", R"(failed at element 1: "odd")"},
                  {"bool[]{0} [0]", "assertion failed"}},
  });
}

}  // namespace flatgrad::ops
