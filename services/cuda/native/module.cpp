#include <nanobind/nanobind.h>
NB_MODULE(_cuda, m) { (void)m; }
