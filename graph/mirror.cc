#include "graph/mirror.h"

#include "base/memory.h"

namespace flatgrad {

Mirror::Mirror(const Device& device, std::shared_ptr<std::byte> memory, int64_t bytes,
               bool has_contents)
    : device_(device), on_device_(std::move(memory)), bytes_(bytes), host_is_stale_(has_contents) {}

std::shared_ptr<std::byte> Mirror::OnHost(bool writes) {
  const std::lock_guard lock(mutex_);
  if (!on_host_) on_host_ = AllocateAligned(bytes_);
  if (host_is_stale_) {
    device_.Download(on_host_.get(), on_device_.get(), bytes_);
    device_.Wait();
    host_is_stale_ = false;
  }
  if (writes) device_is_stale_ = true;
  return on_host_;
}

void Mirror::CatchUp() {
  const std::lock_guard lock(mutex_);
  if (!device_is_stale_) return;
  device_.Upload(on_device_.get(), on_host_.get(), bytes_);
  device_.Wait();  // Another queue may read it next.
  device_is_stale_ = false;
}

}  // namespace flatgrad
