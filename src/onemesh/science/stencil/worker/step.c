/* Takes one step, row by row, and reads the fields where they lie. Only what is read beyond a row's end is copied.
 *
 * Here a 2-D grid has no z. c_source.py puts the types, the sizes and `compute` in front of this text, and
 * single_step.py fills the structures.
 */

typedef struct {
    int64_t kinds[3][2];
    double constants[3][2];
    int64_t num_patches;
    Patch *patches;  /* The first is this worker's piece. */
} Field;

typedef struct { int64_t *word, grid, offset; } Address;

/* A part of a step: it copies, and then computes. First it learns where this step's grids lie. */
typedef struct {
    const int64_t *grids;
    int64_t num_addresses, num_copies, num_blocks;
    Address *addresses;
    Patch (*copies)[2];
    Range (*blocks)[3];
    Field *fields;
    Patch *targets;
    real *scalars, *scratch;
    int64_t shape[3], width, height, room, threads;  /* a tile's sizes, and the cells that it takes in the scratch */
} Phase;

/* The cells `xs` of a row, and those that a read needs on either side. They are put together in `room` if need be. */
static inline const real *row_of(const Phase *phase, const Read *read, int64_t z, int64_t y, Range xs, real *room) {
    const Field *field = &phase->fields[read->field];
    const Range wanted = {xs.start - read->below, xs.stop + read->above};
    int64_t at[2] = {z + read->z, y + read->y};
    const double *constant = NULL;
    for (int axis = Z; axis <= Y; axis++) {  /* Walls apply in the order of the axes, so the last decides. */
        const int64_t side = at[axis] >= phase->shape[axis], edge = side ? phase->shape[axis] - 1 : 0;
        if (at[axis] >= 0 && !side) continue;
        const int64_t kind = field->kinds[axis][side];
        if (kind == CONSTANT) constant = &field->constants[axis][side];
        else if (kind != PERIODIC) at[axis] = kind == REPLICATE ? edge : 2 * edge - at[axis];
    }
    real *cells = room - xs.start;
    for (int64_t x = wanted.start; constant && x < wanted.stop; x++) cells[x] = *constant;
    for (const Patch *patch = field->patches; !constant && patch < field->patches + field->num_patches; patch++) {
        if (!holds(patch->block[Z], at[Z]) || !holds(patch->block[Y], at[Y])) continue;
        if (covers(patch->block[X], wanted) && length(xs) >= LANES) return cell(patch, at[Z], at[Y], xs.start);
        const Range part = overlap(patch->block[X], wanted);
        if (part.start < part.stop) copy(cells + part.start, 0, cell(patch, at[Z], at[Y], part.start), 0, 1, length(part));
    }
    for (int side = 0; side < 2; side++) {
        const int64_t edge = side ? phase->shape[X] - 1 : 0, out = side ? 1 : -1, kind = field->kinds[X][side];
        const int64_t count = kind == PERIODIC ? 0 : side ? wanted.stop - 1 - edge : -wanted.start;
        const real beyond = field->constants[X][side];
        for (int64_t g = 1; g <= count; g++)
            cells[edge + out * g] = kind == CONSTANT ? beyond : cells[kind == REFLECT ? edge - out * g : edge];
    }
    return room;
}

/* A target may be a field that is read only in place. So the last vector, which overlaps the one before, waits. */
static inline void finish_row(const real **in, real **out, const real *scalars, int64_t width, int64_t ahead) {
    value last[OUTPUTS];
    real *waiting[OUTPUTS];
    const int64_t whole = width / LANES * LANES, start = most(width - LANES, 0);
    for (int output = 0; output < OUTPUTS; output++) waiting[output] = (real *)&last[output] - start;
    if (whole < width) compute(in, waiting, scalars, start, start + 1, LANES, 0);
    compute(in, out, scalars, 0, whole, LANES, ahead);
    for (int output = 0; whole < width && output < OUTPUTS; output++)
        copy(out[output] + start, 0, waiting[output] + start, 0, 1, width - start);
}

static void take_rows(const Phase *phase, int64_t z, Range ys, Range xs, real *scratch) {
    const real *in[READS + 1];
    real *out[OUTPUTS];
    const Range *piece = phase->targets[0].block;
    for (int64_t y = ys.start; y < ys.stop; y++) {
#pragma GCC unroll 64
        for (int at = 0; at < READS; at++) {
            const Read *read = &READ[at];
            const int is_own = !read->below && !read->above && length(xs) >= LANES
                && holds(piece[Z], z + read->z) && holds(piece[Y], y + read->y);
            in[at] = is_own ? cell(phase->fields[read->field].patches, z + read->z, y + read->y, xs.start)
                : row_of(phase, read, z, y, xs, scratch + at * phase->room);
        }
        for (int output = 0; output < OUTPUTS; output++) out[output] = cell(&phase->targets[output], z, y, xs.start);
        finish_row(in, out, phase->scalars, length(xs), phase->targets->strides[Z]);
    }
}

/* Whole rows that read only this piece's rows are one long row in memory. That is wrong in the vectors at the rows'
 * ends, so those are computed apart, and first. */
