/* The engine as Python sees it: Program, Group and Call. */
#include "module.h"

#include "engine.h"
#include <unistd.h>

typedef struct { PyObject_HEAD struct program program; } Program;

typedef struct Call {
    PyObject_VAR_HEAD
    struct call call;
    PyObject *program, *keep;
    struct Call *next_held;
    int64_t memory[];
} Call;

typedef struct {
    PyObject_HEAD
    struct engine engine;
    Call *held; /* calls in flight stay alive, with their tensors, even if their owner forgets them */
    pid_t owner;
} Group;

static PyTypeObject ProgramType, CallType, GroupType;

static void *duplicate(Py_buffer *view) {
    void *copy = malloc(view->len + 1);
    if (copy) memcpy(copy, view->buf, view->len);
    PyBuffer_Release(view);
    return copy;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Py_buffer steps, needs, queues;
    struct program p = {0};
    const char *name, *signature;
    Py_ssize_t signature_bytes, buffers, rows;
    if (!PyArg_ParseTuple(args, "y*y*y*nizz#n", &steps, &needs, &queues, &buffers, &p.lane, &name, &signature,
                          &signature_bytes, &rows))
        return NULL;
    p.step_count = steps.len / sizeof(struct step), p.queue_count = queues.len / sizeof(struct queue);
    p.steps = duplicate(&steps), p.needs = duplicate(&needs), p.queues = duplicate(&queues);
    p.buffer_count = buffers, p.table_rows = rows;
    for (int64_t i = 0; p.steps && i < p.step_count; i++) p.guarded_count += p.steps[i].guarded;
    if ((p.checked = signature != NULL))
        memcpy(p.signature, signature, Py_MIN((size_t)signature_bytes, sizeof p.signature));
    Program *self = NULL;
    if (!p.steps || !p.needs || !p.queues) PyErr_NoMemory();
    else if (name && !(p.reduce = find_kernel(name))) PyErr_Format(PyExc_ValueError, "no kernel %s", name);
    else self = (Program *)type->tp_alloc(type, 0);
    if (self) self->program = p;
    else free(p.steps), free(p.needs), free(p.queues);
    return (PyObject *)self;
}

static void program_free(Program *self) {
    free(self->program.steps), free(self->program.needs), free(self->program.queues);
    Py_TYPE(self)->tp_free(self);
}

