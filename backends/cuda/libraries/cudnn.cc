#include "backends/cuda/libraries/cudnn.h"

#include <cudnn.h>

#include <algorithm>

#include "base/refusal.h"

namespace flatgrad::cuda {
namespace {

using primitives::ConvPass;
using primitives::WindowAxis;

struct CudnnCalls {
  SharedLibrary library;
  // cuDNN asks for these by name, and so gets the ones that we have found.
  SharedLibrary cublas = SharedLibrary::OfToolkit("libcublasLt");
  SharedLibrary nvrtc = SharedLibrary::OfToolkit("libnvrtc");
  // NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
  FLATGRAD_CALL(cudnnGetErrorString);
  FLATGRAD_CALL(cudnnCreate);
  FLATGRAD_CALL(cudnnSetStream);
  FLATGRAD_CALL(cudnnBackendCreateDescriptor);
  FLATGRAD_CALL(cudnnBackendDestroyDescriptor);
  FLATGRAD_CALL(cudnnBackendSetAttribute);
  FLATGRAD_CALL(cudnnBackendGetAttribute);
  FLATGRAD_CALL(cudnnBackendFinalize);
  FLATGRAD_CALL(cudnnBackendExecute);
  // NOLINTEND(readability-identifier-naming)
};

const CudnnCalls& Cudnn() {
  static const auto& calls =
      *new CudnnCalls{{absl::StrCat("libcudnn.so.", CUDNN_MAJOR),
                       absl::StrCat("cuDNN ", CUDNN_MAJOR, ", or for Python flatgrad[cuda]")}};
  return calls;
}

void Must(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  RefuseWith(absl::StatusCode::kInternal,
             absl::StrCat("cuDNN failed with ", Cudnn().cudnnGetErrorString(status), "."));
}

// A handle serves one thread at a time, so each thread's queue has its own.
cudnnHandle_t HandleOf(const Gpu& gpu) {
  static auto& mutex = *new std::mutex;
  static auto& handles = *new std::map<CUstream, cudnnHandle_t>;
  const std::lock_guard lock(mutex);
  cudnnHandle_t& handle = handles[gpu.Stream()];
  if (handle == nullptr) Must(Cudnn().cudnnCreate(&handle));
  return handle;
}

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    Must(Cudnn().cudnnBackendCreateDescriptor(type, &raw_));
    owner_.reset(raw_, Cudnn().cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t raw() const { return raw_; }
  cudnnStatus_t status() const { return status_; }  // The first failure, of it or of its parts.
  bool ok() const { return status_ == CUDNN_STATUS_SUCCESS; }

  Descriptor& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                  const auto& first, int64_t count = 1) {
    if (ok())
      status_ = Cudnn().cudnnBackendSetAttribute(raw_, name, type, count,
                                                 static_cast<const void*>(&first));
    return *this;
  }
  Descriptor& Set(cudnnBackendAttributeName_t name, const Ints& values) {
    return Set(name, CUDNN_TYPE_INT64, values[0], std::ssize(values));
  }
  Descriptor& Set(cudnnBackendAttributeName_t name, const Descriptor& part) {
    if (ok()) status_ = part.status_;
    parts_.push_back(part);
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.raw_);
  }
  Descriptor& Finalize() {
    if (ok()) status_ = Cudnn().cudnnBackendFinalize(raw_);
    return *this;
  }

  // How many values there are, or -1.
  int64_t Get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room,
              void* values) const {
    int64_t count = 0;
    const bool got = ok() && Cudnn().cudnnBackendGetAttribute(raw_, name, type, room, &count,
                                                              values) == CUDNN_STATUS_SUCCESS;
    return got ? count : -1;
  }

 private:
  cudnnBackendDescriptor_t raw_ = nullptr;
  std::shared_ptr<void> owner_;
  std::vector<Descriptor> parts_;
  cudnnStatus_t status_ = CUDNN_STATUS_SUCCESS;
};

