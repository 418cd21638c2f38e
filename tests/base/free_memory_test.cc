#include "base/free_memory.h"

#include "base/control_groups.h"
#include "graph/tensor.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

using ::testing::HasSubstr;

// Stands in for /proc and /sys.
class FreeMemoryTest : public ::testing::Test {
 protected:
  FreeMemoryTest() {
    Write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:  90 kB\nSwapFree: 10 kB\n");
  }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_.Path(name)).parent_path());
    root_.Write(name, text);
  }
  FreeMemory Find() const { return FindFreeMemory(root_.Path("")).value(); }

  ScratchFolder root_;
};

using CpuQuotaTest = FreeMemoryTest;

TEST_F(CpuQuotaTest, IsTheLeastOnTheWayUpInEitherVersionRoundedUp) {
  Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/pod/job\n");
  Write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(FindCpuQuota(root_.Path("")), std::nullopt);
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(FindCpuQuota(root_.Path("")), 3);
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(FindCpuQuota(root_.Path("")), 2);
}

TEST_F(FreeMemoryTest, IsTheMachinesWithItsSwapWhereNoGroupSetsALimit) {
  Write("proc/self/cgroup", "4:memory:/job\n0::/job\n");
  Write("sys/fs/cgroup/job/memory.max", "max\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(Find().bytes, 100 * 1024);
  EXPECT_THAT(Find().where, HasSubstr("machine"));
  EXPECT_FALSE(FindFreeMemory(root_.Path("nowhere")));
}

TEST_F(FreeMemoryTest, IsWhatTheTightestGroupHasLeftOnceItsFileCacheIsDropped) {
  Write("proc/self/cgroup", "0::/pod/job\n");
  Write("sys/fs/cgroup/pod/job/memory.max", "50000\n");
  Write("sys/fs/cgroup/pod/memory.max", "60000\n");
  Write("sys/fs/cgroup/pod/memory.swap.max", "0\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 20000\nfile 39000\nshmem 1000\n");
  EXPECT_EQ(Find().bytes, 39000);
  EXPECT_THAT(Find().where, HasSubstr("control group"));
}

TEST_F(FreeMemoryTest, IsFoundInAContainerThatSeesOnlyItsOwnGroupOfVersionOne) {
  Write("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "50000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "rss 5\ntotal_rss 30000\ntotal_rss_huge 0\n");
  EXPECT_EQ(Find().bytes, 20000 + 10 * 1024);
}

TEST(OutOfMemory, IsRefusedWithTheSizeEvenWhereTheSystemWouldGrantIt) {
  const int64_t bytes = FindFreeMemory().value().bytes + (int64_t{1} << 30);
  const absl::Status status = Guarded([&] { Tensor::Uninitialized({kUInt8, {bytes}}); });
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  ExpectRefusal(status, {absl::StrCat("out of memory: ", bytes, " more bytes")});
  ExpectRefusal(Guarded([] { throw std::bad_alloc(); }), {"out of memory", "up to", "MiB"});
}

}  // namespace
}  // namespace flatgrad
