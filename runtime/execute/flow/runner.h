// Calls one routine on Vars, again and again. It holds on to the latest plan, so a call with the
// same types takes no lock and looks nothing up. One thread at a time. Internal.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/execute/flow/routine.h"
#include "runtime/execute/flow/var.h"

namespace flatgrad::runtime {

class Runner final : private PlanCache::Caller {
 public:
  // Both must outlive this.
  Runner(Routine& routine, VarPool& pool) : routine_(routine), pool_(pool) {}

  // No operand is null. The results have no slots. If the caller `gives_up` the operands, a result
  // may take the memory of one that nothing else holds. It may refuse.
  void Call(VarSpan operands, Vars& results, const ops::RunControl& control, bool gives_up = false);

  Runner& Partner(const std::string& key, size_t operand_count);  // See Routine::Partner.

 private:
  bool Fits(const Plan& plan) const override;
  std::vector<Tensor> Inputs() const override;
  void Feed(const Backend& backend, RunMemory& memory) const override;
  void Run(const PlanCache::Lease& lease) override;
  void Adopt(const std::shared_ptr<PlanCache::Entry>& entry);

  Routine& routine_;
  VarPool& pool_;
  PlanCache::Lease lease_;

  // The plan that ran last, and its types in the pool.
  std::shared_ptr<const Plan> plan_;
  std::vector<const VarType*> input_types_;
  std::vector<const VarType*> output_types_;
  std::vector<std::byte*> pointers_;  // To its inputs, then to its outputs.

  // The present call.
  VarSpan operands_;
  Vars* results_ = nullptr;
  bool gives_up_ = false;
  const ops::RunControl* control_ = nullptr;

  using Partners = std::map<std::string, std::unique_ptr<Runner>>;
  Partners partners_;
  const Partners::value_type* last_partner_ = nullptr;
};

}  // namespace flatgrad::runtime
