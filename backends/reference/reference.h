// The simplest back end that could be: it runs each line by its reference loop, on one thread, with
// new memory for every value. It is slow, and it is what the tests hold other back ends against.
#pragma once

#include "runtime/compile/backend.h"

namespace flatgrad::reference {

const runtime::Backend& ReferenceBackend();

}  // namespace flatgrad::reference
