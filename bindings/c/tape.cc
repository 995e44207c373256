// core/tape.h for the Python package's engine. No header declares these, and any release may change
// them.
#include "core/tape.h"

#include "adapter.h"

using opforge::Tape;
using opforge::c::guarded;

OPFORGE_C_API opforge_status opforge_private_new_tape(Tape** tape) {
  return guarded([&] { *tape = new Tape; });
}

OPFORGE_C_API void opforge_private_delete_tape(Tape* tape) { delete tape; }

/// Null ends the calling thread's recording.
OPFORGE_C_API void opforge_private_record(Tape* tape) { Tape::recording() = tape; }

OPFORGE_C_API opforge_status opforge_private_replay(const Tape* tape) {
  return guarded([&] { tape->replay(); });
}
