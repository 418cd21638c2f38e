#include "runtime/peers/peers.h"

#include <algorithm>

#include "base/refusal.h"

namespace flatgrad {

Peers& OrAlone(Peers* peers) {
  static struct : Peers {
    int rank() const override { return 0; }
    int size() const override { return 1; }
    absl::Status Sum(Tensor&) override { return absl::OkStatus(); }
    absl::Status Broadcast(Tensor&) override { return absl::OkStatus(); }
  } alone;
  return peers != nullptr ? *peers : alone;
}

std::optional<SharedBytes> FromRankZero(Peers& peers, std::optional<SharedBytes> bytes) {
  if (peers.size() == 1) return bytes;
  Tensor size = Tensor::FromInts({kInt64, {}}, {bytes ? std::ssize(bytes->view) : -1});
  OrRefuse(peers.Broadcast(size));
  if (size.IntAt(0) < 0) return std::nullopt;
  const auto copy = std::make_shared<Tensor>(Tensor::Uninitialized({kUInt8, {size.IntAt(0)}}));
  if (peers.rank() == 0) std::ranges::copy(bytes->view, copy->mutable_data<char>());
  OrRefuse(peers.Broadcast(*copy));
  return SharedBytes{{copy->data<char>(), static_cast<size_t>(copy->size())}, copy};
}

}  // namespace flatgrad
