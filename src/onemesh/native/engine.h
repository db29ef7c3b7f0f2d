/* Runs one rank's steps of a schedule over rings in shared memory and TCP streams. Nothing here touches Python. */
#pragma once
#include "reduce.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define LINE 64
#define APART _Alignas(128) /* CPUs fetch lines in pairs */
#define SIGNATURE_WORDS 7
#define MOST_GREETING 96

enum kind { SEND, RECEIVE, COPY, SEND_FAR, RECEIVE_FAR };
enum lane { COLLECTIVE, POINT_TO_POINT, LANES };
enum cause { ABORTED = 1, LOST, OUT_OF_STEP, BY_RANK = 8 }; /* a failure names members, unless BY_RANK */
enum sleeper { WAITER = 1, THREAD = 2 };
enum wait { NOT_AWAITED, AWAITED, IN_VAIN };
enum state { RUNNING, DONE, FAILED, DISAGREED };

struct place { int64_t buffer, offset; }; /* buffer < 0: none */

/* SEND reads `from`. RECEIVE and COPY write `to`: what comes in (from the ring, or `from`), reduced
   with `with` if there is one. The `member` of a FAR step is a rank on another host.
   A `guarded` step waits until the ranks have agreed on the call. */
struct step {
    int64_t kind, member, bytes;
    struct place to, from, with;
    int64_t incoming_first, stamp, guarded, first_need, end_need;
};

/* Byte x of a step waits until `step` is past its own byte x + shift. */
struct need { int64_t step, shift; };

/* Steps that run in order: those of one ring, for one. */
struct queue { int64_t first, end; };

struct program {
    struct step *steps;
    struct need *needs;
    struct queue *queues;
    int64_t step_count, queue_count, buffer_count, signature[SIGNATURE_WORDS];
    /* Ranks agree on the signature by postings if they share a host. Otherwise the steps that are not
       guarded gather it from this many ranks into a table, which is one more buffer. */
    int64_t table_rows, guarded_count;
    int lane, checked;
    kernel reduce;
};

struct call {
    const struct program *program;
    struct call *next;
    char **buffers;
    int64_t *done, *cursors, left; /* bytes done of each step, -1 before its start; each queue's next step */
    int64_t *signatures;           /* everyone's, if they disagree */
    uint64_t turn;
    bool agreed;
    _Atomic int state;
};

struct posting { _Atomic uint64_t turn; int64_t signature[SIGNATURE_WORDS]; };
struct member { /* a rank on this host */
    APART _Atomic uint32_t bell, sleepers; /* a futex, and who wants it rung: WAITER, THREAD or both */
    APART struct posting postings[2];
};
struct counters { APART _Atomic uint64_t written; APART _Atomic uint64_t read; };
struct header { APART _Atomic uint64_t failure; };

/* One end of a ring, with its private copy of both counters, and the nanoseconds that a slice takes to write. */
struct end { uint64_t mine, theirs, busy_in_pass, slices; int64_t cost[2]; };

/* Opens every message. In a ring, a message of up to 48 bytes shares its line. */
struct envelope { int64_t bytes, stamp; };

/* One end of a TCP stream. The head is what goes before a message's data. */
struct stream {
    uint64_t busy_in_pass;
    int fd, head_bytes, head_done, line_bytes;
    bool open, blocked, broken;
    char head[MOST_GREETING + sizeof(struct envelope)], line[LINE];
};

struct engine {
    struct header *header;
    struct member *members;
    struct counters *counters;
    char *rings;
    size_t mapped, ring_bytes;
    int member, size;
    int64_t spin_ns;
    struct end *ends;
    _Atomic bool *gone;
    _Atomic int waiters, entering;

    pthread_mutex_t lock; /* guards all below, and `ends` */
    pthread_cond_t news;
    struct call *first, **last;
    uint64_t passes, turns, calls_ended;
    pthread_t thread, server;
    bool has_thread, has_server, troubled, dismissed, closing;

