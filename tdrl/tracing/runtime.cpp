// Built once, after maths.h: the matrix product, and the loop that plays a block of updates.

typedef unsigned long long Mask;

// The weights are read from a panel that fits in L1. Where zeros are skipped, a row of the result
// is summed in eight registers.
constexpr long SUMS = 8, WIDTH = SUMS * LANES, DEPTH = LANES == 16 ? 32 : 64, HEIGHT = 256;
// Elsewhere, ROWS rows of three vectors are, which fill most of 32 or of 16 registers.
constexpr long ROWS = LANES == 16 ? 8 : 4, STRIP = 3 * LANES, STRIP_DEPTH = 128;

INLINE Mask nonzero(const float* values, long count) {
  Mask mask = 0;
  long k = 0;
#if defined(__AVX__)
  typedef float Eight __attribute__((vector_size(32), aligned(4)));
  for (; k + 8 <= count; k += 8)
    mask |= (Mask)__builtin_ia32_movmskps256((Eight)(*(const Eight*)(values + k) != 0)) << k;
#endif
  for (; k < count; k++) mask |= (Mask)(values[k] != 0) << k;
  return mask;
}

// Copies rows whose entries are not adjacent: read in place, they would evict each other.
KERNEL gather(float (*__restrict tile)[HEIGHT + 16], Mask* __restrict masks,
              const float* __restrict a, long row, long column, long height, long depth) {
  for (long i = 0; i < height; i++) masks[i] = 0;
  for (long k = 0; k < depth; k++)
    for (long i = 0; i < height; i++) {
      tile[k][i] = a[k * column + i * row];
      masks[i] |= tile[k][i] != 0 ? (Mask)1 << k : 0;
    }
}

// Copies `width` columns into a panel of WIDE, and fills their last vector up with zeros.
template <long WIDE>
KERNEL pack(float (*__restrict panel)[WIDE], const float* __restrict b, long row, long column,
            long depth, long width) {
  long whole = width / LANES * LANES, j = 0;
  if (whole < width)
    for (long k = 0; k < depth; k++) *(Vector*)&panel[k][whole] = Vector{};
  if (column == 1) {
    for (long k = 0; k < depth; k++)
#pragma GCC unroll 8
      for (long at = 0; at < WIDE; at += LANES)
        if (at < whole) *(Vector*)&panel[k][at] = *(const Vector*)(b + k * row + at);
    j = whole;
  } else if (row == 1 && depth >= 4) {
    for (; j + 4 <= width; j += 4)
      for (long next = 0; next < depth; next += 4) {
        long k = lesser(next, depth - 4);  // the last block may overlap the one before
        transpose(&panel[k][j], WIDE, b + k + j * column, column);
      }
  }
  for (; j + 4 <= width; j += 4)
    for (long k = 0; k < depth; k++) {
      const float* at = b + k * row + j * column;
      *(Four*)&panel[k][j] = Four{at[0], at[column], at[2 * column], at[3 * column]};
    }
  for (; j < width; j++)
    for (long k = 0; k < depth; k++) panel[k][j] = b[k * row + j * column];
}

// If it is not, a factor of 0 must not be skipped.
INLINE bool is_finite(const float (*panel)[WIDTH], long depth) {
  Integers bits = {};  // x - x has no bit set, unless x is infinite or NaN
  for (long k = 0; k < depth; k++)
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) {
      Vector x = ((const Vector*)panel[k])[v];
      bits |= (Integers)(x - x);
    }
  int any = 0;
  for (long lane = 0; lane < LANES; lane++) any |= bits[lane];
  return !any;
}

// After a ReLU, most entries of activations and of their gradients are 0, and cost nothing here.
KERNEL accumulate(float* c, long c_row, const float* a, long row, long column, const Mask* masks,
                  const float (*panel)[WIDTH], long height, bool first) {
  for (long i = 0; i < height; i++, c += c_row, a += row) {
    Vector sums[SUMS];
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) sums[v] = first ? Vector{} : ((Vector*)c)[v];
    for (Mask left = masks[i]; left; left &= left - 1) {
      unsigned long k = __builtin_ctzll(left);
      float factor = a[k * column];
#pragma GCC unroll 8
      for (long v = 0; v < SUMS; v++) sums[v] += factor * ((const Vector*)panel[k])[v];
    }
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) ((Vector*)c)[v] = sums[v];
  }
}

// Takes whole panels only.
static void multiply_sparse(Matrices c, Matrices a, Matrices b, long height, long columns,
                            long inner) {
  alignas(64) float panel[DEPTH][WIDTH], tile[DEPTH][HEIGHT + 16];
  Mask masks[HEIGHT], all[HEIGHT];
  for (long k = 0; k < inner; k += DEPTH) {
    long depth = lesser(DEPTH, inner - k);
    Matrices left = {a.data + k * a.column, 0, a.row, a.column};
    if (a.column == 1) {
      for (long i = 0; i < height; i++) masks[i] = nonzero(left.data + i * a.row, depth);
    } else {
      gather(tile, masks, left.data, a.row, a.column, height, depth);
      left = {tile[0], 0, 1, HEIGHT + 16};
    }
    for (long i = 0; i < height; i++) all[i] = ~0ULL >> (64 - depth);
    for (long j = 0; j < columns; j += WIDTH) {
      pack(panel, b.data + k * b.row + j * b.column, b.row, b.column, depth, WIDTH);
      accumulate(c.data + j, c.row, left.data, left.row, left.column,
                 is_finite(panel, depth) ? masks : all, panel, height, k == 0);
    }
  }
}

