#include <cstdlib>
#include <mutex>

#include "absl/strings/numbers.h"
#include "base/os.h"
#include "base/refusal.h"
#include "runtime/peers/mpi_module.h"
#include "runtime/peers/peers.h"

namespace flatgrad {
namespace {

void Check(const char* error) {
  if (error != nullptr) RefuseWith(absl::StatusCode::kUnavailable, absl::StrCat("MPI: ", error));
}

// Before each exchange the ranks say whether all is well. One that has failed says so instead,
// whichever exchange the others have come to, and so none is left waiting.
class MpiPeers final : public Peers {
 public:
  explicit MpiPeers(const runtime::MpiModule& module) : module_(module) {
    Check(module.join(&rank_, &size_));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::Status Sum(Tensor& values) override {
    return Guarded([&] {
      OrRefuse(Confer(absl::OkStatus()));
      Check(module_.sum(values.mutable_data(), values.size(), values.dtype() == kFloat64));
    });
  }
  absl::Status Broadcast(Tensor& values) override {
    return Guarded([&] {
      OrRefuse(Confer(absl::OkStatus()));
      Check(module_.broadcast(values.mutable_data(), values.bytes(), /*root=*/0));
    });
  }

  // The failure of the lowest rank that has one. After a failure the ranks say no more.
  absl::Status Confer(const absl::Status& own) {
    if (!failure_.ok()) return failure_;
    int first = own.ok() ? size_ : rank_;
    Check(module_.least(&first));
    if (first == size_) return absl::OkStatus();
    std::string message(own.message());
    int64_t header[] = {static_cast<int64_t>(own.code()), std::ssize(message)};
    Check(module_.broadcast(header, sizeof header, first));
    message.resize(header[1]);
    Check(module_.broadcast(message.data(), header[1], first));
    failure_ = {static_cast<absl::StatusCode>(header[0]), message};
    if (first != rank_) failure_ = Within(absl::StrCat("rank ", first), failure_);
    return failure_;
  }

  void AwaitAll() const {
    int unused = 0;
    Check(module_.least(&unused));
  }

 private:
  const runtime::MpiModule& module_;
  int rank_ = 0;
  int size_ = 1;
  absl::Status failure_;
};

// As mpirun says. Open MPI's sets the first variable, and MPICH's the second.
int CountOfRanks() {
  const char* size = std::getenv("OMPI_COMM_WORLD_SIZE");
  if (size == nullptr) size = std::getenv("PMI_SIZE");
  int ranks = 1;
  return size != nullptr && absl::SimpleAtoi(size, &ranks) ? ranks : 1;
}

}  // namespace

absl::Status WithMpi(absl::FunctionRef<absl::Status(Peers*)> work) {
  const int ranks = CountOfRanks();
  if (ranks <= 1) return work(nullptr);
  return Guarded([&] {
    static std::mutex in_use;
    const std::unique_lock lock(in_use, std::try_to_lock);
    Require(lock.owns_lock(), "another run of this process is using MPI.");
    const absl::StatusOr<const void*> module =
        Guarded([] { return LoadSymbol(runtime::kMpiModuleFile, runtime::kMpiModuleSymbol); });
    Require(module.ok(), "mpirun started this process, but the MPI module is missing: ",
            module.status().message(), ". Install libopenmpi-dev, and build flatgrad again.");
    MpiPeers peers(*static_cast<const runtime::MpiModule*>(*module));
    Require(peers.size() == ranks, "mpirun started ", ranks, " ranks, but MPI sees ", peers.size(),
            ". Use the mpirun of the MPI that flatgrad was built with.");
    const absl::Status own = work(&peers);
    const absl::Status common = peers.Confer(own);
    peers.AwaitAll();  // No rank ends the job while another still saves what it can.
    OrRefuse(own.ok() ? common : own);
  });
}

}  // namespace flatgrad