static void call_free(Call *self) {
    free(self->call.signatures);
    Py_XDECREF(self->program);
    Py_XDECREF(self->keep);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *call_done(Call *self, PyObject *Py_UNUSED(none)) { return PyBool_FromLong(self->call.state != RUNNING); }

static PyObject *group_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, member, size;
    Py_ssize_t ring_bytes, spin_ns;
    if (!PyArg_ParseTuple(args, "iiinn", &fd, &member, &size, &ring_bytes, &spin_ns)) return NULL;
    Group *self = (Group *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->owner = getpid();
    if ((errno = engine_open(&self->engine, fd, member, size, ring_bytes, spin_ns))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void release_calls(Group *self, bool all) {
    Call *over = NULL;
    for (Call **link = &self->held, *call; (call = *link);) {
        if (all || call->call.state != RUNNING) *link = call->next_held, call->next_held = over, over = call;
        else link = &call->next_held;
    }
    /* Only now: freeing a tensor may let another thread in. */
    for (Call *call; (call = over);) {
        over = call->next_held;
        Py_DECREF(call);
    }
}

static void group_free(Group *self) {
    if (self->owner == getpid()) engine_close(&self->engine); /* a forked child has no thread to join */
    release_calls(self, true);
    Py_TYPE(self)->tp_free(self);
}

static Call *make_call(PyObject *program, PyObject *const *addresses, Py_ssize_t count) {
    const struct program *p = &((Program *)program)->program;
    if (!Py_IS_TYPE(program, &ProgramType) || count != p->buffer_count)
        return (Call *)PyErr_Format(PyExc_TypeError, "expected a program and an address for each of its buffers");
    Call *self = PyObject_NewVar(Call, &CallType, call_bytes(p) / 8);
    if (!self) return NULL;
    self->program = Py_NewRef(program), self->keep = NULL;
    call_init(&self->call, p, self->memory);
    for (Py_ssize_t i = 0; i < count; i++) self->call.buffers[i] = PyLong_AsVoidPtr(addresses[i]);
    if (PyErr_Occurred()) Py_CLEAR(self);
    return self;
}

/* None for success, True for a failed group, or the signatures that differ. */
static PyObject *finish(Group *self, Call *call, bool started) {
    struct engine *e = &self->engine;
    while (call->call.state == RUNNING) {
        Py_BEGIN_ALLOW_THREADS
        if (!started) engine_start(e, &call->call, false);
        engine_wait(e, &call->call);
        Py_END_ALLOW_THREADS
        started = true;
        if (call->call.state == RUNNING && PyErr_CheckSignals()) {
            engine_fail(e, ABORTED, e->member); /* half a collective cannot be taken back */
            return NULL;
        }
    }
    if (self->held) release_calls(self, false);
    if (call->call.state == DISAGREED) {
        int64_t rows = call->call.program->table_rows ? call->call.program->table_rows : e->size;
        return PyBytes_FromStringAndSize((char *)call->call.signatures, rows * SIGNATURE_WORDS * 8);
    }
    return Py_NewRef(call->call.state == DONE ? Py_None : Py_True);
}

static PyObject *group_run(Group *self, PyObject *const *args, Py_ssize_t count) {
    Call *call = count ? make_call(args[0], args + 1, count - 1) : (Call *)PyErr_Format(PyExc_TypeError, "no program");
    if (!call) return NULL;
    PyObject *outcome = finish(self, call, false);
    Py_DECREF(call);
    return outcome;
}

static PyObject *group_start(Group *self, PyObject *const *args, Py_ssize_t count) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "expected an object to keep and a program");
    release_calls(self, false);
    Call *call = make_call(args[1], args + 2, count - 2);
    if (!call) return NULL;
    call->keep = Py_NewRef(args[0]);
    call->next_held = self->held, self->held = (Call *)Py_NewRef(call);
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = engine_start(&self->engine, &call->call, true);
    Py_END_ALLOW_THREADS
    if (!error) return (PyObject *)call;
    call->call.state = FAILED;
    Py_DECREF(call);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *group_wait(Group *self, PyObject *call) {
    if (!Py_IS_TYPE(call, &CallType)) return PyErr_Format(PyExc_TypeError, "expected a call");
    return finish(self, (Call *)call, true);
}

static PyObject *group_fail(Group *self, PyObject *args) {
    unsigned cause, culprit;
    if (!PyArg_ParseTuple(args, "II", &cause, &culprit)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    engine_fail(&self->engine, cause, culprit);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *group_failure(Group *self, PyObject *Py_UNUSED(none)) {
    uint64_t failure = self->engine.header->failure;
    return Py_BuildValue("II", (unsigned)(failure >> 32), (unsigned)failure);
}

static PyObject *group_depart(Group *self, PyObject *args) {
    int member;
    if (!PyArg_ParseTuple(args, "i", &member)) return NULL;
    if (member < 0 || member >= self->engine.size) return PyErr_Format(PyExc_IndexError, "no member %d", member);
    engine_depart(&self->engine, member);
    Py_RETURN_NONE;
}

static PyObject *group_waiting(Group *self, PyObject *Py_UNUSED(none)) {
    uint64_t calls_ended;
    int member;
    bool waiting;
    Py_BEGIN_ALLOW_THREADS
    waiting = engine_waiting(&self->engine, &calls_ended, &member);
    Py_END_ALLOW_THREADS
    return waiting ? Py_BuildValue("Ki", (unsigned long long)calls_ended, member) : Py_NewRef(Py_None);
}

static bool is_peer(Group *self, int lane, int peer, bool far) {
    bool known = lane >= 0 && lane < LANES && peer >= 0 && peer < (far ? self->engine.ranks : self->engine.size);
    if (!known) PyErr_Format(PyExc_IndexError, "no peer %d on lane %d", peer, lane);
    return known;
}

static PyObject *none_or_errno(int error) {
    return (errno = error) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *group_has_message(Group *self, PyObject *args) {
    int lane, peer, far;
    if (!PyArg_ParseTuple(args, "iip", &lane, &peer, &far) || !is_peer(self, lane, peer, far)) return NULL;
    return PyBool_FromLong(engine_has_message(&self->engine, lane, peer, far));
}

static PyObject *group_span(Group *self, PyObject *args) {
    int rank, ranks;
    if (!PyArg_ParseTuple(args, "ii", &rank, &ranks)) return NULL;
    return none_or_errno(self->engine.ranks ? EISCONN : streams_open(&self->engine, rank, ranks));
}

static PyObject *group_attach(Group *self, PyObject *args) {
    int lane, sending, peer, fd;
    const char *greeting;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "ipiiy#", &lane, &sending, &peer, &fd, &greeting, &bytes) || !is_peer(self, lane, peer, true))
        return NULL;
    if (bytes > MOST_GREETING) return none_or_errno(EMSGSIZE);
    return none_or_errno(streams_attach(&self->engine, lane, sending, peer, fd, greeting, bytes));
}

static PyObject *group_depart_far(Group *self, PyObject *args) {
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank) || !is_peer(self, 0, rank, true)) return NULL;
    streams_depart(&self->engine, rank);
    Py_RETURN_NONE;
}

static PyObject *group_watch(Group *self, PyObject *Py_UNUSED(none)) {
    bool alive;
    Py_BEGIN_ALLOW_THREADS
    alive = streams_watch(&self->engine);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(alive);
}

static PyObject *group_awaited(Group *self, PyObject *Py_UNUSED(none)) {
    PyObject *awaited = PyBytes_FromStringAndSize(NULL, self->engine.ranks);
    if (awaited && self->engine.ranks) streams_awaited(&self->engine, PyBytes_AS_STRING(awaited));
    return awaited;
}

static PyObject *group_dismiss(Group *self, PyObject *Py_UNUSED(none)) {
    streams_dismiss(&self->engine);
    Py_RETURN_NONE;
}

#define METHOD(type, name, flags) {#name, (PyCFunction)(void (*)(void))type##_##name, flags, NULL}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "onemesh.native._lib.Program",
    .tp_basicsize = sizeof(Program),
    .tp_new = program_new,
    .tp_dealloc = (destructor)program_free,
};

