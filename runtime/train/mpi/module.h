// What libflatgrad_mpi.so offers. It alone links MPI, so that nothing else needs it. Internal.
#pragma once

#include <cstdint>

namespace flatgrad::runtime {

// Each returns null, or else what went wrong.
struct MpiModule {
  const char* (*join)(int* rank, int* size);
  const char* (*sum)(void* values, int64_t count, bool doubles);
  const char* (*broadcast)(void* bytes, int64_t count);
  const char* (*leave)();
};

inline constexpr char kMpiModuleFile[] = "libflatgrad_mpi.so";
inline constexpr char kMpiModuleSymbol[] = "flatgrad_mpi_module_v1";

}  // namespace flatgrad::runtime
