#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "flatgrad/graph/os.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/train/mpi/module.h"
#include "flatgrad/runtime/train/peers.h"

namespace flatgrad {
namespace {

absl::Status StatusOf(const char* error) {
  return error == nullptr ? absl::OkStatus() : absl::UnavailableError(absl::StrCat("MPI: ", error));
}

class MpiPeers final : public Peers {
 public:
  explicit MpiPeers(const runtime::MpiModule& module) : module_(module) {
    OrRefuse(StatusOf(module.join(&rank_, &size_)));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::Status Sum(Tensor& values) override {
    return StatusOf(module_.sum(values.mutable_data(), values.size(), values.dtype() == kFloat64));
  }
  absl::Status Broadcast(Tensor& values) override {
    return StatusOf(module_.broadcast(values.mutable_data(), values.bytes()));
  }
  void Leave() const { module_.leave(); }  // The work is done, whatever it says.

 private:
  const runtime::MpiModule& module_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> JoinMpi() {
  return Guarded([]() -> std::unique_ptr<Peers> {
    // Open MPI's mpirun sets the first, and MPICH's the second.
    const char* size = std::getenv("OMPI_COMM_WORLD_SIZE");
    if (size == nullptr) size = std::getenv("PMI_SIZE");
    int ranks = 1;
    if (size == nullptr || !absl::SimpleAtoi(size, &ranks) || ranks <= 1) return nullptr;
    const absl::StatusOr<const void*> module =
        Guarded([] { return LoadSymbol(runtime::kMpiModuleFile, runtime::kMpiModuleSymbol); });
    Require(module.ok(), "mpirun started this process, but the MPI module is missing: ",
            module.status().message(), ". Install libopenmpi-dev, and build flatgrad again.");
    auto peers = std::make_unique<MpiPeers>(*static_cast<const runtime::MpiModule*>(*module));
    Require(peers->size() == ranks, "mpirun started ", ranks, " ranks, but MPI sees ",
            peers->size(), ". Use the mpirun of the MPI that flatgrad was built with.");
    return peers;
  });
}

void LeaveMpi(std::unique_ptr<Peers> peers) {
  if (const auto* mpi = dynamic_cast<const MpiPeers*>(peers.get())) mpi->Leave();
}

}  // namespace flatgrad
