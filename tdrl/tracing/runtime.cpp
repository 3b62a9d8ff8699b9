// The loop that plays a block of updates. It is built once, with products.cpp.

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
