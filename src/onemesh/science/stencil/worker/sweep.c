/* Takes a block of a grid through several steps in one pass over memory.
 *
 * The block is cut into tiles, and each tile is streamed through along z. Every version of a field lives in a
 * small ring of planes, a little behind the versions that it is computed from. Only the first are read from the
 * grid and only the last are written to it, so the pass can work in place.
 *
 * c_source.py puts the types, the sizes and `compute` in front of this text; cpu_engine.py fills the structures.
 * A 2-D grid has no y, and a 1-D grid has only x.
 */

typedef struct {
    int64_t margins[3][2], kinds[3][2];
    double constants[3][2];
    int64_t field;  /* the input that fills it, or -1 */
    int64_t optional;  /* an input that stages read only in place, so that they can read it where it lies */
    int64_t ghosts[3][2];
    int64_t first, depth;  /* in planes; two more follow, for constants beyond the ends of z */
} Ring;

typedef struct { int64_t reads[FIELDS], writes[OUTPUTS]; } Stage;

typedef struct {
    int64_t shape[3], halo[3][2];
    int64_t num_inputs, num_rings, num_stages;  /* the inputs' rings come first */
    Ring *rings;
    Stage *stages;
    int64_t *results;
    Patch *targets;
    real *scalars;
    int64_t row, plane, left;  /* a ring's strides, and the cells in a row before the tile's first */
} Pass;

/* One thread's block. The first source of each field is its largest. */
typedef struct {
    Range block[3];
    int64_t tile, num_sources[FIELDS];
    Patch *sources[FIELDS];
    /* In place, the next tile needs the old values in a tile's last `delays` layers: the new wait in `carries`. */
    int64_t delays[OUTPUTS];
    real *carries[OUTPUTS];
} Job;

typedef struct { const Pass *pass; const Job *job; real *origin; Range block[3]; } Tile;

/* The cells of a ring that this tile needs and that are not beyond a wall. */
static inline Range extent(const Tile *tile, const Ring *ring, int axis) {
    Range range = {tile->block[axis].start - ring->margins[axis][0], tile->block[axis].stop + ring->margins[axis][1]};
    if (ring->kinds[axis][0] != PERIODIC) range.start = most(range.start, 0);
    if (ring->kinds[axis][1] != PERIODIC) range.stop = least(range.stop, tile->pass->shape[axis]);
    return range;
}

/* A plane's cell (y, x) is at [y * row + x], in the grid's coordinates. */
static inline real *slot(const Tile *tile, const Ring *ring, int64_t index) {
    return tile->origin + (ring->first + index) * tile->pass->plane;
}

static inline real *plane(const Tile *tile, const Ring *ring, int64_t z) {
    const int64_t before = tile->pass->halo[Z][0] + tile->pass->halo[Z][1] + 2 * PLANES;
    return slot(tile, ring, (uint32_t)(z - tile->block[Z].start + before) % (uint32_t)ring->depth);
}

static inline real *plane_to_read(const Tile *tile, const Ring *ring, int64_t z) {
    const int64_t size = tile->pass->shape[Z];
    if (z >= 0 && z < size) return plane(tile, ring, z);
    const int64_t side = z >= size, edge = side ? size - 1 : 0, kind = ring->kinds[Z][side];
    if (kind == CONSTANT) return slot(tile, ring, ring->depth + side);
    return plane(tile, ring, kind == PERIODIC ? z : kind == REPLICATE ? edge : 2 * edge - z);
}

/* How many ghost cells the tile needs beyond a wall. */
static inline int64_t ghosts(const Tile *tile, const Ring *ring, int axis, int side) {
    if (ring->kinds[axis][side] == PERIODIC) return 0;
    const int64_t gap = side ? tile->pass->shape[axis] - tile->block[axis].stop : tile->block[axis].start;
    return least(ring->ghosts[axis][side], ring->margins[axis][side] - gap);
}

