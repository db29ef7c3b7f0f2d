/* One pass over the calls in flight: each queue moves a slice, if it can. Nothing here waits. */
#include "engine.h"
#include <stdlib.h>
#include <string.h>

/* Small enough that a step which follows another finds its data in the cache. */
#define SLICE (32 * 1024)

/* Opens every message. A message of up to 48 bytes shares its line. */
struct envelope { int64_t bytes, stamp; };

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) & -LINE; }

static inline char *address(const struct call *call, struct place place, int64_t done) {
    return call->buffers[place.buffer] + place.offset + done;
}

/* How far the steps before it let this one go. */
static int64_t allowed(const struct call *call, const struct step *step) {
    const struct program *program = call->program;
    int64_t limit = step->bytes;
    for (int64_t i = step->first_need; i < step->end_need; i++) {
        struct need need = program->needs[i];
        int64_t done = call->done[need.step];
        if (done < program->steps[need.step].bytes) limit = least(limit, (done < 0 ? 0 : done) - need.shift);
    }
    return limit;
}

static void deliver(const struct call *call, const struct step *step, int64_t done, const char *in, int64_t n) {
    char *to = address(call, step->to, done);
    if (step->with.buffer < 0) {
        if (n && to != in) memcpy(to, in, n);
        return;
    }
    const char *own = address(call, step->with, done);
    if (step->incoming_first) call->program->reduce(to, in, own, n);
    else call->program->reduce(to, own, in, n);
}

static inline struct end *end_of(struct engine *e, int lane, const struct step *step) {
    return &e->ends[(lane * 2 + (step->kind == SEND)) * e->size + step->seat];
}

static bool transfer(struct engine *e, struct call *call, const struct step *step, int64_t *done) {
    bool sending = step->kind == SEND, opening = *done < 0;
    int lane = call->program->lane;
    int64_t at = opening ? 0 : *done, n = least(allowed(call, step) - at, SLICE);
    if (at + n < step->bytes && n < LINE) return false;

    size_t index = ((size_t)lane * e->size + (sending ? e->seat : step->seat)) * e->size +
                   (sending ? step->seat : e->seat);
    struct counters *counters = &e->counters[index];
    struct end *end = end_of(e, lane, step);
    bool tiny = step->bytes <= LINE - (int64_t)sizeof(struct envelope);
    int64_t lead = !opening ? 0 : tiny ? (int64_t)sizeof(struct envelope) : LINE;
    int64_t slack = sending ? e->ring_bytes : 0, room = end->theirs + slack - end->mine;
    if (room < lead + n) {
        end->theirs = atomic_load(sending ? &counters->read : &counters->written);
        if (!(room = end->theirs + slack - end->mine)) {
            /* Read again after the flag, or the last thing that a seat sent could be missed. */
            if (e->gone[step->seat] && end->theirs == atomic_load(sending ? &counters->read : &counters->written))
                record_failure(e, LOST, step->seat);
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
        if (n) memcpy(ring + lead, address(call, step->from, at), n);
    } else if (opening && memcmp(ring, &envelope, sizeof envelope)) {
        record_failure(e, OUT_OF_STEP, step->seat << 16 | e->seat);
        return false;
    } else {
        deliver(call, step, at, ring + lead, n);
    }
    *done = at + n;
    atomic_store(sending ? &counters->written : &counters->read, end->mine += whole_lines(lead + n));
    ring_bell(e, step->seat);
    return true;
}

static bool copy(struct call *call, const struct step *step, int64_t *done) {
    int64_t at = *done < 0 ? 0 : *done, n = least(allowed(call, step) - at, SLICE);
    if (at + n < step->bytes && (n &= -LINE) <= 0) return false;
    deliver(call, step, at, address(call, step->from, at), n);
    *done = at + n;
    return true;
}

static bool hand_out(struct engine *e, struct call *call, int64_t index) {
    const struct step *step = &call->program->steps[index];
    if (allowed(call, step) < step->bytes) return false;
    if (e->handouts_taken == e->handouts_made) e->handouts_taken = e->handouts_made = 0;
    if (e->handouts_made == e->handouts_room) {
        struct handout *more = realloc(e->handouts, (2 * e->handouts_room + 16) * sizeof *more);
        if (!more) return record_failure(e, ABORTED, e->seat), false;
        e->handouts = more;
        e->handouts_room = 2 * e->handouts_room + 16;
    }
    e->handouts[e->handouts_made++] = (struct handout){call, index};
    pthread_cond_signal(&e->handed);
    return true;
}

/* Every seat posts what it was asked to do, and reads the others'. Two postings are enough: a seat
   cannot be two turns ahead of one that has yet to read. */
static bool agree(struct engine *e, struct call *call) {
    const int64_t *signature = call->program->signature;
    size_t bytes = sizeof call->program->signature;
    if (!call->turn) {
        struct posting *own = &e->seats[e->seat].postings[(call->turn = ++e->turns) & 1];
        memcpy(own->signature, signature, bytes);
        atomic_store(&own->turn, call->turn);
        for (int seat = 0; seat < e->size; seat++) ring_bell(e, seat);
    }
    bool same = true, all_here = true;
    for (int seat = 0; seat < e->size; seat++) {
        struct posting *posting = &e->seats[seat].postings[call->turn & 1];
        bool gone = e->gone[seat], here = atomic_load(&posting->turn) == call->turn;
        if (gone && !here) record_failure(e, LOST, seat);
        all_here &= here;
        same &= here && !memcmp(posting->signature, signature, bytes);
    }
    if (!all_here) return false;
    if (!same) {
        if (!(call->signatures = malloc(e->size * bytes))) return record_failure(e, ABORTED, e->seat), false;
        for (int seat = 0; seat < e->size; seat++)
            memcpy(call->signatures + seat * SIGNATURE_WORDS, e->seats[seat].postings[call->turn & 1].signature, bytes);
        call->left = 0;
    }
    return call->agreed = true;
}

static bool advance(struct engine *e, struct call *call) {
    const struct program *program = call->program;
    bool moved = false;
    if (!call->agreed && !(moved = agree(e, call))) return false;
    for (int64_t q = 0; q < program->queue_count && call->left; q++) {
        int64_t index = call->cursors[q];
        if (index == program->queues[q].end) continue;
        const struct step *step = &program->steps[index];
        int64_t *done = &call->done[index];
        if (step->kind == EXTERNAL) {
            /* Those of a point-to-point call follow no other step: its caller has started them. */
            while (program->lane == COLLECTIVE && call->cursors[q] < program->queues[q].end &&
                   hand_out(e, call, call->cursors[q]))
                call->cursors[q]++, moved = true;
            continue;
        }
        struct end *end = step->kind == COPY ? NULL : end_of(e, program->lane, step);
        if (end && end->busy_in_pass == e->passes) continue; /* an earlier call has this ring */
        moved |= end ? transfer(e, call, step, done) : copy(call, step, done);
        if (*done == step->bytes) call->cursors[q]++, call->left--;
        if (end && call->cursors[q] < program->queues[q].end) end->busy_in_pass = e->passes;
    }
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
    if (ended) ring_bell(e, e->seat);
    if (ended && (e->dismissed || atomic_load(&e->header->failure))) pthread_cond_broadcast(&e->handed);
    return moved || ended;
}