static void take_whole_rows(const Phase *phase, int64_t z, Range ys, Range xs, real *scratch) {
    const int64_t width = length(xs), cells = length(ys) * width;
    const real *in[READS + 1];
    real *out[OUTPUTS], *ends = scratch + READS * phase->room;
    for (int side = 0; side < 2; side++) {
        const int64_t x = side ? xs.stop - LANES : xs.start;
        for (int at = 0; at < READS; at++) {
            const Read *read = &READ[at];
            const Field *field = &phase->fields[read->field];
            const real *own = in[at] = cell(field->patches, z + read->z, ys.start + read->y, x);
            if (!(side ? read->above : read->below)) continue;
            real *room = scratch + at * phase->room;
            const int64_t outwards = side ? LANES : -LANES;
            const int is_constant = field->kinds[X][side] == CONSTANT && x == (side ? phase->shape[X] - LANES : 0);
            const value beyond = SPLAT(field->constants[X][side]);
            in[at] = room;
            for (int64_t y = ys.start; y < ys.stop; y++, room += width, own += width)
                if (is_constant) AT(room + outwards) = beyond, AT(room) = AT(own), AT(room - outwards) = AT(own - outwards);
                else row_of(phase, read, z, y, (Range){x, x + LANES}, room);
        }
        for (int output = 0; output < OUTPUTS; output++) out[output] = ends + output * phase->room + side * LANES;
        compute(in, out, phase->scalars, 0, cells, width, 0);
    }
    for (int at = 0; at < READS; at++)
        in[at] = cell(phase->fields[READ[at].field].patches, z + READ[at].z, ys.start + READ[at].y, xs.start);
    for (int output = 0; output < OUTPUTS; output++) out[output] = cell(&phase->targets[output], z, ys.start, xs.start);
    const int64_t skew = (uintptr_t)out[0] / sizeof(real) % LANES;  /* Aligned vectors are quicker. */
    compute(in, out, phase->scalars, LANES - (LANES - skew >= WIDEST ? skew : 0), cells - LANES, LANES,
            phase->targets->strides[Z]);
    for (int output = 0; output < OUTPUTS; output++)
        for (int64_t row = 0; row < cells; row += width) {
            AT(out[output] + row) = AT(ends + output * phase->room + row);
            AT(out[output] + row + width - LANES) = AT(ends + output * phase->room + row + LANES);
        }
}

static void take_tile(const Phase *phase, int64_t z, Range ys, Range xs, real *scratch) {
    const Range *piece = phase->targets[0].block;
    Range whole = covers(xs, piece[X]) && length(xs) >= 3 * LANES && WIDEST <= LANES ? ys : (Range){0, 0};
    for (const Read *read = READ; read < READ + READS; read++) {
        /* The long row is read a little past its end, so the piece's last row is left out. */
        const int64_t last = z + read->z == piece[Z].stop - 1;
        whole = overlap(whole, (Range){piece[Y].start - read->y, piece[Y].stop - read->y - last});
        if (!holds(piece[Z], z + read->z)) whole.stop = whole.start;
    }
    if (whole.start < whole.stop) take_whole_rows(phase, z, whole, xs, scratch);
    else whole = (Range){ys.stop, ys.stop};
    take_rows(phase, z, (Range){ys.start, whole.start}, xs, scratch);
    take_rows(phase, z, (Range){whole.stop, ys.stop}, xs, scratch);
}

static void take_share(const Phase *phase, const Range *block, int64_t thread) {
    const int64_t columns = (length(block[X]) + phase->width - 1) / phase->width, depth = length(block[Z]);
    const int64_t tiles = columns * ((length(block[Y]) + phase->height - 1) / phase->height), count = tiles * depth;
    const int64_t stop = count * (thread + 1) / phase->threads;
    for (int64_t at = count * thread / phase->threads; at < stop;) {
        const int64_t tile = at / depth, y = block[Y].start + tile / columns * phase->height;
        const int64_t x = block[X].start + tile % columns * phase->width;
        const Range ys = {y, least(y + phase->height, block[Y].stop)}, xs = {x, least(x + phase->width, block[X].stop)};
        for (int64_t z = at % depth; z < depth && at < stop; z++, at++)
            take_tile(phase, block[Z].start + z, ys, xs, phase->scratch + thread * (READS + OUTPUTS) * phase->room);
    }
}

void run_phase(const Phase *phase) {
    for (const Address *at = phase->addresses; at < phase->addresses + phase->num_addresses; at++)
        *at->word = phase->grids[at->grid] + at->offset;
    for (int64_t index = 0; index < phase->num_copies; index++) {
        const Patch *to = &phase->copies[index][0], *from = &phase->copies[index][1];
        const int64_t y = to->block[Y].start, x = to->block[X].start;
        for (int64_t z = to->block[Z].start; z < to->block[Z].stop; z++)
            copy(cell(to, z, y, x), to->strides[Y], cell(from, z, y, x), from->strides[Y],
                 length(to->block[Y]), length(to->block[X]));
    }
    for (int64_t index = 0; index < phase->num_blocks; index++) {
        if (phase->threads == 1) {
            take_share(phase, phase->blocks[index], 0);
            continue;
        }
#pragma omp parallel for num_threads(phase->threads)
        for (int64_t thread = 0; thread < phase->threads; thread++) take_share(phase, phase->blocks[index], thread);
    }
}
