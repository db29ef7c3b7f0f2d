#pragma once
#include <stddef.h>

/* out = a op b, element by element. `out` is `a`, or `b`, or apart from both. */
typedef void (*kernel)(void *out, const void *a, const void *b, size_t bytes);

/* By a name such as "sum_float32"; NULL if there is none. */
kernel find_kernel(const char *name);
