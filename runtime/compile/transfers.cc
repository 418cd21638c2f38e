#include "runtime/compile/transfers.h"

#include <algorithm>

#include "base/memory.h"
#include "graph/mirror.h"
#include "runtime/compile/weight_store.h"

namespace flatgrad::runtime {
namespace {

// Up to here a copy's own cost, some 8 us, is more than that of moving the bytes once more.
constexpr int64_t kMaxSmallBytes = 128 << 10;

bool IsSmall(const Tensor& tensor, const Device& device) {
  return tensor.device() != &device && tensor.bytes() <= kMaxSmallBytes;
}

bool ServesInPlace(const Tensor& tensor, const Device& device) {
  const Mirror* mirror = tensor.mirror();
  return mirror != nullptr && &mirror->device() == &device &&
         reinterpret_cast<uintptr_t>(mirror->address()) % Device::kOperandAlignment == 0;
}

}  // namespace

Tensor Placed(const Tensor& stored, const Device& device) {
  const auto [high, low] = DigestOf(stored);
  const Digest key = DigestOf(
      absl::StrCat("on ", device.index(), " ", high, " ", low, " ", ToString(stored.type())));
  for (;;) {
    StoreTicket ticket(key);
    if (ticket.is_maker()) return ticket.Deliver(stored.On(device));
    ticket.Wait();
    if (Tensor value = ticket.Value()) return value;
  }
}

void Transfers::Dock::Arrange(const Device& device, absl::Span<const Tensor> tensors) {
  offsets.assign(tensors.size(), kInPlace);
  int64_t end = 0;
  for (const bool small : {true, false}) {
    for (size_t index = 0; index < tensors.size(); ++index) {
      const Tensor& tensor = tensors[index];
      if (ServesInPlace(tensor, device) || IsSmall(tensor, device) != small) continue;
      offsets[index] = std::exchange(end, end + RoundUp(tensor.bytes(), small ? 16 : 256));
    }
    if (small) small_bytes = end = RoundUp(end, 256);
  }
  memory.Reserve(end, [&] { return device.Allocate(end); });
  pinned.Reserve(small_bytes, [&] { return device.AllocatePinned(small_bytes); });
}

void Transfers::Send(const Device& device, absl::Span<const Tensor> inputs,
                     std::vector<const std::byte*>& addresses) {
  in_.Arrange(device, inputs);
  addresses.resize(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Tensor& input = inputs[index];
    const int64_t offset = in_.offsets[index];
    if (offset == Dock::kInPlace) {
      addresses[index] = input.mirror()->OnDevice();
      continue;
    }
    std::byte* place = in_.memory.memory.get() + offset;
    addresses[index] = place;
    if (input.device() == &device) {
      device.Copy(place, input.mirror()->OnDevice(), input.bytes());
    } else if (IsSmall(input, device)) {
      std::copy_n(input.data(), input.bytes(), in_.pinned.memory.get() + offset);
    } else {
      device.Upload(place, input.data(), input.bytes());
    }
  }
  device.Upload(in_.memory.memory.get(), in_.pinned.memory.get(), in_.small_bytes);
}

void Transfers::Expect(const Device& device, absl::Span<Tensor> outputs,
                       std::vector<std::byte*>& addresses) {
  out_.Arrange(device, outputs);
  addresses.resize(outputs.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    const int64_t offset = out_.offsets[index];
    addresses[index] = offset == Dock::kInPlace ? outputs[index].mirror()->ToOverwrite()
                                                : out_.memory.memory.get() + offset;
  }
}

void Transfers::Receive(const Device& device, absl::Span<Tensor> outputs) {
  if (std::ranges::count(out_.offsets, Dock::kInPlace) == std::ssize(outputs)) return;
  device.Download(out_.pinned.memory.get(), out_.memory.memory.get(), out_.small_bytes);
  for (size_t index = 0; index < outputs.size(); ++index) {
    Tensor& output = outputs[index];
    if (out_.offsets[index] == Dock::kInPlace || IsSmall(output, device)) continue;
    const std::byte* place = out_.memory.memory.get() + out_.offsets[index];
    if (output.device() == &device) {
      device.Copy(output.mirror()->ToOverwrite(), place, output.bytes());
    } else {
      device.Download(output.mutable_data(), place, output.bytes());
    }
  }
  device.Wait();
  for (size_t index = 0; index < outputs.size(); ++index) {
    Tensor& output = outputs[index];
    if (!IsSmall(output, device)) continue;
    std::copy_n(out_.pinned.memory.get() + out_.offsets[index], output.bytes(),
                output.mutable_data());
  }
}

}  // namespace flatgrad::runtime
