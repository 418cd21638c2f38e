// What a program becomes before it is scheduled: steps, in an order in which they can run, and the
// buffers that they touch.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "backends/cuda/code/piece.h"
#include "runtime/compile/plan.h"

namespace flatgrad::cuda {

struct Buffer {
  // kFlags is the host's memory, in which kernels raise a flag for each Check.
  enum Kind : uint8_t { kArena, kInput, kOutput, kConstant, kFlags };
  Kind kind;
  int64_t bytes;
  int64_t place = 0;  // The offset in the arena, or the index among inputs, outputs or constants.
  int origin = -1;    // The node that it is made or first read for.
};

// Work of cuBLASLt or cuDNN. It gets an address for each touch, and may be captured.
struct LibraryCall {
  std::vector<Touch> touches;
  std::function<void(absl::Span<std::byte* const> addresses, CUstream stream)> enqueue;
};

// A primitive with no kernel. Its operands go to the host, and its results come back.
struct HostCall {
  struct Operand {
    TensorType type;
    Tensor constant;  // If it is one.
  };
  std::vector<Operand> operands;
  std::vector<Touch> touches;  // Those of the other operands, and then of the results.
  std::shared_ptr<const runtime::Plan> plan;
};

struct Step {
  const Piece* piece() const { return std::get_if<Piece>(&work); }
  const std::vector<Touch>& touches() const {
    return std::visit([](const auto& each) -> const std::vector<Touch>& { return each.touches; },
                      work);
  }

  std::variant<Piece, LibraryCall, HostCall> work;
  std::string label;       // For profiles.
  std::vector<int> nodes;  // Of the graph.
  double flops = 0;
  int64_t bytes = 0;   // Read and written.
  double cost_ns = 0;  // A rough time with the GPU to itself, once it has started.
};

// Something that a kernel may find wrong. It then raises a flag and goes on within its arrays,
// since a trap would ruin the whole process's use of the GPU. The host finds the words afterwards.
struct Check {
  int origin;
  size_t step;
  std::vector<std::pair<Place, TensorType>> evidence;  // It is kept until the flags are read.
  std::function<void(std::vector<Tensor> evidence)> refuse;
};

struct StepList {
  static constexpr int kFlagBuffer = 0;

  Place Scratch(int64_t bytes) {
    buffers.push_back({Buffer::kArena, bytes, 0, origin()});
    return {static_cast<int>(buffers.size()) - 1};
  }
  // For the next step. Returns the pointer to its flag.
  std::string AddCheck(PieceWriter& writer, Check check) {
    check.step = steps.size();
    checks.push_back(std::move(check));
    return writer.Writes(Place{kFlagBuffer}.After(std::ssize(checks) - 1, kInt32), kInt32);
  }
  // With the present nodes. `serial_ns` is what its longest chain of work adds to the time of
  // memory.
  void Add(decltype(Step::work) work, std::string label, double flops, double serial_ns);
  int origin() const { return nodes.empty() ? -1 : nodes.front(); }

  bool wide = false;       // Whether an Index has 64 bits.
  std::vector<int> nodes;  // Those that are being lowered.
  std::vector<Buffer> buffers = {{Buffer::kFlags, 0}};
  std::vector<Step> steps;
  std::vector<Check> checks;
};

}  // namespace flatgrad::cuda
