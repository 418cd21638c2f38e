#include "base/team.h"

#include <gtest/gtest.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <cfenv>
#include <thread>

#include "base/refusal.h"

namespace flatgrad::runtime {
namespace {

// Teams of several sizes, with helpers and in an arena that has no place for any.
void ForEachTeam(absl::FunctionRef<void(Team&)> work) {
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 8);
  for (const int size : {1, 2, 3, 8, 200}) {
    for (const int reserved : {1, 8}) {
      SCOPED_TRACE(testing::Message() << size << " seats, " << 8 - reserved << " helpers");
      tbb::task_arena(8, reserved).execute([&] { Team(size).Lead(work); });
    }
  }
}

void Share(Team& team, int threads, int64_t parts, absl::FunctionRef<void(int64_t)> body) {
  team.Share(
      threads, parts, [&](int64_t part, std::byte*) { body(part); }, nullptr, 0);
}

TEST(Team, RunsEachPartOnceAndShowsItsResultsToTheNextLoop) {
  ForEachTeam([](Team& team) {
    std::vector<int> before = {0};
    for (int loop = 1; loop < 300; ++loop) {
      std::vector<int> now(loop % 50 == 0 ? 40'001 : 1 + loop * 7 % 23);
      Share(team, 1 + loop % 211, std::ssize(now), [&](int64_t part) {
        if (part == loop % 37) std::this_thread::yield();
        now[part] += before[before.size() - 1 - part % before.size()] + 1;
      });
      ASSERT_EQ(std::ranges::count(now, loop), std::ssize(now));
      before = std::move(now);
    }
  });
}

TEST(Team, KeepsASmallLoopToItsFirstSeatsAndGivesEachItsOwnScratch) {
  ForEachTeam([](Team& team) {
    std::vector<std::byte> scratch(team.size());
    for (const int threads : {team.size(), 2}) {
      const auto body = [&](int64_t, std::byte* own) {
        std::this_thread::yield();
        EXPECT_EQ(own - scratch.data(), Team::seat());
        EXPECT_LT(Team::seat(), threads);
      };
      team.Share(threads, 300, body, scratch.data(), 1);
    }
  });
}

TEST(Team, PassesOnTheFailureThatOneThreadWouldMeet) {
  ForEachTeam([](Team& team) {
    for (const int first : {17, 0, 99}) {
      const auto body = [&](int64_t part) { Require(part < first, "part ", part); };
      EXPECT_EQ(Guarded([&] { Share(team, team.size(), 100, body); }).message(),
                absl::StrCat("part ", first));
    }
  });
}

TEST(Team, RunsPostedTasksThatShareOutLoopsOfTheirOwn) {
  ForEachTeam([](Team& team) {
    constexpr int kTasks = 20;
    std::vector<std::vector<int>> rows(kTasks, std::vector<int>(50));
    std::atomic<int> done = 0;
    const auto fill = [&](int index) {
      Share(team, 1 + index, 50, [&](int64_t part) { rows[index][part] += index; });
      ++done;
    };
    const absl::FunctionRef<void(int)> run = fill;
    Team::Task tasks[kTasks];
    for (int index = 0; index < kTasks; ++index) {
      tasks[index] = {&run, index};
      team.Post(tasks[index], index % team.size());
    }
    team.HelpUntil(done, kTasks, {&run});
    for (int index = 0; index < kTasks; ++index) EXPECT_EQ(rows[index], std::vector(50, index));
  });
}

// Each part waits for the other, so the loop ends only if a helper comes.
void MeetAHelper(Team& team, absl::FunctionRef<void()> on_both) {
  std::atomic<int> begun = 0;
  Share(team, 2, 2, [&](int64_t) {
    for (++begun; begun < 2;) std::this_thread::yield();
    on_both();
  });
}

TEST(Team, LendsIdleHelpersToTheHostAndCallsThemBackInTheCallersMode) {
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 2);
  tbb::task_arena(2).execute([] {
    std::fesetround(FE_UPWARD);
    Team::With(2, [](Team& team) {
      const auto rounds_up = [] { EXPECT_EQ(std::fegetround(), FE_UPWARD); };
      MeetAHelper(team, rounds_up);
      std::atomic<int> begun = 0;
      tbb::parallel_for(0, 2, [&](int) {
        for (++begun; begun < 2;) std::this_thread::yield();
      });
      MeetAHelper(team, rounds_up);
    });
    std::fesetround(FE_TONEAREST);
  });
}

TEST(Team, IsSharedByNestedRunsUnlessTheyStepOutside) {
  Team::With(3, [](Team& outer) {
    Team::With(3, [&](Team& inner) { EXPECT_EQ(&inner, &outer); });
    Team::Without([&] { Team::With(3, [&](Team& inner) { EXPECT_NE(&inner, &outer); }); });
  });
}

}  // namespace
}  // namespace flatgrad::runtime
