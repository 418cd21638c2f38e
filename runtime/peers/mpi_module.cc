#include "runtime/peers/mpi_module.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace flatgrad::runtime {
namespace {

constexpr int64_t kMostInOneCall = int64_t{1} << 27;  // MPI counts in int.

// A communicator of our own, apart from an embedding program's messages.
MPI_Comm ranks = MPI_COMM_NULL;
pid_t starter = 0;  // The process that started MPI here, and so must end it.

const char* ErrorOf(int code) {
  static char text[MPI_MAX_ERROR_STRING];
  if (code == MPI_SUCCESS) return nullptr;
  int length = 0;
  MPI_Error_string(code, text, &length);
  return text;
}

// Ending MPI waits for all ranks, so a process that fails leaves that out, and mpirun ends the job.
void EndAtExit(int status, void* /*unused*/) {
  int ended = 0;
  MPI_Finalized(&ended);
  if (status == 0 && ended == 0 && getpid() == starter) MPI_Finalize();
}

const char* Start() {
  int started = 0;
  int level = 0;
  MPI_Initialized(&started);
  int code = MPI_SUCCESS;
  if (started == 0) {
    // Sums run beside the backward pass, from which a busy wait would take a core. The user's own
    // setting stays.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*replace=*/0);
    code = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
    starter = getpid();
    on_exit(EndAtExit, nullptr);
  }
  if (code == MPI_SUCCESS) code = MPI_Query_thread(&level);
  if (code == MPI_SUCCESS && level < MPI_THREAD_SERIALIZED) return "it lacks MPI_THREAD_SERIALIZED";
  if (code == MPI_SUCCESS) code = MPI_Comm_dup(MPI_COMM_WORLD, &ranks);
  if (code == MPI_SUCCESS) code = MPI_Comm_set_errhandler(ranks, MPI_ERRORS_RETURN);
  return ErrorOf(code);
}

const char* Join(int* rank, int* size) {
  int ended = 0;
  MPI_Finalized(&ended);  // After that, most calls would abort the program.
  if (ended != 0) return "it has ended, and a process can start it only once";
  if (const char* error = ranks == MPI_COMM_NULL ? Start() : nullptr) return error;
  const int code = MPI_Comm_rank(ranks, rank);
  return ErrorOf(code == MPI_SUCCESS ? MPI_Comm_size(ranks, size) : code);
}

const char* Sum(void* values, int64_t count, bool doubles) {
  int code = MPI_SUCCESS;
  for (int64_t done = 0; done < count && code == MPI_SUCCESS; done += kMostInOneCall) {
    code = MPI_Allreduce(MPI_IN_PLACE, static_cast<char*>(values) + done * (doubles ? 8 : 4),
                         static_cast<int>(std::min(count - done, kMostInOneCall)),
                         doubles ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, ranks);
  }
  return ErrorOf(code);
}

const char* Broadcast(void* bytes, int64_t count, int root) {
  int code = MPI_SUCCESS;
  for (int64_t done = 0; done < count && code == MPI_SUCCESS; done += kMostInOneCall) {
    code =
        MPI_Bcast(static_cast<char*>(bytes) + done,
                  static_cast<int>(std::min(count - done, kMostInOneCall)), MPI_BYTE, root, ranks);
  }
  return ErrorOf(code);
}

const char* Least(int* value) {
  return ErrorOf(MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INT, MPI_MIN, ranks));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const MpiModule flatgrad_mpi_module_v2 = {
    Join, Sum, Broadcast, Least};

}  // namespace flatgrad::runtime