/* Walls apply in the order of the axes, so at a corner the last axis decides. */
static void fill_ghosts(const Tile *tile, const Ring *ring, real *cells) {
    const int64_t row = tile->pass->row;
    const Range xs = extent(tile, ring, X);
    Range ys = extent(tile, ring, Y);
    for (int side = 0; side < 2; side++) {
        const int64_t edge = side ? tile->pass->shape[Y] - 1 : 0, out = side ? 1 : -1, kind = ring->kinds[Y][side];
        for (int64_t g = 1, count = ghosts(tile, ring, Y, side); g <= count; g++) {
            real *ghost = cells + (edge + out * g) * row;
            const real *inner = cells + (kind == REFLECT ? edge - out * g : edge) * row;
            const real constant = ring->constants[Y][side];
            for (int64_t x = xs.start; x < xs.stop; x++) ghost[x] = kind == CONSTANT ? constant : inner[x];
            if (side) ys.stop++; else ys.start--;
        }
    }
    for (int side = 0; side < 2; side++) {
        const int64_t edge = side ? tile->pass->shape[X] - 1 : 0, out = side ? 1 : -1, kind = ring->kinds[X][side];
        const int64_t count = ghosts(tile, ring, X, side), in = kind == REFLECT ? -out : 0;
        const real constant = ring->constants[X][side];
        for (int64_t y = ys.start; count > 0 && y < ys.stop; y++) {
            real *at = cells + y * row + edge;
            for (int64_t g = 1; g <= count; g++) at[out * g] = kind == CONSTANT ? constant : at[in * g];
        }
    }
}

static void fill_constant_planes(const Tile *tile, const Ring *ring) {
    const Range ys = extent(tile, ring, Y), xs = extent(tile, ring, X);
    for (int side = 0; side < 2; side++) {
        if (ring->kinds[Z][side] != CONSTANT || ghosts(tile, ring, Z, side) <= 0) continue;
        real *cells = slot(tile, ring, ring->depth + side);
        for (int64_t y = ys.start; y < ys.stop; y++)
            for (int64_t x = xs.start; x < xs.stop; x++) cells[y * tile->pass->row + x] = ring->constants[Z][side];
        fill_ghosts(tile, ring, cells);
    }
}

/* The source from which stages read a plane, instead of from its ring. Their whole vectors overrun its rows. */
static inline const Patch *holder(const Tile *tile, const Ring *ring, int64_t z) {
    if (!ring->optional || !tile->job->num_sources[ring->field]) return NULL;
    const Patch *source = tile->job->sources[ring->field];
    const int has_slack = holds(source->block[Z], z - 1) && holds(source->block[Z], z + 1) && source->strides[Z] >= LANES;
    return has_slack && covers(source->block[Y], extent(tile, ring, Y)) && covers(source->block[X], extent(tile, ring, X))
        ? source : NULL;
}

static void load(const Tile *tile, const Ring *ring, int64_t z) {
    if (holder(tile, ring, z)) return;
    const int64_t row = tile->pass->row;
    const Range ys = extent(tile, ring, Y), xs = extent(tile, ring, X);
    real *cells = plane(tile, ring, z);
    for (int64_t index = 0; index < tile->job->num_sources[ring->field]; index++) {
        const Patch *source = &tile->job->sources[ring->field][index];
        const Range y = overlap(ys, source->block[Y]), x = overlap(xs, source->block[X]);
        if (holds(source->block[Z], z) && x.start < x.stop)
            copy(cells + y.start * row + x.start, row, cell(source, z, y.start, x.start), source->strides[Y],
                 length(y), length(x));
    }
    fill_ghosts(tile, ring, cells);
}

static void store(const Tile *tile, int output, int64_t z) {
    const Job *job = tile->job;
    const Patch *target = &tile->pass->targets[output];
    const int64_t row = tile->pass->row, delay = job->delays[output];
    real *cells = plane(tile, &tile->pass->rings[tile->pass->results[output]], z);
    Range block[3] = {{z, z + 1}, tile->block[Y], tile->block[X]};
    if (delay) {
        const Range own = block[TILED], all = job->block[TILED];
        const int64_t start = most(own.start - delay, all.start);
        const int64_t stop = own.stop < all.stop ? most(own.stop - delay, all.start) : own.stop;
        const int64_t width = TILED == Y ? length(block[X]) : 1;
        real *carry = job->carries[output] + (z - job->block[Z].start) * delay * width;
        if (TILED == Y) {
            copy(cells + start * row + block[X].start, row, carry, width, own.start - start, width);
            copy(carry, width, cells + stop * row + block[X].start, row, own.stop - stop, width);
        } else {
            copy(cells + start, 0, carry, 0, 1, own.start - start);
            copy(carry, 0, cells + stop, 0, 1, own.stop - stop);
        }
        block[TILED] = (Range){start, stop};
    }
    copy(cell(target, z, block[Y].start, block[X].start), target->strides[Y],
         cells + block[Y].start * row + block[X].start, row, length(block[Y]), length(block[X]));
}

/* Memory would idle while the stages compute, so each one prefetches its share of the next planes to load,
 * and then of those to store. */
