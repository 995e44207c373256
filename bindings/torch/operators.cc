// torch.ops.opforge. Every operator writes into tensors that it is given, and returns nothing.
#include "adapter.h"
#include "flat.h"

namespace opforge::pytorch {
namespace {

[[maybe_unused]] const bool registered = [] {
// A bind<flat::name>(schema) for each operator of c_api.h.
#include "operators.inc"
  return true;
}();

}  // namespace
}  // namespace opforge::pytorch
