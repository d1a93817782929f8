// In place of libc's, whose assert would end the process. Like it, this may be included again.
#undef assert
#ifdef NDEBUG
#define assert(...) ((void)0)
#else
#define assert(...) ((__VA_ARGS__) ? (void)0 : ::ga::host::fail(#__VA_ARGS__, __FILE__, __LINE__))
#endif
