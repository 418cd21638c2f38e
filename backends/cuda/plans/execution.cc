#include "backends/cuda/plans/execution.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "graph/mirror.h"

namespace flatgrad::cuda {
namespace {

constexpr size_t kMostReplays = 4;

}  // namespace

GpuExecution::GpuExecution(const GpuExecutable& plan)
    : plan_(plan), gpu_(*plan.settings.gpu), key_index_(plan.list.buffers.size()) {
  for (int id = 0; id < std::ssize(plan.list.buffers); ++id) {
    const Buffer& buffer = plan.list.buffers[id];
    key_index_[id] = static_cast<int>(given_.size());
    if (buffer.kind == Buffer::kInput || buffer.kind == Buffer::kOutput) given_.push_back(id);
    if (plan.settings.keeps_buffers_apart) apart_.push_back(gpu_.AllocateExactly(buffer.bytes));
  }
  key_.resize(given_.size() + 1);
  if (plan.list.checks.empty()) return;
  const int64_t bytes = std::ssize(plan.list.checks) * SizeOf(kInt32);
  flags_ = gpu_.AllocatePinned(bytes);
  std::memset(flags_.get(), 0, bytes);
}

void GpuExecution::Bind(const ops::Buffers& buffers, runtime::Workspace& workspace) {
  try {
    workspace.arena.Reserve(plan_.arena_bytes, [&] { return gpu_.Allocate(plan_.arena_bytes); });
  } catch (const Refusal& refusal) {
    throw runtime::LineRefusal{plan_.largest_origin, refusal.status};
  }
  for (size_t index = 0; index < given_.size(); ++index) {
    const Buffer& buffer = plan_.list.buffers[given_[index]];
    key_[index] = buffer.kind == Buffer::kOutput
                      ? buffers.outputs[buffer.place]
                      : const_cast<std::byte*>(buffers.inputs[buffer.place]);
  }
  key_.back() = workspace.arena.memory.get();
}

std::byte* GpuExecution::AddressOf(Place place) const {
  const Buffer& buffer = plan_.list.buffers[place.buffer];
  switch (buffer.kind) {
    case Buffer::kArena:
      return (apart_.empty() ? key_.back() + buffer.place : apart_[place.buffer].get()) +
             place.offset_bytes;
    case Buffer::kConstant:
      return const_cast<std::byte*>(plan_.constants[buffer.place].mirror()->address()) +
             place.offset_bytes;
    case Buffer::kFlags:
      return flags_.get() + place.offset_bytes;
    default:
      return key_[key_index_[place.buffer]] + place.offset_bytes;
  }
}

void GpuExecution::Enqueue(const Launch& launch, CUstream stream) {
  if (launch.kernel == nullptr) {
    const auto& call = std::get<LibraryCall>(plan_.FirstStep(launch).work);
    addresses_.clear();
    for (const Touch& touch : call.touches) addresses_.push_back(AddressOf(touch.place));
    return call.enqueue(addresses_, stream);
  }
  words_ = launch.call.words;
  for (const Touch& touch : launch.call.touches) {
    const auto address = reinterpret_cast<uint64_t>(AddressOf(touch.place));
    std::memcpy(&words_[touch.word], &address, sizeof address);
  }
  void* arguments[] = {words_.data()};
  Must(Driver().cuLaunchKernel(launch.kernel, launch.call.blocks, 1, 1, kThreads, 1, 1,
                               launch.call.shared_bytes, stream, arguments, nullptr),
       "it started a kernel");
}

void GpuExecution::RunOnHost(const Launch& launch, const ops::RunControl& control) {
  const Step& step = plan_.FirstStep(launch);
  const auto& call = std::get<HostCall>(step.work);
  auto touch = call.touches.begin();
  std::vector<Tensor> operands;
  for (const auto& [type, constant] : call.operands) {
    Tensor& operand = operands.emplace_back(constant ? constant : Tensor::Uninitialized(type));
    if (!constant)
      gpu_.Download(operand.mutable_data(), AddressOf(touch++->place), operand.bytes());
  }
  Wait();
  std::vector<Tensor> results;
  runtime::RunMemory memory;
  try {
    runtime::PlanRun(*call.plan).Run(operands, results, memory, control);
  } catch (const Refusal& refusal) {
    throw runtime::LineRefusal{step.nodes.empty() ? -1 : step.nodes[0], refusal.status};
  }
  for (const Tensor& result : results)
    gpu_.Upload(AddressOf(touch++->place), result.data(), result.bytes());
  gpu_.Wait();
}

void GpuExecution::EnqueueOnBranches(const Segment& segment) {
  const auto wait = [](CUstream stream, const Event& event) {
    Must(Driver().cuStreamWaitEvent(stream, event.get(), 0), "it ordered its streams");
  };
  const Event start = Record(gpu_.Stream());
  std::vector<Event> ends(segment.end - segment.begin);
  std::array<bool, kStreams> has_forked = {true};
  for (int index = segment.begin; index < segment.end; ++index) {
    const Launch& launch = plan_.launches[index];
    CUstream stream = gpu_.Stream(launch.stream);
    if (!std::exchange(has_forked[launch.stream], true) && launch.waits.empty())
      wait(stream, start);
    for (const int source : launch.waits) wait(stream, ends[source - segment.begin]);
    Enqueue(launch, stream);
    if (launch.is_awaited) ends[index - segment.begin] = Record(stream);
  }
  for (int branch = 1; branch < kStreams; ++branch) {
    if (has_forked[branch]) wait(gpu_.Stream(), Record(gpu_.Stream(branch)));
  }
}

// Updating a graph takes two thirds of the time of making one, but a library may have chosen other
// kernels for other addresses.
void GpuExecution::Capture(const Segment& segment, std::shared_ptr<CUgraphExec_st>& graph) {
  for (int index = segment.begin; index < segment.end; ++index)
    gpu_.Stream(plan_.launches[index].stream);
  const auto captured = gpu_.Capture([&] { EnqueueOnBranches(segment); });
  CUgraphExecUpdateResultInfo ignored;
  if (graph && Driver().cuGraphExecUpdate(graph.get(), captured.get(), &ignored) == CUDA_SUCCESS)
    return;
  CUgraphExec made = nullptr;
  Must(Driver().cuGraphInstantiate(&made, captured.get(), 0), "it made a graph");
  graph.reset(made, [&gpu = gpu_](CUgraphExec given) {
    const Gpu::Scope scope(gpu);
    Driver().cuGraphExecDestroy(given);
  });
}

// A thread's first run has none. It may be the only one, and lets the libraries set themselves up,
// which they cannot do in a capture.
const GpuExecution::Replay* GpuExecution::FindReplay() {
  auto found = std::ranges::find(replays_, key_, &Replay::key);
  if (found == replays_.end()) {
    if (std::ranges::count(warm_queues_, gpu_.Stream()) == 0) return nullptr;
    if (replays_.size() < kMostReplays)
      replays_.emplace_back().graphs.resize(plan_.segments.size());
    found = replays_.end() - 1;
    found->key.clear();
    for (size_t index = 0; index < plan_.segments.size(); ++index) {
      const Segment& segment = plan_.segments[index];
      if (segment.end > segment.begin) Capture(segment, found->graphs[index]);
    }
    found->key = key_;
  }
  std::rotate(replays_.begin(), found, found + 1);
  return &replays_.front();
}

void GpuExecution::RunSegments(const ops::RunControl& control) {
  const Replay* replay = FindReplay();
  CUstream queue = gpu_.Stream();
  for (size_t index = 0; index < plan_.segments.size(); ++index) {
    const Segment& segment = plan_.segments[index];
    control.RefuseIfCancelled();
    if (replay == nullptr) {
      for (int launch = segment.begin; launch < segment.end; ++launch)
        Enqueue(plan_.launches[launch], queue);
    } else if (replay->graphs[index]) {
      Must(Driver().cuGraphLaunch(replay->graphs[index].get(), queue), "it started a graph");
    }
    if (segment.host_launch) RunOnHost(plan_.launches[*segment.host_launch], control);
  }
  if (replay == nullptr) warm_queues_.push_back(queue);
}

void GpuExecution::Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
                       const ops::RunControl& control) {
  const Gpu::Scope scope(gpu_);
  try {
    Bind(buffers, workspace);
    RunSegments(control);
  } catch (...) {
    // The caller is about to let go of memory that queued work may use.
    Driver().cuStreamSynchronize(gpu_.Stream());
    throw;
  }
}

void GpuExecution::Wait() {
  gpu_.Wait();
  RefuseIfFlagged();
}

void GpuExecution::RefuseIfFlagged() {
  const absl::Span<int32_t> flags(reinterpret_cast<int32_t*>(flags_.get()),
                                  plan_.list.checks.size());
  const auto* raised = std::ranges::find(flags, 1);
  if (raised == flags.end()) return;
  const Check& check = plan_.list.checks[raised - flags.begin()];
  std::ranges::fill(flags, 0);
  std::vector<Tensor> evidence;
  for (const auto& [place, type] : check.evidence) {
    gpu_.Download(evidence.emplace_back(Tensor::Uninitialized(type)).mutable_data(),
                  AddressOf(place), type.bytes());
  }
  gpu_.Wait();
  const absl::Status status = Guarded([&] { check.refuse(std::move(evidence)); });
  throw runtime::LineRefusal{
      check.origin,
      status.ok() ? absl::InvalidArgumentError("an input changed while the GPU read it") : status};
}

std::unique_ptr<runtime::Execution> GpuExecutable::NewExecution() const {
  return std::make_unique<GpuExecution>(*this);
}

}  // namespace flatgrad::cuda
