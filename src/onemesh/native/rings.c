/* One pass over the calls in flight: each queue moves a slice, if it can. Nothing here waits. */
#include "engine.h"
#include <stdlib.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

/* Small enough that a step which follows another finds its data in the cache. */
#define SLICE (32 * 1024)
#define LEAST_TIMED 4096
#define PROBE_EVERY 128

static inline int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) & -LINE; }

/* `to` starts a line. */
static void copy_round_the_cache(char *to, const char *from, int64_t n) {
    int64_t at = 0;
#if defined(__x86_64__)
    for (; at < (n & -LINE); at += 16) _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + at, from + at, n - at);
}

/* Plain stores summed 1 MiB in 105 us on cores that share a cache, and in 750 us on cores that do not; stores
   that go round it took about 160 us on both. A virtual machine hides which it is, and changes it from one
   second to the next. So each ring times both. The reader's trip to memory counts as much again. */
static void publish(struct end *end, char *to, const char *from, int64_t n) {
    if (n < LEAST_TIMED) return (void)memcpy(to, from, n);
    bool round = (end->cost[false] > 2 * end->cost[true]) != (++end->slices % PROBE_EVERY == 0);
    int64_t start = now_ns();
    if (round) copy_round_the_cache(to, from, n);
    else memcpy(to, from, n);
    int64_t took = (now_ns() - start) * SLICE / n, *cost = &end->cost[round];
    *cost = *cost ? (*cost + least(took, 2 * *cost + 1)) / 2 : took; /* one interruption must not decide */
}

static inline struct end *end_of(struct engine *e, int lane, const struct step *step) {
    return &e->ends[(lane * 2 + (step->kind == SEND)) * e->size + step->member];
}

static bool transfer(struct engine *e, struct call *call, const struct step *step, int64_t *done) {
    bool sending = step->kind == SEND, opening = *done < 0;
    int lane = call->program->lane;
    int64_t at = opening ? 0 : *done, n = least(allowed(call, step) - at, SLICE);
    if (at + n < step->bytes && n < LINE) return false;

    size_t index = ((size_t)lane * e->size + (sending ? e->member : step->member)) * e->size +
                   (sending ? step->member : e->member);
    struct counters *counters = &e->counters[index];
    struct end *end = end_of(e, lane, step);
    bool tiny = step->bytes <= LINE - (int64_t)sizeof(struct envelope);
    int64_t lead = !opening ? 0 : tiny ? (int64_t)sizeof(struct envelope) : LINE;
    int64_t slack = sending ? e->ring_bytes : 0, room = end->theirs + slack - end->mine;
    if (room < lead + n) {
        end->theirs = atomic_load(sending ? &counters->read : &counters->written);
        if (!(room = end->theirs + slack - end->mine)) {
            /* Read again after the flag, or the last thing that a member sent could be missed. */
            if (e->gone[step->member] && end->theirs == atomic_load(sending ? &counters->read : &counters->written))
                record_failure(e, LOST, step->member);
            return false;
        }
    }
    int64_t offset = end->mine & (e->ring_bytes - 1);
    char *ring = e->rings + index * e->ring_bytes + offset;
    n = least(n, least(room, e->ring_bytes - offset) - lead);
    if (at + n < step->bytes) n &= -LINE;

    struct envelope envelope = {step->bytes, step->stamp};
    if (sending) {
        if (opening) memcpy(ring, &envelope, sizeof envelope);
        if (n) publish(end, ring + lead, address(call, step->from, at), n);
    } else if (opening && memcmp(ring, &envelope, sizeof envelope)) {
        record_failure(e, OUT_OF_STEP, step->member << 16 | e->member);
        return false;
    } else {
        deliver(call, step, at, ring + lead, n);
    }
    *done = at + n;
    atomic_store(sending ? &counters->written : &counters->read, end->mine += whole_lines(lead + n));
    ring_bell(e, step->member);
    return true;
}

static bool copy(struct call *call, const struct step *step, int64_t *done) {
    int64_t at = *done < 0 ? 0 : *done, n = least(allowed(call, step) - at, SLICE);
    if (at + n < step->bytes && (n &= -LINE) <= 0) return false;
    deliver(call, step, at, address(call, step->from, at), n);
    *done = at + n;
    return true;
}

static bool refuse(struct engine *e, struct call *call, int64_t rows) {
    if (!(call->signatures = malloc(rows * sizeof call->program->signature)))
        return record_failure(e, ABORTED, e->member), false;
    call->left = 0;
    return true;
}

