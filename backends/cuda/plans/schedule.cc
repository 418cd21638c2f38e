// Gathers steps into launches. They keep the program's order, which keeps few values alive, but
// each launch of pieces takes along later ones that are ready.
#include <algorithm>
#include <cmath>
#include <set>

#include "backends/cuda/plans/passes.h"
#include "base/joined.h"

namespace flatgrad::cuda {
namespace {

constexpr double kLaunchNs =
    1500;  // From the end of one launch to the start of one that follows it.
// A kernel is compiled for each mix of functions, on one thread.
constexpr size_t kMostFunctions = 5;
// Equal pieces share a launch up to here. Beyond, it has nothing to gain, and memory to lose.
constexpr int64_t kMostBlocks = 16 * kBlocksThatFill;
constexpr size_t kMostCandidates = 256;  // Keeps the search linear.

// For each step, the earlier ones that it must follow. Steps that only write a buffer write
// different parts of it.
std::vector<std::vector<int>> SourcesOf(const StepList& list) {
  struct History {
    std::vector<int> writers;
    std::vector<int> readers;
  };
  std::vector<History> histories(list.buffers.size());
  std::vector<std::vector<int>> sources(list.steps.size());
  for (int step = 0; step < std::ssize(sources); ++step) {
    std::map<int, std::pair<bool, bool>> uses;
    for (const Touch& touch : list.steps[step].touches()) {
      uses[touch.place.buffer].first |= touch.reads;
      uses[touch.place.buffer].second |= touch.writes;
    }
    for (const auto& [buffer, use] : uses) {
      const auto [reads, writes] = use;
      auto& [writers, readers] = histories[buffer];
      if (reads) sources[step].insert(sources[step].end(), writers.begin(), writers.end());
      if (writes) sources[step].insert(sources[step].end(), readers.begin(), readers.end());
      if (reads && writes) histories[buffer] = {};
      (writes ? writers : readers).push_back(step);
    }
    SortDistinct(sources[step]);
  }
  return sources;
}

class Scheduler {
 public:
  Scheduler(GpuExecutable& plan, bool gathers)
      : plan_(plan), steps_(plan.list.steps), gathers_(gathers), facts_(steps_.size()) {
    std::vector<std::vector<int>> sources = SourcesOf(plan.list);
    for (int step = 0; step < std::ssize(steps_); ++step) {
      for (const int source : sources[step]) facts_[source].followers.push_back(step);
      facts_[step].waits = sources[step].size();
      facts_[step].sources = std::move(sources[step]);
      if (facts_[step].waits == 0) ready_.insert(step);
    }
    FindSlack();
  }

  void Run() {
    plan_.segments = {{0, 0}};
    while (!ready_.empty()) {
      const int leader = *ready_.begin();
      for (host_step_ = std::max(host_step_, leader);
           host_step_ < std::ssize(steps_) && !IsOnHost(host_step_);)
        ++host_step_;
      Start(leader);
      if (gathers_ && steps_[leader].piece() != nullptr) {
        TakeNeighbours();
        while (ExtendSequences()) {
        }
      }
      End();
      const int count = static_cast<int>(plan_.launches.size());
      if (IsOnHost(leader)) {
        plan_.segments.back().host_launch = count - 1;
        plan_.segments.push_back({count});
      }
      plan_.segments.back().end = count;
    }
  }

 private:
  static constexpr int kNoLaunch = -1;

  struct Facts {
    std::vector<int> sources;
    std::vector<int> followers;
    size_t waits = 0;  // For sources that have no launch yet.
    double slack_ns =
        0;  // How long it could wait on a GPU of any size, and the whole not take longer.
    double ready_ns = 0;  // When the launches of its sources end.
    int launch = kNoLaunch;
    size_t sequence = 0;
  };

  bool IsOnHost(int step) const { return std::holds_alternative<HostCall>(steps_[step].work); }

  void FindSlack() {
    std::vector<double> earliest(steps_.size());
    double whole = 0;
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (const int source : facts_[step].sources)
        earliest[step] = std::max(earliest[step], earliest[source]);
      whole = std::max(whole, earliest[step] += kLaunchNs + steps_[step].cost_ns);
    }
    std::vector<double> latest(steps_.size(), whole);
    for (size_t step = steps_.size(); step-- > 0;) {
      facts_[step].slack_ns = latest[step] - earliest[step];
      for (const int source : facts_[step].sources) {
        latest[source] = std::min(latest[source], latest[step] - kLaunchNs - steps_[step].cost_ns);
      }
    }
  }

  // When a step must have ended, if it is to cost no more than the launch that it saves.
  double DeadlineOf(int step) const {
    return facts_[step].ready_ns + steps_[step].cost_ns + facts_[step].slack_ns + kLaunchNs;
  }

  void Start(int leader) {
    open_ = {.start_ns = facts_[leader].ready_ns};
    Take(leader, 0);
  }

  void Take(int step, size_t sequence) {
    if (sequence == open_.sequences.size()) {
      open_.sequences.emplace_back();
      open_.lengths_ns.push_back(0);
    }
    open_.sequences[sequence].push_back(step);
    open_.lengths_ns[sequence] += steps_[step].cost_ns;
    if (const Piece* piece = steps_[step].piece()) {
      open_.functions.insert(piece->needs.back()->fingerprint);
      open_.words += piece->words.size() + kWordsForEachPiece;
      open_.blocks += piece->blocks;
    }
    facts_[step].launch = static_cast<int>(plan_.launches.size());
    facts_[step].sequence = sequence;
    ready_.erase(step);
  }

