#include "backends/cpu/kernels/elementwise.h"

#include <initializer_list>

#include "backends/cpu/kernels/element_tables.h"

namespace flatgrad::kernels {

ElementLoop FindElementLoop(ElementOp op, DType dtype) {
  for (const auto find :
       {FindFloatLoop, FindMathLoop, FindIntegerLoop, FindMaskLoop, FindLibmLoop}) {
    if (const ElementLoop loop = find(op, dtype)) return loop;
  }
  return nullptr;
}

}  // namespace flatgrad::kernels
