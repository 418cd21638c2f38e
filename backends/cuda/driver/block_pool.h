// Keeps blocks that have been let go of for the next who wants their size, since the driver takes
// up to milliseconds for one, and stops the whole GPU to free it. Any thread may use a pool, which
// must outlive its blocks.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace flatgrad::cuda {

class BlockPool {
 public:
  struct Source {
    std::function<std::byte*(int64_t bytes)> take;  // Null if there is no room.
    std::function<void(std::byte*)> give;
    std::function<void()> settle;  // Ends all work that may still use a block that was let go of.
  };

  BlockPool(Source source, int64_t most_idle_bytes)
      : source_(std::move(source)), most_idle_bytes_(most_idle_bytes) {}

  std::shared_ptr<std::byte> Take(int64_t bytes);  // Null if there is no room.

 private:
  using Blocks = std::multimap<int64_t, std::byte*>;

  std::byte* TakeIdle(int64_t bytes);
  void Keep(int64_t bytes, std::byte* block);
  void FreeIdle();

  const Source source_;
  const int64_t most_idle_bytes_;
  std::mutex mutex_;
  Blocks unsettled_;
  Blocks settled_;
  int64_t idle_bytes_ = 0;
};

}  // namespace flatgrad::cuda