static PyTypeObject CallType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "onemesh.native._lib.Call",
    .tp_basicsize = sizeof(Call),
    .tp_itemsize = 8,
    .tp_dealloc = (destructor)call_free,
    .tp_methods = (PyMethodDef[]){METHOD(call, done, METH_NOARGS), {NULL}},
};

static PyTypeObject GroupType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "onemesh.native._lib.Group",
    .tp_basicsize = sizeof(Group),
    .tp_new = group_new,
    .tp_dealloc = (destructor)group_free,
    .tp_methods = (PyMethodDef[]){
        METHOD(group, run, METH_FASTCALL), METHOD(group, start, METH_FASTCALL), METHOD(group, wait, METH_O),
        METHOD(group, fail, METH_VARARGS), METHOD(group, failure, METH_NOARGS), METHOD(group, depart, METH_VARARGS),
        METHOD(group, waiting, METH_NOARGS), METHOD(group, has_message, METH_VARARGS), METHOD(group, span, METH_VARARGS),
        METHOD(group, attach, METH_VARARGS), METHOD(group, depart_far, METH_VARARGS), METHOD(group, watch, METH_NOARGS),
        METHOD(group, awaited, METH_NOARGS), METHOD(group, dismiss, METH_NOARGS), {NULL}},
};

static int add_types(PyObject *module) {
    bool failed = PyModule_AddType(module, &ProgramType) || PyModule_AddType(module, &CallType) ||
                  PyModule_AddType(module, &GroupType);
    return failed ? -1 : 0;
}

ONEMESH_PART(group, NULL, add_types)
