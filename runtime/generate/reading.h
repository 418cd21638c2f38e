// One text as a language model reads it, with the caches of its tokens so far. One thread at a
// time. Internal; a run may be refused (refusal.h).
#pragma once

#include <chrono>
#include <vector>

#include "runtime/generate/cache_memory.h"
#include "runtime/generate/language_model.h"

namespace flatgrad::runtime {

class Reading {
 public:
  using Seconds = std::chrono::duration<double>;

  // The text is likely to reach `expected_length`. `sharpness` multiplies the logits.
  Reading(const LanguageModel& model, int64_t expected_length, double sharpness,
          const ops::RunControl& control);

  // Adds one token or more. The text must stay within the model's longest.
  void Read(IntSpan tokens);
  // Makes the plan for reading one more token, which would otherwise hold that token up.
  void PlanAhead();

  // Of the token that follows the text.
  int64_t best() const { return outputs_[0].IntAt(0); }
  absl::Span<const float> probabilities() const { return FloatsOf(outputs_[1]); }
  absl::Span<const float> logits() const { return FloatsOf(outputs_[2]); }

  IntSpan text() const { return text_; }

  // The time spent on making plans, in the first Read and in PlanAhead.
  Seconds planning() const { return planning_; }

 private:
  // The tokens that one run is given: `count` places from `first`, of which those from `end` on are
  // padding.
  struct Piece {
    int64_t first;
    int64_t count;
    int64_t end;
  };

  static absl::Span<const float> FloatsOf(const Tensor& scores) {
    return {scores.data<float>(), static_cast<size_t>(scores.size())};
  }

  void Forget();
  void MakeRoom(int64_t length);
  Piece NextPiece(int64_t length) const;
  Tensor InputFor(const LanguageModel::Port& port, const Piece& piece) const;
  const Session& Prepare(const Piece& piece);
  void Plan(const Session& session);
  void Run(const Session& session, const Piece& piece);

  const LanguageModel& model_;
  const int64_t expected_length_;
  const Tensor sharpness_;
  const ops::RunControl control_;

  std::vector<int64_t> text_;
  int64_t cached_ = 0;  // How many of its tokens the caches hold,
  int64_t room_ = 0;    // and how many they can.
  std::vector<CacheMemory> caches_;

  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  std::vector<Donation> updated_;
  Seconds planning_{0};
};

}  // namespace flatgrad::runtime