    /* Only in a group that spans hosts. */
    int rank, ranks, epoll, stop;
    struct stream *streams;
    bool *gone_ranks;
    char *staging;
};

size_t engine_bytes(int size, size_t ring_bytes);
int engine_open(struct engine *, int fd, int member, int size, size_t ring_bytes, int64_t spin_ns);
void engine_close(struct engine *);
size_t call_bytes(const struct program *);
void call_init(struct call *, const struct program *, void *memory);
/* With `background`, a thread carries the call on. Returns an errno. */
int engine_start(struct engine *, struct call *, bool background);
/* Drives the engine until the call is over, or has slept a while with no news. */
void engine_wait(struct engine *, struct call *);
/* Fails the group for every member. On return no call of this process is running. */
void engine_fail(struct engine *, enum cause, uint32_t culprit);
/* A member's process has ended. What it sent can still be read; waiting for more fails the group. */
void engine_depart(struct engine *, int member);
/* False if no call is in flight. Otherwise a member that the first one waits for, or -1. */
bool engine_waiting(struct engine *, uint64_t *calls_ended, int *member);

/* Whether a message from a member, or from a `far` rank, has begun to arrive and no call is reading. */
bool engine_has_message(struct engine *, int lane, int peer, bool far);

/* Makes this a group of `ranks` that spans hosts. Returns an errno, as does the next. */
int streams_open(struct engine *, int rank, int ranks);
/* Lends the engine a socket, which may still be connecting, until `streams_watch` returns false. */
int streams_attach(struct engine *, int lane, bool sending, int peer, int fd, const char *greeting, size_t bytes);
void streams_depart(struct engine *, int rank);
/* True when a call waits in vain for a rank. False once the group has failed, or is dismissed and idle. */
bool streams_watch(struct engine *);
void streams_dismiss(struct engine *);
/* An `enum wait` for each rank. */
void streams_awaited(struct engine *, char *awaited);

/* What engine.c, rings.c and streams.c share. */
bool advance_calls(struct engine *);
void ring_bell(struct engine *, int member);
void record_failure(struct engine *, enum cause, uint32_t culprit);
void enter(struct engine *);
void give_way(struct engine *);
int start_thread(struct engine *, pthread_t *, void *(*run)(void *), const char *name);
struct stream *stream_of(const struct engine *, int lane, bool sending, int peer);
bool stream_transfer(struct engine *, struct call *, const struct step *, int64_t *done);
bool stream_has_message(struct engine *, int lane, int peer);
void streams_close(struct engine *);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* The step of a queue that may run now, if any. */
static inline const struct step *next_step(const struct call *call, int64_t queue) {
    const struct step *step = &call->program->steps[call->cursors[queue]];
    return call->cursors[queue] < call->program->queues[queue].end && (call->agreed || !step->guarded) ? step : NULL;
}

static inline char *address(const struct call *call, struct place place, int64_t done) {
    return call->buffers[place.buffer] + place.offset + done;
}

/* How far the steps before it let this one go. */
static inline int64_t allowed(const struct call *call, const struct step *step) {
    const struct program *program = call->program;
    int64_t limit = step->bytes;
    for (int64_t i = step->first_need; i < step->end_need; i++) {
        struct need need = program->needs[i];
        int64_t done = call->done[need.step];
        if (done < program->steps[need.step].bytes) limit = least(limit, (done < 0 ? 0 : done) - need.shift);
    }
    return limit;
}

static inline void deliver(const struct call *call, const struct step *step, int64_t done, const char *in, int64_t n) {
    char *to = address(call, step->to, done);
    if (step->with.buffer < 0) {
        if (n && to != in) memcpy(to, in, n);
        return;
    }
    const char *own = address(call, step->with, done);
    if (step->incoming_first) call->program->reduce(to, in, own, n);
    else call->program->reduce(to, own, in, n);
}
