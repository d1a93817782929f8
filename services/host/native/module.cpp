#include <nanobind/nanobind.h>
NB_MODULE(_host, m) { (void)m; }