  bool HasRoomFor(int step) const {
    const Piece* piece = steps_[step].piece();
    return piece != nullptr && step < host_step_ &&
           open_.words + piece->words.size() + kWordsForEachPiece <= kMostWords &&
           (open_.functions.size() < kMostFunctions ||
            open_.functions.contains(piece->needs.back()->fingerprint));
  }

  double Length() const { return std::ranges::max(open_.lengths_ns); }

  // Pieces of other code come along only while the GPU is far from full, since a kernel has the
  // registers and the shared memory of its greediest piece.
  void TakeNeighbours() {
    const int leader = open_.sequences[0][0];
    const Piece& first = *steps_[leader].piece();
    double deadline_ns = DeadlineOf(leader);
    const std::vector<int> candidates(
        ready_.begin(),
        std::next(ready_.begin(), static_cast<int>(std::min(ready_.size(), kMostCandidates))));
    for (const bool alike : {true, false}) {
      for (const int step : candidates) {
        if (facts_[step].launch != kNoLaunch || !HasRoomFor(step)) continue;
        const Piece& piece = *steps_[step].piece();
        const bool fits =
            alike ? piece.needs.back()->fingerprint == first.needs.back()->fingerprint &&
                        open_.blocks + piece.blocks <= kMostBlocks
                  : open_.blocks + piece.blocks <= 2 * kBlocksThatFill;
        const double start_ns = std::max(open_.start_ns, facts_[step].ready_ns);
        const double due_ns = std::min(deadline_ns, DeadlineOf(step));
        if (!fits || start_ns + std::max(Length(), steps_[step].cost_ns) > due_ns) continue;
        open_.start_ns = start_ns;
        deadline_ns = due_ns;
        Take(step, open_.sequences.size());
      }
    }
  }

  // The most urgent follower of a sequence's last step, if it can run next in the same block.
  std::optional<int> NextIn(size_t sequence) const {
    const int last = open_.sequences[sequence].back();
    const std::vector<int>& followers = facts_[last].followers;
    if (steps_[last].piece()->blocks > 1 || followers.empty()) return std::nullopt;
    const int next = std::ranges::min(followers, {},
                                      [&](int step) { return std::round(facts_[step].slack_ns); });
    const auto is_at_hand = [&](int source) {
      const Facts& facts = facts_[source];
      return facts.launch == std::ssize(plan_.launches) ? facts.sequence == sequence
                                                        : facts.launch != kNoLaunch;
    };
    const bool fits = HasRoomFor(next) && steps_[next].piece()->blocks == 1 &&
                      facts_[next].ready_ns <= open_.start_ns + kLaunchNs &&
                      std::ranges::all_of(facts_[next].sources, is_at_hand);
    return fits ? std::optional(next) : std::nullopt;
  }

  // Adds a step to each sequence that can take one, unless one that cannot is needed sooner.
  bool ExtendSequences() {
    double deadline_ns = HUGE_VAL;
    for (size_t sequence = 0; sequence < open_.sequences.size(); ++sequence) {
      if (NextIn(sequence)) continue;
      deadline_ns =
          std::min(deadline_ns, std::max(DeadlineOf(open_.sequences[sequence].back()),
                                         open_.start_ns + open_.lengths_ns[sequence] + kLaunchNs));
    }
    bool has_grown = false;
    for (size_t sequence = 0; sequence < open_.sequences.size(); ++sequence) {
      const std::optional<int> next = NextIn(sequence);
      const double ready_ns = open_.start_ns + open_.lengths_ns[sequence];
      if (!next || ready_ns + steps_[*next].cost_ns > deadline_ns) continue;
      facts_[*next].ready_ns = ready_ns;
      Take(*next, sequence);
      has_grown = true;
    }
    return has_grown;
  }

  void End() {
    const int index = static_cast<int>(plan_.launches.size());
    const double end_ns = open_.start_ns + Length() + kLaunchNs;
    Launch& launch = plan_.launches.emplace_back(Launch{std::move(open_.sequences)});
    plan_.ForEachStep(launch, [&](int step) {
      for (const int source : facts_[step].sources) {
        if (facts_[source].launch != index) launch.after.push_back(facts_[source].launch);
      }
      for (const int follower : facts_[step].followers) {
        Facts& facts = facts_[follower];
        facts.ready_ns = std::max(facts.ready_ns, end_ns);
        if (--facts.waits == 0 && facts.launch == kNoLaunch) ready_.insert(follower);
      }
    });
  }

  GpuExecutable& plan_;
  const std::vector<Step>& steps_;
  const bool gathers_;
  std::vector<Facts> facts_;
  std::set<int> ready_;
  int host_step_ = 0;  // The next one, which nothing overtakes.

  // The launch that is being filled.
  struct {
    double start_ns = 0;
    std::vector<std::vector<int>> sequences;
    std::vector<double> lengths_ns;
    absl::flat_hash_set<absl::string_view> functions;
    size_t words = 0;
    int64_t blocks = 0;
  } open_;
};

}  // namespace

void Schedule(GpuExecutable& plan, runtime::Aim aim) {
  Scheduler(plan, aim == runtime::Aim::kLeastTime).Run();
}

}  // namespace flatgrad::cuda
