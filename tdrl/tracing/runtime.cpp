// Built once, after maths.h: the matrix product, and the loop that plays a block of updates.

typedef unsigned long long Mask;

// A row of the result is summed in eight registers, from a panel of weights that fits in L1.
constexpr long SUMS = 8, WIDTH = SUMS * LANES, DEPTH = LANES == 16 ? 32 : 64, HEIGHT = 256;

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

// Returns whether all that it copied is finite. If not, a factor of 0 must not be skipped.
static __attribute__((noinline)) bool pack(float (*__restrict panel)[WIDTH],
                                           const float* __restrict b, long row, long column,
                                           long depth, long width) {
  if (width < WIDTH) __builtin_memset(panel, 0, depth * sizeof *panel);
  Integers wide = {};  // x - x has no bit set, unless x is infinite or NaN
  FourIntegers narrow = {};
  long j = 0;
  if (column == 1)
    for (; j + LANES <= width; j += LANES)
      for (long k = 0; k < depth; k++) {
        Vector x = *(Vector*)&panel[k][j] = *(const Vector*)(b + k * row + j);
        wide |= (Integers)(x - x);
      }
  if (row == 1 && column != 1 && depth % 4 == 0) {
    for (; j + LANES <= width; j += LANES)
      for (long k = 0; k < depth; k += 4)
#pragma GCC unroll 4
        for (long at = 0; at < LANES; at += 4)
          transpose(&panel[k][j + at], WIDTH, b + k + (j + at) * column, column);
    for (long k = 0; k < depth; k++)
#pragma GCC unroll 8
      for (long at = 0; at < WIDTH; at += LANES) {
        Vector x = at < j ? *(Vector*)&panel[k][at] : Vector{};
        wide |= (Integers)(x - x);
      }
  }
  for (; j + 4 <= width; j += 4)
    for (long k = 0; k < depth; k++) {
      const float* at = b + k * row + j * column;
      Four x = *(Four*)&panel[k][j] = Four{at[0], at[column], at[2 * column], at[3 * column]};
      narrow |= (FourIntegers)(x - x);
    }
  int bits = narrow[0] | narrow[1] | narrow[2] | narrow[3];
  for (; j < width; j++)
    for (long k = 0; k < depth; k++) {
      float x = panel[k][j] = b[k * row + j * column];
      bits |= same_bits<int>(x - x);
    }
  for (long lane = 0; lane < LANES; lane++) bits |= wide[lane];
  return !bits;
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

// The same sums without skipping, four rows and two vectors at a time: fewer loads for each term.
KERNEL accumulate_dense(float* c, long c_row, const float* a, long row, long column,
                        const float (*panel)[WIDTH], long height, long depth, long width,
                        bool first) {
  for (long i = 0; i < height; i += 4)
    for (long j = 0; j < width; j += 2 * LANES) {
      Vector sums[8], *places[8];
      const float* rows[4];
#pragma GCC unroll 8
      for (long s = 0; s < 8; s++) {
        long at = lesser(i + s / 2, height - 1);  // past the end, the last row again
        rows[s / 2] = a + at * row;
        places[s] = (Vector*)(c + at * c_row + j) + s % 2;
        sums[s] = first ? Vector{} : *places[s];
      }
      for (long k = 0; k < depth; k++) {
        auto* once = (const volatile Vector*)(panel[k] + j);  // or GCC loads them for each row
        Vector weights[2] = {once[0], once[1]};
#pragma GCC unroll 8
        for (long s = 0; s < 8; s++) sums[s] += rows[s / 2][k * column] * weights[s % 2];
      }
#pragma GCC unroll 8
      for (long s = 0; s < 8; s++) *places[s] = sums[s];
    }
}

// Up to HEIGHT rows of one member. The result's columns are adjacent.
static void multiply(Matrices c, Matrices a, Matrices b, long height, long columns, long inner) {
  alignas(64) float panel[DEPTH][WIDTH], tile[DEPTH][HEIGHT + 16], edge[HEIGHT][WIDTH];
  Mask masks[HEIGHT];
  for (long k = 0; k < inner; k += DEPTH) {
    long depth = lesser(DEPTH, inner - k);
    Matrices left = {a.data + k * a.column, 0, a.row, a.column};
    if (a.column == 1) {
      for (long i = 0; i < height; i++) masks[i] = nonzero(left.data + i * a.row, depth);
    } else {
      gather(tile, masks, left.data, a.row, a.column, height, depth);
      left = {tile[0], 0, 1, HEIGHT + 16};
    }
    long terms = 0;
    for (long i = 0; i < height; i++) terms += __builtin_popcountll(masks[i]);
    for (long j = 0; j < columns; j += WIDTH) {
      long width = lesser(WIDTH, columns - j), pairs = (width + 2 * LANES - 1) / (2 * LANES);
      Matrices to = width == WIDTH ? Matrices{c.data + j, 0, c.row} : Matrices{edge[0], 0, WIDTH};
      bool finite = pack(panel, b.data + k * b.row + j * b.column, b.row, b.column, depth, width);
      if (!finite || pairs * depth * height < 5 * terms)  // in cycles
        accumulate_dense(to.data, to.row, left.data, left.row, left.column, panel, height, depth,
                         width, k == 0);
      else
        accumulate(to.data, to.row, left.data, left.row, left.column, masks, panel, height, k == 0);
    }
  }
  if (long rest = columns % WIDTH)
    for (long i = 0; i < height; i++)
      __builtin_memcpy(c.data + i * c.row + columns - rest, edge[i], rest * sizeof(float));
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
