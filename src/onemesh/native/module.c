#include "module.h"

static struct part *parts;

void onemesh_add_part(struct part *part) {
    part->next = parts;
    parts = part;
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_lib", .m_size = -1};

PyMODINIT_FUNC PyInit__lib(void) {
    PyObject *module = PyModule_Create(&definition);
    for (struct part *part = parts; module && part; part = part->next)
        if ((part->functions && PyModule_AddFunctions(module, part->functions) < 0) ||
            (part->setup && part->setup(module) < 0))
            Py_CLEAR(module);
    return module;
}
