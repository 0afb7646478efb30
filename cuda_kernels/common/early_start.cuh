// From Hopper on, a recorded kernel starts before the one ahead of it has ended: see runtime/cuda/recording.py.
#pragma once

// Every thread of every kernel must call it before it touches global memory, or leaves. Once all blocks have,
// the next kernel's blocks may take whatever room there is. Any earlier, they could keep this one's from starting.
inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
