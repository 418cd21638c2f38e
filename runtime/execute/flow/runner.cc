#include "runtime/execute/flow/runner.h"

#include <algorithm>
#include <cstring>

namespace flatgrad::runtime {

void Runner::Call(VarSpan operands, Vars& results, const ops::RunControl& control, bool gives_up) {
  operands_ = operands;
  gives_up_ = gives_up;
  results_ = &results;
  control_ = &control;
  routine_.plans().Run(*this, lease_, control);
}

Runner& Runner::Partner(const std::string& key, size_t operand_count) {
  if (last_partner_ == nullptr || last_partner_->first != key) {
    const auto [entry, added] = partners_.try_emplace(key);
    if (added)
      entry->second = std::make_unique<Runner>(routine_.Partner(key, operand_count), pool_);
    last_partner_ = &*entry;
  }
  return *last_partner_->second;
}

bool Runner::Fits(const Plan& plan) const {
  const bool interned = &plan == plan_.get();
  for (size_t index = 0; index < operands_.size(); ++index) {
    const TensorType& type = operands_[index].type();
    if (interned ? &type != input_types_[index] : type != plan.input_types[index]) return false;
  }
  return std::ranges::all_of(plan.input_guards, [&](const std::pair<int, Tensor>& guard) {
    const Var& operand = operands_[guard.first];
    return std::memcmp(operand.data(), guard.second.data(), operand.type().byte_count) == 0;
  });
}

std::vector<Tensor> Runner::Inputs() const {
  std::vector<Tensor> inputs;
  for (const Var& operand : operands_) inputs.push_back(operand.AsTensor());
  return inputs;
}

void Runner::Adopt(const std::shared_ptr<PlanCache::Entry>& entry) {
  plan_ = {entry, &entry->plan};
  input_types_.clear();
  output_types_.clear();
  for (const Var& operand : operands_) input_types_.push_back(&operand.type());
  for (const TensorType& type : plan_->output_types) output_types_.push_back(&pool_.Intern(type));
  pointers_.resize(input_types_.size() + output_types_.size());
}

void Runner::Feed(const Backend& /*backend*/, RunMemory& memory) const {
  memory.fed.clear();
  for (const Var& operand : operands_) memory.fed.push_back(operand.data());
}

void Runner::Run(const PlanCache::Lease& lease) {
  if (&lease.entry->plan != plan_.get()) Adopt(lease.entry);
  std::byte** pointer = pointers_.data();
  for (const Var& operand : operands_) *pointer++ = operand.data();
  results_->resize(output_types_.size());
  Var* result = results_->data();
  auto donation = plan_->donations.begin();
  for (const VarType* type : output_types_) {
    const Var* given = nullptr;
    if (donation != plan_->donations.end() && donation->output == result - results_->data()) {
      given = &operands_[donation++->input];
    }
    *result = given != nullptr && gives_up_ && given->IsAlone() ? VarPool::Reuse(*given, *type)
                                                                : pool_.Uninitialized(*type);
    *pointer++ = result++->data();
  }
  lease.run->last().Run({pointers_.data(), pointers_.data() + operands_.size()}, *lease.memory,
                        *control_);
}

}  // namespace flatgrad::runtime
