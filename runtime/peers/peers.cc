#include "runtime/peers/peers.h"

#include <algorithm>

#include "base/refusal.h"

namespace flatgrad {

std::optional<SharedBytes> FromRankZero(Peers& peers, std::optional<SharedBytes> bytes) {
  Tensor size = Tensor::FromInts({kInt64, {}}, {bytes ? std::ssize(bytes->view) : -1});
  OrRefuse(peers.Broadcast(size));
  if (size.IntAt(0) < 0) return std::nullopt;
  const auto copy = std::make_shared<Tensor>(Tensor::Uninitialized({kUInt8, {size.IntAt(0)}}));
  if (peers.rank() == 0) std::ranges::copy(bytes->view, copy->mutable_data<char>());
  OrRefuse(peers.Broadcast(*copy));
  return SharedBytes{{copy->data<char>(), static_cast<size_t>(copy->size())}, copy};
}

}  // namespace flatgrad