// cuDNN takes two axes or three.
absl::Span<const WindowAxis> AxesOf(const ConvolutionSpec& spec) {
  const WindowAxis& depth = spec.shape.window.axes[0];
  const bool is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.pad == 0;
  return primitives::AxesInUse(spec.shape.window, is_flat ? 2 : 3);
}

// What makes the window end where the last output's does, unless the input already reaches there.
int64_t PadAfter(const WindowAxis& axis) {
  const int64_t needed = (axis.output - 1) * axis.stride + axis.reach() - axis.pad - axis.input;
  // Most engines want both sides alike.
  return needed <= axis.pad && axis.pad < needed + axis.stride ? axis.pad
                                                               : std::max<int64_t>(needed, 0);
}

Descriptor TensorOf(const ConvolutionSpec& spec, char id, Ints sizes, int64_t WindowAxis::*side) {
  for (const WindowAxis& axis : AxesOf(spec)) sizes.push_back(axis.*side);
  Ints order = Iota(std::ssize(sizes));
  if (!spec.channels_first) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const Ints strides = Permuted(DenseStrides(Permuted(sizes, order)), InversePermutation(order));
  const cudnnDataType_t type = spec.dtype == kFloat64   ? CUDNN_DATA_DOUBLE
                               : spec.dtype == kFloat32 ? CUDNN_DATA_FLOAT
                                                        : CUDNN_DATA_BFLOAT16;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Ints{id})
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Ints{Device::kOperandAlignment})
      .Finalize();
}

Descriptor GraphOf(const ConvolutionSpec& spec, cudnnHandle_t handle) {
  const auto each = [&](auto field) {
    Ints values;
    for (const WindowAxis& axis : AxesOf(spec)) values.push_back(std::invoke(field, axis));
    return values;
  };
  const bool is_wide = spec.dtype == kFloat64;
  const auto& [batch, groups, in_channels, out_channels, window] = spec.shape;
  // The groups follow from the channels of x and w.
  const Descriptor parts[] = {
      TensorOf(spec, 'x', {batch, groups * in_channels}, &WindowAxis::input),
      TensorOf(spec, 'w', {groups * out_channels, in_channels}, &WindowAxis::kernel),
      TensorOf(spec, 'y', {batch, groups * out_channels}, &WindowAxis::output),
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
               is_wide ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT)
          .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
               CUDNN_CROSS_CORRELATION)
          .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Ints{std::ssize(AxesOf(spec))})
          .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, each(&WindowAxis::pad))
          .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, each(PadAfter))
          .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, each(&WindowAxis::dilation))
          .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, each(&WindowAxis::stride))
          .Finalize()};

  struct Names {
    cudnnBackendDescriptorType_t operation;
    cudnnBackendAttributeName_t parts[4];
    cudnnBackendAttributeName_t factors[2];
  };
  // clang-format off
#define FLATGRAD_OF(pass, part) CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##part
#define FLATGRAD_NAMES(operation, pass, x, w, y) \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##operation##_DESCRIPTOR, \
   {FLATGRAD_OF(pass, x), FLATGRAD_OF(pass, w), FLATGRAD_OF(pass, y), FLATGRAD_OF(pass, CONV_DESC)}, \
   {FLATGRAD_OF(pass, ALPHA), FLATGRAD_OF(pass, BETA)}}
  constexpr Names kNames[] = {FLATGRAD_NAMES(FORWARD, FORWARD, X, W, Y),
                              FLATGRAD_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                              FLATGRAD_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};
  // clang-format on
  const Names& names = kNames[static_cast<int>(spec.pass)];
  Descriptor operation(names.operation);
  for (size_t index = 0; index < std::size(parts); ++index)
    operation.Set(names.parts[index], parts[index]);
  for (const int index : {0, 1}) {
    is_wide ? operation.Set(names.factors[index], CUDNN_TYPE_DOUBLE, 1.0 - index)
            : operation.Set(names.factors[index], CUDNN_TYPE_FLOAT, index == 0 ? 1.0F : 0.0F);
  }
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation.Finalize())
      .Finalize();
}

