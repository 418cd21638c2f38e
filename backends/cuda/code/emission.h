// What one use of a primitive is lowered with: its operands, and a place for the steps that it
// adds.
#pragma once

#include "absl/functional/function_ref.h"
#include "backends/cuda/code/region.h"
#include "backends/cuda/code/settings.h"
#include "backends/cuda/libraries/library_plan.h"

namespace flatgrad::cuda {

class Emission {
 public:
  // The values of the primitive's line. A buffer is made when its place is first asked for.
  struct Line {
    std::shared_ptr<const ops::Primitive> primitive;
    std::vector<ops::Layout> inputs;
    ops::Types outputs;
    std::vector<bool> wanted;
    std::function<Place(size_t index)> input_place;
    std::function<Place(size_t index)> output_place;
  };

  // The epilogue takes the first result as its term kGiven, and stores it if anything else reads
  // it.
  Emission(const Settings& settings, runtime::Aim aim, Line line, Region epilogue, StepList& list);

  const Settings& settings() const { return settings_; }
  runtime::Aim aim() const { return aim_; }
  size_t input_count() const { return line_.inputs.size(); }
  const ops::Layout& input(size_t index) const { return line_.inputs[index]; }
  const TensorType& output(size_t index) const { return line_.outputs[index]; }
  bool wanted(size_t index) const { return line_.wanted[index]; }
  StepList& list() const { return list_; }

  // An input that the line lacks has no place.
  std::optional<Place> Input(size_t index) const;
  Place Output(size_t index) const { return line_.output_place(index); }
  PieceWriter NewPiece() const { return PieceWriter(list_.wide); }
  std::string Reads(PieceWriter& writer, size_t index) const;  // Likewise a null pointer.

  // The first result may be written to Output(0), and the epilogue then is a step of its own. Or it
  // is handed to this function (Index at, Pack<T, width>), by one piece.
  std::string Finish(PieceWriter& writer, int width);
  // Or whoever writes it may do the epilogue's work in its own way, and say so.
  const Region& epilogue() const { return epilogue_; }
  void SkipEpilogue() { epilogue_.terms.clear(); }

  // The pointer to a flag, which says that the reference loop would refuse this input.
  std::string Check(PieceWriter& writer, size_t input);

  // `share` is that of the primitive's flops.
  void Add(PieceWriter writer, absl::string_view body, int64_t blocks, double serial_ns = 0,
           double share = 1);
  void Add(const LibraryPlan& plan, std::vector<Touch> touches);
  // A piece with a thread for each `width` elements of the first result. `write` gives the
  // statements that return their Pack from `at`.
  void AddMap(int width, absl::FunctionRef<std::string(PieceWriter&)> write, double serial_ns = 0,
              double share = 1);

  double flops() const;
  void End() &&;

 private:
  std::string Label() const;

  const Settings& settings_;
  const runtime::Aim aim_;
  const Line line_;
  Region epilogue_;
  StepList& list_;
  std::vector<Region> later_;
  std::string fused_;  // For the next label.
};

}  // namespace flatgrad::cuda
