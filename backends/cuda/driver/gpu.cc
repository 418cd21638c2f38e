#include "backends/cuda/driver/gpu.h"

#include <array>
#include <cstdlib>
#include <map>

#include "absl/strings/numbers.h"
#include "base/memory.h"
#include "base/refusal.h"

namespace flatgrad::cuda {
namespace {

// What stays with the process, and so from other libraries, once no model needs it.
constexpr int64_t kMostIdleBytes = int64_t{1} << 30;
constexpr int64_t kMostIdlePinnedBytes = int64_t{64} << 20;

CUdeviceptr AddressOf(const std::byte* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <typename... Pieces>
[[noreturn]] void RefuseUnavailable(const Pieces&... pieces) {
  RefuseWith(absl::StatusCode::kUnavailable, absl::StrCat(pieces...));
}

int CountGpus() {
  const CUresult status = Driver().cuInit(0);
  int count = 0;
  if (status != CUDA_ERROR_NO_DEVICE) {
    Must(status, "its driver started");
    Must(Driver().cuDeviceGetCount(&count), "its driver started");
  }
  if (count == 0) {
    RefuseUnavailable(
        "NVIDIA's driver finds no GPU. Install one, or see that CUDA_VISIBLE_DEVICES ",
        "does not hide it and that a container has been given it.");
  }
  int version = 0;
  Must(Driver().cuDriverGetVersion(&version), "its driver started");
  if (version / 1000 < kToolkit) {
    RefuseUnavailable("NVIDIA's driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
                      ". Install one for CUDA ", kToolkit, " or later.");
  }
  return count;
}

// Among the processes on this machine, as Open MPI, MPICH, MVAPICH and Slurm tell it.
int LocalRank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    int rank = 0;
    const char* text = secure_getenv(name);
    if (text != nullptr && absl::SimpleAtoi(text, &rank) && rank >= 0) return rank;
  }
  return 0;
}

}  // namespace

// Streams are never destroyed, since other libraries may have been told of them.
struct Gpu::Streams {
  ~Streams() {
    for (const auto& [gpu, streams] : of_gpu) {
      const std::lock_guard lock(gpu->mutex_);
      for (CUstream stream : streams) {
        if (stream != nullptr) gpu->spare_streams_.push_back(stream);
      }
    }
  }

  std::map<const Gpu*, std::array<CUstream, kStreams>> of_gpu;
};

const Gpu& Gpu::Open(std::optional<int> index) {
  static const int kCount = CountGpus();
  static const int kOwn = LocalRank() % kCount;
  static auto& mutex = *new std::mutex;
  static auto& gpus = *new std::vector<const Gpu*>(kCount);
  const int chosen = index.value_or(kOwn);
  if (chosen >= kCount) {
    RefuseUnavailable("there is no GPU number ", chosen, ". The driver finds ", kCount,
                      ", and numbers them from 0.");
  }
  const std::lock_guard lock(mutex);
  if (gpus[chosen] == nullptr) gpus[chosen] = new Gpu(chosen);
  return *gpus[chosen];
}

Gpu::Gpu(int index)
    : index_(index),
      memory_({[this](int64_t bytes) { return TakeMemory(bytes, /*pinned=*/false); },
               [this](std::byte* block) { GiveMemory(block, /*pinned=*/false); },
               [this] {
                 if (lends_) WaitFor(nullptr);
               }},
              kMostIdleBytes),
      pinned_({[this](int64_t bytes) { return TakeMemory(bytes, /*pinned=*/true); },
               [this](std::byte* block) { GiveMemory(block, /*pinned=*/true); }, [] {}},
              kMostIdlePinnedBytes) {
  constexpr const char* kDoing = "it was opened";
  CUdevice device = 0;
  Must(Driver().cuDeviceGet(&device, index), kDoing);
  std::array<char, 256> name{};
  Must(Driver().cuDeviceGetName(name.data(), name.size() - 1, device), kDoing);
  name_ = name.data();
  for (const CUdevice_attribute digit : {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                         CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR}) {
    int value = 0;
    Must(Driver().cuDeviceGetAttribute(&value, digit, device), kDoing);
    architecture_ = 10 * architecture_ + value;
  }
  constexpr int kOldest = 75;  // That CUDA 13 compiles for.
  if (architecture_ < kOldest) {
    RefuseUnavailable("GPU ", index, " (", name_, ") has compute capability ", architecture_ / 10,
                      ".", architecture_ % 10, ", and flatgrad needs 7.5 or more.");
  }
  Must(Driver().cuDevicePrimaryCtxRetain(&context_, device), kDoing);
}

// A failure here shows in the call that follows.
Gpu::Scope::Scope(const Gpu& gpu) {
  Driver().cuCtxGetCurrent(&before_);
  changed_ = before_ != gpu.context_;
  if (changed_) Driver().cuCtxSetCurrent(gpu.context_);
}

Gpu::Scope::~Scope() {
  if (changed_) Driver().cuCtxSetCurrent(before_);
}