// The likeliest to be fast come first. Nothing is timed, so the choice is the same in every
// process.
std::vector<Descriptor> Candidates(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .Finalize();
  const auto results = [&](int64_t room, void* values) {
    return std::max<int64_t>(
        heuristic.Get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, values),
        0);
  };
  std::vector<Descriptor> candidates;
  std::vector<cudnnBackendDescriptor_t> raw(results(0, nullptr));
  if (raw.empty()) return {};
  for (auto& one : raw) one = candidates.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw();
  candidates.erase(candidates.begin() + results(std::ssize(raw), static_cast<void*>(raw.data())),
                   candidates.end());
  return candidates;
}

// Transforms of Fourier and Winograd spread a NaN to results that do not depend on it, and turn
// exact zeros into noise.
bool KeepsTheRules(const Descriptor& candidate, const ConvolutionSpec& spec) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t raw = engine.raw();
  if (candidate.Get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                    static_cast<void*>(&raw)) < 0)
    return false;
  cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  const int64_t count = engine.Get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                   std::size(notes), notes);
  return count >= 0 && std::none_of(notes, notes + count, [&](cudnnBackendNumericalNote_t note) {
           switch (note) {
             case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
               return spec.dtype == kFloat32 && !spec.tf32;
             case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
             case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
             case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
             case CUDNN_NUMERICAL_NOTE_FFT:
             case CUDNN_NUMERICAL_NOTE_WINOGRAD:
               return true;
             default:
               return false;
           }
         });
}

void Enqueue(const Gpu* gpu, const Descriptor& plan, ConvPass pass,
             absl::Span<std::byte* const> addresses, CUstream stream) {
  constexpr const char* kOrders[] = {"xwy", "ywx", "xyw"};
  const char* order = kOrders[static_cast<int>(pass)];
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Ints(order, order + 3))
      .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses[0], 3)
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
           addresses.size() > 3 ? addresses[3] : nullptr)
      .Finalize();
  Must(pack.status());
  cudnnHandle_t handle = HandleOf(*gpu);
  Must(Cudnn().cudnnSetStream(handle, stream));
  Must(Cudnn().cudnnBackendExecute(handle, plan.raw(), pack.raw()));
}

std::optional<LibraryPlan> Plan(const Gpu& gpu, const ConvolutionSpec& spec) {
  const primitives::ConvShape& shape = spec.shape;
  const int64_t largest = shape.batch * shape.groups *
                          std::max(shape.window.inputs() * shape.in_channels,
                                   shape.window.outputs() * shape.out_channels);
  if (std::max(largest, shape.weights()) > INT32_MAX) return std::nullopt;
  cudnnHandle_t handle = HandleOf(gpu);
  const Descriptor graph = GraphOf(spec, handle);
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& candidate : Candidates(graph, mode)) {
      if (!KeepsTheRules(candidate, spec)) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
          .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidate)
          .Finalize();
      int64_t bytes = 0;
      if (plan.Get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes) < 0)
        continue;
      if (bytes <= spec.most_workspace_bytes)
        return LibraryPlan{bytes, std::bind_front(Enqueue, &gpu, plan, spec.pass)};
    }
  }
  return std::nullopt;
}

}  // namespace

Ints ConvolutionSpec::Key() const {
  Ints key = EncodeWindow(shape.window);
  key.insert(key.end(), {shape.batch, shape.groups, shape.in_channels, shape.out_channels,
                         static_cast<int>(pass), static_cast<int>(dtype), tf32 ? 1 : 0,
                         channels_first ? 1 : 0, most_workspace_bytes});
  return key;
}

std::optional<LibraryPlan> PlanConvolution(const Gpu& gpu, const ConvolutionSpec& spec) {
  return Remembered(gpu, spec, Plan);
}

}  // namespace flatgrad::cuda
