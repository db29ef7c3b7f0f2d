/* Walks the stack for the user's line. Every op does, and under a deep model Python took a tenth of its time. */
#include "module.h"

/* What `known` says of a file: None if it starts with one of the prefixes, or else a dictionary of its sites. */
static PyObject *sites_in(PyObject *file, PyObject *prefixes, PyObject *known) {
    PyObject *sites = PyDict_GetItemWithError(known, file);
    if (sites || PyErr_Occurred())
        return sites;
    PyObject *skipped = PyObject_CallMethod(file, "startswith", "(O)", prefixes);
    PyObject *fresh = !skipped ? NULL : skipped == Py_True ? Py_NewRef(Py_None) : PyDict_New();
    sites = fresh ? PyDict_SetDefault(known, file, fresh) : NULL;
    Py_XDECREF(skipped);
    Py_XDECREF(fresh);
    return sites;
}

/* One object for each line, which a batch of commands then pickles once. */
static PyObject *site_of(PyFrameObject *frame, PyObject *file, PyObject *sites) {
    PyObject *line = PyLong_FromLong(PyFrame_GetLineNumber(frame));
    PyObject *site = line ? Py_XNewRef(PyDict_GetItemWithError(sites, line)) : NULL;
    if (!site && !PyErr_Occurred() && (site = PyTuple_Pack(2, file, line)) && PyDict_SetItem(sites, line, site) < 0)
        Py_CLEAR(site);
    Py_XDECREF(line);
    return site;
}

/* Takes a default, and then pairs of arguments: prefixes, and a dictionary in which answers are kept. Gives the file
   and line of the innermost frame whose file starts with none of the first prefixes; failing that, of the next. */
static PyObject *innermost_line(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count % 2 != 1)
        return PyErr_Format(PyExc_TypeError, "innermost_line takes a default and pairs of a tuple and a dict");
    for (Py_ssize_t pair = 1; pair < count; pair += 2) {
        if (!PyTuple_Check(args[pair]) || !PyDict_Check(args[pair + 1]))
            return PyErr_Format(PyExc_TypeError, "innermost_line takes pairs of a tuple and a dict");
        PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
        while (frame) {
            PyCodeObject *code = PyFrame_GetCode(frame);
            PyObject *file = code->co_filename; /* the frame keeps it alive */
            Py_DECREF(code);
            PyObject *sites = sites_in(file, args[pair], args[pair + 1]);
            if (sites != Py_None) {
                PyObject *site = sites ? site_of(frame, file, sites) : NULL;
                Py_DECREF(frame);
                return site;
            }
            Py_SETREF(frame, PyFrame_GetBack(frame));
        }
        if (PyErr_Occurred())
            return NULL;
    }
    return Py_NewRef(args[0]);
}

static PyMethodDef frame_functions[] = {
    {"innermost_line", (PyCFunction)(void (*)(void))innermost_line, METH_FASTCALL, NULL},
    {NULL},
};
ONEMESH_FUNCTIONS(frame_functions)
