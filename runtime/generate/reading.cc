#include "runtime/generate/reading.h"

#include <algorithm>

#include "base/about.h"
#include "base/memory.h"

namespace flatgrad::runtime {
namespace {

using Port = LanguageModel::Port;
using enum Caching;

// Of a prompt, in one run. Products are at full speed by then, and a run's memory stays small.
constexpr int64_t kMostTokensAtOnce = 512;
// Sizes are rounded up to these, so that texts of about one length share their plans.
constexpr int64_t kRoomUnit = 128;
constexpr int64_t kUncachedUnit = 16;

}  // namespace

Reading::Reading(const LanguageModel& model, int64_t expected_length, double sharpness,
                 const ops::RunControl& control)
    : model_(model),
      expected_length_(expected_length),
      sharpness_(Tensor::Scalar(kFloat32, sharpness)),
      control_(control) {
  Forget();
}

void Reading::Forget() {
  cached_ = room_ = 0;
  caches_.clear();
  for (const Cache& cache : model_.text().caches) {
    using enum CacheMemory::Kind;
    const auto kind = cache.is_state()               ? kReplaced
                      : model_.caching() == kInPlace ? kWritten
                                                     : kSliding;
    caches_.emplace_back(TensorType{HeldAs(cache.empty.dtype), cache.empty.shape}, cache.token_axis,
                         kind, model_.backend().device());
  }
}

// For a text of `length`. The room doubles, so that plans and copies are few.
void Reading::MakeRoom(int64_t length) {
  if (length <= room_ || caches_.empty()) return;
  int64_t room = length;
  if (model_.caching() != kExact) {
    // A padded cache is followed by the new token.
    const int64_t beside = model_.caching() == kPadded ? 1 : 0;
    room = RoundUp(std::max({length, expected_length_, 2 * room_}), kRoomUnit);
    room = std::min(room, model_.longest() - beside);
    for (const int64_t point : model_.turning_points()) {
      if (length <= point) room = std::min(room, point - beside);
    }
    room = std::max(room, length);
  }
  for (CacheMemory& cache : caches_) cache.Resize(room, cached_);
  room_ = room;
}

Reading::Piece Reading::NextPiece(int64_t length) const {
  const int64_t fixed = model_.fixed_count();
  if (model_.caching() == kNone) {
    return {0, fixed > 0 ? fixed : std::min(RoundUp(length, kUncachedUnit), model_.longest()),
            length};
  }
  int64_t count = length - cached_;
  if (model_.caching() == kInPlace) count = std::min(count, kMostTokensAtOnce);
  if (fixed > 0) count = 1;
  return {cached_, count, cached_ + count};
}

Tensor Reading::InputFor(const Port& port, const Piece& piece) const {
  const auto row = [&](int64_t size, const auto& element) {
    Tensor numbers = Tensor::Uninitialized({kInt64, {1, size}});
    int64_t* data = numbers.mutable_data<int64_t>();
    for (int64_t place = 0; place < size; ++place) data[place] = element(place);
    return numbers.Cast(port.dtype);
  };
  switch (port.kind) {
    case Port::kTokens:
      return row(piece.count, [&](int64_t place) {
        const int64_t at = piece.first + place;
        return at < std::ssize(text_) ? text_[at] : 0;
      });
    case Port::kMask: {
      const bool in_place = model_.caching() == kInPlace;
      const int64_t padding = in_place ? 0 : room_ - cached_;
      return row(in_place ? room_ : room_ + piece.count,
                 [&](int64_t place) { return place >= padding && place < padding + piece.end; });
    }
    case Port::kPositions:
      return AlongPositionAxes(model_.text(), row(piece.count, [&](int64_t place) {
                                 return model_.text().first_position + piece.first + place;
                               }));
    case Port::kSegments:
      return Tensor::Zeros({port.dtype, {1, piece.count}});
    case Port::kLastPosition:
      return Tensor::FromInts({kInt64, {1}}, {piece.end - 1});
    case Port::kSharpness:
      return sharpness_;
    case Port::kCache:
      return caches_[port.cache].array();
    case Port::kOwnValue:
      break;
  }
  return {};
}

// Fills in the inputs and outputs for a piece, and returns the session that takes them.
const Session& Reading::Prepare(const Piece& piece) {
  const auto& [session, ports] = model_.PassFor(/*has_past=*/cached_ > 0);
  inputs_.resize(ports.size());
  outputs_.resize(LanguageModel::Pass::kFirstCache + caches_.size());
  updated_.clear();
  for (int index = 0; index < std::ssize(ports); ++index) {
    const Port& port = ports[index];
    inputs_[index] =
        port.kind == Port::kOwnValue ? session->inputs()[index]->data : InputFor(port, piece);
    if (port.kind != Port::kCache || !caches_[port.cache].is_written()) continue;
    updated_.push_back({LanguageModel::Pass::kFirstCache + port.cache, index});
    outputs_[updated_.back().output] = inputs_[index];
  }
  return *session;
}

void Reading::Plan(const Session& session) {
  const auto start = std::chrono::steady_clock::now();
  OrRefuse(session.PlanFor(inputs_));
  planning_ += std::chrono::steady_clock::now() - start;
}

void Reading::Run(const Session& session, const Piece& piece) {
  OrRefuse(session.Run(inputs_, outputs_, control_, updated_));
  MakeRoom(piece.end);
  for (size_t index = 0; index < caches_.size(); ++index) {
    About(model_.text().caches[index].output, [&] {
      caches_[index].Take(outputs_[LanguageModel::Pass::kFirstCache + index], piece.count);
    });
  }
  if (!caches_.empty()) cached_ = piece.end;
}

void Reading::Read(IntSpan tokens) {
  const bool is_prompt = text_.empty();
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  const int64_t length = std::ssize(text_);
  // The keys so far have the angles of a shorter text.
  const auto is_passed = [&](int64_t point) { return cached_ <= point && point < length; };
  if (std::ranges::any_of(model_.turning_points(), is_passed)) Forget();
  if (model_.caching() == kInPlace) MakeRoom(length);
  for (Piece piece = {}; piece.end < length;) {
    piece = NextPiece(length);
    const Session& session = Prepare(piece);
    if (is_prompt) Plan(session);
    Run(session, piece);
  }
}

void Reading::PlanAhead() {
  const int64_t length = std::ssize(text_) + 1;
  if (model_.caching() != kInPlace || length <= room_) Plan(Prepare(NextPiece(length)));
}

}  // namespace flatgrad::runtime
