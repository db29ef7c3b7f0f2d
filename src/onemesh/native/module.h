/* How a C file adds to the extension, and how it gets code for each instruction set. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

struct part {
    PyMethodDef *functions;
    int (*setup)(PyObject *module);
    struct part *next;
};

void onemesh_add_part(struct part *part);

#define ONEMESH_PART(name, functions, setup)                    \
    __attribute__((constructor)) static void add_##name(void) { \
        static struct part part = {functions, setup, NULL};     \
        onemesh_add_part(&part);                                \
    }

/* Adds a table of functions, ended by {NULL}, to the module. */
#define ONEMESH_FUNCTIONS(table) ONEMESH_PART(table, table, NULL)

/* The loader picks the widest version that this CPU runs. NEON is part of every aarch64. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
