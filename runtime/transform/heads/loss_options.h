// The losses that can be attached to a model, and what steers them. Internal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace flatgrad::runtime {

inline constexpr char kCrossEntropy[] = "cross-entropy";
inline constexpr char kBinaryCrossEntropy[] = "binary-cross-entropy";
inline constexpr char kNextToken[] = "next-token";
inline constexpr char kSquaredError[] = "squared-error";
inline constexpr char kAbsoluteError[] = "l1";
inline constexpr char kHuber[] = "huber";
inline constexpr char kDivergence[] = "kl";
inline constexpr char kCosineDistance[] = "cosine";

std::vector<std::string> LossKinds();
// Whether its labels are classes, as opposed to numbers that the output should match.
bool HasClasses(const std::string& kind);

// Whether it asks the same of a model if each of the labels' columns is shifted and scaled.
bool BearsScaledLabels(const std::string& kind);

struct LossOptions {
  // Refuses (refusal.h) an unknown kind, and an option that it has no use for.
  void Check(const std::string& kind) const;
  // Refuses them all, where no loss is attached.
  void RequireUnused() const;

  std::vector<double> class_weights;
  std::string sample_weights;  // The name of a value, or of an input to add.
  double label_smoothing = 0;
  std::optional<int64_t> ignore_index;
  std::optional<double> delta;  // Of Huber's loss.
  double weight = 1;
  std::string name;

  bool operator==(const LossOptions&) const = default;
};

}  // namespace flatgrad::runtime
