// A job on the model that a verb's flags name. Internal, and not for cli/.
#pragma once

#include "api/command/command.h"
#include "api/cpp/job.h"

namespace flatgrad::api {

struct VerbJob : Job {
  // Loads the model. Unless it `initializes` or --seed is given, initializers stay as they are.
  explicit VerbJob(const Invocation& invocation, bool initializes = true);

  // Refuses now what SaveModel would refuse for the path of -o alone.
  void CheckSavable();

  Settings settings;
};

}  // namespace flatgrad::api
