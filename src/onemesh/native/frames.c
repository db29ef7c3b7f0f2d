/* Walks the stack for the user's line. Every op does, and under a deep model Python took a tenth of its time. */
#include "module.h"

/* (file, line) of the innermost frame whose file starts with none of the prefixes, or None.
   `known` is a dictionary in which the answer for each file is kept. */
static PyObject *innermost_line(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "innermost_line takes a tuple and a dict");
    PyObject *prefixes = args[0], *known = args[1], *site = NULL;
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    while (frame) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        PyObject *file = code->co_filename; /* the frame keeps it alive */
        Py_DECREF(code);
        PyObject *skipped = PyDict_GetItemWithError(known, file);
        if (!skipped) {
            skipped = PyErr_Occurred() ? NULL : PyObject_CallMethod(file, "startswith", "(O)", prefixes);
            if (!skipped || PyDict_SetItem(known, file, skipped) < 0)
                break;
            Py_DECREF(skipped);
        }
        if (skipped == Py_False) {
            site = Py_BuildValue("Oi", file, PyFrame_GetLineNumber(frame));
            break;
        }
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return site || PyErr_Occurred() ? site : Py_NewRef(Py_None);
}

static PyMethodDef frame_functions[] = {
    {"innermost_line", (PyCFunction)(void (*)(void))innermost_line, METH_FASTCALL, NULL},
    {NULL},
};
ONEMESH_FUNCTIONS(frame_functions)
