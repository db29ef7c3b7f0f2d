/* Steps whose peer is on another host. Each lane has a TCP stream for each direction, which Python connects. */
#define _GNU_SOURCE
#include "engine.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define STREAM_SLICE (256 * 1024)
/* A step that follows another gathers this much for each system call. */
#define LEAST_SEND (16 * 1024)

struct stream *stream_of(const struct engine *e, int lane, bool sending, int peer) {
    return &e->streams[(lane * 2 + sending) * e->ranks + peer];
}

/* What a peer sent before it ended is still to come, once its stream is here. */
static bool stream_lost(const struct engine *e, int lane, bool sending, int peer) {
    const struct stream *s = stream_of(e, lane, sending, peer);
    return s->broken || (e->gone_ranks[peer] && (sending || s->fd < 0));
}

/* Moves the rest of the head, then up to `n` bytes. Returns how many of those moved, or -1 if nothing did. */
static int64_t pump(struct stream *s, bool sending, char *data, int64_t n) {
    int64_t head = s->head_bytes - s->head_done;
    struct iovec parts[] = {{s->head + s->head_done, head}, {data, n}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t moved;
    do moved = sending ? sendmsg(s->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) : recvmsg(s->fd, &message, MSG_DONTWAIT);
    while (moved < 0 && errno == EINTR);
    if (moved <= 0) {
        s->broken = !moved || errno != EAGAIN;
        s->blocked = true;
        return -1;
    }
    s->head_done += least(moved, head);
    return moved - least(moved, head);
}

static bool put(struct stream *s, struct call *call, const struct step *step, int64_t *done) {
    int64_t at = *done < 0 ? 0 : *done, n = least(allowed(call, step) - at, STREAM_SLICE);
    if (at + n < step->bytes && n < LEAST_SEND) return false;
    if (!s->open) {
        memcpy(s->head + s->head_bytes, &(struct envelope){step->bytes, step->stamp}, sizeof(struct envelope));
        s->head_bytes += sizeof(struct envelope), s->open = true;
    }
    if ((n = pump(s, true, address(call, step->from, at), n)) < 0) return false;
    if (s->head_done == s->head_bytes) *done = at + n;
    return true;
}

static bool take(struct engine *e, struct stream *s, struct call *call, const struct step *step, int64_t *done) {
    bool reducing = step->with.buffer >= 0;
    int64_t at = *done < 0 ? 0 : *done, n = least(allowed(call, step) - at, STREAM_SLICE);
    if (at + n < step->bytes && n < LINE) return false;
    if (!s->open) s->head_bytes = sizeof(struct envelope), s->open = true;
    /* An element may come in two parts, so the start of a line waits in the stream for its rest. */
    if (reducing) memcpy(e->staging, s->line, s->line_bytes);
    if ((n = pump(s, false, reducing ? e->staging + s->line_bytes : address(call, step->to, at), n - s->line_bytes)) < 0)
        return false;
    if (s->head_done < s->head_bytes) return true;
    if (*done < 0 && memcmp(s->head, &(struct envelope){step->bytes, step->stamp}, sizeof(struct envelope))) {
        record_failure(e, OUT_OF_STEP | BY_RANK, step->member << 16 | e->rank);
        return false;
    }
    if (reducing) {
        int64_t here = s->line_bytes + n;
        n = at + here < step->bytes ? here & -LINE : here;
        deliver(call, step, at, e->staging, n);
        memcpy(s->line, e->staging + n, s->line_bytes = here - n);
    }
    *done = at + n;
    return true;
}

bool stream_transfer(struct engine *e, struct call *call, const struct step *step, int64_t *done) {
    int lane = call->program->lane;
    bool sending = step->kind == SEND_FAR;
    struct stream *s = stream_of(e, lane, sending, step->member);
    bool moved = s->fd >= 0 && !s->blocked && (sending ? put(s, call, step, done) : take(e, s, call, step, done));
    if (*done == step->bytes) s->open = false, s->head_bytes = s->head_done = 0;
    if (!moved && !e->troubled && stream_lost(e, lane, sending, step->member)) {
        e->troubled = true;
        pthread_cond_broadcast(&e->news);
    }
    return moved;
}

/* The thread that the kernel wakes for a stream moves its bytes too, which saves waking another. */
static void *serve(void *argument) {
    struct engine *e = argument;
    struct epoll_event events[64];
    for (bool moved = false, closing = false; !closing;) {
        int count = epoll_wait(e->epoll, events, 64, moved ? 0 : -1);
        give_way(e);
        enter(e);
        for (int i = 0; i < count; i++)
            if (events[i].data.ptr) ((struct stream *)events[i].data.ptr)->blocked = false;
        moved = advance_calls(e) && e->first;
        closing = e->closing;
        pthread_mutex_unlock(&e->lock);
    }
    return NULL;
}

int streams_open(struct engine *e, int rank, int ranks) {
    e->rank = rank, e->ranks = ranks;
    e->streams = calloc(LANES * 2 * ranks, sizeof *e->streams);
    e->gone_ranks = calloc(ranks, sizeof *e->gone_ranks);
    e->staging = aligned_alloc(LINE, STREAM_SLICE);
    if (!e->streams || !e->gone_ranks || !e->staging) return ENOMEM;
    for (int i = 0; i < LANES * 2 * ranks; i++) e->streams[i].fd = -1;
    if ((e->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 || (e->stop = eventfd(0, EFD_CLOEXEC)) < 0 ||
        epoll_ctl(e->epoll, EPOLL_CTL_ADD, e->stop, &(struct epoll_event){.events = EPOLLIN}))
        return errno;
    int error = start_thread(e, &e->server, serve, "onemesh-streams");
    e->has_server = !error;
    return error;
}

int streams_attach(struct engine *e, int lane, bool sending, int peer, int fd, const char *greeting, size_t bytes) {
    struct stream *s = stream_of(e, lane, sending, peer);
    struct epoll_event event = {(sending ? EPOLLOUT : EPOLLIN) | EPOLLET, {.ptr = s}};
    enter(e);
    int error = s->fd >= 0 || s->broken ? EISCONN : epoll_ctl(e->epoll, EPOLL_CTL_ADD, fd, &event) ? errno : 0;
    if (!error) {
        s->fd = fd;
        memcpy(s->head, greeting, s->head_bytes = bytes);
    }
    pthread_mutex_unlock(&e->lock);
    return error;
}

void streams_depart(struct engine *e, int rank) {
    enter(e);
    e->gone_ranks[rank] = true;
    pthread_mutex_unlock(&e->lock);
    ring_bell(e, e->member);
}

bool streams_watch(struct engine *e) {
    enter(e);
    bool alive;
    while ((alive = !atomic_load(&e->header->failure) && (e->first || !e->dismissed)) && !e->troubled)
        pthread_cond_wait(&e->news, &e->lock);
    e->troubled = false;
    for (int i = 0; !alive && i < LANES * 2 * e->ranks; i++) e->streams[i].fd = -1, e->streams[i].broken = true;
    pthread_mutex_unlock(&e->lock);
    return alive;
}

void streams_dismiss(struct engine *e) {
    enter(e);
    e->dismissed = true;
    pthread_cond_broadcast(&e->news);
    pthread_mutex_unlock(&e->lock);
}

void streams_awaited(struct engine *e, char *awaited) {
    memset(awaited, NOT_AWAITED, e->ranks);
    enter(e);
    bool in_collective = false;
    for (const struct call *call = e->first; call; call = call->next) {
        const struct program *program = call->program;
        if (program->lane == COLLECTIVE && in_collective) continue;
        in_collective |= program->lane == COLLECTIVE;
        for (int64_t q = 0; q < program->queue_count; q++) {
            const struct step *step = next_step(call, q);
            if (!step || step->kind < SEND_FAR) continue;
            if (stream_lost(e, program->lane, step->kind == SEND_FAR, step->member)) awaited[step->member] = IN_VAIN;
            else if (!awaited[step->member]) awaited[step->member] = AWAITED;
        }
    }
    pthread_mutex_unlock(&e->lock);
}

bool stream_has_message(struct engine *e, int lane, int peer) {
    const struct stream *s = stream_of(e, lane, false, peer);
    char byte;
    return s->fd >= 0 && recv(s->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) > 0;
}

void streams_close(struct engine *e) {
    if (e->has_server) {
        eventfd_write(e->stop, 1);
        pthread_join(e->server, NULL);
    }
    if (e->epoll >= 0) close(e->epoll);
    if (e->stop >= 0) close(e->stop);
    free(e->streams), free(e->gone_ranks), free(e->staging);
}
