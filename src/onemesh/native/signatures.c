/* Walks an op's arguments for `tensors/signatures.py`. In Python that took a fifth of a small op's time. */
#include "module.h"

static PyObject *node_name, *value_name, *current_name, *spec_name, *pool_name, *handle_name, *scalars_name;

struct walk {
    PyTypeObject *tensor_type;
    PyObject *constant_types; /* a frozenset: arguments of these types are in the key as they are */
    PyObject *describe;       /* describe(argument, tensors) gives the key's item for any other argument */
    PyObject *free;           /* the places and names whose numbers stay out of the key */
    PyObject *key, *tensors, *scalars, *pool;
};

/* `tensor._node.value or tensor._node.current()` */
static PyObject *value_of(PyObject *tensor) {
    PyObject *node = PyObject_GetAttr(tensor, node_name);
    PyObject *value = node ? PyObject_GetAttr(node, value_name) : NULL;
    if (value == Py_None)
        Py_SETREF(value, PyObject_CallMethodNoArgs(node, current_name));
    Py_XDECREF(node);
    return value;
}

/* Takes over the reference to `item`, which is NULL after an error. */
static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static int add_tensor(struct walk *walk, PyObject *tensor) {
    PyObject *value = value_of(tensor);
    if (!value)
        return -1;
    int failed = (!walk->pool && !(walk->pool = PyObject_GetAttr(value, pool_name))) ||
                 append_new(walk->key, PyObject_GetAttr(value, spec_name)) < 0;
    Py_DECREF(value);
    return failed ? -1 : PyList_Append(walk->tensors, tensor);
}

static int add(struct walk *walk, PyObject *place, PyObject *argument);

static int add_items(struct walk *walk, PyObject *place, PyObject *sequence) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items || Py_EnterRecursiveCall(" in an op's arguments")) {
        Py_XDECREF(items);
        return -1;
    }
    int status = append_new(walk->key, Py_BuildValue("(n)", PyTuple_GET_SIZE(items)));
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(items); i++)
        status = add(walk, place, PyTuple_GET_ITEM(items, i));
    Py_LeaveRecursiveCall();
    Py_DECREF(items);
    return status;
}

static int add(struct walk *walk, PyObject *place, PyObject *argument) {
    PyTypeObject *type = Py_TYPE(argument);
    if (type == walk->tensor_type)
        return add_tensor(walk, argument);
    if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || type == &PyComplex_Type) {
        int is_free = PySequence_Contains(walk->free, place);
        if (is_free < 0)
            return -1;
        /* The type is in the key, since 1, 1.0 and True are equal as keys, but promote differently. */
        if ((is_free || type == &PyBool_Type) && PyList_Append(walk->key, (PyObject *)type) < 0)
            return -1;
        if (is_free || type == &PyBool_Type || type == &PyLong_Type)
            return PyList_Append(is_free ? walk->scalars : walk->key, argument);
    }
    if (PyList_Check(argument) || PyTuple_Check(argument))
        return add_items(walk, place, argument);
    int is_constant = PySet_Contains(walk->constant_types, (PyObject *)type);
    if (is_constant)
        return is_constant < 0 ? -1 : PyList_Append(walk->key, argument);
    if (PyType_IsSubtype(type, walk->tensor_type))
        return add_tensor(walk, argument);
    return append_new(walk->key, PyObject_CallFunctionObjArgs(walk->describe, argument, walk->tensors, NULL));
}

static int add_all(struct walk *walk, PyObject *args, PyObject *kwargs) {
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(args); i++) {
        PyObject *place = PyLong_FromSsize_t(i);
        status = place ? add(walk, place, PyTuple_GET_ITEM(args, i)) : -1;
        Py_XDECREF(place);
    }
    /* The marker keeps a keyword from passing for a positional string. */
    if (status == 0 && PyDict_GET_SIZE(kwargs))
        status = PyList_Append(walk->key, Py_Ellipsis);
    PyObject *name, *argument;
    for (Py_ssize_t position = 0; status == 0 && PyDict_Next(kwargs, &position, &name, &argument);)
        status = PyList_Append(walk->key, name) < 0 ? -1 : add(walk, name, argument);
    return status;
}

/* take_apart(tensor_type, constant_types, describe, default_dtype, op, args, kwargs) */
static PyObject *take_apart(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 7 || !PyType_Check(args[0]) || !PyFrozenSet_Check(args[1]) || !PyTuple_Check(args[5]) ||
        !PyDict_Check(args[6]))
        return PyErr_Format(PyExc_TypeError, "take_apart takes an op, a tuple and a dict");
    struct walk walk = {(PyTypeObject *)args[0], args[1], args[2]};
    PyObject *key = NULL, *scalars = NULL, *result = NULL;
    if ((walk.free = PyObject_GetAttr(args[4], scalars_name)) && (walk.key = PyList_New(0)) &&
        (walk.tensors = PyList_New(0)) && (walk.scalars = PyList_New(0)) && PyList_Append(walk.key, args[4]) == 0 &&
        append_new(walk.key, PyObject_CallNoArgs(args[3])) == 0 && add_all(&walk, args[5], args[6]) == 0 &&
        (key = PyList_AsTuple(walk.key)) && (scalars = PyList_AsTuple(walk.scalars)))
        result = PyTuple_Pack(4, key, walk.tensors, scalars, walk.pool ? walk.pool : Py_None);
    PyObject *held[] = {walk.free, walk.key, walk.tensors, walk.scalars, walk.pool, key, scalars};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_XDECREF(held[i]);
    return result;
}

static PyObject *handles_of(PyObject *module, PyObject *tensors) {
    PyObject *items = PySequence_Tuple(tensors);
    PyObject *handles = items ? PyTuple_New(PyTuple_GET_SIZE(items)) : NULL;
    for (Py_ssize_t i = 0; handles && i < PyTuple_GET_SIZE(items); i++) {
        PyObject *node = PyObject_GetAttr(PyTuple_GET_ITEM(items, i), node_name);
        PyObject *value = node ? PyObject_GetAttr(node, value_name) : NULL;
        PyObject *handle = value ? PyObject_GetAttr(value, handle_name) : NULL;
        Py_XDECREF(node);
        Py_XDECREF(value);
        if (handle)
            PyTuple_SET_ITEM(handles, i, handle);
        else
            Py_CLEAR(handles);
    }
    Py_XDECREF(items);
    return handles;
}

static int intern_names(PyObject *module) {
    PyObject **names[] = {&node_name, &value_name, &current_name, &spec_name, &pool_name, &handle_name, &scalars_name};
    const char *texts[] = {"_node", "value", "current", "spec", "pool", "handle", "scalars"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!(*names[i] = PyUnicode_InternFromString(texts[i])))
            return -1;
    return 0;
}

static PyMethodDef signature_functions[] = {
    {"take_apart", (PyCFunction)(void (*)(void))take_apart, METH_FASTCALL, NULL},
    {"handles_of", handles_of, METH_O, NULL},
    {NULL},
};
ONEMESH_PART(signatures, signature_functions, intern_names)
