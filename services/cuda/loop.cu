// Runs after each iteration of a fixpoint loop, and tells the graph whether to go round again.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long condition, unsigned value);

extern "C" __global__ void ga_loop_step(unsigned long long condition, unsigned* flag,
                                        unsigned* report, unsigned long long limit) {
  bool changed = !flag || *flag;
  bool again = ++report[0] < limit && changed;
  report[1] = !changed;
  if (again && flag) *flag = 0;
  cudaGraphSetConditional(condition, again);
}
