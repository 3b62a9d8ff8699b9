// The loop that plays a block of updates. It is built once, with products.cpp.

// With a function, a move calls it on the table `to`. Without, it copies. An end of a copy that is
// null stands for one of the cursors, which then advances past those bytes.
struct Move {
  void (*function)(void**);
  char *to, *from;
  long bytes, cursor;
};

extern "C" void play(const Move* moves, int count, char** cursors) {
  for (const Move* move = moves; move < moves + count; move++) {
    if (move->function) {
      move->function((void**)move->to);
    } else if (move->bytes) {
      char* next = move->to && move->from ? nullptr : cursors[move->cursor];
      __builtin_memcpy(move->to ? move->to : next, move->from ? move->from : next, move->bytes);
      if (next) cursors[move->cursor] += move->bytes;
    }
  }
}

// Whether any of these copies would change anything.
extern "C" int differ(const Move* moves, int count) {
  for (const Move* move = moves; move < moves + count; move++)
    if (__builtin_memcmp(move->to, move->from, move->bytes)) return 1;
  return 0;
}