static void choose_prefetches(const Tile *tile, int64_t stage, int64_t front, int64_t y, int64_t x, Rows *rows) {
    const Pass *pass = tile->pass;
    for (int64_t index = 0; index < PREFETCHES; index++) {
        const int64_t stream = stage + index * pass->num_stages, which = stream / PLANES;
        int64_t z = front + PLANES + stream % PLANES;
        const Patch *patch = NULL;
        if (which < pass->num_inputs) {
            const Ring *ring = &pass->rings[which];
            z += ring->margins[Z][1];
            if (tile->job->num_sources[ring->field]) patch = tile->job->sources[ring->field];
        } else if (which - pass->num_inputs < OUTPUTS) {
            patch = &pass->targets[which - pass->num_inputs];
        }
        rows->ahead[index] = rows->out[0], rows->ahead_row[index] = 0;
        if (patch && holds(patch->block[Z], z))
            rows->ahead[index] = cell(patch, z, y, x), rows->ahead_row[index] = patch->strides[Y];
    }
}

/* Whole vectors and whole groups of planes are computed: what falls outside the extent is never read. */
static void advance(const Tile *tile, int64_t index, int64_t front) {
    const Pass *pass = tile->pass;
    const Stage *stage = &pass->stages[index];
    const Ring *written = &pass->rings[stage->writes[0]];
    const Range zs = extent(tile, written, Z), ys = extent(tile, written, Y), xs = extent(tile, written, X);
    const int64_t z = front + written->margins[Z][1];
    if (z + PLANES <= zs.start || z >= zs.stop) return;
    const int64_t x = tile->block[X].start - (tile->block[X].start - xs.start + LANES - 1) / LANES * LANES;
    const int64_t first = ys.start * pass->row + x;
    Rows rows;
    for (int at = 0; at < READS; at++) {
        const Ring *ring = &pass->rings[stage->reads[READ[at][0]]];
        const int64_t from = z + READ[at][1];
        const Patch *source = READ[at][2] ? holder(tile, ring, from) : NULL;
        rows.in[at] = source ? cell(source, from, ys.start, x) : plane_to_read(tile, ring, from) + first;
        if (READ[at][2]) rows.in_row[at] = source ? source->strides[Y] : pass->row;
    }
    for (int at = 0; at < COMPUTED * PLANES; at++)
        rows.out[at] = plane(tile, &pass->rings[stage->writes[at / PLANES]], z + at % PLANES) + first;
    choose_prefetches(tile, index, front, ys.start, x, &rows);
    compute(&rows, pass->scalars, ys.stop - ys.start, xs.stop - x);
    for (int at = 0; at < COMPUTED * PLANES; at++)
        fill_ghosts(tile, &pass->rings[stage->writes[at / PLANES]], rows.out[at] - first);
}

static void stream(const Tile *tile) {
    const Pass *pass = tile->pass;
    const Range zs = tile->block[Z];
    for (int64_t index = 0; index < pass->num_rings; index++) fill_constant_planes(tile, &pass->rings[index]);
    for (int64_t front = zs.start - pass->halo[Z][0] - pass->halo[Z][1]; front < zs.stop; front += PLANES) {
        for (const Ring *ring = pass->rings; ring < pass->rings + pass->num_inputs; ring++)
            for (int64_t z = front + ring->margins[Z][1], stop = z + PLANES; z < stop; z++)
                if (holds(extent(tile, ring, Z), z)) load(tile, ring, z);
        for (int64_t index = 0; index < pass->num_stages; index++) advance(tile, index, front);
        for (int output = 0; output < OUTPUTS; output++)
            for (int64_t z = most(front, zs.start); z < least(front + PLANES, zs.stop); z++)
                store(tile, output, z);
    }
}

static void run_job(const Pass *pass, const Job *job, real *scratch) {
    Tile tile = {pass, job, NULL, {job->block[Z], job->block[Y], job->block[X]}};
    for (int64_t at = job->block[TILED].start; at < job->block[TILED].stop; at += job->tile) {
        tile.block[TILED] = (Range){at, least(at + job->tile, job->block[TILED].stop)};
        tile.origin = scratch + (pass->halo[Y][0] - tile.block[Y].start) * pass->row + pass->left - tile.block[X].start;
        stream(&tile);
    }
}

void sweep(const Pass *pass, const Job *jobs, int64_t num_jobs, real **scratches, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t thread = 0; thread < threads; thread++)
        for (int64_t job = thread; job < num_jobs; job += threads) run_job(pass, &jobs[job], scratches[thread]);
}
