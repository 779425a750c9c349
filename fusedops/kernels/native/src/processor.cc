// Tells Python which builds this processor can run. Python asks the portable build, which runs everywhere.
#include "call.h"

#ifdef __x86_64__
#include <cpuid.h>

FUSEDOPS_EXPORT bool fusedops_supports_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

FUSEDOPS_EXPORT bool fusedops_supports_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

// Whether XLA has an instruction for products in bfloat16 here. Every processor with AMX has this one too.
FUSEDOPS_EXPORT bool fusedops_multiplies_bfloat16() {
  constexpr unsigned kAvx512Bfloat16 = 1U << 5;  // older compilers have no name for it
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 && (features & kAvx512Bfloat16) != 0;
}
#else
FUSEDOPS_EXPORT bool fusedops_multiplies_bfloat16() { return false; }
#endif

FUSEDOPS_EXPORT bool fusedops_supports_portable() { return true; }
