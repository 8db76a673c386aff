#pragma once
#include <cstdlib>
inline int Tune(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}
inline unsigned long long Hint(const char* name, int fallback = 0) {
  const unsigned long long h[] = {0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000};
  return h[Tune(name, fallback)];
}
