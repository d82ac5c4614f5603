// The one kernel source. Each target file defines a few primitives and includes this inside its namespace,
// so the files in this folder include nothing from outside it.
#pragma once

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "experts.h"
#include "hidden_cache.h"
#include "linear.h"
#include "memory.h"
#include "qkv.h"
#include "sampling.h"

int64_t compute(const Op& op) {
  return visit_op(op, [&](const auto& kind) { return run(kind); });
}
