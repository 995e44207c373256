// The whole C++ API. Operators take a context, then their outputs, then their inputs.
#pragma once

#include "opforge/attention.h"
#include "opforge/cache.h"
#include "opforge/elementwise.h"
#include "opforge/gdn.h"
#include "opforge/gemm.h"
#include "opforge/moe.h"
#include "opforge/norm.h"
#include "opforge/reduce.h"
#include "opforge/rope.h"
#include "opforge/runtime.h"
#include "opforge/sampling.h"
#include "opforge/weight.h"