// The same sums without skipping. A block of them fills the registers, so each term needs few loads.
template <long VECTORS>
KERNEL accumulate_dense(float* c, long c_row, const float* a, long row, long column,
                        const float (*panel)[STRIP], long height, long depth, bool first) {
  for (long i = 0; i < height; i += ROWS) {
    Vector sums[ROWS][VECTORS];
    long rows[ROWS];
#pragma GCC unroll 8
    for (long r = 0; r < ROWS; r++) {
      rows[r] = lesser(i + r, height - 1);  // past the end, the last row again
#pragma GCC unroll 3
      for (long v = 0; v < VECTORS; v++)
        sums[r][v] = first ? Vector{} : ((Vector*)(c + rows[r] * c_row))[v];
    }
    for (long k = 0; k < depth; k++) {
      Vector weights[VECTORS];
#pragma GCC unroll 3
      for (long v = 0; v < VECTORS; v++)  // volatile, or GCC loads them for each row
        weights[v] = ((const volatile Vector*)panel[k])[v];
#pragma GCC unroll 8
      for (long r = 0; r < ROWS; r++)
#pragma GCC unroll 3
        for (long v = 0; v < VECTORS; v++) sums[r][v] += a[rows[r] * row + k * column] * weights[v];
    }
#pragma GCC unroll 8
    for (long r = 0; r < ROWS; r++)
#pragma GCC unroll 3
      for (long v = 0; v < VECTORS; v++) ((Vector*)(c + rows[r] * c_row))[v] = sums[r][v];
  }
}

static void multiply_dense(Matrices c, Matrices a, Matrices b, long height, long columns,
                           long inner) {
  alignas(64) float panel[STRIP_DEPTH][STRIP], edge[HEIGHT][STRIP];
  for (long j = 0; j < columns; j += STRIP) {
    long width = lesser(STRIP, columns - j);
    auto add = width > 2 * LANES ? accumulate_dense<3>
             : width > LANES     ? accumulate_dense<2> : accumulate_dense<1>;
    Matrices to = width % LANES ? Matrices{edge[0], 0, STRIP} : Matrices{c.data + j, 0, c.row};
    for (long k = 0; k < inner; k += STRIP_DEPTH) {
      long depth = lesser(STRIP_DEPTH, inner - k);
      pack(panel, b.data + k * b.row + j * b.column, b.row, b.column, depth, width);
      add(to.data, to.row, a.data + k * a.column, a.row, a.column, panel, height, depth, k == 0);
    }
    for (long i = 0; width % LANES && i < height; i++)
      __builtin_memcpy(c.data + i * c.row + j, edge[i], width * sizeof(float));
  }
}

// Judges by a sample, since either answer gives the same product.
INLINE bool is_sparse(Matrices a, long height, long inner) {
  long terms = 0;
  for (unsigned long n = 1; n <= 64; n++) {
    unsigned long i = (n * 49471 & 65535) * height >> 16, k = (n * 37345 & 65535) * inner >> 16;
    terms += a.data[i * a.row + k * a.column] != 0;
  }
  return terms < (LANES == 16 ? 24 : 36);  // about where both ways are equally fast
}

// Up to HEIGHT rows of one member. The result's columns are adjacent.
static void multiply(Matrices c, Matrices a, Matrices b, long height, long columns, long inner) {
  long j = columns >= WIDTH && is_sparse(a, height, inner) ? columns / WIDTH * WIDTH : 0;
  if (j) multiply_sparse(c, a, b, height, j, inner);
  c.data += j, b.data += j * b.column;
  multiply_dense(c, a, b, height, columns - j, inner);
}

// c = a @ b. Each sum is taken in the same order, however many threads share the rows.
extern "C" void multiply_all(Matrices c, Matrices a, Matrices b, long members, long rows,
                             long columns, long inner) {
  long threads = members * rows * columns * inner < (1 << 20) ? 1 : THREADS;
  long height = lesser(HEIGHT, (rows * members + threads - 1) / threads);
#pragma omp parallel for collapse(2) num_threads(threads)
  for (long m = 0; m < members; m++)
    for (long i = 0; i < rows; i += height)
      multiply({c.data + m * c.member + i * c.row, 0, c.row, 1},
               {a.data + m * a.member + i * a.row, 0, a.row, a.column},
               {b.data + m * b.member, 0, b.row, b.column},
               lesser(height, rows - i), columns, inner);
}

// With a function, a move calls it on the table `to`. Without, it copies.
struct Move {
  void (*function)(void**);
  void *to, *from;
  long bytes;
};

extern "C" void play(const Move* moves, long count) {
  for (const Move* move = moves; move < moves + count; move++) {
    if (move->function) move->function((void**)move->to);
    else __builtin_memcpy(move->to, move->from, move->bytes);
  }
}

// Whether any of these copies would change anything.
extern "C" int differ(const Move* moves, long count) {
  for (const Move* move = moves; move < moves + count; move++)
    if (__builtin_memcmp(move->to, move->from, move->bytes)) return 1;
  return 0;
}
