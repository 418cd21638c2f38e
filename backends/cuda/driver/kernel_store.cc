#include "backends/cuda/driver/kernel_store.h"

#include <nvrtc.h>

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "backends/cuda/driver/image_cache.h"
#include "base/refusal.h"
#include "base/threads.h"

namespace flatgrad::cuda {
namespace {

// Part of each program's 40 ms is under NVRTC's own lock, so more than this gain nothing.
constexpr size_t kMostPrograms = 12;

struct NvrtcCalls {
  SharedLibrary library;
  // NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
  FLATGRAD_CALL(nvrtcVersion);
  FLATGRAD_CALL(nvrtcGetErrorString);
  FLATGRAD_CALL(nvrtcCreateProgram);
  FLATGRAD_CALL(nvrtcDestroyProgram);
  FLATGRAD_CALL(nvrtcCompileProgram);
  FLATGRAD_CALL(nvrtcGetProgramLogSize);
  FLATGRAD_CALL(nvrtcGetProgramLog);
  FLATGRAD_CALL(nvrtcGetCUBINSize);
  FLATGRAD_CALL(nvrtcGetCUBIN);
  // NOLINTEND(readability-identifier-naming)
};

const NvrtcCalls& Nvrtc() {
  static const auto& calls = *new NvrtcCalls{SharedLibrary::OfToolkit("libnvrtc")};
  return calls;
}

void MustCompile(nvrtcResult status, absl::string_view log = "") {
  if (status == NVRTC_SUCCESS) return;
  RefuseWith(absl::StatusCode::kInternal,
             absl::StrCat("NVRTC could not compile the GPU's kernels: ",
                          Nvrtc().nvrtcGetErrorString(status), "\n", log));
}

std::string NvrtcVersion() {
  int major = 0;
  int minor = 0;
  MustCompile(Nvrtc().nvrtcVersion(&major, &minor));
  return absl::StrCat(major, ".", minor);
}

std::string CompileProgram(const std::string& text, int architecture) {
  // NVRTC asks for this by name, and so gets the one that we have found.
  static const auto& builtins [[maybe_unused]] =
      *new SharedLibrary("libnvrtc-builtins.so." + NvrtcVersion(), "all of NVRTC");
  nvrtcProgram program = nullptr;
  MustCompile(
      Nvrtc().nvrtcCreateProgram(&program, text.c_str(), "flatgrad.cu", 0, nullptr, nullptr));
  const std::shared_ptr<nvrtcProgram> owner(&program, Nvrtc().nvrtcDestroyProgram);
  const std::string target = absl::StrCat("--gpu-architecture=sm_", architecture);
  // A contraction that the compiler chooses would make bits depend on what is fused.
  const char* const options[] = {target.c_str(), "--std=c++20", "--fmad=false"};
  const nvrtcResult status = Nvrtc().nvrtcCompileProgram(program, std::size(options), options);
  const auto read = [&](auto find_size, auto fill) {
    size_t size = 0;
    MustCompile(find_size(program, &size));
    std::string bytes(size, '\0');
    MustCompile(fill(program, bytes.data()));
    return bytes;
  };
  MustCompile(status, read(Nvrtc().nvrtcGetProgramLogSize, Nvrtc().nvrtcGetProgramLog).c_str());
  return read(Nvrtc().nvrtcGetCUBINSize, Nvrtc().nvrtcGetCUBIN);
}

// Modules are never unloaded. Kernels take their sizes as arguments, so their number stays small.
class LoadedKernels {
 public:
  CUfunction Find(const Gpu& gpu, const std::string& name) {
    const std::lock_guard lock(mutex_);
    const auto found = functions_.find(std::pair(&gpu, name));
    return found == functions_.end() ? nullptr : found->second;
  }

  void Load(const Gpu& gpu, const std::string& image, absl::Span<const std::string> names) {
    const Gpu::Scope scope(gpu);
    const std::lock_guard lock(mutex_);
    CUmodule& module = modules_[{&gpu, Fingerprint(image)}];
    if (module == nullptr) Must(Driver().cuModuleLoadData(&module, image.data()), "it loaded code");
    for (const std::string& name : names) {
      CUfunction function = nullptr;
      Must(Driver().cuModuleGetFunction(&function, module, name.c_str()), "it loaded code");
      functions_.try_emplace({&gpu, name}, function);
    }
  }

 private:
  using Key = std::pair<const Gpu*, std::string>;

  std::mutex mutex_;
  std::map<Key, CUmodule> modules_;
  std::map<Key, CUfunction> functions_;
};

struct Batch {
  void Add(const KernelSource& source, const std::string& name) {
    for (const auto& need : source.needs) {
      if (defined.insert(need->fingerprint).second) text += need->text;
    }
    absl::StrAppend(&text, "KERNEL ", name, source.signature_and_body);
    names.push_back(name);
    weight += source.needs.size();
  }

  std::string text;
  std::vector<std::string> names;
  absl::flat_hash_set<std::string> defined;
  size_t weight = 0;
};

}  // namespace

std::vector<CUfunction> FindKernels(const Gpu& gpu, const Definition& preamble,
                                    absl::Span<const KernelSource> sources) {
  static auto& loaded = *new LoadedKernels;
  static const auto& disk = *new ImageCache(ImageCache::UsualFolder());
  const std::string setting =
      absl::StrCat(gpu.name(), " ", gpu.architecture(), " ", NvrtcVersion(), preamble.fingerprint);

  std::vector<std::string> names;
  std::map<std::string, const KernelSource*> missing;
  for (const KernelSource& source : sources) {
    std::string key = setting;
    for (const auto& need : source.needs) key += need->fingerprint;
    const std::string& name =
        names.emplace_back("k" + Fingerprint(key + source.signature_and_body));
    if (missing.contains(name) || loaded.Find(gpu, name) != nullptr) continue;
    if (const std::optional<std::string> image = disk.Find(name)) {
      loaded.Load(gpu, *image, {name});
    } else {
      missing[name] = &source;
    }
  }

  std::vector<Batch> batches(
      std::min({missing.size(), static_cast<size_t>(runtime::ArenaThreads()), kMostPrograms}),
      {preamble.text});
  // Those with the most functions first, each to the batch with the fewest.
  std::vector<std::pair<std::string, const KernelSource*>> sorted(missing.begin(), missing.end());
  std::ranges::stable_sort(sorted, std::greater(),
                           [](const auto& each) { return each.second->needs.size(); });
  for (const auto& [name, source] : sorted)
    std::ranges::min_element(batches, {}, &Batch::weight)->Add(*source, name);
  runtime::ForEachInParallel(batches.size(), [&](size_t index) {
    const std::string image = CompileProgram(batches[index].text, gpu.architecture());
    loaded.Load(gpu, image, batches[index].names);
    disk.Keep(batches[index].names, image);
  });

  std::vector<CUfunction> functions;
  functions.reserve(names.size());
  for (const std::string& name : names) functions.push_back(loaded.Find(gpu, name));
  return functions;
}

}  // namespace flatgrad::cuda
