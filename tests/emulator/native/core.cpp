// The emulator's core: one library, shared by all kernels. Python calls it with the interpreter
// lock held, so it needs no lock of its own.
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>

#include "core.h"

#ifdef EMU_SANITIZE
#include <sanitizer/asan_interface.h>
constexpr bool sanitizing = true;
#else
#define ASAN_POISON_MEMORY_REGION(address, size) void()
#define ASAN_UNPOISON_MEMORY_REGION(address, size) void()
constexpr bool sanitizing = false;
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Each part uses those before it.
#include "fibers.h"
#include "memory.h"
#include "races.h"
#include "scheduler.h"
#include "collectives.h"
#include "accesses.h"
