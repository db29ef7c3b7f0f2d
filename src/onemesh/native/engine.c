/* Who drives the passes, and how they wait: the caller while it waits, a thread while it does not. */
#define _GNU_SOURCE
#include "engine.h"
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 65536
/* After this long, a spinning waiter offers its core to whoever it may be waiting for. */
#define POLITE_NS 4000
/* The thread shares its core with the work that it overlaps. */
#define THREAD_SPIN_NS 10000
/* Waking the thread costs more than this many passes, in which a small call does all that it can. */
#define EAGER_PASSES 4
#define NAP_NS 200000000

static size_t control_bytes(size_t size) {
    size_t bytes = sizeof(struct header) + size * sizeof(struct member) + LANES * size * size * sizeof(struct counters);
    return (bytes + PAGE - 1) / PAGE * PAGE;
}

size_t engine_bytes(int size, size_t ring_bytes) { return control_bytes(size) + ring_bytes * LANES * size * size; }

int engine_open(struct engine *e, int fd, int member, int size, size_t ring_bytes, int64_t spin_ns) {
    *e = (struct engine){.member = member, .size = size, .ring_bytes = ring_bytes, .spin_ns = spin_ns, .epoll = -1, .stop = -1};
    e->mapped = engine_bytes(size, ring_bytes);
    if (ftruncate(fd, e->mapped)) return errno;
    char *memory = mmap(NULL, e->mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (memory == MAP_FAILED) return errno;
    e->header = (struct header *)memory;
    e->members = (struct member *)(e->header + 1);
    e->counters = (struct counters *)(e->members + size);
    e->rings = memory + control_bytes(size);
    e->last = &e->first;
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->news, NULL);
    e->ends = calloc(LANES * 2 * size, sizeof *e->ends);
    e->gone = calloc(size, sizeof *e->gone);
    return e->ends && e->gone ? 0 : ENOMEM;
}

void ring_bell(struct engine *e, int member) {
    struct member *s = &e->members[member];
    /* Clearing the flag makes one system call do for all that happens until the sleeper is back. */
    uint32_t sleepers;
    if (atomic_load(&s->sleepers) && (sleepers = atomic_exchange(&s->sleepers, 0))) {
        atomic_fetch_add(&s->bell, 1);
        syscall(SYS_futex, &s->bell, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, sleepers);
    }
}

