#include "base/shared_loop.h"

#include <algorithm>
#include <utility>

#include "base/refusal.h"

namespace flatgrad::runtime {
namespace {

// The words that threads exchange hold a loop's number above two small fields. At a loop in every
// microsecond, 48 bits last for nine years.
constexpr int kFieldBits = 8;
constexpr int kMaxShares = 128;  // More members than this double up on shares.
constexpr int kMaxClaims = 128;  // In a share. One with more parts gives several for each claim.
// A member gives up after so many empty shares in a row, so that a loop's end costs each a few
// reads of others' lines, however many they are. The owner looks at all.
constexpr int kPatience = 3;

constexpr uint64_t Pack(uint64_t number, uint64_t low, uint64_t high) {
  return (number << kFieldBits | high) << kFieldBits | low;
}
constexpr uint64_t Number(uint64_t word) { return word >> 2 * kFieldBits; }
constexpr int Low(uint64_t word) { return static_cast<uint8_t>(word); }
constexpr int High(uint64_t word) { return static_cast<uint8_t>(word >> kFieldBits); }

}  // namespace

// A loop as a member has read it. The owner may have gone on to another since, and `parts` may then
// be that one's. But by then every share is empty or has a later number, so no claim succeeds.
class SharedLoop::View {
 public:
  explicit View(const SharedLoop& loop)
      : ticket_(loop.ticket_.load(std::memory_order_acquire)),
        parts_(loop.parts_.load(std::memory_order_acquire)) {}

  uint64_t number() const { return Number(ticket_); }
  int shares() const { return Low(ticket_); }
  int64_t parts() const { return parts_; }
  bool HasClaims(uint64_t left) const {
    return Number(left) < number() || (Number(left) == number() && Low(left) < High(left));
  }

 private:
  uint64_t ticket_;
  int64_t parts_;
};

// Which parts each share has: the same fraction of every loop. It divides only once, since the
// owner asks about every share.
class SharedLoop::Division : public View {
 public:
  explicit Division(const View& loop)
      : View(loop),
        whole_(parts() / shares()),
        fraction_(DivideRoundingUp(parts() % shares() << kFractionBits, shares())) {}

  int64_t Begin(int share) const { return share * whole_ + (share * fraction_ >> kFractionBits); }
  int64_t Length(int share) const { return Begin(share + 1) - Begin(share); }
  int Claims(int share) const {
    return static_cast<int>(std::min<int64_t>(Length(share), kMaxClaims));
  }

 private:
  static constexpr int kFractionBits = 16;

  int64_t whole_;
  int64_t fraction_;
};

void SharedLoop::Reserve(int members) {
  shares_ = std::vector<Share>(std::min(members, kMaxShares));
  due_.resize(shares_.size());
}

void SharedLoop::Open(int first_seat, int members, int64_t parts, const Work& work) {
  const uint64_t number = Number(ticket_.load(std::memory_order_relaxed)) + 1;
  FLATGRAD_CHECK(!std::exchange(open_, true));  // A body must not share out a loop.
  work_.emplace(work);
  first_seat_.store(first_seat, std::memory_order_relaxed);
  members_.store(members, std::memory_order_relaxed);
  parts_.store(parts, std::memory_order_release);
  ticket_.store(Pack(number, std::min(members, kMaxShares), 0), std::memory_order_release);
}

// Returns whether it ran anything.
bool SharedLoop::Run(const Division& loop, int share, bool from_end, int seat) {
  std::atomic<uint64_t>& word = shares_[share].left;
  uint64_t left = word.load(std::memory_order_relaxed);
  if (!loop.HasClaims(left)) return false;
  const int64_t begin = loop.Begin(share);
  const int64_t length = loop.Length(share);
  const int claims = loop.Claims(share);
  const auto first_part = [&](int claim) {
    return begin + (length == claims ? claim : length * claim / kMaxClaims);
  };
  uint32_t done = 0;
  do {
    const bool fresh = Number(left) < loop.number();
    int low = fresh ? 0 : Low(left);
    int high = fresh ? claims : High(left);
    const int claim = from_end ? --high : low++;
    if (!word.compare_exchange_weak(left, Pack(loop.number(), low, high),
                                    std::memory_order_relaxed)) {
      continue;
    }
    std::byte* const scratch = work_->scratch + seat * work_->scratch_bytes;
    for (int64_t part = first_part(claim); part < first_part(claim + 1); ++part)
      failure_.Attempt(part, [&] { work_->body(part, scratch); });
    ++done;
    left = Pack(loop.number(), low, high);
  } while (loop.HasClaims(left));
  // The release publishes the parts' results to Close.
  if (done > 0) shares_[share].done.fetch_add(done, std::memory_order_release);
  return done > 0;
}

// The end of the share below one's own is next to one's own rows.
void SharedLoop::RunFrom(const Division& loop, int own, int patience, int seat) {
  Run(loop, own, /*from_end=*/false, seat);
  for (int share = own, others = loop.shares() - 1, empty = 0; others > 0 && empty < patience;
       --others) {
    share = (share == 0 ? loop.shares() : share) - 1;
    empty = Run(loop, share, /*from_end=*/true, seat) ? 0 : empty + 1;
  }
}

void SharedLoop::Drain(int seat) {
  RunFrom(Division(View(*this)), (seat - first_seat_.load(std::memory_order_relaxed)) % kMaxShares,
          kMaxShares, seat);
}

void SharedLoop::Close(absl::FunctionRef<void()> pause) {
  const Division loop{View(*this)};
  for (int share = 0; share < loop.shares(); ++share) {
    due_[share] += loop.Claims(share);
    while (shares_[share].done.load(std::memory_order_acquire) != due_[share]) pause();
  }
  open_ = false;
  failure_.Rethrow();
}

bool SharedLoop::Join(int seat) {
  const View loop(*this);
  const int member = seat - first_seat_.load(std::memory_order_relaxed);
  const int own = member % kMaxShares;
  if (member < 0 || member >= members_.load(std::memory_order_relaxed) || own >= loop.shares() ||
      !loop.HasClaims(shares_[own].left.load(std::memory_order_relaxed))) {
    return false;
  }
  RunFrom(Division(loop), own, kPatience, seat);
  return true;
}

}  // namespace flatgrad::runtime
