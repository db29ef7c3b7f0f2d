/* What sweep.c and step.c share. Axes are always z, y, x. */

enum { Z, Y, X };
enum { PERIODIC, CONSTANT, REPLICATE, REFLECT };

typedef struct { int64_t start, stop; } Range;
typedef struct { real *data; Range block[3]; int64_t strides[2]; } Patch;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline Range overlap(Range a, Range b) { return (Range){most(a.start, b.start), least(a.stop, b.stop)}; }
static inline int holds(Range range, int64_t at) { return range.start <= at && at < range.stop; }
static inline int covers(Range outer, Range inner) { return outer.start <= inner.start && inner.stop <= outer.stop; }
static inline int64_t length(Range range) { return range.stop - range.start; }

static inline real *cell(const Patch *patch, int64_t z, int64_t y, int64_t x) {
    return patch->data + (z - patch->block[Z].start) * patch->strides[Z]
        + (y - patch->block[Y].start) * patch->strides[Y] + (x - patch->block[X].start);
}

static inline void copy(real *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows, int64_t count) {
    for (int64_t y = 0; y < rows; y++, to += to_row, from += from_row) {
        if (count < LANES) {
            for (int64_t x = 0; x < count; x++) to[x] = from[x];
            continue;
        }
        for (int64_t x = 0; x < count - LANES; x += LANES) AT(to + x) = AT(from + x);
        AT(to + count - LANES) = AT(from + count - LANES);
    }
}
