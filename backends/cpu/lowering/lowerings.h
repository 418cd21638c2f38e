// How the CPU runs each primitive that it has a kernel for.
//
// lowering/some_name.cc serves ops/primitives/some_name.h. It defines `void
// AddSomeNameLowerings(Lowerings&)`, which the build finds by the file's name.
#pragma once

#include <unordered_map>

#include "backends/cpu/lowering/kernel.h"
#include "ops/primitives/any_primitive.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::cpu {

using runtime::ProgramBuilder;

constexpr bool IsFloat32(DType dtype) { return dtype == kFloat32; }

// Null if the instruction is anything else.
template <typename P>
const P* PrimitiveOf(const ops::Instruction& instruction) {
  const bool is = instruction.primitive && instruction.primitive->kind() == typeid(P);
  return is ? &instruction.primitive->as<P>() : nullptr;
}

// A primitive's line, and the only line that reads its result, which it does whole and in order,
// as that operand.
struct SoleReader {
  const Program& program;
  const Program::Line& source;
  const Program::Line& reader;
  size_t operand;
};

// A primitive's line, and how many operands of all lines read each dense value.
struct Reading {
  const Program& program;
  const Program::Line& line;
  absl::Span<const int> readers;
};

template <typename P>
struct Lowering {
  bool (*takes)(DType first_operand) = nullptr;  // Without this, any.
  // Adds the primitive to a program, or the CPU's own in its place, and makes dense whichever
  // operands the kernel needs so. Without this, all are made dense.
  Ids (*rewrite)(const P&, Ids inputs, ProgramBuilder&) = nullptr;
  Kernel (*lower)(const P&, const KernelSpec&) = nullptr;  // Unless it is always rewritten.
  // One instruction that does the work of both lines, if there is one.
  std::optional<ops::Instruction> (*merge)(const P&, const SoleReader&) = nullptr;
  // One that also does the work of lines before it, which nothing else reads.
  std::optional<ops::Instruction> (*take_in)(const P&, const Reading&) = nullptr;
};

class Lowerings {
 public:
  struct Rule {
    bool (*takes)(DType);
    std::function<Ids(const ops::Primitive&, Ids, ProgramBuilder&)> rewrite;
    std::function<Kernel(const ops::Primitive&, const KernelSpec&)> lower;
    std::function<std::optional<ops::Instruction>(const ops::Primitive&, const SoleReader&)> merge;
    std::function<std::optional<ops::Instruction>(const ops::Primitive&, const Reading&)> take_in;
  };
  using Shortcut =
      std::function<std::optional<Id>(const ops::Primitive&, const Ids&, ProgramBuilder&)>;

  template <typename P>
  void Add(const Lowering<P>& lowering) {
    rules_[typeid(P)] = {lowering.takes, ops::ForAnyPrimitive(lowering.rewrite),
                         ops::ForAnyPrimitive(lowering.lower), ops::ForAnyPrimitive(lowering.merge),
                         ops::ForAnyPrimitive(lowering.take_in)};
  }

  // A better way to a primitive's first result, which it may find from how the operands were made.
  // Shortcuts are tried in the order of their adding, before the rule.
  template <typename P>
  void AddShortcut(std::optional<Id> (*shortcut)(const P&, const Ids&, ProgramBuilder&)) {
    shortcuts_[typeid(P)].push_back(ops::ForAnyPrimitive(shortcut));
  }

  std::optional<Id> TakeShortcut(const ops::Primitive& primitive, const Ids& inputs,
                                 ProgramBuilder& builder) const {
    const auto found = shortcuts_.find(primitive.kind());
    if (found == shortcuts_.end()) return std::nullopt;
    for (const Shortcut& shortcut : found->second) {
      if (const std::optional<Id> result = shortcut(primitive, inputs, builder)) return result;
    }
    return std::nullopt;
  }

  const Rule* Find(const ops::Primitive& primitive, DType first_operand) const {
    const auto found = rules_.find(primitive.kind());
    if (found == rules_.end()) return nullptr;
    return found->second.takes == nullptr || found->second.takes(first_operand) ? &found->second
                                                                                : nullptr;
  }

 private:
  std::unordered_map<std::type_index, Rule> rules_;
  std::unordered_map<std::type_index, std::vector<Shortcut>> shortcuts_;
};

}  // namespace flatgrad::cpu
