// A graph says what is computed, and its signature says what the values mean. A reader fills it in
// once, files keep it, and nothing later guesses again. Entries go by the names of values.
#pragma once

#include "graph/ports.h"
#include "graph/preparation.h"
#include "graph/stored_tensors.h"

namespace flatgrad {

struct Signature {
  Ports ports;
  Preparation preparation;
  StoredTensors tensors;
};

}  // namespace flatgrad