CUstream Gpu::Stream(int which) const {
  thread_local Streams own;
  CUstream& stream = own.of_gpu[this][which];
  if (stream != nullptr) return stream;
  const std::lock_guard lock(mutex_);
  if (spare_streams_.empty()) {
    Must(Driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "it made a stream");
  } else {
    stream = spare_streams_.back();
    spare_streams_.pop_back();
  }
  return stream;
}

std::shared_ptr<CUgraph_st> Gpu::Capture(absl::FunctionRef<void()> enqueue) const {
  constexpr const char* kDoing = "it captured a graph";
  const std::shared_lock lock(capturing_);
  Must(Driver().cuStreamBeginCapture(Stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), kDoing);
  const absl::Status status = Guarded(enqueue);
  CUgraph graph = nullptr;
  const CUresult ended = Driver().cuStreamEndCapture(Stream(), &graph);
  std::shared_ptr<CUgraph_st> owner;
  if (ended == CUDA_SUCCESS) owner.reset(graph, Driver().cuGraphDestroy);
  OrRefuse(status);
  Must(ended, kDoing);
  return owner;
}

std::byte* Gpu::TakeMemory(int64_t bytes, bool pinned) const {
  const Scope scope(*this);
  void* pointer = nullptr;
  CUdeviceptr address = 0;
  const CUresult status =
      pinned ? Driver().cuMemAllocHost(&pointer, bytes) : Driver().cuMemAlloc(&address, bytes);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  Must(status, "it allocated memory");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  return pinned ? static_cast<std::byte*>(pointer) : reinterpret_cast<std::byte*>(address);
}

// It fails only once the process is ending, or the GPU has failed already.
void Gpu::GiveMemory(std::byte* block, bool pinned) const {
  const Scope scope(*this);
  pinned ? Driver().cuMemFreeHost(block) : Driver().cuMemFree(AddressOf(block));
}

void Gpu::RefuseShortage(int64_t bytes) const {
  const Scope scope(*this);
  size_t free = 0;
  size_t total = 0;
  Driver().cuMemGetInfo(&free, &total);
  RefuseWith(absl::StatusCode::kResourceExhausted,
             absl::StrCat("GPU ", index_, " is out of memory: ", DivideRoundingUp(bytes, 1 << 20),
                          " MiB more are needed, and ", free >> 20, " of its ", total >> 20,
                          " MiB are free. Use a smaller batch, or give --memory-limit."));
}

std::shared_ptr<std::byte> Gpu::Allocate(int64_t bytes) const {
  if (std::shared_ptr<std::byte> block = memory_.Take(bytes)) return block;
  RefuseShortage(bytes);
}

std::shared_ptr<std::byte> Gpu::AllocateExactly(int64_t bytes) const {
  std::byte* block = TakeMemory(std::max<int64_t>(bytes, 1), /*pinned=*/false);
  if (block == nullptr) RefuseShortage(bytes);
  return {block, [this](std::byte* given) { GiveMemory(given, /*pinned=*/false); }};
}

std::shared_ptr<std::byte> Gpu::AllocatePinned(int64_t bytes) const {
  if (std::shared_ptr<std::byte> block = pinned_.Take(bytes)) return block;
  RefuseWith(absl::StatusCode::kResourceExhausted,
             absl::StrCat("the host cannot pin ", bytes, " bytes of memory for the GPU."));
}

void Gpu::Upload(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  Must(Driver().cuMemcpyHtoDAsync(AddressOf(to), from, bytes, Stream()), "an array went to it");
}

void Gpu::Download(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  Must(Driver().cuMemcpyDtoHAsync(to, AddressOf(from), bytes, Stream()), "an array came from it");
}

void Gpu::Copy(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  Must(Driver().cuMemcpyDtoDAsync(AddressOf(to), AddressOf(from), bytes, Stream()),
       "it copied an array");
}

void Gpu::Zero(std::byte* to, int64_t bytes) const {
  if (bytes == 0) return;
  const Scope scope(*this);
  Must(Driver().cuMemsetD8Async(AddressOf(to), 0, bytes, Stream()), "it cleared an array");
}

void Gpu::Wait() const {
  const Scope scope(*this);
  Must(Driver().cuStreamSynchronize(Stream()), "it ran");
}

void* Gpu::queue() const {
  const Scope scope(*this);
  return Stream();
}

void Gpu::WaitFor(void* queue) const {
  constexpr const char* kDoing = "it finished the caller's work";
  const Scope scope(*this);
  if (queue != nullptr)
    return Must(Driver().cuStreamSynchronize(static_cast<CUstream>(queue)), kDoing);
  const std::unique_lock lock(capturing_);
  Must(Driver().cuCtxSynchronize(), kDoing);
}

Event Record(CUstream stream, bool timed) {
  CUevent made = nullptr;
  Must(Driver().cuEventCreate(&made, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
       "it made an event");
  Event event(made, Driver().cuEventDestroy);
  Must(Driver().cuEventRecord(made, stream), "it recorded an event");
  return event;
}

}  // namespace flatgrad::cuda
