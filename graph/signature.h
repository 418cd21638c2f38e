// A graph says what is computed, and its signature says what the values mean. A reader fills it in
// once, files keep it, and nothing later guesses again. Entries go by the names of values.
#pragma once

#include "flatgrad/graph/signature/ports.h"
#include "flatgrad/graph/signature/preparation.h"
#include "flatgrad/graph/signature/tensors.h"

namespace flatgrad {

struct Signature {
  Ports ports;
  Preparation preparation;
  StoredTensors tensors;
};

}  // namespace flatgrad
