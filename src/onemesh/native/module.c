#include <Python.h>

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_lib", .m_size = -1};

PyMODINIT_FUNC PyInit__lib(void) { return PyModule_Create(&module); }
