// What generated loops call. Unlike the C library's functions, these inline and vectorise.
// They are within a few roundings of the true value, and take subnormal numbers for 0.

#define KERNEL static __attribute__((noinline)) void
#define INLINE static inline __attribute__((always_inline))
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

template <class To, class From> INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// GCC gives up on vectorising most strides that it knows, and loads those that it does not.
INLINE long unknown(long stride) {
  asm("" : "+r"(stride));
  return stride;
}

// By masks, since a compiler may turn `?:` into branches, and then not vectorise the loop.
template <class T> INLINE T choose(bool first, T a, T b) { return first ? a : b; }
INLINE float choose(bool first, float a, float b) {
  int mask = -(int)first;
  return same_bits<float>((same_bits<int>(a) & mask) | (same_bits<int>(b) & ~mask));
}

// As in torch, NaN wins.
template <class T> INLINE T lesser(T a, T b) { return choose((a < b) | (a != a), a, b); }
template <class T> INLINE T greater(T a, T b) { return choose((a > b) | (a != a), a, b); }
template <class T> INLINE T zero_if(bool zero, T value) { return choose(zero, T(0), value); }

// A weight of 1 gives `end` exactly, which hard target updates rely on.
INLINE float interpolate(float start, float end, float weight) {
  bool near = weight < 0.5f;
  return __builtin_fmaf(choose(near, weight, weight - 1), end - start, choose(near, start, end));
}

INLINE float power(float x, float p) {
  if (!__builtin_constant_p(p)) return __builtin_powf(x, p);
  return p == 1 ? x : p == 2 ? x * x : p == 3 ? x * x * x : p == -1 ? 1 / x
       : p == 0.5f ? __builtin_sqrtf(x) : __builtin_powf(x, p);
}

// 2^n e^r, where r = x - n ln 2 is small enough for Taylor's series. It overflows from 88.4 on.
INLINE float exponential(float x) {
  x = lesser(greater(x, -88.f), 89.f);
  float n = __builtin_rintf(x * 1.44269504f);
  float r = __builtin_fmaf(n, 1.90465421e-9f, __builtin_fmaf(n, -0.693147182f, x));
  float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
  return series * same_bits<float>((unsigned)((int)n + 127) << 23);
}

// ln((1 + s) / (1 - s)), for |s| up to 0.18.
INLINE float log_ratio(float s) {
  float q = s * s;
  return s * (2 + q * (2 / 3.f + q * (2 / 5.f + q * (2 / 7.f + q * (2 / 9.f)))));
}

// n ln 2 + ln m, where x = 2^n m, and m lies between the roots of 1/2 and 2.
INLINE float logarithm(float x) {
  unsigned bits = same_bits<unsigned>(x);
  int n = (int)(bits - same_bits<unsigned>(0.70710678f)) >> 23;
  float m = same_bits<float>(bits - ((unsigned)n << 23));
  float value = n * 0.693147182f + log_ratio((m - 1) / (m + 1));
  value = choose(x == INFINITE, x, value);
  return choose(x > 0, value, choose(x == 0, -INFINITE, NOT_A_NUMBER));
}

INLINE float log_one_plus(float x) {
  return choose(__builtin_fabsf(x) < 0.3f, log_ratio(x / (2 + x)), logarithm(1 + x));
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE float hyperbolic_tangent(float x) {
  float q = x * x, size = __builtin_fabsf(x);
  float small = x * (1 + q * (-1 / 3.f + q * (2 / 15.f + q * (-17 / 315.f + q * (62 / 2835.f)))));
  float large = __builtin_copysignf(1 - 2 / (exponential(2 * size) + 1), x);
  return choose(size < 0.3f, small, large);
}

struct Matrices {
  float* data;
  long member, row, column;  // strides
};
// Set to runtime.cpp's `multiply_all` when a library is loaded.
extern "C" { void (*product)(Matrices, Matrices, Matrices, long, long, long, long); }
