// A check that a graph makes of its own values.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/checks.h"

namespace flatgrad::ops {
namespace {

Expr Assert(const Call& call) {
  const Expr x = call[1] ? call[1] : Full(call[0], {kBool, {}}, 1);
  const auto checked = [&](Expr value) {
    return Emit(primitives::Assert{call.String("message")}, {call[0], value})[0];
  };
  if (x.size() > 0) return checked(x);
  // Nothing is ever computed for an empty result, but a value that is read always is.
  checked(Scalar(x, 0)).Read();
  return x;
}

}  // namespace

void AddAssertionsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "assert",
      .doc = "x, or true without one, if every element of the condition is true. Otherwise an "
             "error that holds the message. The partner checks the condition too.",
      .inputs = {Condition("condition"), Optional("x")},
      .attrs = {{"message", ""}},
      .expand = Assert,
      .bp =
          [](const Backward& b) {
            return Exprs{Expr(), Apply("assert", {b[0], b.upstream()}, b.attrs())};
          },
      .samples = {"bool[2]{1,1} [2]{3,4} -> [2]{3,4} <- _ [2]{1,1}", "bool[]{1} -> bool[]{1}",
                  "bool[0] [2,3]", "bool[]{1} [0]"},
      .rejects = {{R"(bool[3]{1,0,1} [2] message="odd")", R"(failed at element 1: "odd")"},
                  {"bool[]{0} [0]", "assertion failed"}},
  }));
}

}  // namespace flatgrad::ops