static bool agree_by_table(struct engine *e, struct call *call) {
    const struct program *program = call->program;
    if (call->left > program->guarded_count) return false;
    const char *table = call->buffers[program->buffer_count];
    size_t row = sizeof program->signature, bytes = program->table_rows * row;
    if (memcmp(table, table + row, bytes - row)) {
        if (!refuse(e, call, program->table_rows)) return false;
        memcpy(call->signatures, table, bytes);
    }
    return call->agreed = true;
}

/* Every member posts what it was asked to do, and reads the others'. Two postings are enough: a member
   cannot be two turns ahead of one that has yet to read. */
static bool agree_by_postings(struct engine *e, struct call *call) {
    const int64_t *signature = call->program->signature;
    size_t bytes = sizeof call->program->signature;
    if (!call->turn) {
        struct posting *own = &e->members[e->member].postings[(call->turn = ++e->turns) & 1];
        memcpy(own->signature, signature, bytes);
        atomic_store(&own->turn, call->turn);
        for (int member = 0; member < e->size; member++) ring_bell(e, member);
    }
    bool same = true, all_here = true;
    for (int member = 0; member < e->size; member++) {
        struct posting *posting = &e->members[member].postings[call->turn & 1];
        bool gone = e->gone[member], here = atomic_load(&posting->turn) == call->turn;
        if (gone && !here) record_failure(e, LOST, member);
        all_here &= here;
        same &= here && !memcmp(posting->signature, signature, bytes);
    }
    if (!all_here) return false;
    if (!same) {
        if (!refuse(e, call, e->size)) return false;
        for (int member = 0; member < e->size; member++)
            memcpy(call->signatures + member * SIGNATURE_WORDS, e->members[member].postings[call->turn & 1].signature, bytes);
    }
    return call->agreed = true;
}

static bool advance(struct engine *e, struct call *call) {
    const struct program *program = call->program;
    bool moved = false;
    if (!call->agreed && !program->table_rows && !(moved = agree_by_postings(e, call))) return false;
    for (int64_t q = 0; q < program->queue_count && call->left; q++) {
        const struct step *step = next_step(call, q);
        if (!step) continue;
        int64_t *done = &call->done[call->cursors[q]];
        bool far = step->kind >= SEND_FAR;
        uint64_t *busy = far ? &stream_of(e, program->lane, step->kind == SEND_FAR, step->member)->busy_in_pass
                         : step->kind == COPY ? NULL : &end_of(e, program->lane, step)->busy_in_pass;
        if (busy && *busy == e->passes) continue; /* an earlier call has this ring or stream */
        moved |= far ? stream_transfer(e, call, step, done) : busy ? transfer(e, call, step, done) : copy(call, step, done);
        if (*done == step->bytes) call->cursors[q]++, call->left--;
        if (busy && call->cursors[q] < program->queues[q].end) *busy = e->passes;
    }
    if (!call->agreed) moved |= agree_by_table(e, call);
    return moved;
}

/* Collectives run one after another. Point-to-point calls run side by side, in order on each ring. */
bool advance_calls(struct engine *e) {
    bool moved = false, in_collective = false, ended = false;
    e->passes++;
    for (struct call **link = &e->first, *call; (call = *link);) {
        bool failed = atomic_load(&e->header->failure), collective = call->program->lane == COLLECTIVE;
        if (!failed && !(collective && in_collective)) moved |= advance(e, call);
        bool finished = call->agreed && !call->left && !(collective && in_collective);
        if (!finished && !failed) {
            in_collective |= collective;
            link = &call->next;
            continue;
        }
        if (!(*link = call->next)) e->last = link;
        /* From here on the call is its owner's, who may free it. */
        atomic_store(&call->state, failed ? FAILED : call->signatures ? DISAGREED : DONE);
        ended = true;
        e->calls_ended++;
    }
    if (ended) ring_bell(e, e->member);
    if (ended && (e->dismissed || atomic_load(&e->header->failure))) pthread_cond_broadcast(&e->news);
    return moved || ended;
}

bool engine_has_message(struct engine *e, int lane, int peer, bool far) {
    enter(e);
    const struct step from = {.kind = far ? RECEIVE_FAR : RECEIVE, .member = peer};
    bool has = far ? stream_has_message(e, lane, peer)
                   : e->counters[((size_t)lane * e->size + peer) * e->size + e->member].written != end_of(e, lane, &from)->mine;
    for (const struct call *call = e->first; call; call = call->next)
        for (int64_t q = 0; q < call->program->queue_count && call->program->lane == lane; q++) {
            const struct step *step = next_step(call, q);
            has &= !step || step->kind != from.kind || step->member != peer;
        }
    pthread_mutex_unlock(&e->lock);
    return has;
}
