#include "backends/cuda/code/emission.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "base/memory.h"
#include "ops/primitives/interpret.h"

namespace flatgrad::cuda {

Emission::Emission(const Settings& settings, runtime::Aim aim, Line line, Region epilogue,
                   StepList& list)
    : settings_(settings),
      aim_(aim),
      line_(std::move(line)),
      epilogue_(std::move(epilogue)),
      list_(list) {}

std::optional<Place> Emission::Input(size_t index) const {
  if (index >= input_count()) return std::nullopt;
  return line_.input_place(index);
}

std::string Emission::Reads(PieceWriter& writer, size_t index) const {
  return writer.Reads(Input(index), index < input_count() ? input(index).dtype : output(0).dtype);
}

std::string Emission::Finish(PieceWriter& writer, int width) {
  if (epilogue_.terms.empty() || !FitsEpilogue(epilogue_)) {
    return absl::Substitute("[&](Index at, const Pack<$0, $1>& given) { Store($2 + at, given); }",
                            TypeName(output(0).dtype), width,
                            writer.Writes(Output(0), output(0).dtype));
  }
  fused_ = absl::StrCat(" + ", std::ranges::count_if(epilogue_.terms, &Term::computes), " fused");
  return WriteEpilogue(std::exchange(epilogue_, {}), width, writer, list_, later_);
}

std::string Emission::Check(PieceWriter& writer, size_t input) {
  const auto refuse = [input, primitive = line_.primitive,
                       types = ops::Types(line_.inputs.begin(), line_.inputs.end()),
                       results = line_.outputs](std::vector<Tensor> evidence) {
    std::vector<Tensor> operands;
    for (const TensorType& type : types) operands.push_back(Tensor::Zeros(type));
    operands[input] = std::move(evidence[0]);
    ops::Interpret({.form = ops::Form::kPrimitive, .primitive = primitive}, operands, results);
  };
  return list_.AddCheck(writer, {.origin = list_.origin(),
                                 .evidence = {{line_.input_place(input), line_.inputs[input]}},
                                 .refuse = refuse});
}

double Emission::flops() const {
  return line_.primitive->Flops(ops::Types(line_.inputs.begin(), line_.inputs.end()));
}

std::string Emission::Label() const {
  return absl::StrCat(line_.primitive->name(), " ", ToString(output(0).shape));
}

void Emission::Add(PieceWriter writer, absl::string_view body, int64_t blocks, double serial_ns,
                   double share) {
  list_.Add(std::move(writer).Finish(body, blocks), Label() + std::exchange(fused_, ""),
            share * flops(), serial_ns);
}

void Emission::Add(const LibraryPlan& plan, std::vector<Touch> touches) {
  constexpr double kCallNs = 3000;
  constexpr double kFlopsPerNs = 30'000;
  if (plan.workspace_bytes > 0)
    touches.push_back({list_.Scratch(plan.workspace_bytes), false, true});
  list_.Add(LibraryCall{std::move(touches), plan.enqueue}, Label() + " by the library", flops(),
            kCallNs + flops() / kFlopsPerNs);
}

void Emission::AddMap(int width, absl::FunctionRef<std::string(PieceWriter&)> write,
                      double serial_ns, double share) {
  PieceWriter writer = NewPiece();
  std::string body = absl::Substitute(
      "const Index first = (block * kThreads + threadIdx.x) * $0;\nif (first >= $1) return;\n",
      width, writer.Size(output(0).size()));
  absl::SubstituteAndAppend(&body, "const auto element = [&](Index at) -> Pack<$0, $1> {\n$2\n};\n",
                            TypeName(output(0).dtype), width, write(writer));
  absl::SubstituteAndAppend(&body, "const auto finish = $0;\nfinish(first, element(first));\n",
                            Finish(writer, width));
  Add(std::move(writer), body, DivideRoundingUp(output(0).size(), int64_t{kThreads} * width),
      serial_ns, share);
}

void Emission::End() && {
  if (!epilogue_.terms.empty()) {
    // The result is in memory already.
    const Place result = Output(0);
    for (Term& term : epilogue_.terms) {
      if (term.kind == Term::kGiven)
        term = {Term::kLoad, term.dtype, {}, result, DenseStrides(epilogue_.sizes)};
      if (term.kind == Term::kStore && term.place == result) term = {Term::kNumber, term.dtype};
    }
    later_.push_back(std::move(epilogue_));
  }
  for (Region& region : later_) AddRegion(std::move(region), list_);
}

}  // namespace flatgrad::cuda
