/* Runs one rank's steps of a schedule over rings in shared memory. Nothing here touches Python. */
#pragma once
#include "reduce.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define LINE 64
#define APART _Alignas(128) /* CPUs fetch lines in pairs */
#define SIGNATURE_WORDS 7

enum kind { SEND, RECEIVE, COPY, EXTERNAL };
enum lane { COLLECTIVE, POINT_TO_POINT, LANES };
enum cause { ABORTED = 1, LOST, OUT_OF_STEP };
enum state { RUNNING, DONE, FAILED, DISAGREED };

struct place { int64_t buffer, offset; }; /* buffer < 0: none */

/* SEND reads `from`. RECEIVE and COPY write `to`: what comes in (from the ring, or `from`), reduced
   with `with` if there is one. An EXTERNAL step is handed to Python, which says when it is over. */
struct step {
    int64_t kind, seat, bytes;
    struct place to, from, with;
    int64_t incoming_first, stamp, first_need, end_need;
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
    int lane, checked;
    kernel reduce;
};

struct call {
    const struct program *program;
    struct call *next;
    char **buffers;
    int64_t *done, *cursors, left; /* bytes done of each step, -1 before its start; each queue's next step */
    int64_t *signatures;           /* every seat's, if they disagree */
    uint64_t turn;
    bool agreed;
    _Atomic int state;
};

struct posting { _Atomic uint64_t turn; int64_t signature[SIGNATURE_WORDS]; };
struct seat {
    APART _Atomic uint32_t bell, sleepers;
    APART struct posting postings[2];
};
struct counters { APART _Atomic uint64_t written; APART _Atomic uint64_t read; };
struct header { APART _Atomic uint64_t failure; };

/* One end of a ring, with its private copy of both counters. */
struct end { uint64_t mine, theirs, busy_in_pass; };
struct handout { struct call *call; int64_t step; };

struct engine {
    struct header *header;
    struct seat *seats;
    struct counters *counters;
    char *rings;
    size_t mapped, ring_bytes;
    int seat, size;
    int64_t spin_ns;
    struct end *ends;
    _Atomic bool *gone;
    _Atomic int waiters;

    pthread_mutex_t lock; /* guards all below, and `ends` */
    pthread_cond_t work, handed;
    struct call *first, **last;
    uint64_t passes, turns, calls_ended;
    struct handout *handouts;
    size_t handouts_taken, handouts_made, handouts_room;
    pthread_t thread;
    bool has_thread, dismissed, closing;
};

size_t engine_bytes(int size, size_t ring_bytes);
int engine_open(struct engine *, int fd, int seat, int size, size_t ring_bytes, int64_t spin_ns);
void engine_close(struct engine *);
size_t call_bytes(const struct program *);
void call_init(struct call *, const struct program *, void *memory);
/* With `background`, a thread carries the call on. Returns an errno. */
int engine_start(struct engine *, struct call *, bool background);
/* Drives the engine until the call is over, or has slept a while with no news. */
void engine_wait(struct engine *, struct call *);
/* Fails the group for every seat. On return no call of this process is running. */
void engine_fail(struct engine *, enum cause, uint32_t culprit);
/* A seat's process has ended. What it sent can still be read; waiting for more fails the group. */
void engine_depart(struct engine *, int seat);
/* Waits for an external step to be due. False once the group has failed, or is dismissed and idle. */
bool engine_take_external(struct engine *, struct handout *);
void engine_dismiss(struct engine *);
void engine_finish_external(struct engine *, struct call *, int64_t step);
/* Ends a collective that waits behind another, without running it. */
void engine_skip(struct engine *, struct call *);
/* False if no call is in flight. Otherwise a seat that the first one waits for, or -1. */
bool engine_waiting(struct engine *, uint64_t *calls_ended, int *seat);

/* What rings.c and engine.c share. */
bool advance_calls(struct engine *);
void ring_bell(struct engine *, int seat);
void record_failure(struct engine *, enum cause, uint32_t culprit);