void record_failure(struct engine *e, enum cause cause, uint32_t culprit) {
    uint64_t none = 0;
    atomic_compare_exchange_strong(&e->header->failure, &none, (uint64_t)cause << 32 | culprit);
    for (int member = 0; member < e->size; member++) ring_bell(e, member);
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void enter(struct engine *e) {
    if (!pthread_mutex_trylock(&e->lock)) return;
    e->entering++;
    pthread_mutex_lock(&e->lock);
    e->entering--;
}

/* The lock is not fair: without this, starting a call would wait for those in flight to stall. */
void give_way(struct engine *e) {
    for (int tries = 0; e->entering && tries < 64; tries++) sched_yield();
}

/* Lets go of the lock until the bell is no longer `bell`. True if a waiter's nap ended with no news. */
static bool doze(struct engine *e, enum sleeper who, uint32_t bell) {
    pthread_mutex_unlock(&e->lock);
    int64_t end = now_ns() + NAP_NS;
    struct timespec until = {end / 1000000000, end % 1000000000};
    bool quiet = syscall(SYS_futex, &e->members[e->member].bell, FUTEX_WAIT_BITSET, bell, who == WAITER ? &until : NULL,
                         NULL, who) && errno != EAGAIN;
    pthread_mutex_lock(&e->lock);
    return quiet && who == WAITER;
}

/* Leaves the calls in flight to the thread, which sleeps on until one of them can move. */
static void hand_over(struct engine *e) {
    if (!e->first) return;
    atomic_fetch_or(&e->members[e->member].sleepers, THREAD);
    if (advance_calls(e)) ring_bell(e, e->member);
}

/* Whether there is more to do for a waiter on `call`, or with none for the thread. */
static bool wanted(struct engine *e, struct call *call) {
    return call ? call->state == RUNNING : e->first && !e->waiters && !e->closing;
}

/* Entered and left with the lock. A waiter gives up after one quiet sleep, to look for signals. */
static void drive(struct engine *e, struct call *call, int64_t spin_ns) {
    struct member *own = &e->members[e->member];
    enum sleeper who = call ? WAITER : THREAD;
    int64_t idle_since = 0;
    for (unsigned tries = 0; wanted(e, call);) {
        bool moved = advance_calls(e);
        if (moved) idle_since = tries = 0;
        int64_t idle = 0;
        if (!moved && ++tries > 16) {
            int64_t now = now_ns();
            idle = now - (idle_since ? idle_since : (idle_since = now));
        }
        if (idle <= spin_ns) {
            if (moved && !wanted(e, call)) return;
            pthread_mutex_unlock(&e->lock);
            if (idle > POLITE_NS) sched_yield();
            else if (!moved) relax();
            give_way(e);
            pthread_mutex_lock(&e->lock);
        } else {
            uint32_t bell = atomic_load(&own->bell);
            atomic_fetch_or(&own->sleepers, who);
            if (advance_calls(e)) idle_since = tries = 0;
            else if (doze(e, who, bell)) return;
        }
    }
}

static void *progress(void *argument) {
    struct engine *e = argument;
    pthread_mutex_lock(&e->lock);
    while (!e->closing) {
        if (wanted(e, NULL)) drive(e, NULL, e->spin_ns < THREAD_SPIN_NS ? e->spin_ns : THREAD_SPIN_NS);
        else doze(e, THREAD, atomic_load(&e->members[e->member].bell));
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

int start_thread(struct engine *e, pthread_t *thread, void *(*run)(void *), const char *name) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, e);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(*thread, name);
    return error;
}

size_t call_bytes(const struct program *p) {
    return (p->buffer_count + 1 + p->step_count + p->queue_count + p->table_rows * SIGNATURE_WORDS) * 8;
}

void call_init(struct call *call, const struct program *p, void *memory) {
    *call = (struct call){.program = p, .buffers = memory, .left = p->step_count, .agreed = !p->checked};
    call->done = (int64_t *)memory + p->buffer_count + 1;
    call->cursors = call->done + p->step_count;
    for (int64_t i = 0; i < p->step_count; i++) call->done[i] = -1;
    for (int64_t q = 0; q < p->queue_count; q++) call->cursors[q] = p->queues[q].first;
    int64_t *table = call->cursors + p->queue_count;
    call->buffers[p->buffer_count] = (char *)table;
    for (int64_t r = 0; r < p->table_rows; r++) memcpy(table + r * SIGNATURE_WORDS, p->signature, sizeof p->signature);
}

int engine_start(struct engine *e, struct call *call, bool background) {
    enter(e);
    int error = background && !e->has_thread ? start_thread(e, &e->thread, progress, "onemesh-comm") : 0;
    if (!error) {
        e->has_thread |= background;
        *e->last = call;
        e->last = &call->next;
    }
    if (!error && background) {
        for (int pass = 0; pass < EAGER_PASSES && advance_calls(e); pass++) continue;
        hand_over(e);
    }
    pthread_mutex_unlock(&e->lock);
    return error;
}

void engine_wait(struct engine *e, struct call *call) {
    e->waiters++; /* before the lock: it tells the thread to let go */
    enter(e);
    _Atomic uint32_t *sleepers = &e->members[e->member].sleepers;
    if (*sleepers & THREAD) atomic_fetch_and(sleepers, ~THREAD);
    drive(e, call, e->spin_ns);
    e->waiters--;
    hand_over(e);
    pthread_mutex_unlock(&e->lock);
}

void engine_fail(struct engine *e, enum cause cause, uint32_t culprit) {
    record_failure(e, cause, culprit);
    enter(e);
    advance_calls(e);
    pthread_cond_broadcast(&e->news);
    pthread_mutex_unlock(&e->lock);
}

void engine_depart(struct engine *e, int member) {
    e->gone[member] = true;
    ring_bell(e, e->member);
}

static int awaited_member(const struct engine *e, const struct call *call) {
    if (!call->agreed && !call->program->table_rows) {
        for (int member = 0; member < e->size; member++)
            if (e->members[member].postings[call->turn & 1].turn != call->turn) return member;
        return -1;
    }
    for (int64_t q = 0; q < call->program->queue_count; q++) {
        const struct step *step = next_step(call, q);
        if (step && step->kind <= RECEIVE) return step->member;
    }
    return -1;
}

bool engine_waiting(struct engine *e, uint64_t *calls_ended, int *member) {
    enter(e);
    bool waiting = e->first;
    if (waiting) *calls_ended = e->calls_ended, *member = awaited_member(e, e->first);
    pthread_mutex_unlock(&e->lock);
    return waiting;
}

void engine_close(struct engine *e) {
    if (!e->header) return;
    enter(e);
    e->closing = true;
    atomic_fetch_or(&e->members[e->member].sleepers, THREAD);
    ring_bell(e, e->member);
    pthread_mutex_unlock(&e->lock);
    if (e->has_thread) pthread_join(e->thread, NULL);
    streams_close(e);
    munmap(e->header, e->mapped);
    free(e->ends), free((void *)e->gone);
    e->header = NULL;
}
