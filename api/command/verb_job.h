// A job on the model that a verb's flags name. Internal, and not for cli/.
#pragma once

#include "api/command/command.h"
#include "api/cpp/asking.h"

namespace flatgrad::api {

struct VerbJob : Job {
  // Loads any model. Unless it `initializes` or --seed is given, initializers stay as they are.
  explicit VerbJob(const Invocation& invocation, bool initializes = true);

  // Refuses now what SaveModel would refuse for the path of -o.
  void CheckSavable();
  // Refuses outputs that cannot be written, or would replace a file that the verb reads, before or
  // after. Only --emit may replace the model.
  Asking StartAsking(Feeding feeding = Feeding::kOnce);
  runtime::BoundRequest RunOnce(FedRequest fed) const;

  Settings settings;
  Taker derivative = kGrad;  // Or another, as the flags say.
};

}  // namespace flatgrad::api
