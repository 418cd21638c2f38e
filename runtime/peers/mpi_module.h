// What libflatgrad_mpi.so offers. It alone links MPI, so that nothing else needs it. Internal.
#pragma once

#include <cstdint>

namespace flatgrad::runtime {

// Each returns null, or else what went wrong.
struct MpiModule {
  const char* (*join)(int* rank, int* size);  // It may be called again.
  const char* (*sum)(void* values, int64_t count, bool doubles);
  const char* (*broadcast)(void* bytes, int64_t count, int root);
  const char* (*least)(int* value);  // Over all ranks.
};

inline constexpr char kMpiModuleFile[] = "libflatgrad_mpi.so";
inline constexpr char kMpiModuleSymbol[] = "flatgrad_mpi_module_v2";

}  // namespace flatgrad::runtime
