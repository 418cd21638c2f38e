// The checks, each in the file of its name. They read a trace and add to a result. Internal.
#pragma once

#include <vector>

#include "runtime/debug/differences.h"
#include "runtime/debug/trace.h"

namespace flatgrad::debug {

// For each site, the gravest verdict on the gradient of each operand that has one.
using SiteVerdicts = std::vector<std::vector<std::optional<Verdict>>>;

// partners.cc: wrong_gradient.
struct PartnerOutcome {
  std::vector<std::optional<Verdict>> verdicts;  // By operand.
  std::vector<Finding> faults;
};
PartnerOutcome CheckPartner(const Trace& trace, int forward_step);
SiteVerdicts ReportPartners(const Trace& trace, std::vector<PartnerOutcome> by_step,
                            CheckResult& result);
SiteVerdicts CheckPartners(const Trace& trace, CheckResult& result);  // Both of those.
// Such a fault at a forward step, whose message so far only names the gradient.
Finding WrongGradientAt(const Trace& trace, const Step& step, size_t input);

// non_finite.cc: non_finite. Tells whether there is such a fault.
bool FindNonFinite(const Trace& trace, CheckResult& result);
// If some step differs under plain IEEE rules: ieee_nan, or non_finite if that `is_fault`.
bool DiffersUnderIeee(const Trace& trace, const Step& step);
void FindIeeeNan(const Trace& trace, bool is_fault, CheckResult& result);

// health.cc: the other warnings.
std::string DescribeStuck(const Trace& trace, int forward_step);  // Its units, or "".
// `stuck` has that for each forward step.
void CheckHealth(const Trace& trace, absl::Span<const std::string> stuck, CheckResult& result);
void FindFloat16Overflow(const Trace& trace, std::vector<Finding>& warnings);

// agreement.cc: engine_mismatch.
std::optional<Finding> CheckKernel(const Trace& trace, const Step& step);
void CheckPlans(const Trace& trace, CheckResult& result);

// against.cc: mismatch.
void CheckAgainst(const Trace& trace, const NamedTensors& theirs, std::optional<double> tolerance,
                  CheckResult& result);

// reproduction.cc: a graph of the step's node alone, with the operands that the step had.
std::shared_ptr<const Graph> Reproduce(const Trace& trace, const Step& step);

// picture.cc.
std::shared_ptr<const Picture> Draw(const Trace& trace, const SiteVerdicts& verdicts);

// For each forward step, its depth: the longest path to an end, counted from the other side.
std::vector<int> Depths(const Trace& trace);

}  // namespace flatgrad::debug
